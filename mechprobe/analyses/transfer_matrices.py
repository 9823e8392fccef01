"""Transfer between every pair of tasks at one cell, or of layers in one task."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mechprobe.analyses.capture import activations_of
from mechprobe.analyses.fit import check_as_captured, check_fits, fit_on, study_of
from mechprobe.analyses.fitted import Probes, find_cell
from mechprobe.analyses.study import Edits, Scope
from mechprobe.analyses.transfer import check_suits, stacked, warnings_of
from mechprobe.analyses.transfer_cells import Shared, other_model, overlap_at, shared_cells
from mechprobe.analyses.transfer_scores import conclude, score, truth_of
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import LAST
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.results.activations import Activations
from mechprobe.results.cells import position_title
from mechprobe.results.schema import versions, with_attributes
from mechprobe.tasks.task import Task

_USUAL_SITE = "resid_post"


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
        `transfer`'s measures and `outcome`, by the `fitted` and the `tested` task. The diagonal is
        scored out of fold, and p-values hold over the whole matrix.

    Raises:
        MechprobeError: The tasks' labels or widths differ, or one has too few examples.

    Example:
        mp.transfer_by_task(model, [task, mp.tasks.with_irrelevant(task, 1)], layer=12).auroc
    """
    runtime = Runtime(batch_size, progress=progress)
    scope = Scope(template=template, drop_unmatched=drop_unmatched)
    given = model if tasks is None else tasks
    kind = Activations if tasks is None else Task
    if not (
        isinstance(given, Sequence) and len(given) > 1 and all(isinstance(g, kind) for g in given)
    ):
        raise MechprobeError(
            "transfer_by_task compares two or more tasks. Give a model and a list of tasks, or a "
            "list of activations alone."
        )
    listed: list[Any] = list(given)
    names = [each.attributes["task"] if tasks is None else each.name for each in listed]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise MechprobeError(f'Several tasks are named "{repeated[0]}". Give each its own name.')
    if tasks is None:
        check_as_captured(None, edits, scope)
        sets = [_narrowed(acts, site, position, [layer]) for acts in listed]
    elif layer is None:
        raise MechprobeError("transfer_by_task looks at one cell. Name its layer, as in layer=12.")
    else:
        scope = dataclasses.replace(scope, cells=Cells(site or _USUAL_SITE, layer, position))
        loaded = load_model(model)  # type: ignore[arg-type]
        studies = [study_of("transfer_by_task", loaded, t, edits, scope, runtime) for t in tasks]
        for study in studies:
            check_fits(study)
        sets = [_narrowed(activations_of(study), None, None, [None]) for study in studies]
    if len({tuple(acts.targets) for acts in sets}) > 1:
        raise MechprobeError(
            "The tasks' targets differ. Read each with the same ones, in one order."
        )
    fitted = [fit_on(acts, seed, runtime) for acts in sets]
    columns, notes, doubts = [], [], []
    for acts in sets:
        parts, shares = [], []
        for probes in fitted:
            check_suits(probes, acts)
            overlap = overlap_at(probes, acts, shared_cells(probes, acts), match_groups)
            x, truth = acts.values[:, 0, 0, 0], truth_of(probes, acts)
            parts.append(score(probes, (0, 0, 0), x, truth, overlap.folds))
            shares.append(overlap.out_of_fold)
            notes += [f'In "{acts.attributes["task"]}": {note}' for note in overlap.notes]
            doubts += warnings_of(probes, acts)
        measures = conclude(stacked(parts), acts.groups, seed, max(shares), maps=len(sets))
        columns.append(measures | {"out_of_fold": np.array(shares)})
    for warning in dict.fromkeys(w for acts in sets for w in other_model(fitted[0], acts)):
        warnings.warn(warning, stacklevel=2)
    measures = {name: np.stack([column[name] for column in columns], 1) for name in columns[0]}
    return _matrix(measures, "task", names, fitted[0], notes, doubts)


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
            are as in `fit_probes`.

    Returns:
        `transfer`'s measures and `outcome`, by the `fitted` and the `tested` layer. Examples are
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
    else:
        scope = dataclasses.replace(scope, cells=Cells(site or _USUAL_SITE, layers, position))
        study = study_of("transfer_by_layer", model, task, edits, scope, runtime)
        check_fits(study)
        acts = _narrowed(activations_of(study), None, None, study.layers)
    probes, every = fit_on(acts, seed, runtime), ([0], list(range(len(acts.layers))), [0])
    overlap, truth = overlap_at(probes, acts, Shared(every, every), True), truth_of(probes, acts)
    x = acts.values[:, 0, :, 0]
    rows = [score(probes, (0, [n] * x.shape[1], 0), x, truth, overlap.folds) for n in every[1]]
    measures = conclude(stacked(rows), acts.groups, seed, overlap.out_of_fold)
    return _matrix(
        measures, "layer", acts.layers, probes, overlap.notes, acts.attributes["warnings"]
    )


def _narrowed(
    acts: Activations, site: str | None, position: int | str | None, layers: Sequence[int | None]
) -> Activations:
    """The activations at one site and position."""
    if acts.heads is not None:
        raise MechprobeError("A matrix has no axis for heads. Choose another site than head_out.")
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


def _matrix(
    measures: dict[str, np.ndarray],
    axis: str,
    names: Sequence[Any],
    probes: Probes,
    notes: Sequence[str],
    doubts: Sequence[str],
) -> xr.Dataset:
    dims = ("fitted", "tested", "target")
    coords: dict[str, Any] = {"fitted": list(names), "tested": list(names)}
    if probes.stacked.numeric:
        coords["target"] = list(probes.labels)
    about = probes.attributes
    where = [
        probes.sites[0],
        *[f"layer {probes.layers[0]}"] * (axis == "task"),
        position_title(probes.tokens[0], probes.roles[0], probes.positions[0]),
    ]
    return with_attributes(
        xr.Dataset({name: (dims[: v.ndim], v) for name, v in measures.items()}, coords),
        **{
            name: about[name]
            for name in ("model", "model_revision", "dtype", "edits", "protocol", "estimator")
        },
        **({"task": about["task"]} if axis == "layer" else {}),
        analysis=f"transfer_by_{axis}",
        cell=", ".join(where),
        seed=about["seed"],
        notes=list(dict.fromkeys(notes)),
        warnings=list(dict.fromkeys(doubts)),
        versions=versions(),
    )
