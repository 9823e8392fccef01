"""What every command that runs an analysis does: read the tasks, sweep, and print."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tyro.conf import OmitArgPrefixes, Positional

import mechprobe as mp
from mechprobe.arguments import several
from mechprobe.cli.flags import Editing, Models, Sweeping, flag, given_flags
from mechprobe.cli.reading import Reading
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.storage.files import without_folders
from mechprobe.sweeps.runs import parse_shard

if TYPE_CHECKING:
    from mechprobe.sweeps.outcome import Sweep


@dataclass(frozen=True, kw_only=True)
class Command:
    """A subclass is the command for the analysis of its `name`.

    Each field is a flag, and the comment beside it is its help. A flag that is given goes to the
    analysis's option of the same name. `options` can read its text first.
    """

    name: ClassVar[str]

    # Task files, or bundled names: passwords, binding or facts.
    tasks: Positional[tuple[str, ...]]
    out: Path  # Gets a folder per run, table.csv and report.html.
    task: tuple[str, ...] = ()  # Only the tasks with these names.
    # For a question and evidence: the prompt, with {evidence} and then {question}.
    template: str | None = None
    seed: int = 0  # Fixes all that is drawn at random: splits, samples, controls and tests.
    reading: OmitArgPrefixes[Reading] = Reading()
    models: OmitArgPrefixes[Models] = Models()
    editing: OmitArgPrefixes[Editing] = Editing()
    sweeping: OmitArgPrefixes[Sweeping] = Sweeping()

    def options(self) -> dict[str, Any]:
        """The analysis's options. This doesn't wait for torch, so a mistake is refused at once."""
        common = {field.name for field in dataclasses.fields(Command)} - {"seed"}
        own = given_flags(self, common) | {"drop_unmatched": self.reading.drop_unmatched}
        # A shell passes \n on as two characters, where a line break is meant.
        return own | {"template": self.template and self.template.replace("\\n", "\n")}

    def read(self) -> "list[mp.ProbeTask]":
        """The tasks that were chosen."""
        if not self.tasks:
            raise MechprobeError(
                "Give a task file, or a bundled name: passwords, binding or facts."
            )
        tasks = [task for source in self.tasks for task in self.reading.read(source)]
        for name in sorted(set(self.task) - {task.name for task in tasks}):
            raise MechprobeError(
                f"{', '.join(self.tasks)} has no task {name!r}. The first is {tasks[0].name!r}, "
                "and `mechprobe check` lists them all."
            )
        return [task for task in tasks if not self.task or task.name in self.task]

    def analyses(self, tasks: "Sequence[mp.ProbeTask]") -> "list[mp.Analysis]":
        """What to run on them."""
        from mechprobe.sweeps.sweep import as_analysis

        return [as_analysis(self.name, self.options())]

    def edit_sets(self) -> "list[list[mp.Edit]]":
        """The edits of each run."""
        return self.editing.edit_sets()

    def run(self) -> int:
        """Do the runs that are missing, or only print their plan. Gives the exit status."""
        models, how, shard = self.models, self.sweeping, parse_shard(self.sweeping.shard)
        Cells(*map(self.options().get, ("sites", "layers", "positions")))
        tasks = self.read()

        from mechprobe.analyses.study import without_path
        from mechprobe.cli.output import print_plan, print_warnings
        from mechprobe.engine.runtime import Runtime
        from mechprobe.sweeps.execute import execute
        from mechprobe.sweeps.plan import plan
        from mechprobe.sweeps.sources import Placement, open_sources
        from mechprobe.tasks.audit import audit_all

        analyses, edit_sets = self.analyses(tasks), self.edit_sets()
        runtime = Runtime(models.batch_size, how.memory_gb, progress=True)
        at = Placement(models.device, models.dtype, models.gpus, how.ray, how.replicas)
        names, revisions = several("--model", models.model), models.revision or [None]
        sources = open_sources(names, revisions, at, how.dry_run)
        keep = getattr(self, "keep_activations", False)
        jobs = plan(tasks, sources, edit_sets, analyses, self.out, keep, how.memory_gb)
        # The jobs' own tasks, which lack the rows that were dropped, and say so.
        tasks = list({job.task.digest(): job.task for job in jobs}.values())
        warn_of(tasks, any(analysis.fits_probes for analysis in analyses))
        if how.dry_run:
            print_plan(jobs[shard], how.memory_gb)
            return 2 if any(run.error for job in jobs[shard] for run in job.runs) else 0
        done = execute(jobs, shard, self.out, runtime, at, self.line(model=models.model))
        print_warnings(done, {without_path(t, w) for t in tasks for w in audit_all([t])})
        return self.show(done)

    def show(self, done: "Sweep") -> int:
        """Print the results. Gives the exit status."""
        from mechprobe.cli.output import print_results

        print_results(done)
        return 2 if done.failures else 0

    def line(self, **more: Any) -> str:
        """The command line that repeats this command. It names no folder and no cluster."""
        words: list[Any] = ["mechprobe", self.name.replace("_", "-"), *self.tasks]
        for option, value in (given_flags(self, {"tasks"}) | more).items():
            values = [] if value is True else value if type(value) is tuple else [value]
            words += [] if option in ("ray", "replicas") else [flag(option), *values]
        words = [
            without_folders(w) if isinstance(w, Path) or os.sep in str(w) else w for w in words
        ]
        return shlex.join(map(str, words))


def warn_of(tasks: "Sequence[mp.ProbeTask]", probes: bool = True) -> None:
    """Show the audit's warnings. One that recurs is shown once, with a count."""
    from mechprobe.tasks.audit import audit_all

    for warning in audit_all(tasks, probes):
        logging.getLogger(__name__).warning("Warning: %s", warning)
