"""`transfer`: is the label held in the same way in other data?

An example's score is its bits under a frozen probe.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.analyses.capture import activation_bytes, activations_of
from mechprobe.analyses.study import Edits, Scope, Setup, Study
from mechprobe.analyses.transfer.fit import check_as_captured, check_fits, fit_on, given_task
from mechprobe.analyses.transfer.frozen import Probes
from mechprobe.analyses.transfer.matching import (
    LEFT_OUT,
    Match,
    check_labels_known,
    check_width,
    match_test,
    other_model,
)
from mechprobe.analyses.transfer.scoring import conclude, score, stacked, truth_of
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells, LayersLike, SitesLike
from mechprobe.locations.positions import LAST, PositionsLike
from mechprobe.locations.sites import by_cell, site_shape
from mechprobe.locations.spans import QUESTION
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.progress import stage
from mechprobe.results.activations import Activations
from mechprobe.results.measures import BITS
from mechprobe.results.schema import build_result, map_axes
from mechprobe.tasks.task import Task, check_is_task

# A result gets a note if the labels' shares alone are worth more bits than this.
_NOTABLE_SHIFT = 0.02


def transfer(
    probes: Probes,
    model: ModelSource | Activations,
    task: Task | None = None,
    sites: SitesLike = None,
    layers: LayersLike = None,
    positions: PositionsLike = None,
    *,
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
    runtime = Runtime(batch_size, memory_gb, progress)
    scope = Scope(sites, layers, positions, template=template, drop_unmatched=drop_unmatched)
    if isinstance(model, Activations):
        check_as_captured(task, edits, scope)
        acts = model
    else:
        about = probes.attributes
        own = Cells(probes.sites, probes.layers, about["positions"] or None)
        scope = _scope_for(task, scope, own, about["template"])
        task = given_task("transfer", task)
        study = Study(load_model(model), task, edits, scope, runtime)
        cfg, name = study.cfg, study.task.name
        blank = by_cell(study.sites[0], np.empty(site_shape(study.sites[0], cfg)))
        check_width(probes, study.model.name, blank.shape)
        check_labels_known(about["task"], probes.labels, probes.stacked.numeric, name, study.task)
        acts = activations_of(study)
    result = _result(match_test(probes, acts, match_groups), seed)
    for warning in other_model(probes, acts):
        warnings.warn(warning, stacklevel=2)
    return result


@dataclass(frozen=True, kw_only=True)
class Transfer(Analysis):
    """`fit_probes` on a study's task, and then `transfer` to `test`, under the same edits."""

    test: Task = None  # type: ignore[assignment]  # Required, but refused with a remedy.
    match_groups: bool = True

    reads_activations: ClassVar[bool] = True
    fits_probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test is None:
            raise MechprobeError(
                "A transfer needs a second task, to test the probes on. Give one as test= (--test)."
            )
        check_is_task(self.test)

    @property
    def name(self) -> str:
        return f"transfer to {self.test.name}"

    def check(self, setup: Setup) -> None:
        super().check(setup)
        check_transfers(setup, self._tested(setup))

    def cost(self, setup: Setup) -> Cost:
        tested = self._tested(setup)
        own = Cost(memory=activation_bytes(tested), captured=sum(tested.prompts.lengths))
        return own._replace(disk=super().cost(tested).disk)

    def run(self, study: Study) -> xr.Dataset:
        acts, runtime = activations_of(study), study.runtime
        with stage("Probes to keep"):
            probes = study.once(("probes", self.seed), lambda: fit_on(acts, self.seed, runtime))
        with stage(f"Test on {self.test.name}"):
            return transfer(
                probes,
                study.model,
                self.test,
                edits=study.edits,
                drop_unmatched=self.drop_unmatched,
                match_groups=self.match_groups,
                seed=self.seed,
                **dataclasses.asdict(runtime),
            )

    def _tested(self, setup: Setup) -> Setup:
        """The test as `transfer` will set it up, to be checked and costed with no weights."""
        fitted = Cells(setup.sites, setup.layers, setup.positions)
        asked = Scope(drop_unmatched=self.drop_unmatched)
        scope = _scope_for(self.test, asked, fitted, setup.prompts.template)
        return Setup(setup.cfg, setup.tokenizer, self.test, setup.edits, scope)


def check_transfers(fitted: Setup, tested: Setup) -> None:
    """Refuse, with no weights, a task that can't be fitted, or a test that doesn't suit it."""
    check_fits(fitted)
    names, source = list(fitted.targets or dict.fromkeys(fitted.task.labels)), fitted.task.name
    check_labels_known(source, names, bool(fitted.targets), tested.task.name, tested.task)
    _ = tested.located


def _result(match: Match, seed: int) -> xr.Dataset:
    """Score every shared cell, a site and layer at a time."""
    probes, acts, fitted, tested = match.probes, match.acts, match.fitted, match.tested
    parts = [
        score(match, (*own, fitted.positions), acts.by_cell[:, site, layer][:, tested.positions])
        for own, (site, layer) in zip(
            itertools.product(fitted.sites, fitted.layers),
            itertools.product(tested.sites, tested.layers),
            strict=True,
        )
    ]
    scores = {name: v.unflatten(1, (len(tested.sites), -1)) for name, v in stacked(parts).items()}
    about, numeric = probes.attributes, probes.stacked.numeric
    positions, last = _taken(acts.positions, tested.positions), acts.attributes["last_position"]
    own: dict[str, Any] = {
        "analysis": "transfer",
        "protocol": about["protocol"],
        "estimator": about["estimator"],
        "seed": seed,
        "last_position": last if last in positions else -1,
        "fitted_on": about["task"],
        "fitted_model": about["model"],
        "fitted_digest": about["task_digest"],
        "notes": match.notes,
        "warnings": list(dict.fromkeys(match.warnings)),
        "command": "",
    }
    if not numeric:
        own["max_bits"], shifted = _against_constant(match)
        own["notes"] = [*match.notes, *shifted]
    axes = map_axes(
        _taken(acts.sites, tested.sites),
        _taken(acts.layers, tested.layers),
        positions,
        _taken(acts.tokens, tested.positions),
        _taken(acts.roles, tested.positions),
        *acts.by_cell.shape[4:-1],
    )
    result = build_result(
        BITS,
        conclude(scores, acts.groups, seed, match.out_of_fold),
        scores["bits"].numpy(),
        acts.examples,
        axes,
        acts.attributes | own,
        targets={name: acts.targets[name] for name in probes.labels} if numeric else None,
    ).assign_coords(out_of_fold=("example", match.folds >= 0))
    if numeric:
        result["predicted"] = (("example", *result.r2.dims), scores["predicted"].numpy())
    return result


def _scope_for(task: Task | None, asked: Scope, fitted: Cells, template: str) -> Scope:
    """What was asked for, and otherwise what the probes were fitted with."""
    positions = asked.positions or fitted.positions
    whole_prompts = task is not None and bool(task.prompts)
    if positions == QUESTION and whole_prompts:
        positions = LAST
    inherited = None if whole_prompts else template or None
    return Scope(
        asked.sites or fitted.sites,
        asked.layers or fitted.layers,
        positions,
        template=asked.template or inherited,
        drop_unmatched=asked.drop_unmatched,
    )


def _against_constant(match: Match) -> tuple[float, list[str]]:
    """The most bits possible, and a note if the labels' shares account for some of them."""
    shares = truth_of(match)[match.folds != LEFT_OUT].mean(0)
    fitted = match.probes.stacked.constant.flatten(0, -2)[0].double()
    possible = float(-(shares * fitted.log2()).sum())
    shift = possible - float(torch.special.entr(shares).sum()) / np.log(2)
    note = (
        "The labels have other shares here than where the probes were fitted, and bits are counted "
        f"against those. A constant guess could get {shift:.2f} bits, so read the AUROC too."
    )
    return possible, [note] if shift > _NOTABLE_SHIFT else []


def _taken(axis: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [axis[place] for place in places]
