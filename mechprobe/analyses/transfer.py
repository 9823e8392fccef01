"""`transfer`: is the label held in the same way in other data?

An example's score is its bits under a frozen probe.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.analyses.capture import activation_bytes, activations_of
from mechprobe.analyses.fit import KEPT_PROTOCOLS, check_as_captured, check_fits, fit_on, study_of
from mechprobe.analyses.fitted import Probes
from mechprobe.analyses.study import Edits, Scope, Setup, Study
from mechprobe.analyses.transfer_cells import (
    check_labels_known,
    check_width,
    differences,
    other_model,
    overlap_at,
    shared_cells,
)
from mechprobe.analyses.transfer_overlap import LEFT_OUT
from mechprobe.analyses.transfer_scores import Scores, Truth, conclude, score, truth_of
from mechprobe.arguments import choose
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import LAST, PositionsLike
from mechprobe.locations.spans import QUESTION
from mechprobe.models.loading.load import ModelSource
from mechprobe.progress import stage
from mechprobe.results.activations import Activations
from mechprobe.results.schema import build_result
from mechprobe.tasks.task import Task, check_is_task

# Past this many bits from the labels' shares alone, a result says so.
_NOTABLE_SHIFT = 0.02


def transfer(
    probes: Probes,
    model: ModelSource | Activations,
    task: Task | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    positions: PositionsLike = None,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    match_groups: bool = True,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Test frozen probes on other examples.

    An example that the probes were fitted on, or that shares a group with one, is scored out of
    fold: by a probe that was fitted without that group.

    Args:
        probes: What `fit_probes` or `load_probes` returns.
        model: What `load_model` returns or takes; or activations, with no task. Another model than
            the probes' own gives a warning.
        task: One task, whose labels or targets have the same names as the probes'.
        sites: Like `layers`, `positions` and `template`, the probes' own by default. The other
            options are as in `capture`.
        match_groups: Take groups of one name in both tasks for one group. Turn it off where they
            are only namesakes, such as ids that each file counts from 0.
        seed: Fixes the whole-map test.

    Returns:
        A result with `bits`, `low`, `high`, `p_value`, `accuracy` and `auroc` for each cell, or
        `r2` for numbers. `outcome` is `transfers`, `miscalibrated`, `reverses` or `nothing`.

    Raises:
        MechprobeError: The task has a label that the probes don't know, or the widths differ.

    Example:
        probes = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last")
        mp.transfer(probes, model, mp.tasks.with_irrelevant(task, 1)).outcome
    """
    if not isinstance(probes, Probes):
        raise MechprobeError(
            f"transfer takes probes first, not a {type(probes).__name__}. "
            "Give what fit_probes or load_probes returns."
        )
    cells, runtime = Cells(sites, layers, positions), Runtime(batch_size, memory_gb, progress)
    scope = Scope(cells=cells, template=template, drop_unmatched=drop_unmatched)
    if isinstance(model, Activations):
        check_as_captured(task, edits, scope)
        acts = model
    else:
        about = probes.attributes
        own = Cells(probes.sites, probes.layers, about["positions"] or None)
        scope = _scope_for(task, scope, own, about["template"])
        study = study_of("transfer", model, task, edits, scope, runtime)
        cfg, name = study.cfg, study.task.name
        check_width(
            probes, study.model.name, (cfg.n_heads, cfg.d_head) if study.heads else (cfg.d_model,)
        )
        check_labels_known(about["task"], probes.labels, probes.stacked.numeric, name, study.task)
        acts = activations_of(study)
    result = transfer_to(probes, acts, seed, match_groups)
    for warning in other_model(probes, acts):
        warnings.warn(warning, stacklevel=2)
    return result


@dataclass(frozen=True, kw_only=True)
class Transfer(Analysis):
    """Fit probes on a study's task, and score them on the task `test`, under the same edits."""

    test: Task
    protocol: str = "calibrated"

    reads_activations: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_is_task(self.test)
        choose("The protocol of a transfer", self.protocol, KEPT_PROTOCOLS)

    @property
    def name(self) -> str:
        older = "" if self.protocol == "calibrated" else f" ({self.protocol})"
        return f"transfer to {self.test.name}{older}"

    def check(self, setup: Setup) -> None:
        super().check(setup)
        check_fits(setup)
        task, tested = setup.task, self._setup(setup)
        names = list(task.targets or dict.fromkeys(task.labels))
        check_labels_known(task.name, names, bool(task.targets), self.test.name, tested.task)
        _ = tested.located

    def cost(self, setup: Setup) -> Cost:
        tested = self._setup(setup)
        own = Cost(memory=activation_bytes(tested), captured=sum(tested.prompts.lengths))
        return own._replace(disk=super().cost(tested).disk)

    def run(self, study: Study) -> xr.Dataset:
        acts = activations_of(study)
        with stage("Probes to keep"):
            probes = study.once(
                ("probes", self.protocol, self.seed),
                lambda: fit_on(acts, self.seed, study.runtime, self.protocol),
            )
        tested = Study(study.model, self.test, study.edits, self._scope(study), study.runtime)
        with stage(f"Test on {self.test.name}"):
            return transfer_to(probes, activations_of(tested), self.seed)

    def _scope(self, setup: Setup) -> Scope:
        own = Cells(setup.sites, setup.layers, setup.positions)
        scope = Scope(drop_unmatched=self.drop_unmatched)
        return _scope_for(self.test, scope, own, setup.prompts.template)

    def _setup(self, setup: Setup) -> Setup:
        return Setup(setup.cfg, setup.tokenizer, self.test, setup.edits, self._scope(setup))


def transfer_to(
    probes: Probes, acts: Activations, seed: int, match_groups: bool = True
) -> xr.Dataset:
    """The result of probes on activations that are at hand."""
    check_suits(probes, acts)
    cells = shared_cells(probes, acts)
    overlap, truth = overlap_at(probes, acts, cells, match_groups), truth_of(probes, acts)
    (sites, layers, at), (own_sites, own_layers, own_at) = cells.tested, cells.fitted
    parts = [
        score(probes, (own_s, own_n, own_at), acts.values[:, s, n][:, at], truth, overlap.folds)
        for (s, own_s), (n, own_n) in itertools.product(
            zip(sites, own_sites, strict=True), zip(layers, own_layers, strict=True)
        )
    ]
    scores = {name: v.unflatten(1, (len(sites), -1)) for name, v in stacked(parts).items()}
    about, numeric = probes.attributes, probes.stacked.numeric
    positions = _taken(acts.positions, at)
    last = acts.attributes["last_position"]
    own: dict[str, Any] = {
        "analysis": "transfer",
        "protocol": about["protocol"],
        "estimator": about["estimator"],
        "seed": seed,
        "last_position": last if last in positions else -1,
        "fitted_on": about["task"],
        "fitted_model": about["model"],
        "fitted_digest": about["task_digest"],
        "notes": [*overlap.notes, *differences(probes, acts, cells)],
        "warnings": warnings_of(probes, acts),
        "command": "",
    }
    if not numeric:
        own["max_bits"], shifted = _against_constant(probes, truth[overlap.folds != LEFT_OUT])
        own["notes"] += shifted
    result = build_result(
        conclude(scores, acts.groups, seed, overlap.out_of_fold),
        scores["bits"].numpy(),
        sites=_taken(acts.sites, sites),
        layers=_taken(acts.layers, layers),
        positions=positions,
        heads=acts.heads,
        tokens=_taken(acts.tokens, at),
        roles=_taken(acts.roles, at),
        labels=acts.labels,
        targets={name: acts.targets[name] for name in probes.labels} if numeric else None,
        groups=acts.groups,
        rows=acts.rows,
        excerpts=acts.excerpts,
        attributes=acts.attributes | own,
    ).assign_coords(out_of_fold=("example", overlap.folds >= 0))
    if numeric:
        result["predicted"] = (("example", *result.r2.dims), scores["predicted"].numpy())
    return result


def check_suits(probes: Probes, acts: Activations) -> None:
    """Refuse activations that these probes can't score."""
    source, about = probes.attributes["task"], acts.attributes
    check_width(probes, about["model"], acts.values.shape[4:])
    check_labels_known(source, probes.labels, probes.stacked.numeric, about["task"], acts)


def warnings_of(probes: Probes, acts: Activations) -> list[str]:
    """Those of both sides, and of taking probes to another model."""
    both = (*other_model(probes, acts), *acts.attributes["warnings"])
    return list(dict.fromkeys([*both, *probes.attributes["warnings"]]))


def stacked(parts: Sequence[Scores]) -> Scores:
    """Several cells' scores, along a new first axis of cells."""
    return {name: torch.stack([part[name] for part in parts], 1) for name in parts[0]}


def _scope_for(task: Task | None, asked: Scope, fitted: Cells, template: str) -> Scope:
    """What was asked for, and otherwise what the probes were fitted with."""
    positions = asked.cells.positions or fitted.positions
    whole_prompts = task is not None and bool(task.prompts)
    if positions == QUESTION and whole_prompts:
        positions = LAST
    cells = Cells(asked.cells.sites or fitted.sites, asked.cells.layers or fitted.layers, positions)
    inherited = None if whole_prompts else template or None
    return dataclasses.replace(asked, cells=cells, template=asked.template or inherited)


def _against_constant(probes: Probes, truth: Truth) -> tuple[float, list[str]]:
    """The most bits possible, and a note if the labels' shares account for some of them."""
    shares, fitted = truth.mean(0), probes.stacked.constant.flatten(0, -2)[0].double()
    possible = float(-(shares * fitted.log2()).sum())
    shift = possible - float(torch.special.entr(shares).sum()) / np.log(2)
    note = (
        "The labels have other shares here than where the probes were fitted, and bits are counted "
        f"against those. A constant guess could get {shift:.2f} bits, so read the AUROC too."
    )
    return possible, [note] * bool(shift > _NOTABLE_SHIFT)


def _taken(axis: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [axis[place] for place in places]
