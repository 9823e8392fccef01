"""`fit_probes`: fit the map's probes, and keep them."""

import dataclasses
from collections import Counter
from typing import Any

from mechprobe.analyses.capture import activations_of
from mechprobe.analyses.probing.examples import examples_of
from mechprobe.analyses.study import Edits, Scope, Study
from mechprobe.analyses.transfer.frozen import Probes, Training
from mechprobe.analyses.transfer.matching import digests_of, fingerprints_of
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import LayersLike, SitesLike
from mechprobe.locations.positions import PositionsLike
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.probes.linear import fit_linear_probes
from mechprobe.probes.protocols import check_protocol, estimator_name
from mechprobe.results.activations import Activations
from mechprobe.results.schema import versions
from mechprobe.stats.operating_point import DEFAULT_FPR, OperatingPoint
from mechprobe.tasks.task import Task

# The only protocol whose probes can be frozen.
PROTOCOL = "calibrated"


def fit_probes(
    model: ModelSource | Activations,
    task: Task | None = None,
    sites: SitesLike = None,
    layers: LayersLike = None,
    positions: PositionsLike = None,
    *,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    protocol: str = "calibrated",
    fpr: float = DEFAULT_FPR,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> Probes:
    """Fit a probe for each cell, with the estimator of `probe`'s map, and freeze it.

    Each learns from every example, or from the training rows where the task has its own split.

    Args:
        model: What `load_model` returns or takes; or activations, with no task.
        task: One task, with labels or numeric targets.
        protocol: Only `calibrated` probes can be kept.
        fpr: The share of false positives that each probe's `threshold` is set for. The other
            options are as in `probe`.

    Returns:
        The probes. `at` gives one, `save` writes them, and `transfer` tests them on other data.

    Raises:
        MechprobeError: The task has too few examples, or a prompt lacks a position.

    Example:
        mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last").at().weight
    """
    runtime = Runtime(batch_size, memory_gb, progress)
    scope = Scope(sites, layers, positions, template=template, drop_unmatched=drop_unmatched)
    check_protocol(protocol)
    fpr = OperatingPoint(fpr).fpr
    if protocol != PROTOCOL:
        raise MechprobeError(f'Probes of "{protocol}" can\'t be kept. Use protocol="{PROTOCOL}".')
    if isinstance(model, Activations):
        check_as_captured(task, edits, scope)
        return fit_on(model, seed, runtime, fpr)
    task = given_task("fit_probes", task)
    study = Study(load_model(model), task, edits, scope, runtime)
    examples_of(study, training=True)
    return fit_on(activations_of(study), seed, runtime, fpr)


def fit_on(acts: Activations, seed: int, runtime: Runtime, fpr: float) -> Probes:
    """Fit on the examples that are neither test rows nor ones that an erasure was fitted on."""
    examples = examples_of(acts, training=True)
    rows, y, groups = examples.rows, examples.y, examples.groups
    values = acts.by_cell if len(rows) == len(acts.values) else acts.by_cell[rows]
    fitted = fit_linear_probes(
        values,
        y,
        groups,
        seed,
        numeric=examples.numeric,
        by_fold=True,
        fpr=fpr,
        progress=runtime.progress,
    )
    digests = digests_of(acts)
    training = Training(
        tuple(dataclasses.replace(probe, means=None) for probe in fitted.by_fold),
        fitted.folds.tolist(),
        groups,
        [digests[i] for i in rows],
        fingerprints_of(values),
    )
    own: dict[str, Any] = {
        "protocol": PROTOCOL,
        "estimator": estimator_name(PROTOCOL),
        "seed": int(seed),
        "versions": versions(),
    }
    if not examples.numeric:
        own |= {"fpr": fpr, "label_counts": dict(Counter(y)), "rare_labels": examples.rare}
    axes = (acts.sites, acts.layers, acts.positions, acts.tokens, acts.roles)
    return Probes(fitted.probe, *axes, acts.attributes | own, training)


def given_task(caller: str, task: Task | None) -> Task:
    """The task, for a function that takes a model and a task, or else activations."""
    if task is None:
        raise MechprobeError(f"{caller} needs a task after the model, or activations in its place.")
    return task


def check_as_captured(task: object, edits: Edits, scope: Scope) -> None:
    """Refuse the options that only a capture could follow."""
    if task is not None or edits or scope != Scope():
        raise MechprobeError(
            "Activations are used as they were captured. Give the task, sites, layers, positions, "
            "edits and template to capture."
        )
