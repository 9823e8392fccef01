"""`transfer`: is the label held in the same way in other data?

An example's score is its bits under a frozen probe.
"""

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from mechprobe.analyses.analysis import Cost
from mechprobe.analyses.capture import activation_bytes, activations_of
from mechprobe.analyses.probing.detecting import Detecting, with_operating_point
from mechprobe.analyses.probing.examples import examples_of
from mechprobe.analyses.study import Edits, Scope, Setup, Study
from mechprobe.analyses.transfer.fit import check_as_captured, fit_on, given_task
from mechprobe.analyses.transfer.frozen import Probes
from mechprobe.analyses.transfer.matching import (
    Match,
    check_labels_known,
    check_width,
    match_test,
    other_model,
)
from mechprobe.analyses.transfer.scoring import conclude, constant_bits, score, stacked
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells, LayersLike, SitesLike
from mechprobe.locations.positions import LAST, PositionsLike
from mechprobe.locations.sites import by_cell, site_shape
from mechprobe.locations.spans import QUESTION
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.progress import stage
from mechprobe.results.activations import Activations
from mechprobe.results.measures import BITS, Measure
from mechprobe.results.schema import (
    build_result,
    label_bits,
    map_axes,
    with_attributes,
    with_measures,
    with_sentences,
)
from mechprobe.stats.operating_point import DEFAULT_FPR, OperatingPoint
from mechprobe.tasks.task import Task, check_is_task

# A result gets a note if a constant guess gains more bits than this on the probes' own.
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
    fpr: float | None = None,
    positive: str | None = None,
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
        fpr: As in `probe`, like `positive`. By default, the rate that the probes were fitted for.
        seed: Fixes the whole-map test.

    Returns:
        A result with `bits`, `low`, `high`, `p_value`, `accuracy`, `auroc` and `recall` for each
        cell, or `r2` for numbers. `fixed_recall` and `fixed_fpr` are at the threshold that training
        fixed. `outcome` is `transfers`, `miscalibrated`, `reverses` or `nothing`.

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
    point = OperatingPoint(
        probes.attributes.get("fpr", DEFAULT_FPR) if fpr is None else fpr, positive
    )
    point.positives(probes.labels)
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
        numeric, rare = probes.stacked.numeric, about.get("rare_labels", {})
        check_labels_known(about["task"], probes.labels, numeric, name, study.task, rare)
        acts = activations_of(study)
    result = _result(match_test(probes, acts, match_groups), point, seed)
    for warning in other_model(probes.attributes, acts.attributes):
        warnings.warn(warning, stacklevel=2)
    return result


@dataclass(frozen=True, kw_only=True)
class Transfer(Detecting):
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
        check_transfers(setup, self._tested(setup), self.point)

    def cost(self, setup: Setup) -> Cost:
        tested = self._tested(setup)
        own = Cost(memory=activation_bytes(tested), captured=sum(tested.prompts.lengths))
        return own._replace(disk=super().cost(tested).disk)

    def run(self, study: Study) -> xr.Dataset:
        acts, runtime = activations_of(study), study.runtime
        with stage("Probes to keep"):
            probes = study.once(
                ("probes", self.seed, self.fpr), lambda: fit_on(acts, self.seed, runtime, self.fpr)
            )
        with stage(f"Test on {self.test.name}"):
            return transfer(
                probes,
                study.model,
                self.test,
                edits=study.edits,
                drop_unmatched=self.drop_unmatched,
                match_groups=self.match_groups,
                positive=self.positive,
                seed=self.seed,
                **dataclasses.asdict(runtime),
            )

    def _tested(self, setup: Setup) -> Setup:
        """The test as `transfer` will set it up, to be checked and costed with no weights."""
        fitted = Cells(setup.sites, setup.layers, setup.positions)
        asked = Scope(drop_unmatched=self.drop_unmatched)
        scope = _scope_for(self.test, asked, fitted, setup.prompts.template)
        return Setup(setup.cfg, setup.tokenizer, self.test, setup.edits, scope)


def check_transfers(fitted: Setup, tested: Setup, point: OperatingPoint) -> None:
    """Refuse, with no weights, a task that can't be fitted, or a test that doesn't suit it."""
    examples = examples_of(fitted, training=True)
    examples.check(point)
    names, source, test = list(dict.fromkeys(examples.y)), fitted.task.name, tested.task
    check_labels_known(source, names, examples.numeric, test.name, test, examples.rare)
    _ = tested.located


def _result(match: Match, point: OperatingPoint, seed: int) -> xr.Dataset:
    """Score every shared cell, a site and layer at a time."""
    probes, acts, fitted, tested = match.probes, match.acts, match.fitted, match.tested
    parts = [
        score(
            match,
            (*own, fitted.positions),
            acts.by_cell[:, site, layer][:, tested.positions],
            point,
        )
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
        "notes": [*match.notes, *_shifted(match)],
        "warnings": list(dict.fromkeys(match.warnings)),
        "command": "",
    }
    if not numeric:
        own["max_bits"] = label_bits(match.scored_labels)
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
    return with_detection(result, [match], point)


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


def _shifted(match: Match) -> list[str]:
    """A note, if what is predicted is distributed otherwise than where the probes were fitted."""
    if (shift := float(constant_bits(match).nanmean())) <= _NOTABLE_SHIFT:
        return []
    what, ranking = (
        ("The targets are distributed otherwise", "rank correlation")
        if match.probes.stacked.numeric
        else ("The labels have other shares", "AUROC")
    )
    return [
        f"{what} here than where the probes were fitted. Bits are counted against the best "
        f"constant guess here, which costs the probes {shift:.2f} bits, so read the {ranking} too."
    ]


def with_detection(
    result: xr.Dataset, matches: Sequence[Match], point: OperatingPoint
) -> xr.Dataset:
    """Say what the recalls are, and whether a test or a fit had too few negatives for them."""
    probes = matches[0].probes
    if probes.stacked.numeric:
        return result
    tests = (Counter(match.scored_labels) for match in matches)
    result = with_operating_point(result, point, probes.labels, *tests)
    if "fixed_fpr" not in result:
        note = "These probes were saved with no thresholds. Fit them again to test those too."
        return with_sentences(result, notes=[note])
    fixed = dataclasses.replace(point, fpr=probes.attributes["fpr"])
    fits = (match.probes.attributes["label_counts"] for match in matches)
    negatives = min(fixed.negatives(probes.labels, counts) for counts in fits)
    where = "at the threshold that training fixed"
    measures = [
        Measure("fixed_recall", "", f"Recall {where}", maximum=1, percent=True),
        Measure("fixed_fpr", "", f"False positives {where}", percent=True, decimals=1),
    ]
    result = with_attributes(with_measures(result, measures), fitted_fpr=fixed.fpr)
    return with_sentences(result, notes=fixed.shortage(negatives, "in training to fix a threshold"))


def _taken(axis: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [axis[place] for place in places]
