"""What any writer ends with: tasks, what wrote each passage, and an account of the rest."""

from collections import Counter
from dataclasses import dataclass, field

from mechprobe.datasets.facts import Fact
from mechprobe.tasks.task import Task


@dataclass(repr=False)
class Generated:
    """What `generate` made.

    Attributes:
        tasks: One for each fact that got a passage for every label.
        facts: The facts that were selected.
        writers: What wrote each passage, through all tasks.
        dropped: How many passages were dropped, by reason.
        short: A line for each fact that has fewer passages than were asked for.
        remedy: What would give those more.
        notes: Other things worth knowing, such as how many replies were new.
    """

    tasks: list[Task] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    writers: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    short: list[str] = field(default_factory=list)
    remedy: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def drops(self) -> str:
        """`dropped`, as a sentence."""
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.dropped.most_common())
        return f"Dropped {self.dropped.total()}: {reasons}." if reasons else "Dropped none."

    def __repr__(self) -> str:
        counts = f"{len(self.tasks)} tasks, {len(self.writers)} passages"
        return f"Generated({counts}, {self.dropped.total()} dropped, {len(self.short)} short)"

    def add(self, task: Task, writer: str | list[str]) -> None:
        """Take in a task, with one writer for all its passages or one for each."""
        self.tasks.append(task)
        self.writers += [writer] * len(task) if isinstance(writer, str) else writer
