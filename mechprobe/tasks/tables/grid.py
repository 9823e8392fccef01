"""A file's bytes and text, and the grid of cells that every format becomes, within their limits."""

import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet

from mechprobe.errors import MechprobeError

MAX_BYTES, MAX_ROWS = 256 * 2**20, 500_000
HEADER_WITHIN = 50  # The header is looked for in this many rows.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Excel's code pages for Russian, Chinese, Japanese and Korean. They are only guessed, to refuse.
_CODE_PAGES = ["cp1251", "gb18030", "big5hkscs", "cp932", "cp949"]

Grid = list[tuple[int, Any]]
"""Numbered rows. Either all are dictionaries, or all are lists with a header among the first."""


@dataclass(frozen=True)
class Unusable:
    """A cell that is an error if its column is read. `why` follows the column's name in it."""

    why: str


@dataclass(frozen=True)
class Shown:
    """A spreadsheet's number, with the text that its format shows."""

    value: float
    text: str

    def __str__(self) -> str:
        return self.text


def filled_rows(source: object, rows: Iterable[tuple[int, Any]]) -> Grid:
    """The rows that aren't empty. Reading stops as soon as there are too many."""
    grid = list(itertools.islice((row for row in rows if is_filled(row[1])), MAX_ROWS + 2))
    if len(grid) > MAX_ROWS + 1:
        raise MechprobeError(
            f"{source} has over {MAX_ROWS:,} rows, which is the limit. Split it into several files."
        )
    return grid


def is_filled(cells: Any) -> bool:
    """Whether a row holds anything."""
    if not isinstance(cells, dict | list):
        return True
    values = cells.values() if isinstance(cells, dict) else cells
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in values)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's refusal to read a path into the user's error."""
    try:
        yield
    except OSError as error:
        raise MechprobeError(f"Can't read {path}: {error.strerror}. Check the path.") from error


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped, if it is within the size limit."""
    with reading(path):
        check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            # A pipe has no size until it is read.
            content = file.read(-1 if path.is_file() else MAX_BYTES + 1)
    check_size(path, len(content))
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise MechprobeError(
                f"{path} is a damaged gzip file ({error}). Download or pack it again."
            ) from error
        check_size(path, len(content))
    return content


def unzipped_name(path: Path) -> Path:
    """The path without a final ".gz"."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """A text file's lines, as an editor counts them, without the empty ones at its end."""
    return re.split(r"\r\n|\r|\n", decode(path, read_bytes(path), encoding).rstrip())


def check_size(path: object, size: int) -> None:
    """Refuse a file that is over the size limit."""
    if size > MAX_BYTES:
        raise MechprobeError(
            f"{path} is over the limit of {MAX_BYTES // 2**20} MiB, which applies unpacked. "
            "Split it into several files."
        )


def decode(path: Path, content: bytes, encoding: str | None) -> str:
    """The text in a file."""
    chosen = (
        encoding
        or chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=_ENCODINGS + _CODE_PAGES,
            no_match_encoding="utf-8",
        )["encoding"]
    )
    if not encoding and chosen and not chosen.lower().startswith(("utf", "ascii", "windows-1252")):
        raise MechprobeError(
            f"{path} is not Unicode or Windows-1252, and seems to be {chosen}. Save it as UTF-8, "
            f'or name its encoding: --encoding {chosen} (encoding="{chosen}").'
        )
    try:
        text = content.decode(chosen or "utf-8").lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise MechprobeError(
            f"{path} is not text in a known encoding ({error}). "
            "Save it as UTF-8, or name its encoding with --encoding."
        ) from error
    # Bytes can't tell Windows-1252 from the other old encodings, but a reader can.
    if chosen == "Windows-1252" and not encoding and (mark := re.search(r"[^\0-\x7f]", text)):
        logging.getLogger(__name__).warning(
            "%s is not Unicode, and was read as Windows-1252: %r. If that looks wrong, name its "
            "encoding with --encoding.",
            path,
            text[max(mark.start() - 12, 0) : mark.end() + 24],
        )
    if not text.strip():
        raise MechprobeError(f"{path} is empty. Give a file with a header and rows.")
    return text
