"""`Job`: what a sweep plans, counts, shards and hands to a worker."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.edits.edit import Edit
from mechprobe.errors import MechprobeError
from mechprobe.results.activations import load_activations
from mechprobe.sweeps.folders import is_done
from mechprobe.sweeps.runs import Run
from mechprobe.sweeps.sources import Source
from mechprobe.tasks.task import Task


@dataclass(eq=False)
class Job:
    """One task on one model under one set of edits, with a run and a cost for each analysis.

    `capture` is the cost of its activations, which are to go to the file `keep`, if there is one.
    The `family` is the tasks, its own among them, with which it may share prefixes.
    """

    source: Source
    task: Task
    edits: tuple[Edit, ...]
    analyses: Sequence[Analysis]
    runs: list[Run] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    capture: Cost = Cost()  # noqa: RUF009
    keep: Path | None = None
    family: Sequence[Task] = ()

    def __getstate__(self) -> dict[str, Any]:
        """A worker has its own copy of the model, so none is sent along with each job."""
        return vars(self) | {"source": None}

    def take_stock(self) -> None:
        """Mark the runs that are on disk, and forget activations that are kept and undamaged."""
        for run in self.runs:
            if run.status == "missing" and is_done(run):
                run.status = "reused"
        with suppress(MechprobeError):
            if self.keep and load_activations(self.keep) is not None:
                self.keep = None

    @property
    def missing(self) -> list[int]:
        """The numbers of the runs that are still to do."""
        return [n for n, run in enumerate(self.runs) if run.status == "missing"]

    @property
    def captures(self) -> bool:
        """Whether what is still to do needs the activations."""
        return bool(self.keep) or any(self.analyses[n].reads_activations for n in self.missing)

    def cost(self) -> Cost:
        """What is still to do. What analyses share, such as a control's capture, counts once."""
        own, captures = [self.costs[number] for number in self.missing], self.captures
        return Cost(
            tokens=sum({each.tokens for each in own}),
            captured=captures * self.capture.captured + sum({each.captured for each in own}),
            memory=captures * self.capture.memory + max((each.memory for each in own), default=0),
            disk=bool(self.keep) * self.capture.disk + sum(each.disk for each in own),
            models=(captures or bool(own)) + max((each.models for each in own), default=0),
        )
