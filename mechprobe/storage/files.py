"""Writing files safely: whole or not at all, under harmless names, with text kept as text."""

import csv
import os
import re
import unicodedata
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mechprobe.errors import MechprobeError

if TYPE_CHECKING:
    from pandas import DataFrame

PathLike = str | os.PathLike[str]

# Apostrophes before the trigger count too, so that guarding can be undone exactly.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` only if the block ends well."""
    target = Path(path).expanduser()
    temporary = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise MechprobeError(
            f"Can't write {target}: {error.strerror or error}. "
            "Check the path, its permissions and the free space."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def safe_name(text: str, limit: int = 48) -> str:
    """One readable path component from any text. Different texts may share a name."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())
    return "-".join(words).encode()[:limit].decode(errors="ignore").rstrip("-") or "unnamed"


def _guard_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard_formula(text: str) -> str:
    """Undo `_guard_formula`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_csv(
    path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]], delimiter: str = ","
) -> None:
    """Write a table atomically, as UTF-8, guarding its text against spreadsheets."""
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_guard_formula, header))
        for row in rows:
            writer.writerow(_guard_formula(cell) if isinstance(cell, str) else cell for cell in row)


def write_table(path: PathLike, table: "DataFrame", version: int) -> None:
    """Write a table as CSV, with its format's version in a last column and gaps left empty."""
    cells = table.astype(object).where(table.notna(), "").assign(format_version=version)
    write_csv(path, list(cells.columns), cells.itertuples(index=False))


def without_folders(name: PathLike) -> str:
    """A file's or folder's own name, for what may be sent to others. A hub id stays whole."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    is_path = isinstance(name, os.PathLike) or path.is_absolute() or os.path.lexists(path)
    return Path(os.path.abspath(path)).name if is_path and name else str(name)  # noqa: PTH100
