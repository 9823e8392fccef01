"""Transfer between every pair of tasks at one cell, or of layers in one task."""

import dataclasses
import hashlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import xarray as xr
from jaxtyping import Float

from mechprobe.analyses.analysis import Cost, result_bytes
from mechprobe.analyses.capture import activation_bytes, activations_of
from mechprobe.analyses.probing.detecting import Detecting
from mechprobe.analyses.probing.examples import examples_of
from mechprobe.analyses.study import Edits, Scope, Setup, Study
from mechprobe.analyses.transfer.fit import check_as_captured, fit_on, given_task
from mechprobe.analyses.transfer.frozen import LABEL_COUNTS, Probes, find_cell
from mechprobe.analyses.transfer.matching import match_test, other_model
from mechprobe.analyses.transfer.scoring import conclude, score, stacked
from mechprobe.analyses.transfer.transfer import check_transfers, with_detection
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import LAST
from mechprobe.models.loading.load import ModelSource
from mechprobe.results.activations import Activations
from mechprobe.results.cells import position_title
from mechprobe.results.measures import BITS, Measure
from mechprobe.results.schema import Axis, build_result
from mechprobe.stats.operating_point import DEFAULT_FPR, OperatingPoint
from mechprobe.tasks.task import Task

_USUAL_SITE = "resid_post"
_ONE_CELL = "A matrix is of one site and one position, and has no axis for heads or neurons."


def transfer_by_task(
    model: ModelSource | Sequence[Activations],
    tasks: Sequence[Task] | None = None,
    *,
    site: str | None = None,
    layer: int | None = None,
    position: int | str = LAST,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    match_groups: bool = True,
    fpr: float = DEFAULT_FPR,
    positive: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Fit a probe on each task at one cell, and test it on every task.

    Args:
        model: What `load_model` returns or takes; or a list of activations, with no tasks.
        tasks: Two or more, with different names and the same labels.
        site: With `layer` and `position`, the cell. The default is `resid_post`, or the only site
            of the activations. The other options are as in `transfer`.

    Returns:
        A result with `transfer`'s measures, by the `fitted` and the `tested` task. The diagonal is
        scored out of fold, and p-values hold over the whole matrix.

    Raises:
        MechprobeError: The tasks' labels or widths differ, or one has too few examples.

    Example:
        mp.transfer_by_task(model, [task, mp.tasks.with_irrelevant(task, 1)], layer=12).auroc
    """
    runtime = Runtime(batch_size, progress=progress)
    scope = Scope(template=template, drop_unmatched=drop_unmatched)
    given: Any = model if tasks is None else tasks
    kind = Activations if tasks is None else Task
    if not (
        isinstance(given, Sequence) and len(given) > 1 and all(isinstance(g, kind) for g in given)
    ):
        raise MechprobeError(
            "transfer_by_task compares two or more tasks. Give a model and a list of tasks, or a "
            "list of activations alone."
        )
    if tasks is None:
        check_as_captured(None, edits, scope)
        _check_names([acts.attributes["task"] for acts in given])
        sets = [_narrowed(acts, site, position, [layer]) for acts in given]
        return _by_task(sets, match_groups, OperatingPoint(fpr, positive), seed, runtime)
    analysis = TransferByTask(
        site,
        layer,
        position,
        template=template,
        drop_unmatched=drop_unmatched,
        others=tasks[1:],
        match_groups=match_groups,
        fpr=fpr,
        positive=positive,
        seed=seed,
    )
    return analysis(cast(ModelSource, model), tasks[0], edits, batch_size, progress=progress)


def transfer_by_layer(
    model: ModelSource | Activations,
    task: Task | None = None,
    *,
    site: str | None = None,
    layers: int | str | Iterable[int] | None = None,
    position: int | str = LAST,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    fpr: float = DEFAULT_FPR,
    positive: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Fit a probe at each layer of one site and position, and test it at every layer.

    The stream grows from layer to layer, which miscalibrates a probe but leaves its ranking alone.
    So `auroc` says best whether two layers hold the label along one direction.

    Args:
        model: What `load_model` returns or takes; or activations, with no task.
        site: The default is `resid_post`, or the only site of the activations. The other options
            are as in `transfer`.

    Returns:
        A result with `transfer`'s measures, by the `fitted` and the `tested` layer. Examples are
        scored out of fold, and p-values hold over the whole matrix.

    Raises:
        MechprobeError: The task has too few examples of a label, or a prompt lacks the position.

    Example:
        mp.transfer_by_layer(model, task, layers=[4, 8, 12]).auroc
    """
    runtime = Runtime(batch_size, progress=progress)
    scope = Scope(template=template, drop_unmatched=drop_unmatched)
    if isinstance(model, Activations):
        check_as_captured(task, edits, scope)
        acts = _narrowed(model, site, position, Cells(layers=layers).layers or model.layers)
        return _by_layer(acts, OperatingPoint(fpr, positive), seed, runtime)
    analysis = TransferByLayer(
        site,
        layers,
        position,
        template=template,
        drop_unmatched=drop_unmatched,
        fpr=fpr,
        positive=positive,
        seed=seed,
    )
    return analysis(
        model, given_task("transfer_by_layer", task), edits, batch_size, progress=progress
    )


@dataclass(frozen=True, kw_only=True)
class _Matrix(Detecting):
    """An analysis of one site and position: by default `resid_post`, at the last token."""

    reads_activations: ClassVar[bool] = True
    fits_probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(sites=self.sites or (_USUAL_SITE,), positions=self.positions or LAST)

    def check(self, setup: Setup) -> None:
        sites, _, positions, *parts = setup.map_shape
        if sites > 1 or positions > 1 or parts:
            raise MechprobeError(f'{_ONE_CELL} Name one of each, such as resid_post and "last".')
        examples_of(setup, training=True).check(self.point)


@dataclass(frozen=True, kw_only=True)
class TransferByLayer(_Matrix):
    """`transfer_by_layer`, on a study's task."""

    @property
    def name(self) -> str:
        return "transfer by layer"

    def cost(self, setup: Setup) -> Cost:
        return Cost(disk=result_bytes(len(setup.layers) ** 2, len(setup.task)))

    def run(self, study: Study) -> xr.Dataset:
        return _by_layer(activations_of(study), self.point, self.seed, study.runtime)


@dataclass(frozen=True, kw_only=True)
class TransferByTask(_Matrix):
    """`transfer_by_task`, on a study's task and the `others`, under the same edits."""

    others: Sequence[Task] = ()
    match_groups: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        others = [self.others] if isinstance(self.others, Task) else self.others
        if not (others and all(isinstance(task, Task) for task in others)):
            raise MechprobeError("A matrix of tasks needs more tasks. Give a list as others=.")
        if len(self.layers or ()) != 1:
            raise MechprobeError(
                "transfer_by_task looks at one cell. Name its layer, as in layer=12, or for a "
                "sweep layers=12."
            )
        vars(self).update(others=tuple(others))

    @property
    def name(self) -> str:
        return "transfer by task"

    def check(self, setup: Setup) -> None:
        _check_names([task.name for task in (setup.task, *self.others)])
        super().check(setup)
        for other in self._setups(setup):
            super().check(other)
            check_transfers(setup, other, self.point)
            check_transfers(other, setup, self.point)

    def cost(self, setup: Setup) -> Cost:
        others = self._setups(setup)
        examples = sum(len(each.task) for each in (setup, *others))
        return Cost(
            memory=sum(map(activation_bytes, others)),
            disk=result_bytes((1 + len(others)) ** 2, examples),
            captured=sum(sum(other.prompts.lengths) for other in others),
        )

    def run(self, study: Study) -> xr.Dataset:
        others = [
            Study(study.model, task, study.edits, self, study.runtime) for task in self.others
        ]
        sets = [activations_of(each) for each in (study, *others)]
        return _by_task(sets, self.match_groups, self.point, self.seed, study.runtime)

    def _setups(self, setup: Setup) -> list[Setup]:
        return [Setup(setup.cfg, setup.tokenizer, task, setup.edits, self) for task in self.others]


def _by_layer(acts: Activations, point: OperatingPoint, seed: int, runtime: Runtime) -> xr.Dataset:
    match = match_test(fit_on(acts, seed, runtime, point.fpr), acts, match_groups=True)
    x, count = acts.values[:, 0, :, 0], len(acts.layers)
    scores = stacked([score(match, (0, [layer] * count, 0), x, point) for layer in range(count)])
    measures = conclude(scores, acts.groups, seed, match.out_of_fold)
    own = {"notes": match.notes, "warnings": match.warnings}
    result = _result(
        "layer", acts.layers, measures, scores["bits"].numpy(), match.probes, [acts], own
    )
    return with_detection(result, [match], point)


def _by_task(
    sets: Sequence[Activations],
    match_groups: bool,
    point: OperatingPoint,
    seed: int,
    runtime: Runtime,
) -> xr.Dataset:
    if len({tuple(acts.targets) for acts in sets}) > 1:
        raise MechprobeError(
            "The tasks' targets differ. Read each with the same ones, in one order."
        )
    names = [acts.attributes["task"] for acts in sets]
    fitted = [fit_on(acts, seed, runtime, point.fpr) for acts in sets]
    digests = "".join(acts.attributes["task_digest"] for acts in sets)
    own: dict[str, Any] = {
        "task": ", ".join(names),
        "task_digest": hashlib.sha256(digests.encode()).hexdigest(),
        "task_source": "",
        "question": "",
        "notes": [],
        "warnings": [],
    }
    columns, blocks, every = [], [], []
    for column, acts in enumerate(sets):
        matches = [match_test(probes, acts, match_groups) for probes in fitted]
        scores = stacked(
            [score(match, (0, 0, 0), acts.values[:, 0, 0, 0], point) for match in matches]
        )
        shares = np.array([match.out_of_fold for match in matches])
        measures = conclude(scores, acts.groups, seed, shares.max(), maps=len(sets))
        columns.append(measures | {"out_of_fold": shares})
        # An example is scored only in the column of its own task.
        blocks.append(np.full((len(acts.values), len(sets), len(sets)), np.nan, np.float32))
        blocks[-1][..., column] = scores["bits"].numpy()
        every += matches
        for match in matches:
            own["notes"] += [f'In "{names[column]}": {note}' for note in match.notes]
            own["warnings"] += match.warnings
    others = (w for acts in sets for w in other_model(fitted[0].attributes, acts.attributes))
    for warning in dict.fromkeys(others):
        warnings.warn(warning, stacklevel=3)
    measures = {name: np.stack([column[name] for column in columns], 1) for name in columns[0]}
    result = _result("task", names, measures, np.concatenate(blocks), fitted[0], sets, own)
    return with_detection(result, every, point)


def _result(
    noun: str,
    steps: Sequence[Any],
    measures: Mapping[str, np.ndarray],
    pointwise: Float[np.ndarray, "example fitted tested"],
    probes: Probes,
    sets: Sequence[Activations],
    own: Mapping[str, Any],
) -> xr.Dataset:
    """A matrix of layers or of tasks, whose examples are those of all `sets` in turn."""
    where = [
        probes.sites[0],
        position_title(probes.tokens[0], probes.roles[0], probes.positions[0]),
    ]
    if noun == "task":
        where.insert(1, f"layer {probes.layers[0]}")
    attributes = {n: v for n, v in probes.attributes.items() if n not in LABEL_COUNTS} | dict(own)
    attributes |= {name: list(dict.fromkeys(own[name])) for name in ("notes", "warnings")}
    attributes |= {"analysis": f"transfer_by_{noun}", "cell": ", ".join(where), "command": ""}
    examples = [acts.examples.more for acts in sets]
    columns = {name: [entry for own in examples for entry in own[name]] for name in examples[0]}
    return build_result(
        BITS,
        measures,
        pointwise,
        Axis("example", range(len(pointwise)), more=columns),
        [Axis(axis, steps, f"{axis.capitalize()} {noun}") for axis in ("fitted", "tested")],
        attributes,
        measures=[Measure("out_of_fold", "", "Scored out of fold", maximum=1, percent=True)],
        targets={
            name: [v for acts in sets for v in acts.targets[name]] for name in sets[0].targets
        },
    )


def _check_names(names: Sequence[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise MechprobeError(f'Several tasks are named "{repeated[0]}". Give each its own name.')


def _narrowed(
    acts: Activations, site: str | None, position: int | str | None, layers: Sequence[int | None]
) -> Activations:
    """The activations at one site and position."""
    if acts.by_cell.ndim > 5:
        raise MechprobeError(f"{_ONE_CELL} Capture another site than {acts.sites[0]}.")
    site = site or (_USUAL_SITE if _USUAL_SITE in acts.sites else None)
    only = position == LAST and len(acts.positions) == 1
    cells = [find_cell(acts, site, layer, None if only else position) for layer in layers]
    (s, _, p), places = cells[0], [cell[1] for cell in cells]
    return dataclasses.replace(
        acts,
        values=acts.values[:, s : s + 1, places, p : p + 1],
        sites=[acts.sites[s]],
        layers=[acts.layers[place] for place in places],
        positions=[acts.positions[p]],
        tokens=[acts.tokens[p]],
        roles=[acts.roles[p]],
    )
