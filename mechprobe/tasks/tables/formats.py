"""Delimited text, JSON, Parquet and tables in memory, as grids. The content decides the format."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.storage.formats import VERSION_COLUMN
from mechprobe.tasks.conversations import is_conversation
from mechprobe.tasks.tables.columns import Layout, header_score, nearest_layout
from mechprobe.tasks.tables.grid import (
    HEADER_WITHIN,
    MAX_BYTES,
    Grid,
    Unusable,
    check_size,
    decode,
    filled_rows,
    read_bytes,
    unzipped_name,
)
from mechprobe.tasks.tables.nested import JsonNumber
from mechprobe.tasks.tables.treebank import treebank_grid

_ARROW_BATCH = 1024
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*[\[{\]])')
_TREEBANK_START = re.compile(r"\s*(?:#[^\r\n]*+\s++)++1(?:-\d+)?(?:\t[^\t\r\n]+){9}[\r\n]")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[ \t,;]*(?:\r\n|\r|\n)', re.IGNORECASE)


def read_grid(path: Path, layouts: Sequence[Layout], encoding: str | None) -> Grid:
    """The filled rows of a CSV, TSV, JSON, JSON Lines, xlsx, Parquet or CoNLL-U file."""
    content = read_bytes(path)
    if content.startswith(b"PK\x03\x04"):
        from mechprobe.tasks.tables.workbook import workbook_grid  # openpyxl is slow to import.

        return workbook_grid(path, content, layouts)
    if content.startswith(b"PAR1\x15") or content[:4] == content[-4:] == b"PAR1":
        return _parquet(path, content)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise MechprobeError(
            f"{path} is an old or password-protected Office file. Save it as plain xlsx or CSV."
        )
    text = _unfenced(decode(path, content, encoding))
    suffix = unzipped_name(path).suffix.lower()
    if suffix == ".conllu" or _TREEBANK_START.match(text):
        return treebank_grid(path, text)
    named_json = suffix in (".json", ".jsonl", ".ndjson")
    if _JSON_START.match(text):
        return _json(path, text, layouts)
    header, separator = _header_line(text, layouts)
    if named_json and not header_score(layouts, _cells(header, separator)).share:
        return _json(path, text, layouts)
    grid = _delimited(path, text, separator, _skips_spaces(header, separator, layouts))
    if VERSION_COLUMN not in header.split(separator):
        _refuse_swallowed_rows(path, grid, separator)
    return grid


def _unfenced(text: str) -> str:
    """The table inside a Markdown code block, as chat models give it, on the same lines."""
    fence = re.match(r"```\w*(?=[\r\n])", text)
    return text[fence.end() :].rstrip().removesuffix("```") if fence else text


def _header_line(text: str, layouts: Sequence[Layout]) -> tuple[str, str]:
    """The early line that is most like a header, and the separator under which it is."""
    declared = _SEPARATOR_LINE.match(text)
    lines = re.split(r"\r\n|\r|\n", text[: 2**16])[:HEADER_WITHIN]
    separators = (declared[1].strip('" ') if declared else "") + ",\t;|"
    ways = itertools.product(lines, separators)
    return max(ways, key=lambda way: header_score(layouts, _cells(*way)))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _skips_spaces(header: str, separator: str, layouts: Sequence[Layout]) -> bool:
    """Whether a space after a separator is padding. For prompts, the header must have it too."""
    if VERSION_COLUMN in header.split(separator):
        return False
    verbatim = nearest_layout(layouts, _cells(header, separator)).verbatim
    return not verbatim or f"{separator} " in header


def _delimited(path: Path, text: str, separator: str, skip_spaces: bool) -> Grid:
    # Excel hides its "sep=" line, so that line gets no row number.
    declared = _SEPARATOR_LINE.match(text)
    text = text[declared.end() :] if declared else text
    usual_limit = csv.field_size_limit(MAX_BYTES)
    try:
        return filled_rows(
            path, _split(path, text, delimiter=separator, skipinitialspace=skip_spaces)
        )
    except MechprobeError:
        if separator != "\t":
            raise
        # Many programs write TSV with no quoting, so that a passage may open with a quotation.
        return filled_rows(path, _split(path, text, delimiter=separator, quoting=csv.QUOTE_NONE))
    finally:
        csv.field_size_limit(usual_limit)


def _refuse_swallowed_rows(path: Path, grid: Grid, separator: str) -> None:
    """One stray quotation mark, and another some rows on, make a single cell of all between."""
    for number, cells in grid:
        lines = list(filter(None, re.split(r"[\r\n]+", separator.join(cells))))
        if len(lines) > 1 and len(cells) > 1:
            rows = [line.split(separator) for line in lines]
            # Prose has commas but no tabs, so with commas the lines must also open alike.
            alike = separator == "\t" or (len(cells) > 2 and len({row[0] for row in rows}) == 1)
            if alike and all(len(row) == len(cells) for row in rows):
                raise MechprobeError(
                    f"{path}, row {number}: a quotation mark opens a cell that runs over "
                    f"{len(lines)} lines, each of which looks like a row. If they are rows, put "
                    'that cell in "quotes" and double each quotation mark inside it. If they are '
                    "one cell, save the table as xlsx or JSON Lines."
                )


def _split(path: Path, text: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    number = 0
    lines = (line[0] for line in re.finditer(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+", text))
    try:
        for number, cells in enumerate(csv.reader(lines, strict=True, **dialect), start=1):
            yield number, cells
    except csv.Error as error:
        raise MechprobeError(
            f"{path}, row {number + 1}: a quotation mark is out of place or never closed "
            f'({error}). Put the whole cell in "quotes", and double each quotation mark inside it.'
        ) from error


def _json(path: Path, text: str, layouts: Sequence[Layout]) -> Grid:
    values = filled_rows(path, _json_values(path, re.sub(r"\r\n?", "\n", text)))
    if len(values) == 1 and (records := _records_in(values[0][1], layouts)) is not None:
        values = filled_rows(path, enumerate(records, start=2))
    if values and all(isinstance(record, list) for _, record in values):
        return [(number, record) for number, (_, record) in enumerate(values, start=1)]
    for number, record in values:
        if not isinstance(record, dict):
            raise MechprobeError(
                f"{path}, row {number}: this is not a JSON object. Give one object per row."
            )
    return values


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line. Numbers keep their spelling, as labels are text."""

    def record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        cells = dict(pairs)
        for key, value in pairs if len(cells) < len(pairs) else ():
            if cells[key] != value:
                cells[key] = Unusable(
                    f"is a key twice in the JSON at line {line}, with two values. Keep one."
                )
        return cells

    decoder = json.JSONDecoder(
        object_pairs_hook=record,
        parse_int=JsonNumber,
        parse_float=JsonNumber,
        parse_constant=lambda _: None,
        strict=False,
    )
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise MechprobeError(
                f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON "
                f"({error.msg}). Mend it there, or export the file again."
            ) from error
        except RecursionError as error:
            raise MechprobeError(
                f"{path}, line {line}: the JSON is nested too deeply. Give one flat object per row."
            ) from error
        yield line, value


def _records_in(value: Any, layouts: Sequence[Layout]) -> list[Any] | None:
    """The rows of a whole JSON document, in the layouts of pandas and of most web services."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]]
    lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1 and not (
        is_conversation(lists[0]) and header_score(layouts, list(value)).named
    ):
        return lists[0]
    columns = list(value.values())
    if len(lists) == 1:  # A file of one row, which holds a conversation.
        return None
    if columns and all(isinstance(column, list) for column in columns):
        return [list(value), *map(list, itertools.zip_longest(*columns))]
    if columns and all(isinstance(column, dict) for column in columns):
        if header_score(layouts, list(columns[0])).share > header_score(layouts, list(value)).share:
            return columns
        index = dict.fromkeys(key for column in columns for key in column)
        return [list(value), *([column.get(key) for column in columns] for key in index)]
    return None


def is_frame(source: object) -> bool:
    """Whether this is a DataFrame or a `datasets.Dataset`. Neither library is imported to tell."""
    return hasattr(source, "itertuples") or (
        hasattr(source, "with_format") and hasattr(source, "iter")
    )


def frame_grid(frame: Any) -> tuple[str, Grid]:
    """What messages call a table in memory, and its rows."""
    if not hasattr(frame, "itertuples"):
        batches = frame.with_format("arrow").iter(batch_size=_ARROW_BATCH)
        return "Dataset", filled_rows("Dataset", enumerate(_arrow_rows("Dataset", batches), 1))
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    rows = ([c.tolist() if hasattr(c, "tolist") else c for c in row] for row in cells)
    return "DataFrame", filled_rows("DataFrame", enumerate([list(frame.columns), *rows], start=1))


def _parquet(path: Path, content: bytes) -> Grid:
    """The filled rows of a Parquet file."""
    import pyarrow.parquet  # Slow to import, and most files are text.

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        check_size(path, size)
        # A value that is stored once may fill every row, so a large file is read in small steps.
        batches = file.iter_batches(batch_size=min(max(MAX_BYTES // (size + 1), 8), _ARROW_BATCH))
        return filled_rows(path, enumerate(_arrow_rows(path, batches), start=1))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise MechprobeError(
            f"{path} is a damaged Parquet file ({error}). Download or export it again."
        ) from error


def _arrow_rows(source: object, batches: Iterable[Any]) -> Iterator[list[Any]]:
    size = 0
    for number, batch in enumerate(batches):
        if not number:
            yield batch.schema.names
        check_size(source, size := size + batch.nbytes)
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield [cell if cell == cell else None for cell in row]  # NaN is a gap.
