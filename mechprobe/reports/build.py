"""The report: one offline page for one run or many."""

import logging
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import xarray as xr

from mechprobe.errors import MechprobeError
from mechprobe.pages.templates import template
from mechprobe.reports.content import make_distinct, mark_superseded
from mechprobe.reports.parts import Part, make_part, part_lines, part_record, parts_in, stamp_of
from mechprobe.results.privacy import leave_out_text
from mechprobe.results.store import DIFFERENCE_FILE, RESULT_FILE, load_result
from mechprobe.storage.files import PathLike, atomic_path

REPORT_FILE = "report.html"
_WITHOUT_TEXT_FILE = "report-without-text.html"

# Bytes that a page may take: for each of a few runs, and for up to 50. More runs get more.
_ROOM_PER_RUN = 7_500_000
_ROOM_FOR_50 = 28_000_000
# A part's record grows by less than this when its attention is thinned.
_RECORD_GROWTH = 32


def report(
    results: xr.Dataset | Iterable[xr.Dataset], path: PathLike, *, without_text: bool = False
) -> Path:
    """Write one self-contained HTML page for a result or for several, and return its path.

    Results are taken one at a time, so a generator keeps only one in memory. Where all their
    attention would make the page too large to mail, it keeps the largest weights and says so.
    `without_text` leaves out the examples' text and attention. Labels and the task's name stay.

    Returns:
        The page's path.

    Raises:
        MechprobeError: There are no results, or the page can't be written.

    Example:
        mp.report(result, "report.html")
    """
    if isinstance(results, xr.Dataset) or not isinstance(results, Iterable):
        results = [results]
    page = _checked(Path(path).expanduser())
    # A run's share of the page is known only when all have been seen, so their bulk waits on disk.
    with atomic_path(page) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:
        parts = [make_part(leave_out_text(r) if without_text else r, spool) for r in results]
        if not parts:
            raise MechprobeError("There are no results to report. Give at least one.")
        _write(draft, parts, spool, problems=[])
    return page


def report_folder(
    folder: PathLike, current: Iterable[PathLike] = (), without_text: bool = False
) -> Path:
    """Write `report.html` in `folder`, from its own stored result and those of its subfolders.

    A run's `difference.nc` is listed after it. Only results that are new or changed are read: the
    rest come from the page that is replaced. A result that can't be read is named in a logged
    warning and in the page, and passed over.

    Of two runs of one name with different examples, the earlier is marked as superseded. `current`
    names the folders of runs that were just asked for, which count as the latest though reused.
    A page `without_text` has a name of its own, so that the next run doesn't put the text back.
    """
    root = Path(folder).expanduser()
    runs = [root, *sorted(root.glob("*/"))]
    files = [f for run in runs for name in (RESULT_FILE, DIFFERENCE_FILE) for f in run.glob(name)]
    if not files:
        raise MechprobeError(
            f"{root} holds no {RESULT_FILE}, nor does any folder in it. "
            "Give the folder that was probe's --out."
        )
    page = _checked(root / (_WITHOUT_TEXT_FILE if without_text else REPORT_FILE))
    asked = {Path(run).name for run in current}

    def read(file: Path) -> xr.Dataset:
        return leave_out_text(load_result(file)) if without_text else load_result(file)

    parts, problems, now = [], [], time.time()
    with atomic_path(page) as draft, tempfile.TemporaryFile(dir=root) as spool:
        earlier = {} if without_text else parts_in(page, spool)
        for file in files:
            try:
                stamp, made = stamp_of(file, root), file.stat().st_mtime
                part = earlier.get(stamp) or make_part(read(file), spool)
            except (MechprobeError, FileNotFoundError) as error:
                logging.getLogger(__name__).warning("Left %s out of the report. %s", file, error)
                problems.append(str(file.relative_to(root)))
                continue
            last = now if file.parent.name in asked else max(made, part.asked)
            parts.append(replace(part, stamp=stamp, asked=last, reopen=partial(read, file)))
        if not parts:
            raise MechprobeError(f"No result in {root} can be read. Run its command again.")
        mark_superseded([part.text for part in parts], [part.asked for part in parts])
        _write(draft, sorted(parts, key=lambda part: part.text["superseded"]), spool, problems)
    return page


def _checked(page: Path) -> Path:
    if page.is_dir():
        raise MechprobeError(f"{page} is a folder. Name a file, such as {page / REPORT_FILE}.")
    return page


def _write(draft: Path, parts: Sequence[Part], spool: IO[bytes], problems: list[str]) -> None:
    runs = [dict(part.text) for part in parts]
    make_distinct(runs)
    page, text = template("report.html"), {"runs": runs, "problems": problems}
    empty = page.generate(text, data=[("", "", part_record(part)) for part in parts])
    taken = sum(len(piece.encode(errors="replace")) for piece in empty)
    taken += sum(part.numbers_size + _RECORD_GROWTH for part in parts)
    room = min(_ROOM_PER_RUN * len(runs), _ROOM_FOR_50 * max(1, len(runs) / 50))
    share = _fair_share([part.attention_size for part in parts], room - taken)
    data = (part_lines(part, share, spool) for part in parts)
    with draft.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page.generate(text, data=data))


def _fair_share(sizes: list[int], room: float) -> float:
    """The most that any one may take, when the small take only what they need."""
    for served, size in enumerate(sorted(sizes)):
        if size > (share := room / (len(sizes) - served)):
            return max(share, 0)
        room -= size
    return max(sizes)
