"""`sweep`: every task on every model, under every set of edits, for any analysis."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from mechprobe.analyses import ANALYSES
from mechprobe.analyses.analysis import Analysis
from mechprobe.arguments import choose
from mechprobe.datasets.read import read_tasks
from mechprobe.edits.edit import Edit
from mechprobe.edits.erase import Erase
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import PositionsLike
from mechprobe.models.devices import half_dtype
from mechprobe.models.loading.load import ModelSource
from mechprobe.storage.files import PathLike
from mechprobe.sweeps.cluster import half_on_cluster, on_ray
from mechprobe.sweeps.connect import check_address, connected
from mechprobe.sweeps.differences import write_differences
from mechprobe.sweeps.execute import execute, in_process, missing
from mechprobe.sweeps.folders import check_writable
from mechprobe.sweeps.outcome import Sweep, conclude
from mechprobe.sweeps.plan import Job, plan
from mechprobe.sweeps.runs import parse_shard
from mechprobe.sweeps.sources import Placement, open_source
from mechprobe.tasks.task import Task


def sweep(
    models: ModelSource | Iterable[ModelSource],
    tasks: PathLike | Task | Iterable[PathLike | Task],
    out: PathLike,
    *,
    analysis: str | type[Analysis] = "probe",
    protocols: str | Iterable[str] = "calibrated",
    edit_sets: Iterable[Edit | Iterable[Edit]] = ((),),
    sites: str | Iterable[str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    positions: PositionsLike = None,
    template: str | None = None,
    drop_unmatched: bool = False,
    controls: bool | Iterable[str] = False,
    usage: Erase | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    gpus: int = 1,
    revision: str | None = None,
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
    others go on. Options not described here are those of the analysis and `load_model`.

    Args:
        models: One or several of what `load_model` takes. Each is loaded once, if a run needs it.
        tasks: One or several: tasks, or files and bundled names for `read_tasks`.
        out: Gets a folder per run, `table.csv` and `report.html`.
        analysis: The name of its function, such as `"probe"`.
        protocols: For a probe, one or several. One capture serves them all.
        edit_sets: A list of edits per run, such as `[[], [Skip("mlp_out", 3)]]`.
        keep_activations: Save each capture in `out`, for `load_activations`.
        shard: Such as `"1/4"`: do the first of every four captures.
        ray: Run on Ray: `"local"`, `"auto"` or a head node's `"HOST:PORT"`.
        replicas: On Ray, the copies of each model. The default fills the GPUs, or else is one per
            node.

    Returns:
        The `runs` with their `results()`, the `failures`, and a `table` of means over tasks.

    Raises:
        MechprobeError: An option is wrong, a model is unknown, or `out` can't be written.

    Example:
        mp.sweep(model, task, "runs/sweep", sites="resid_post", layers=[12], positions="last").table
    """
    scope = {"template": template, "drop_unmatched": drop_unmatched, "seed": seed}
    options |= scope | vars(Cells(sites, layers, positions))
    if analysis == "probe":
        options |= {"controls": controls, "usage": usage}
        variants = [options | {"protocol": name} for name in several("protocols", protocols)]
    elif protocols != "calibrated" or controls or usage is not None:
        raise MechprobeError("protocols, controls and usage are a probe's. Leave them out.")
    else:
        variants = [options]
    request = Request(
        models=several("models", models),
        tasks=[
            task
            for given in several("tasks", tasks)
            for task in (read_tasks(given) if isinstance(given, str | os.PathLike) else [given])
        ],
        out=Path(out).expanduser(),
        analyses=[_analysis(analysis, variant) for variant in variants],
        edit_sets=several("edit_sets", edit_sets),
        runtime=Runtime(batch_size, memory_gb, progress),
        placement=Placement(device, dtype, gpus, revision),
        keep_activations=keep_activations,
        shard=shard,
        ray=ray,
        replicas=replicas,
    )
    return request.run(request.jobs(elsewhere=ray is not None))


@dataclass(frozen=True)
class Request:
    """A sweep's arguments."""

    models: list[ModelSource]
    tasks: Sequence[Task]
    out: Path
    analyses: Sequence[Analysis]
    edit_sets: list[Any]
    runtime: Runtime
    placement: Placement
    keep_activations: bool
    shard: str | None
    ray: str | None
    replicas: int | None

    def __post_init__(self) -> None:
        parse_shard(self.shard)
        if self.keep_activations and not any(a.reads_activations for a in self.analyses):
            raise MechprobeError("This analysis captures no activations to keep. Leave that out.")
        for task in self.tasks:
            if not isinstance(task, Task):
                raise MechprobeError(
                    f"A {type(task).__name__} is not a task. Call sweep(models, tasks, out)."
                )
        if self.ray is not None:
            check_address(self.ray)
        if self.replicas is not None and (self.ray is None or self.replicas < 1):
            raise MechprobeError("replicas takes 1 or more, and needs ray. Or leave it out.")

    def jobs(self, *, elsewhere: bool) -> list[Job]:
        """The jobs of all shards. If they will run `elsewhere`, this machine needs no GPU."""
        half = cache(half_dtype if self.ray is None else partial(half_on_cluster, self.ray))
        sources = [
            open_source(model, self.placement, elsewhere=elsewhere, half_there=half)
            for model in self.models
        ]
        return plan(
            self.tasks,
            sources,
            self.edit_sets,
            self.analyses,
            self.out,
            self.keep_activations,
            self.runtime.memory_gb,
        )

    def run(self, all_jobs: Sequence[Job], command: str = "") -> Sweep:
        """Do what is missing of this shard's jobs. Each new result records `command`."""
        jobs = all_jobs[parse_shard(self.shard)]
        if orders := missing(jobs):
            check_writable(self.out)
            if self.ray is None:
                execute(jobs, orders, self.runtime, in_process, command)
            else:
                with connected(self.ray) as ray:
                    backend = partial(on_ray, ray, placement=self.placement, replicas=self.replicas)
                    execute(jobs, orders, self.runtime, backend, command)
        write_differences(all_jobs)
        runs, all_runs = ([run for job in some for run in job.runs] for some in (jobs, all_jobs))
        return conclude(self.out, runs, all_runs)


def _analysis(analysis: str | type[Analysis], options: dict[str, Any]) -> Analysis:
    kind = (
        analysis
        if isinstance(analysis, type)
        else resolve_name("mechprobe:" + ANALYSES[choose("analysis", analysis, list(ANALYSES))])
    )
    if unknown := options.keys() - {field.name for field in fields(kind)}:
        raise MechprobeError(f"{kind.__name__.lower()} has no option {min(unknown)}. Leave it out.")
    return kind(**options)


def several(option: str, value: Any) -> list[Any]:
    """One value or many, as a list."""
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not listed:
        raise MechprobeError(f"{option} is empty. Give at least one.")
    return listed
