"""Each run's part of a page. A page records its parts, so a rebuild takes them from the old one."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import xarray as xr

from mechprobe.analyses.summaries import summary_of
from mechprobe.pages.packing import fit_attention, pack_attention, script_json
from mechprobe.reports.content import run_text
from mechprobe.reports.numbers import run_numbers

# Attention that was thinned is packed afresh once it has this many times the room that it had.
_REGROWTH = 1.5
# report.html writes a run as three such lines. Users' text can't look like one: it holds no "<".
_DATA_LINE = re.compile(rb'<script type="application/json" id="(\w+)-[\w-]+">(.*)</script>')


@dataclass(frozen=True)
class Part:
    """A run's words, and where its numbers and attention wait in a spool, as two lines of JSON.

    `stamp` names the result's file and the code that read it. `attention_size` is that of the whole
    attention, and `room` what it was thinned for, if it was. `asked` is when the run was last made
    or asked for.
    """

    text: dict[str, Any]
    attention_size: int
    numbers_size: int
    offset: int
    stamp: str = ""
    asked: float = 0
    room: float | None = None
    reopen: Callable[[], xr.Dataset] | None = field(default=None, compare=False)


def make_part(result: xr.Dataset, spool: IO[bytes]) -> Part:
    """Do a run's share of the work."""
    summary = summary_of(result)
    numbers = script_json(run_numbers(summary))
    attention = script_json(pack_attention(summary.result))
    offset = _append(spool, numbers.encode(), attention.encode())
    return Part(run_text(summary), len(attention), len(numbers), offset)


def parts_in(page: Path, spool: IO[bytes]) -> dict[str, Part]:
    """The undamaged parts of an earlier page, by their stamps."""
    parts, data = {}, {}
    with suppress(OSError), page.open("rb") as lines:
        for found in filter(None, map(_DATA_LINE.match, lines)):
            data[found[1]] = found[2]
            if found[1] != b"part":
                continue
            with suppress(ValueError, KeyError, TypeError):
                record, lines_of_run = json.loads(found[2]), (data[b"numbers"], data[b"attention"])
                if record.pop("checksum") == _checksum(script_json(record).encode(), *lines_of_run):
                    parts[record["stamp"]] = Part(**record, offset=_append(spool, *lines_of_run))
    return parts


def stamp_of(file: Path, root: Path) -> str:
    """Changes whenever a result's file does, or the code that would make its part."""
    status = file.stat()
    described = (str(file.relative_to(root)), status.st_size, status.st_mtime_ns, _code())
    return _checksum(ascii(described).encode())


def part_lines(part: Part, room: float, spool: IO[bytes]) -> tuple[str, str, str]:
    """The JSON of a part's numbers, of its attention in `room` bytes, and of its record."""
    spool.seek(part.offset)
    numbers, attention = (spool.readline().decode().rstrip() for _ in range(2))
    had, reopen = part.room, part.reopen
    thinned = replace(part, room=room if part.attention_size > room else None)
    if had is not None and reopen and room >= min(_REGROWTH * had, part.attention_size):
        part, attention = thinned, fit_attention(pack_attention(reopen()), room)
    elif len(attention) > room:
        part, attention = thinned, fit_attention(json.loads(attention), room)
    return numbers, attention, part_record(part, numbers, attention)


def part_record(part: Part, numbers: str = "", attention: str = "") -> str:
    """What a later build needs to take the part up again. Only a stored result has any."""
    if not part.stamp:
        return script_json(None)
    record = {name: v for name, v in vars(part).items() if name not in ("offset", "reopen")}
    checksum = _checksum(*(line.encode() for line in (script_json(record), numbers, attention)))
    return script_json(record | {"checksum": checksum})


def _append(spool: IO[bytes], *lines: bytes) -> int:
    offset = spool.seek(0, 2)
    spool.writelines(line + b"\n" for line in lines)
    return offset


def _checksum(*lines: bytes) -> str:
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:24]


@cache
def _code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _checksum(*(file.read_bytes() for file in files))
