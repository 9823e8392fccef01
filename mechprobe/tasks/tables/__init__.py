"""Tables as people save them, read into rows under a header. Nothing here knows of tasks."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechprobe.errors import MechprobeError
from mechprobe.storage.files import unguard_formula
from mechprobe.storage.formats import VERSION_COLUMN
from mechprobe.tasks.tables.columns import (
    Header,
    Layout,
    column_name,
    fitting_layout,
    header_score,
    lacking_columns,
)
from mechprobe.tasks.tables.formats import frame_grid, read_grid
from mechprobe.tasks.tables.grid import HEADER_WITHIN, Grid, is_filled
from mechprobe.tasks.tables.nested import leaves, opened
from mechprobe.tasks.tables.rows import Row

if TYPE_CHECKING:
    import pandas as pd


def read_table(
    source: "Path | pd.DataFrame", layouts: Sequence[Layout], encoding: str | None = None
) -> tuple[Layout, list[Row]]:
    """The first of the layouts that a table fits, and its filled rows."""
    if isinstance(source, Path):
        return rows_of(str(source), read_grid(source, layouts, encoding), layouts)
    return rows_of(*frame_grid(source), layouts)


def rows_of(source: str, grid: Grid, layouts: Sequence[Layout]) -> tuple[Layout, list[Row]]:
    """As `read_table`, for cells that are already in memory."""
    if not grid:
        raise MechprobeError(f"{source} has no rows. Give a header, and rows under it.")
    if isinstance(grid[0][1], dict):
        names = list(dict.fromkeys(key for _, record in grid for key in record))
        shown = _dotted_names(dict.fromkeys(names) | grid[0][1])
        layout = fitting_layout(source, layouts, names, shown)
        header = Header(names, layout.chosen)
        rows = [_migrated(Row(source, *row, header), layout) for row in grid]
    else:
        early = (cells for _, cells in grid[:HEADER_WITHIN])
        scores = [(VERSION_COLUMN in cells, header_score(layouts, cells)) for cells in early]
        top = scores.index(max(scores))
        names, body = grid[top][1], grid[top + 1 :]
        first = itertools.zip_longest(names, body[0][1] if body else ())
        shown = _dotted_names({str(name): cell for name, cell in first if name is not None})
        layout = fitting_layout(source, layouts, names, shown)
        if not (rows := list(_rows_under(source, names, body, layout))):
            raise MechprobeError(f"{source} has a header but no rows. Add rows under it.")
    dotted = (name for name in layout.chosen if "." in name and name not in names)
    if unknown := [name for name in dotted if all(row.cell(name) is None for row in rows)]:
        raise lacking_columns(source, unknown, shown, "Choose from those.")
    return layout, rows


def _dotted_names(cells: dict[str, Any]) -> list[str]:
    """The names that reach a row's values."""
    return [name for name, _ in leaves({key: opened(cell) for key, cell in cells.items()})]


def _rows_under(source: str, top: list[Any], body: Grid, layout: Layout) -> Iterator[Row]:
    spelt = ["" if cell is None else str(cell).strip() for cell in top]
    names = list(map(column_name, spelt))
    width = max(i for i, name in enumerate(spelt) if name) + 1
    guarded = VERSION_COLUMN in names
    header = Header(map(unguard_formula, spelt) if guarded else spelt, layout.chosen)
    for number, cells in body:
        if len(cells) > len(top) and is_filled(cells[width:]):
            raise MechprobeError(
                f"{source}, row {number}: it has {len(cells)} cells, and the header has {width}. "
                'Name every column, and put "quotes" around any cell that holds the separator.'
            )
        # Only delimited text has "" for a nameless column, and only there can cells shift.
        if top[width : width + 1] == [""] and is_filled(cells[width : width + 1]):
            raise MechprobeError(
                f"{source}, row {number}: {str(cells[width])[:30]!r} stands under a column with no "
                'name. Put "quotes" around any cell that holds the separator, or name the column.'
            )
        # Files that were joined end to end repeat their header. One word alone may be a prompt.
        repeats = width > 1 and column_name(cells[0] or "") == names[0]
        if repeats and [column_name(cell or "") for cell in cells] == names:
            continue
        if guarded:
            cells = [unguard_formula(cell) if isinstance(cell, str) else cell for cell in cells]
        named = dict(zip(header.keys, cells, strict=False))
        yield _migrated(Row(source, number, named, header), layout)


def _migrated(row: Row, layout: Layout) -> Row:
    """A row that mechprobe wrote, as today's format holds it. Any other row stays as it is."""
    if not (stored := row.text(VERSION_COLUMN)):
        return row
    whole = re.fullmatch(r"(\d{1,9})([.,]0*)?", stored)
    if not whole or (version := int(whole[1])) > layout.format.version:
        raise row.error(
            f"its format version is {stored}, and this mechprobe reads up to "
            f'{layout.format.version}. Upgrade mechprobe, or rename "{VERSION_COLUMN}" if that '
            "column is your own."
        )
    if not version:
        return row
    cells = layout.format.migrate(row.cells, version, row.source)
    exact = str(row.cell(VERSION_COLUMN)) == str(version)
    return Row(row.source, row.number, cells, row.header, stored=version, exact=exact)
