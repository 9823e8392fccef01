"""Reading and checking what users give as options: choices, numbers and ranges."""

import operator
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, SupportsIndex, TypeVar

from mechprobe.errors import MechprobeError

_Choice = TypeVar("_Choice", bound=str)


def choose(option: str, value: object, choices: Sequence[_Choice]) -> _Choice:
    """Return `value` if it is one of `choices`, and otherwise say what `option` takes."""
    for choice in choices:
        if isinstance(value, str) and value == choice:
            return choice
    raise MechprobeError(f"{option} can't be {value!r}. Choose from {', '.join(choices)}.")


def several(option: str, value: Any) -> list[Any]:
    """One value or many, as a list."""
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not listed:
        raise MechprobeError(f"{option} is empty. Give at least one.")
    return listed


def as_count(option: str, value: Any, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if not isinstance(value, Integral) or int(value) < least:
        raise MechprobeError(f"{option} can't be {value!r}. Give a whole number, {least} or more.")
    return int(value)


def as_indices(option: str, value: int | str | Iterable[int]) -> tuple[int, ...]:
    """Read one number, several, or text such as `0-9,20`. Keeps the order and drops repeats."""
    if isinstance(value, str):
        numbers = [n for part in value.split(",") for n in _read_range(option, value, part)]
    else:
        try:
            items: Iterable[SupportsIndex] = value if isinstance(value, Iterable) else [value]
            numbers = [operator.index(item) for item in items]
        except TypeError:
            raise MechprobeError(f"{option} takes whole numbers, not {value!r}.") from None
    if not numbers:
        raise MechprobeError(f"{option} is empty. Name at least one, or leave it out.")
    return tuple(dict.fromkeys(numbers))


def _read_range(option: str, text: str, part: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise MechprobeError(
            f"{option} can't be {text!r}. Give numbers and rising ranges, such as 0-9,20."
        )
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def format_indices(indices: Iterable[int]) -> str:
    """Write numbers as `as_indices` reads them, such as `0-9,20`."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and index == runs[-1][1] + 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def check_range(noun: str, indices: Iterable[int], count: int, owner: str) -> None:
    """Refuse a layer or head that `owner` doesn't have."""
    for index in indices:
        if not 0 <= index < count:
            raise MechprobeError(
                f"{owner} has no {noun} {index}. Choose {noun}s from 0 to {count - 1}."
            )
