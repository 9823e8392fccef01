"""V-information of captured activations, as a result."""

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from mechprobe.analyses.probing.detecting import with_operating_point
from mechprobe.analyses.probing.examples import examples_of
from mechprobe.engine.memory import allocate
from mechprobe.engine.runtime import Runtime
from mechprobe.probes.estimate import Estimate, v_information
from mechprobe.results.activations import Activations
from mechprobe.results.measures import BITS
from mechprobe.results.schema import (
    build_result,
    label_bits,
    with_attention,
    with_attributes,
    with_sentences,
)
from mechprobe.stats.operating_point import OperatingPoint


class Estimates:
    """Estimates on one set of activations, from the examples that a probe may use."""

    def __init__(
        self, acts: Activations, seed: int, runtime: Runtime, point: OperatingPoint
    ) -> None:
        self.acts, self.seed, self.runtime, self.point = acts, seed, runtime, point
        self.examples, self.values = examples_of(acts), acts.by_cell
        if len(rows := self.examples.rows) < len(acts.values):
            shape = (len(rows), *acts.by_cell.shape[1:])
            self.values = allocate(shape, acts.values.dtype, runtime.memory_gb)
            torch.index_select(acts.by_cell, 0, torch.tensor(rows), out=self.values)

    def held(self, column: Sequence[Any]) -> list[Any]:
        """The entries of the examples that a probe may use."""
        return [column[example] for example in self.examples.rows]

    def estimate(self, protocol: str, **changes: Any) -> Estimate:
        """The map, with any of `v_information`'s arguments changed."""
        # Probe where the model ran, if that is here.
        device = torch.device(self.acts.attributes["device"])
        on_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        examples = self.examples
        usual: dict[str, Any] = {"x": self.values, "y": examples.y, "groups": examples.groups}
        usual |= {
            "numeric": examples.numeric,
            "test": examples.is_test,
            "fpr": self.point.fpr,
            "positive": self.point.positive,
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
        if not self.examples.numeric:
            result = self._with_classes(result, estimate)
        if not acts.shown:
            return result
        patterns = [pattern.float().numpy() for pattern in acts.attention]
        queries = acts.token_index[acts.shown].tolist()
        return with_attention(result, acts.shown, patterns, acts.shown_tokens, queries)

    def _with_predictions(self, result: xr.Dataset, estimate: Estimate) -> xr.Dataset:
        assert estimate.predicted is not None
        predicted, axes = estimate.predicted.numpy(), result.pointwise.dims
        if self.examples.numeric:
            return result.assign(predicted=((*axes, "target"), self._of_all(predicted, np.nan)))
        classes = [result.label.values[self.acts.labels.index(name)] for name in estimate.labels]
        numbers = self._of_all(predicted.astype(np.int16), -1)
        return result.assign(predicted=(axes, numbers)).assign_coords(classes=classes)

    def _with_classes(self, result: xr.Dataset, estimate: Estimate) -> xr.Dataset:
        labels, scored = self.examples.y, estimate.pointwise.view(len(self.values), -1)[:, 0]
        if self.examples.rare:
            result = with_attributes(result, max_bits=label_bits(labels))
            result = with_sentences(result, notes=self.examples.notes)
        tested = Counter(itertools.compress(labels, scored.isfinite().tolist()))
        return with_operating_point(result, self.point, labels, tested)

    def _of_all(self, values: np.ndarray, unscored: float) -> np.ndarray:
        """Values for every example, from those of the examples that a probe may use."""
        whole = np.full((len(self.acts.values), *values.shape[1:]), unscored, dtype=values.dtype)
        whole[self.examples.rows] = values
        return whole
