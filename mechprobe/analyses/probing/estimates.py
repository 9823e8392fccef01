"""V-information of captured activations, as a result."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from mechprobe.engine.memory import allocate
from mechprobe.engine.runtime import Runtime
from mechprobe.probes.estimate import Estimate, v_information
from mechprobe.results.activations import Activations
from mechprobe.results.measures import BITS
from mechprobe.results.schema import build_result, with_attention


def probe_targets(labels: Sequence[str], targets: Mapping[str, Sequence[float]]) -> Any:
    """What a probe predicts, as `v_information` takes it: named numbers, or else the labels."""
    return pd.DataFrame(dict(targets)) if targets else list(labels)


class Estimates:
    """Estimates on one set of activations, from the examples that no erasure was fitted on."""

    def __init__(self, acts: Activations, seed: int, runtime: Runtime) -> None:
        self.acts, self.seed, self.runtime = acts, seed, runtime
        self.numeric = bool(acts.targets)
        targets = {name: self.held(values) for name, values in acts.targets.items()}
        self.y = probe_targets(acts.labels and self.held(acts.labels), targets)
        self.groups = acts.groups and self.held(acts.groups)
        self.values = acts.by_cell
        if len(acts.held_out) < len(acts.values):
            shape = (len(acts.held_out), *acts.by_cell.shape[1:])
            self.values = allocate(shape, acts.values.dtype, runtime.memory_gb)
            torch.index_select(acts.by_cell, 0, torch.tensor(acts.held_out), out=self.values)

    def held(self, column: Sequence[Any]) -> list[Any]:
        """The entries of the examples that a probe may use."""
        return [column[example] for example in self.acts.held_out]

    def estimate(self, protocol: str, **changes: Any) -> Estimate:
        """The map, with any of `v_information`'s arguments changed."""
        # Probe where the model ran, if that is here.
        device = torch.device(self.acts.attributes["device"])
        on_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        usual: dict[str, Any] = {"x": self.values, "y": self.y, "groups": self.groups}
        usual |= {
            "numeric": self.numeric,
            "test": self.acts.is_test and self.held(self.acts.is_test),
            "seed": self.seed,
            "device": device if on_gpu else "cpu",
            "progress": self.runtime.progress,
        }
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The result has them.
            return v_information(protocol=protocol, **usual | changes)

    def result(self, protocol: str) -> xr.Dataset:
        """The map under a protocol."""
        acts, estimate = self.acts, self.estimate(protocol)
        for warning in estimate.warnings:
            logging.getLogger(__name__).warning("Warning: %s", warning)
        attributes = acts.attributes | {
            "analysis": "probe",
            "protocol": protocol,
            "estimator": estimate.estimator,
            "seed": self.seed,
            "command": "",
            "warnings": [*acts.attributes["warnings"], *estimate.warnings],
        }
        pointwise = self._of_all(estimate.pointwise.numpy(), np.nan)
        result = build_result(
            BITS,
            estimate.measures(),
            pointwise,
            acts.examples,
            acts.axes,
            attributes,
            targets=acts.targets,
        )
        result = self._with_predictions(result, estimate)
        if not acts.shown:
            return result
        patterns = [pattern.float().numpy() for pattern in acts.attention]
        queries = acts.token_index[acts.shown].tolist()
        return with_attention(result, acts.shown, patterns, acts.shown_tokens, queries)

    def _with_predictions(self, result: xr.Dataset, estimate: Estimate) -> xr.Dataset:
        assert estimate.predicted is not None
        predicted, axes = estimate.predicted.numpy(), result.pointwise.dims
        if self.numeric:
            return result.assign(predicted=((*axes, "target"), self._of_all(predicted, np.nan)))
        classes = [result.label.values[self.acts.labels.index(name)] for name in estimate.labels]
        numbers = self._of_all(predicted.astype(np.int16), -1)
        return result.assign(predicted=(axes, numbers)).assign_coords(classes=classes)

    def _of_all(self, values: np.ndarray, unscored: float) -> np.ndarray:
        """Values for every example, from those of the examples that a probe may use."""
        whole = np.full((len(self.acts.values), *values.shape[1:]), unscored, dtype=values.dtype)
        whole[self.acts.held_out] = values
        return whole
