"""Positions: which tokens of a prompt are meant, as users name them.

A position is `last`, `question`, `all`, a span such as `city`, `city:first` or `city:last`, or a
token's number. `prompts/positions.py` finds their tokens.
"""

import re
from collections.abc import Iterable
from typing import Literal

from mechprobe.arguments import as_indices, format_indices
from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import QUESTION

Role = Literal["entity", "other", "cue", "template", "span", "last"]
Position = str | int
# One name stands alone, as results and adapters store it. None leaves the choice to the caller.
Positions = str | tuple[Position, ...] | None
PositionsLike = Position | Iterable[Position] | None

LAST, ALL = "last", "all"
# A span that patching finds for itself, between the start and the end that twins share.
TWINS_DIFFER = "twins_differ"

_NUMBERS = re.compile(r"\d+(\s*-\s*\d+)?")


def as_positions(positions: PositionsLike, option: str = "positions") -> Positions:
    """Read one position, a list of them, or text that joins them with commas."""
    if positions is None:
        return None
    if isinstance(positions, str):
        positions = positions.split(",")
    given = list(positions) if isinstance(positions, Iterable) else [positions]
    if not given:
        raise MechprobeError(f"{option} is empty. Name at least one, or leave it out.")
    read = tuple(dict.fromkeys(position for item in given for position in _read(item, option)))
    return read[0] if len(read) == 1 and isinstance(read[0], str) else read


def each_position(positions: Positions) -> tuple[Position, ...]:
    """The positions, one by one."""
    return (positions,) if isinstance(positions, str) else positions or ()


def split_span(position: str) -> tuple[str, str]:
    """The span that a name refers to, and which of its tokens: `first`, `last`, or all as ``."""
    span, _, end = position.rpartition(":")
    return (span, end) if span and end in ("first", LAST) else (position, "")


def spans_in(positions: Positions) -> list[str]:
    """The spans that these positions need."""
    names = (p for p in each_position(positions) if isinstance(p, str))
    return [split_span(name)[0] for name in names if name not in (LAST, ALL, QUESTION)]


def format_positions(positions: Positions) -> str:
    """Write positions as `as_positions` reads them."""
    listed = each_position(positions)
    numbers = [position for position in listed if isinstance(position, int)]
    return format_indices(numbers) if numbers == list(listed) else ",".join(map(str, listed))


def _read(item: Position, option: str) -> tuple[Position, ...]:
    if not isinstance(item, str):
        return as_indices(option, [item])
    if not (name := item.strip()):
        raise MechprobeError(f"{option} has an empty entry. Give names such as city:last,last.")
    if re.fullmatch(r"-\d+", name):
        return (int(name),)
    return as_indices(option, name) if _NUMBERS.fullmatch(name) else (name,)
