"""Doing the jobs that are missing, and writing each run as soon as it is finished."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from datetime import timedelta
from pathlib import Path

from mechprobe.engine.runtime import Runtime
from mechprobe.progress import announce
from mechprobe.results.activations import Activations
from mechprobe.sweeps.cluster import on_ray
from mechprobe.sweeps.connect import connected
from mechprobe.sweeps.folders import check_writable, finish, restore
from mechprobe.sweeps.job import Job
from mechprobe.sweeps.outcome import Sweep, conclude, write_differences
from mechprobe.sweeps.runs import fail, grouped
from mechprobe.sweeps.sources import Placement
from mechprobe.sweeps.worker import Outputs, Worker


def execute(
    jobs: Sequence[Job],
    shard: slice,
    out: Path,
    runtime: Runtime,
    placement: Placement,
    command: str = "",
) -> Sweep:
    """Do what is missing of a shard's jobs, a model at a time. Only a failure to write stops it."""
    for job in jobs[shard]:
        job.take_stock()
        for run in job.runs:
            restore(run)
        for refused in grouped((run for run in job.runs if run.error), lambda run: run.error):
            fail(refused, refused[0].error)
    costs = {job: cost for job in jobs[shard] if (cost := job.cost()).models}
    left = {job: (c.tokens + c.captured) * job.source.parameters for job, c in costs.items()}
    count, total, started = len(left), sum(left.values()), time.monotonic()
    if left:
        check_writable(out)
    with connected(placement.ray) if left and placement.ray else nullcontext() as ray:
        for own in grouped(left, lambda job: job.source):
            families = grouped(
                own, lambda job: (id(job.family[0]), id(job.edits), id(job.analyses))
            )
            done = on_ray(ray, families, runtime, placement) if ray else _here(families, runtime)
            with closing(done):
                for job, outputs in done:
                    _write(job, outputs, command)
                    del left[job], outputs
                    if runtime.progress and count > 1:
                        rest = sum(left.values())
                        seconds = round((time.monotonic() - started) * rest / max(total - rest, 1))
                        more = f"; {timedelta(seconds=seconds)} left in all" if rest else ""
                        announce(f"[{count - len(left)}/{count}] {job.task.name}{more}")
    write_differences(jobs)
    runs, all_runs = ([run for job in some for run in job.runs] for some in (jobs[shard], jobs))
    return conclude(out, runs, all_runs)


def _here(
    families: list[list[Job]], runtime: Runtime
) -> Generator[tuple[Job, Outputs], None, None]:
    source = families[0][0].source
    worker = Worker(source.load, runtime)
    if runtime.progress:
        announce(f"Loading {source.label}")
    try:
        for jobs in families:
            yield from zip(jobs, worker.do(jobs), strict=True)
    finally:
        worker.release()


def _write(job: Job, outputs: Outputs, command: str) -> None:
    for numbers, output in outputs:
        # If no run is missing, what failed is the activations that all of them were to have.
        runs = [job.runs[number] for number in numbers] or job.runs
        if isinstance(output, str):
            fail(runs, output)
        elif not isinstance(output, Activations):
            finish(runs[0], output, command)
        elif job.keep:
            output.save(job.keep)
