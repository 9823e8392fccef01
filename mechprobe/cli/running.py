"""What every command that runs an analysis does: read the tasks, sweep, and print."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechprobe.cli.flags import Editing, Models, Sweeping, command_line
from mechprobe.cli.reading import Reading
from mechprobe.errors import MechprobeError

if TYPE_CHECKING:
    from mechprobe.analyses.analysis import Analysis
    from mechprobe.tasks.task import Task


def read_chosen(sources: Sequence[str], names: Sequence[str], reading: Reading) -> "list[Task]":
    """The tasks with these names, or all."""
    if not sources:
        raise MechprobeError("Give a task file, or a bundled name: passwords, binding or facts.")
    tasks = [task for source in sources for task in reading.read(source)]
    known = [task.name for task in tasks]
    for name in names:
        if name not in known:
            raise MechprobeError(
                f"{', '.join(sources)} has no task {name!r}. The first is {known[0]!r}, and "
                "`mechprobe check` lists them all."
            )
    return [task for task in tasks if not names or task.name in names]


def warn_of(tasks: "Sequence[Task]") -> None:
    """Show the audit's warnings. One that recurs is shown once, with a count."""
    from mechprobe.tasks.audit import audit_all

    for warning in audit_all(tasks):
        logging.getLogger(__name__).warning("Warning: %s", warning)


def typed_template(template: str | None) -> str | None:
    r"""A shell passes `\n` on as two characters, where a line break is meant."""
    return template and template.replace("\\n", "\n")


def run_sweep(
    command: str,
    given: Mapping[str, Any],
    tasks: "Sequence[Task]",
    analyses: "Sequence[Analysis]",
    out: Path,
    models: Models,
    editing: Editing,
    sweeping: Sweeping,
    keep_activations: bool = False,
) -> int:
    """Do the runs that are missing, or only print their plan. Gives the exit status."""
    from mechprobe.cli.output import print_plan, print_results
    from mechprobe.engine.runtime import Runtime
    from mechprobe.sweeps.runs import parse_shard
    from mechprobe.sweeps.sources import Placement
    from mechprobe.sweeps.sweep import Request, several

    request = Request(
        models=several("--model", models.model),
        tasks=tasks,
        out=out,
        analyses=analyses,
        edit_sets=editing.edit_sets(),
        runtime=Runtime(models.batch_size, sweeping.memory_gb, progress=True),
        placement=Placement(models.device, models.dtype, models.gpus, models.revision),
        keep_activations=keep_activations,
        shard=sweeping.shard,
        ray=sweeping.ray,
        replicas=sweeping.replicas,
    )
    jobs = request.jobs(elsewhere=sweeping.dry_run or sweeping.ray is not None)
    # The jobs' own tasks, which lack the rows that were dropped, and say so.
    warn_of(list({job.task.digest(): job.task for job in jobs}.values()))
    if sweeping.dry_run:
        jobs = jobs[parse_shard(sweeping.shard)]
        print_plan(jobs, sweeping.memory_gb)
        return 2 if any(job.error for job in jobs) else 0
    done = request.run(jobs, command_line(command, {**given, "model": models.model}))
    print_results(done)
    return 2 if done.failures else 0
