"""Columns: those that a kind of table needs, and finding them however a header spells them."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.storage.formats import TASKS, Format
from mechprobe.tasks.matching import INVISIBLE

_PLURALS = {f"{name}s": name for name in ("answer", "label", "group", "question", "prompt")}
_MOST_SHOWN = 60
OFFSETS = "offsets:"
"""The column of a span's `[start, stop]` is named after the span, with this before it."""


class Score(NamedTuple):
    """How much a row looks like a header. Scores are ordered."""

    share: float
    named: int
    several: bool  # Whether it has several cells. A title has one.


@dataclass(frozen=True)
class Layout:
    """The columns of one kind of table.

    Attributes:
        chosen: Columns that the user named. An exact spelling wins over a loose one.
        verbatim: Its text reaches the model as it is, so a cell's opening spaces count.
        advice: Another way out, for when a needed column is missing.
    """

    kind: str
    needed: tuple[str, ...]
    chosen: tuple[str, ...] = ()
    verbatim: bool = False
    advice: str = ""
    format: Format = TASKS

    def score(self, cells: Sequence[Any]) -> Score:
        """How many of the needed columns these cells name."""
        names = {column_name(cell) for cell in cells if cell is not None} - {""}
        wanted = set(map(column_name, (*self.needed, *self.chosen)))
        named = sum(_is_among(name, names) for name in wanted)
        return Score(named / len(wanted), named, len(names) > 1)


class Header:
    """A table's columns. Each has a key, which is its name as spelt, made unique."""

    def __init__(self, names: Iterable[str], chosen: Iterable[str] = ()) -> None:
        self.keys: list[str] = []
        spelt, loose = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for name in names:
            repeats = len(spelt[name])
            self.keys.append(f"{name} ({repeats + 1})" if repeats and name else name)
            spelt[name].append(self.keys[-1])
            loose[column_name(name)].append(self.keys[-1])
        self._spelt, self._loose = dict(spelt), dict(loose)
        self._found: dict[str, list[str]] = {}
        self.spell_exactly(chosen)

    def spell_exactly(self, names: Iterable[str]) -> None:
        """Let each name mean the column that is spelt just so, if there is one."""
        self._found |= {name: self._spelt[name] for name in names if name in self._spelt}

    def find(self, column: str) -> list[str]:
        """The keys of the columns that go by this name."""
        if column not in self._found:
            self._found[column] = self._loose.get(column_name(column), []) if column else []
        return self._found[column]


def column_name(name: Any) -> str:
    """A header cell as we would spell it."""
    return _spelling(str(name)[:1000])


@functools.lru_cache(maxsize=1024)
def _spelling(name: str) -> str:
    column = "_".join(INVISIBLE.sub("", name).casefold().split())
    return _PLURALS.get(column, column)


def _is_among(column: str, names: set[str]) -> bool:
    """A dotted name needs the column that it reaches into, and a span may have just its offsets."""
    roots = (column[:end] for end, character in enumerate(column) if character == ".")
    return not names.isdisjoint((column, OFFSETS + column, *roots))


def header_score(layouts: Sequence[Layout], cells: Sequence[Any]) -> Score:
    """How much these cells look like the header of any of the layouts."""
    return max(layout.score(cells) for layout in layouts)


def nearest_layout(layouts: Sequence[Layout], cells: Sequence[Any]) -> Layout:
    """The first layout that lacks the smallest share of its columns."""
    return max(layouts, key=lambda layout: layout.score(cells).share)


def fitting_layout(
    source: str, layouts: Sequence[Layout], cells: Sequence[Any], shown: Sequence[Any]
) -> Layout:
    """The first layout whose columns are all among `cells`. An error lists those in `shown`."""
    layout, names = nearest_layout(layouts, cells), set(map(column_name, cells))
    advice = "" if layout.needed else layout.advice
    if unknown := [name for name in layout.chosen if not _is_among(column_name(name), names)]:
        raise lacking_columns(source, unknown, shown, f"Choose from those. {advice}")
    if missing := [column for column in layout.needed if column not in names]:
        advice = f"A {layout.kind} needs a header that names {', '.join(layout.needed)}."
        if "evidence" in missing and {"claim", "memory_answer"} & names:
            advice = "It holds facts: turn them into a task file with `mechprobe generate`."
        elif layout.advice and not ("evidence" in names or {"question", "label"} <= names):
            # It is a table of another kind, and not one with a slip in its header.
            raise MechprobeError(f"{source} has the columns {_listed(shown)}. {layout.advice}")
        raise lacking_columns(source, missing, shown, f"{advice} {layout.advice}")
    return layout


def lacking_columns(
    source: str, missing: Iterable[str], cells: Sequence[Any], advice: str
) -> MechprobeError:
    """An error that names the columns that a table lacks, and those that it has."""
    lacking = " and no ".join(f'"{column}"' for column in dict.fromkeys(missing))
    message = f"{source} has no {lacking} column; it has {_listed(cells)}. {advice}"
    return MechprobeError(message.strip())


def _listed(cells: Sequence[Any]) -> str:
    names = [repr(str(cell)[:60]) for cell in cells if cell not in (None, "")]
    return ", ".join(names[:_MOST_SHOWN]) + (", ..." if names[_MOST_SHOWN:] else "")
