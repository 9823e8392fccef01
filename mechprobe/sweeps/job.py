"""`Job`: what a sweep plans, counts, shards and hands to a worker."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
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

    `capture` is the cost of its activations, which are to go to the file `keep`, if there is one. A
    job whose task failed a check has the reason in `error`. The `family` is the tasks, its own
    among them, with which it may share prefixes.
    """

    source: Source
    task: Task
    edits: tuple[Edit, ...]
    analyses: Sequence[Analysis]
    runs: Sequence[Run] = ()
    costs: Sequence[Cost] = ()
    capture: Cost = Cost()  # noqa: RUF009
    keep: Path | None = None
    error: str = ""
    family: Sequence[Task] = ()

    def __getstate__(self) -> dict[str, Any]:
        """A worker has its own copy of the model, so none is sent along with each job."""
        return vars(self) | {"source": None}

    def take_stock(self) -> None:
        """Mark the runs that are on disk, and forget activations that are kept and undamaged."""
        for run in self.runs:
            if not self.error and is_done(run):
                run.status = "reused"
        with suppress(MechprobeError):
            if self.keep and load_activations(self.keep) is not None:
                self.keep = None

    @property
    def missing(self) -> list[int]:
        """The numbers of the runs that are still to do, and can be done."""
        return [n for n, run in enumerate(self.runs) if run.status == "missing" and not self.error]

    @property
    def captures(self) -> bool:
        """Whether what is still to do needs the activations."""
        return bool(self.keep) or any(self.analyses[n].reads_activations for n in self.missing)

    @property
    def tokens(self) -> int:
        """How many tokens its runs put through the model, were none of them done."""
        return self.capture.captured + sum({cost.tokens + cost.captured for cost in self.costs})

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
