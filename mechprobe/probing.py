"""`probe`: capture and estimate, joined into a result."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr

from mechprobe.activations.capture import capture
from mechprobe.activations.memory import DEFAULT_MEMORY_GB, allocate
from mechprobe.activations.stored import Activations
from mechprobe.controls.baselines import bag_of_tokens, prompt_length
from mechprobe.controls.usage import Usage, measure_usage, rival_answers
from mechprobe.edits.edit import Edit, apply_edits, as_edits, unseen
from mechprobe.edits.erase import Erase
from mechprobe.errors import MechprobeError
from mechprobe.models.assemble import with_random_weights
from mechprobe.models.load import ModelSource, load_model
from mechprobe.models.model import Model
from mechprobe.probes.estimate import Estimate, v_information
from mechprobe.probes.splits import check_labels, shuffle_labels
from mechprobe.prompts.encode import encode
from mechprobe.results.schema import build_result, with_attention, with_controls, with_usage
from mechprobe.sites import PROTOCOLS, as_indices, choose
from mechprobe.tasks.task import Task


def probe(
    model: ModelSource | Activations,
    task: Task | None = None,
    *,
    protocol: str = "calibrated",
    sites: str | Iterable[str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    positions: str = "question",
    edits: Edit | Iterable[Edit] = (),
    template: str | None = None,
    controls: bool = False,
    usage: Erase | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Map how many bits of a task's label each site, layer and position holds.

    Args:
        model: What `load_model` returns or takes; or activations, with no task.
        task: One task.
        protocol: `calibrated`, `paper` or `paper-code`.
        sites: As in `capture`, like `layers`, `positions`, `edits`, `template`, `batch_size` and
            `memory_gb`.
        controls: Add shuffled labels, a bag of tokens, prompt length, the bits beyond that bag
            and, given a model, random weights.
        usage: Test whether the model uses the label, by erasing it at each of this `Erase`'s
            layers in turn. Without layers, at six.
        seed: Fixes the splits and the controls.
        progress: Show progress on standard error.
    """
    choose("protocol", protocol, PROTOCOLS)
    if isinstance(model, Activations):
        needs_model = (task, sites, layers, template, usage, edits or None)
        if positions != "question" or any(option is not None for option in needs_model):
            raise MechprobeError(
                "Activations are probed as they were captured. Give the task, sites, layers, "
                "positions, edits and template to capture; usage needs probe(model, task)."
            )
        return Probes(model, seed, memory_gb, progress).result(protocol, controls)
    if task is None:
        raise MechprobeError("probe needs a task: probe(model, task), or else probe(activations).")
    study = Study(
        load_model(model),
        task,
        sites=sites,
        layers=layers,
        positions=positions,
        edits=edits,
        template=template,
        controls=controls,
        usage=usage,
        seed=seed,
        batch_size=batch_size,
        memory_gb=memory_gb,
        progress=progress,
    )
    return study.result(protocol)


@dataclass
class Probes:
    """Estimates on one set of activations, from the examples that no erasure was fitted on."""

    acts: Activations
    seed: int
    memory_gb: float
    progress: bool

    def __post_init__(self) -> None:
        (self.seed,) = as_indices("seed", [self.seed])
        self.labels = self._held(self.acts.labels)
        self.groups = self.acts.groups and self._held(self.acts.groups)
        self.values = self.acts.values
        if len(self.labels) < len(self.values):
            shape = (len(self.labels), *self.values.shape[1:])
            self.values = allocate(shape, self.values.dtype, self.memory_gb)
            torch.index_select(
                self.acts.values, 0, torch.tensor(self.acts.held_out), out=self.values
            )

    def estimate(self, protocol: str, **changes: Any) -> Estimate:
        """The map, with any of `v_information`'s arguments changed."""
        # Probe where the model ran, if that is here.
        on_gpu = self.acts.attributes["device"].startswith("cuda") and torch.cuda.is_available()
        usual: dict[str, Any] = {"x": self.values, "y": self.labels, "groups": self.groups}
        usual |= {
            "seed": self.seed,
            "device": "cuda" if on_gpu else "cpu",
            "progress": self.progress,
        }
        return v_information(protocol=protocol, **usual | changes)

    def result(
        self, protocol: str, controls: bool, random: Callable[[str], Estimate] | None = None
    ) -> xr.Dataset:
        """The map under a protocol. `random` gives the control of random weights."""
        acts, estimate = self.acts, self.estimate(protocol)
        pointwise = np.full((len(acts.labels), *estimate.bits.shape), np.nan, dtype=np.float32)
        pointwise[acts.held_out] = estimate.pointwise.numpy()
        result = build_result(
            estimate.measures(),
            pointwise,
            sites=acts.sites,
            layers=acts.layers,
            positions=acts.positions,
            tokens=acts.tokens,
            roles=acts.roles,
            labels=acts.labels,
            groups=acts.groups,
            rows=acts.rows,
            excerpts=acts.excerpts,
            attributes=acts.attributes | {"protocol": protocol, "seed": self.seed, "command": ""},
        )
        patterns = [pattern.float().numpy() for pattern in acts.attention]
        result = with_attention(result, acts.shown, patterns, acts.shown_tokens)
        if not controls:
            return result
        shuffled = shuffle_labels(self.labels, self.groups, self.seed)
        maps = {"shuffled_labels": self.estimate(protocol, y=shuffled)}
        if random is not None:
            maps["random_weights"] = random(protocol)
        maps["beyond_tokens"] = self._beyond_tokens
        return with_controls(result, _measures(maps), _measures(self._baselines))

    # The paper's probe would hardly learn from counts, and a weak baseline flatters the model. So
    # these are calibrated under every protocol.
    @cached_property
    def _baselines(self) -> dict[str, Estimate]:
        ids = self._held(self.acts.input_ids)
        features = {"bag_of_tokens": bag_of_tokens(ids), "prompt_length": prompt_length(ids)}
        return {n: self.estimate("calibrated", x=x, progress=False) for n, x in features.items()}

    @cached_property
    def _beyond_tokens(self) -> Estimate:
        return self.estimate("calibrated", baseline=bag_of_tokens(self._held(self.acts.input_ids)))

    def _held(self, column: Sequence[Any]) -> list[Any]:
        return [column[example] for example in self.acts.held_out]


@dataclass
class Study:
    """One model on one task. What needs the model is done once, and serves every protocol."""

    model: Model
    task: Task
    _: KW_ONLY
    sites: str | Iterable[str] | None = None
    layers: int | str | Iterable[int] | None = None
    positions: str = "question"
    edits: Edit | Iterable[Edit] = ()
    template: str | None = None
    controls: bool = False
    usage: Erase | None = None
    seed: int = 0
    batch_size: int | None = None
    memory_gb: float = DEFAULT_MEMORY_GB
    progress: bool = False

    def __post_init__(self) -> None:
        """Refuse now what would otherwise fail after the forward pass."""
        self._edits = as_edits(self.edits, self.model.cfg)
        self._prompts = encode(self.task, self.model.tokenizer, self.model.cfg, self.template)
        as_indices("seed", [self.seed])
        try:
            check_labels(self.task.labels, self.task.groups)
        except MechprobeError as error:
            raise MechprobeError(f'Task "{self.task.name}": {error}') from None
        if self.usage is not None:
            if not isinstance(self.usage, Erase):
                raise MechprobeError(f"usage can't be {self.usage!r}. Give an Erase.")
            self.usage.check(self.model.cfg)
            self.usage.held_out(self.task)
            rival_answers(self.model, self._prompts)

    @cached_property
    def activations(self) -> Activations:
        """Captured on first use."""
        return self._capture(self.model, self.sites, self.layers)

    def result(self, protocol: str) -> xr.Dataset:
        """The map under a protocol, with the controls and usage that were asked for."""
        result = self._probes.result(protocol, self.controls, lambda p: self._random.estimate(p))
        if self._usage is None:
            return result
        return with_usage(result, **dataclasses.asdict(self._usage))

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self.activations, self.seed, self.memory_gb, self.progress)

    @cached_property
    def _random(self) -> Probes:
        untrained = with_random_weights(self.model, self.seed)
        acts = self._capture(untrained, self.activations.sites, self.activations.layers)
        return Probes(acts, self.seed, self.memory_gb, self.progress)

    @cached_property
    def _usage(self) -> Usage | None:
        if self.usage is None:
            return None
        edited = apply_edits(self.model, self._prompts, self._edits, self.batch_size, self.progress)
        erasures = [edit for edit in (*self._edits, self.usage) if isinstance(edit, Erase)]
        return measure_usage(edited, self.usage, unseen(self.task, erasures), self.seed)

    def _capture(self, model: Model, sites: Any, layers: Any) -> Activations:
        return capture(
            model,
            self.task,
            sites,
            layers,
            self.positions,
            self._edits,
            template=self.template,
            batch_size=self.batch_size,
            memory_gb=self.memory_gb,
            progress=self.progress,
        )


def _measures(estimates: Mapping[str, Estimate]) -> dict[str, dict[str, np.ndarray]]:
    return {name: estimate.measures() for name, estimate in estimates.items()}
