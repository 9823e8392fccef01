"""`sweep`: every task on every model, under every set of edits, for any analysis."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from mechprobe.analyses import ANALYSES
from mechprobe.analyses.analysis import Analysis
from mechprobe.arguments import choose, several
from mechprobe.datasets.read import read_tasks
from mechprobe.edits.edit import Edit
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.models.loading.load import ModelSource
from mechprobe.storage.files import PathLike
from mechprobe.sweeps.execute import execute
from mechprobe.sweeps.outcome import Sweep
from mechprobe.sweeps.plan import plan
from mechprobe.sweeps.runs import parse_shard
from mechprobe.sweeps.sources import Placement, open_sources
from mechprobe.tasks.task import Task

AnalysisLike = str | Analysis | type[Analysis]


def sweep(
    models: ModelSource | Iterable[ModelSource],
    tasks: PathLike | Task | Iterable[PathLike | Task],
    out: PathLike,
    *,
    analysis: AnalysisLike | Iterable[AnalysisLike] = "probe",
    protocols: str | Iterable[str] | None = None,
    edit_sets: Iterable[Edit | Iterable[Edit]] = ((),),
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    gpus: int = 1,
    revision: str | Iterable[str] | None = None,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    keep_activations: bool = False,
    shard: str | None = None,
    ray: str | None = None,
    replicas: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Analyse many tasks on many models, and do only the runs that `out` doesn't hold yet.

    A task that fails is named on standard error and in the `failures` of what is returned, and the
    others go on. `device`, `dtype` and `gpus` are as in `load_model`.

    Args:
        models: One or several of what `load_model` takes. Each is loaded once, if a run needs it.
        tasks: One or several: tasks, or files and bundled names for `read_tasks`.
        out: Gets a folder per run, `table.csv` and `report.html`.
        analysis: One or several: a value, such as `mp.Patch("mlp_out")`, or a class, or the name
            of a function, such as `"probe"`. Those with the same cells share a capture.
        protocols: For a probe, one or several.
        edit_sets: A list of edits per run, such as `[[], [Skip("mlp_out", 3)]]`.
        revision: One or several branches, tags or commits of each model.
        keep_activations: Save each capture in `out`, for `load_activations`.
        shard: Such as `"1/4"`: do the first of every four captures.
        ray: Run on Ray: `"local"`, `"auto"` or a head node's `"HOST:PORT"`.
        replicas: On Ray, the copies of each model. The default fills the GPUs, or is one per node.
        options: Set on every analysis, such as `sites`, `layers`, `positions` and `seed`.

    Returns:
        The `runs` with their `results()`, the `failures`, and a `table` of means over tasks.

    Raises:
        MechprobeError: An option is wrong, a model is unknown, or `out` can't be written.

    Example:
        mp.sweep(model, task, "runs/sweep", sites="resid_post", layers=[12], positions="last").table
    """
    share, runtime = parse_shard(shard), Runtime(batch_size, memory_gb, progress)
    placement, out = Placement(device, dtype, gpus, ray, replicas), Path(out).expanduser()
    analyses = [
        as_analysis(each, {"protocol": protocol} | options)
        for each in several("analysis", analysis)
        for protocol in several("protocols", protocols)
    ]
    read = [
        task
        for given in several("tasks", tasks)
        for task in (read_tasks(given) if isinstance(given, str | os.PathLike) else [given])
    ]
    if odd := [type(task).__name__ for task in read if not isinstance(task, Task)]:
        raise MechprobeError(f"A {odd[0]} is not a task. Call sweep(models, tasks, out).")
    sources = open_sources(several("models", models), several("revision", revision), placement)
    edit_sets = several("edit_sets", edit_sets)
    jobs = plan(read, sources, edit_sets, analyses, out, keep_activations, memory_gb)
    return execute(jobs, share, out, runtime, placement)


def as_analysis(given: Any, options: Mapping[str, Any]) -> Analysis:
    """A name, a class or a value, as a value with those of these options that are not None."""
    if not issubclass(given if isinstance(given, type) else type(given), Analysis):
        given = resolve_name("mechprobe:" + ANALYSES[choose("analysis", given, list(ANALYSES))])
    kind = given if isinstance(given, type) else type(given)
    options = {name: value for name, value in options.items() if value is not None}
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := options.keys() - fields:
        raise MechprobeError(f"{kind.__name__} has no option {min(unknown)}. Leave it out.")
    if given is not kind:
        return dataclasses.replace(given, **options) if options else given
    for name, field in fields.items():
        if name not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise MechprobeError(f"{kind.__name__} needs the option {name}. Give it as {name}=.")
    return kind(**options)
