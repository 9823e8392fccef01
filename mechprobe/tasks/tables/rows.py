"""One row of a table, and its cells as text, lists and numbers."""

import ast
import datetime
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables.columns import Header
from mechprobe.tasks.tables.grid import Shown, Unusable
from mechprobe.tasks.tables.nested import MAX_CHARACTERS, opened, reach
from mechprobe.tasks.values import as_list

MAX_ITEMS = 10_000
# Where an answer is an object, these keys hold its aliases: in SQuAD, TriviaQA and CounterFact.
_ALIAS_KEYS = ("text", "value", "aliases", "str")

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# pandas saves a list as Python spells it, and an array as NumPy does, without commas.
_ITEM = re.compile(rf"(?:np\.str_\()?({_QUOTED})\)?|(-?\d[\d.]*+)|None|nan")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:[\s,]++|(?=\])))*+\]")
_NESTED = re.compile(r"""\[\s*+(?:\[\s*+)++['"\d\]]|\[['"].*['"][\s,]++\[""", re.DOTALL)
_CUT_SHORT = re.compile(r"""['"],?\s++\.\.\.,?\s++['"]""")

_TOO_LONG = Unusable(
    f"holds a list of over {MAX_ITEMS:,} items or {MAX_CHARACTERS:,} characters. Shorten it."
)
_NOT_FLAT = Unusable("holds lists inside a list. Give one flat list.")


@dataclass(frozen=True, slots=True)
class Row:
    """One row's cells, by the keys of its header.

    `stored` is the format version of a row that mechprobe wrote, and else 0. Such a row is `exact`,
    so that nothing in it is tidied, unless another program has saved it since.
    """

    source: str
    number: int
    cells: Mapping[str, Any]
    header: Header | None = None
    stored: int = 0
    exact: bool = False

    def error(self, message: str) -> MechprobeError:
        """An error that names this row."""
        return MechprobeError(f"{self.source}, row {self.number}: {message}")

    def cell(self, column: str) -> Any:
        """A cell as the file holds it, which is None if the column is absent."""
        keys = self.header.find(column) if self.header else [column]
        if len(keys) == 1:
            return self.cells.get(keys[0])
        if not keys:
            return reach(self.cells, column) if "." in column else None
        found = [self.cells[key] for key in keys if key in self.cells]
        if any(cell != found[0] for cell in found):
            raise self.error(
                f'two columns are named "{column}", and they differ. Rename or delete one.'
            )
        return found[0] if found else None

    def verbatim(self, column: str) -> str:
        """A cell's text, with every character as it is."""
        return self._verbatim(column, self.cell(column))

    def text(self, column: str) -> str:
        """A cell's text, trimmed. It is empty if the column is absent."""
        return self._text(column, self.cell(column))

    def needed(self, column: str) -> str:
        """The text of a cell that must be filled."""
        text = self.text(column)
        if not text.strip():
            raise self.error(f'"{column}" is empty. Fill it in or delete the row.')
        return text

    def texts(self, column: str, separator: str = "|") -> list[str]:
        """A cell's aliases or entities: a list, an answer's object, or text that is split."""
        cell = self.cell(column)
        if cell is None:
            return []
        items: Sequence[Any] | Unusable | None = None if self.stored else _aliases_in(cell)
        if items is None and isinstance(cell, list | tuple):
            items = cell
        elif items is None:
            items = _items_in(self._text(column, cell), separator)
        if isinstance(items, Unusable):
            raise self.error(f'"{column}" {items.why}')
        if len(items) > MAX_ITEMS:
            raise self.error(f'"{column}" {_TOO_LONG.why}')
        return [text for item in items if (text := self._text(column, item))]

    def _text(self, column: str, cell: Any) -> str:
        text = self._verbatim(column, cell)
        if self.exact:
            return text
        if column != "evidence":  # An accent typed on a Mac must not make another label.
            text = unicodedata.normalize("NFC", text)
        return (re.sub(r"\r+\n?", "\n", text) if "\r" in text else text).strip()

    def _verbatim(self, column: str, cell: Any) -> str:
        if isinstance(cell, str):
            if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
                raise self.error(f'"{column}" holds half of a Unicode character. Retype it.')
            return cell
        if isinstance(cell, Unusable):
            raise self.error(f'"{column}" {cell.why}')
        if isinstance(cell, bytes):
            raise self.error(f'"{column}" holds bytes. Store it as text.')
        if isinstance(cell, list | tuple | dict) and len(cell):
            key = next(iter(cell)) if isinstance(cell, dict) else 0
            raise self.error(
                f'"{column}" holds several values. Name one, as in "{column}.{key}", or read a '
                "conversation with --messages."
            )
        if isinstance(cell, list | tuple | dict):
            return ""
        if isinstance(cell, float) and cell.is_integer():
            return str(int(cell))
        if isinstance(cell, datetime.datetime):
            return str(cell).removesuffix(" 00:00:00")
        return "" if cell is None else str(cell)


def _aliases_in(cell: Any) -> list[Any] | None:
    """The different aliases in an answer's object, or in a list of such objects."""
    if isinstance(cell, str) and not re.match(r"\s*(?:\[\s*)?\{", cell):
        return None
    objects = value if isinstance(value := opened(cell), list) else [value]
    held = [o[key] for o in objects if isinstance(o, dict) for key in _ALIAS_KEYS if key in o]
    aliases = [alias for each in held for alias in as_list(each)]
    return list({str(alias): alias for alias in aliases}.values()) if held else None


def _items_in(text: str, separator: str) -> Sequence[Any] | Unusable:
    """The items of a list as JSON, Python or NumPy writes it, or else the text, split."""
    if not (text.startswith("[") and text.endswith("]")):
        return text.split(separator, MAX_ITEMS) if separator else [text]
    if len(text) > MAX_CHARACTERS:
        return _TOO_LONG
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except RecursionError:
        return _NOT_FLAT
    except ValueError:
        return _python_items(text)


def _python_items(text: str) -> Sequence[Any] | Unusable:
    if _LIST.fullmatch(text):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            found = _ITEM.findall(text)[: MAX_ITEMS + 1]
            return [ast.literal_eval(quoted) if quoted else number for quoted, number in found]
    if _NESTED.match(text):
        return _NOT_FLAT
    if _CUT_SHORT.search(text):
        return Unusable('holds an array that was cut short with "...". Save it as a list.')
    return text.split("|", MAX_ITEMS)


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}'’\s]\d{{3}})+|\d+|(?=[{decimal}]\d)"
    return re.compile(rf"([-+]?(?:{whole}))(?:[{decimal}](\d*))?([eE][-+]?\d+)?")


_POINT, _COMMA = _spelling(".", ","), _spelling(",", ".")
_TYPED = str.maketrans("−－＋．，０１２３４５６７８９", "--+.,0123456789")


def numbers(rows: Sequence[Row], column: str) -> tuple[list[float], list[str]]:
    """Each row's number, and a note on any doubt. The whole column decides what a comma means."""
    points, commas = ([_number(row, column, way) for row in rows] for way in (_POINT, _COMMA))
    if not (fitting := [way for way in (points, commas) if None not in way]):
        nearest = min(points, commas, key=lambda way: way.count(None))
        row = rows[nearest.index(None)]
        raise row.error(
            f'the target "{column}" is {row.needed(column)[:40]!r}. Give a number with no unit, '
            "spelt as the others are, or delete the row."
        )
    doubtful = []
    for row, point, comma in zip(rows, fitting[0], fitting[-1], strict=True):
        if point != comma and "," not in row.text(column).translate(_TYPED):
            doubtful.append(row)
        elif point != comma:
            raise row.error(
                f'the target "{column}" is {row.text(column)!r}, which could be {point} or '
                f"{comma}. Write decimals with a point, and thousands with no mark."
            )
    # 1.234 among whole numbers may well mean 1234. Where every number has decimals, it doesn't.
    notes = [
        f'the target "{column}" was read with a point for decimals, as in {row.text(column)} (row '
        f"{row.number}). If the point marks thousands, take it out."
        for row in doubtful[:1]
        if any(other.text(column).isdigit() for other in rows)
    ]
    return [number for number in fitting[0] if number is not None], notes


def _number(row: Row, column: str, spelling: re.Pattern[str]) -> float | None:
    if isinstance(cell := row.cell(column), int | float | Shown):
        number = float(cell.value if isinstance(cell, Shown) else cell)
    elif parts := spelling.fullmatch(row.text(column).strip().translate(_TYPED)):
        whole = re.sub(r"[^\d+-]", "", parts[1])
        number = float(f"{whole}.{parts[2] or 0}{parts[3] or ''}")
    else:
        return None
    return number if math.isfinite(number) else None
