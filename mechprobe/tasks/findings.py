"""What a check of the audit finds, and the words that all checks use for it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple, TypeVar

from mechprobe.tasks.task import Task

_MOST_NAMED = 20
_Value = TypeVar("_Value")


class Finding(NamedTuple):
    """One warning. Findings of one `kind` in many tasks are told once."""

    kind: str
    text: str
    examples: Iterable[int] = ()


def members(values: Iterable[_Value]) -> dict[_Value, list[int]]:
    """The examples that have each value."""
    found = defaultdict(list)
    for example, value in enumerate(values):
        found[value].append(example)
    return found


def count(things: Sized, noun: str) -> str:
    """As in "3 rows"."""
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"


def some(items: Sequence[str], separator: str = ", ", most: int = _MOST_NAMED) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def pairs(task: Task, earlier: dict[int, int], verb: str) -> str:
    """As in "row 6 repeats 2, row 9 repeats 4"."""
    numbers = task.rows or range(len(task))
    return some([f"{task.numbered([a])} {verb} {numbers[b]}" for a, b in earlier.items()])
