"""xlsx workbooks, read as their author sees them."""

import datetime
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.cell import range_boundaries

from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables.columns import Layout, header_score
from mechprobe.tasks.tables.grid import (
    HEADER_WITHIN,
    Grid,
    Shown,
    Unusable,
    check_size,
    filled_rows,
    is_filled,
)

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s/>]")

# Text in quotes, a currency in brackets and an escaped character are shown. Padding is not.
_PIECE = re.compile(
    r'"([^"]*)"|\[\$([^\]-]*)[^\]]*\]|\\(.)|[_*].|\[[a-z]{3,}\]|([#0,.]*[#0]|.)', re.I
)
_DIGITS = re.compile(r"([#0,]*[#0])(?:\.(0*)(#*))?")
_DATE_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$-[0-9a-e][^\]]*\]|;@$|(d+|m+|y+|[^-/., ])', re.I)
_DATE_CODES = {"dd": "%d", "ddd": "%a", "dddd": "%A", "mm": "%m", "mmm": "%b", "mmmm": "%B"}
_DATE_CODES |= {"yy": "%y", "yyyy": "%Y"}
_LOCAL_DATE = "mm-dd-yy"  # Each computer shows this built-in format in its own way.


def workbook_grid(path: Path, content: bytes, layouts: Sequence[Layout]) -> Grid:
    """The filled rows of the sheet that has the header."""
    try:
        # The warnings are about styles, which we don't need.
        with (
            zipfile.ZipFile(io.BytesIO(content)) as zipped,
            warnings.catch_warnings(action="ignore"),
        ):
            check_size(path, sum(member.file_size for member in zipped.infolist()))
            sheet = _sheet(path, _load(content, values=True), layouts)
            # In read-only mode, which bounds its memory, openpyxl doesn't report merged cells.
            markup = zipped.read(sheet._worksheet_path)
            rows = ([_cell(cell) for cell in row] for row in sheet.iter_rows())
            grid = filled_rows(
                path, _with_formulas(rows, sheet, content, bool(_FORMULA.search(markup)))
            )
            return _unmerged(grid, [found.decode() for found in _MERGED.findall(markup)])
    except MechprobeError:
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise.
        raise MechprobeError(
            f"{path} is damaged, or is not an xlsx workbook ({error}). Save it as xlsx or CSV."
        ) from error


def _load(content: bytes, values: bool) -> Any:
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    return book


def _sheet(path: Path, book: Any, layouts: Sequence[Layout]) -> Any:
    scores = {}
    for sheet in book.worksheets:
        top = sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True)
        header = max((header_score(layouts, cells)[:2] for cells in top), default=(0, 0))
        scores[sheet] = (*header, sheet.sheet_state == "visible")
    best = max(scores.values())
    sheets = [sheet for sheet in scores if scores[sheet] == best]
    if len(sheets) > 1 and best[0] == 1:
        names = ", ".join(f'"{sheet.title}"' for sheet in sheets)
        raise MechprobeError(
            f"{path} has a table on each of the sheets {names}. Put all rows on one sheet, or "
            "hide the sheets that you don't mean."
        )
    return sheets[0]


def _cell(cell: Any) -> Any:
    if cell.data_type == "e":
        return Unusable(
            f"holds the spreadsheet error {cell.value}. Format the cell as text and retype it."
        )
    if cell.value is None:  # The type "str" marks a formula whose stored value is empty text.
        return "" if cell.data_type == "str" else None
    if isinstance(cell.value, str):
        return cell.value.replace("_x000D_", "\r")
    return _as_shown(cell.value, cell.number_format or "General")


def _with_formulas(
    rows: Iterator[list[Any]], sheet: Any, content: bytes, has_formulas: bool
) -> Iterator[tuple[int, list[Any]]]:
    """Numbered rows, in which a formula that was never calculated is not taken for a blank."""
    formulas = _load(content, values=False)[sheet.title].iter_rows() if has_formulas else iter(())
    for number, cells in enumerate(rows, start=1):
        for column, cell in enumerate(next(formulas, ())):
            if cell.data_type == "f" and cells[column] is None:
                cells[column] = Unusable(
                    f"is a formula with no stored value, in cell {cell.coordinate}. Open the file "
                    "in a spreadsheet program and save it, or write values in place of formulas."
                )
        yield number, cells


def _unmerged(grid: Grid, ranges: list[str]) -> Grid:
    """Give a merged cell's value to each of its rows. It stays in its first column."""
    starts = defaultdict(list)
    for left, top, _, bottom in map(range_boundaries, ranges):
        starts[top].append((left - 1, bottom))
    running: dict[int, tuple[int, Any]] = {}
    for number, cells in grid:
        running = {column: held for column, held in running.items() if number <= held[0]}
        for column, (_, value) in running.items():
            cells += [None] * (column + 1 - len(cells))
            cells[column] = value
        for column, bottom in starts.get(number, ()):
            if is_filled(cells[column : column + 1]):
                running[column] = (bottom, cells[column])
    return grid


def _as_shown(value: Any, form: str) -> Any:
    """A cell as its format shows it. Fractions, exponents and times of day stay as they are."""
    if isinstance(value, datetime.date) and form != _LOCAL_DATE:
        return _date(value, form) or value
    if type(value) in (int, float) and form != "General" and (text := _number(value, form)):
        return Shown(value, text)
    return value


def _number(value: float, form: str) -> str | None:
    sections = form.split(";")
    own_sign = value < 0 and len(sections) > 1
    pieces = _PIECE.findall(sections[own_sign])
    codes = [code for *_, code in pieces]
    digits = [found for code in codes if (found := _DIGITS.fullmatch(code))]
    if len(digits) != 1 or any(re.fullmatch(r"[a-z?/@\[,]", code, re.I) for code in codes):
        return None
    least, fixed, optional = digits[0][1], digits[0][2] or "", digits[0][3] or ""
    size = abs(Decimal(f"{value:.15g}" if type(value) is float else value))
    size *= 100 ** codes.count("%")
    size = size.quantize(Decimal(10) ** -len(fixed + optional), ROUND_HALF_UP, Context(prec=999))
    whole, _, decimals = format(size, ",f" if "," in least else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    number = whole.zfill(least.count("0")) + (f".{decimals}" if decimals else "")
    text = "".join(number if piece[-1] == digits[0][0] else "".join(piece) for piece in pieces)
    return ("-" if value < 0 and not own_sign else "") + text.strip()


def _date(value: datetime.date, form: str) -> str | None:
    parts = {code: value.strftime(spelling) for code, spelling in _DATE_CODES.items()}
    parts |= {"d": str(value.day), "m": str(value.month)}
    if any(code and code.lower() not in parts for *_, code in _DATE_PART.findall(form)):
        return None
    return _DATE_PART.sub(lambda m: parts[m[3].lower()] if m[3] else m[1] or m[2] or "", form)
