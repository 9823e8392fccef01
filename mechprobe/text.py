"""Small pieces of work on text: showing it safely, listing, and finding a common start."""

import itertools
import unicodedata
from collections.abc import Sequence

_MOST_LISTED, _SHORTEST_RANGE = 20, 10


def visible(text: str) -> str:
    """Text on one line, with line breaks, control characters and bare spaces spelt out."""
    if not text.strip(" "):
        return "\N{OPEN BOX}" * len(text)
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)


def common_start(*sequences: Sequence[object]) -> int:
    """How many characters or tokens they all share at their start."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((n for n, items in columns if len(set(items)) > 1), min(map(len, sequences)))


def listed(noun: str, numbers: Sequence[int]) -> str:
    """As in "rows 4, 9, 20-31". Only long runs are joined, so that most numbers can be searched."""
    parts = []
    for _, members in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in members]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) >= _SHORTEST_RANGE else run
    more = f" and {len(parts) - _MOST_LISTED} more" if len(parts) > _MOST_LISTED else ""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {', '.join(parts[:_MOST_LISTED])}{more}"


def plural(count: int, noun: str) -> str:
    """As in "1 cell" and "1,200 cells"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def joined(parts: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
