"""A run's folder: it appears whole or not at all, and what is in it is checked before reuse."""

import filecmp
import glob
import logging
import shutil
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import xarray as xr
from matplotlib.figure import Figure
from PIL import Image

from mechprobe.analyses.summaries import summary_of
from mechprobe.errors import MechprobeError
from mechprobe.plot.files import figure_files
from mechprobe.results.schema import with_attributes
from mechprobe.results.store import RESULT_FILE, load_result, save_result
from mechprobe.storage.files import atomic_path, write_table
from mechprobe.sweeps.runs import Run

_Writer = Callable[[Path], None]


def check_writable(out: Path) -> None:
    """Find out now, and not after the first run, that results can't be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise MechprobeError(
            f"Can't write in {out}: {error.strerror}. Give a folder that you can write in."
        ) from error


def stored_result(run: Run) -> xr.Dataset | None:
    """The result in the run's folder, if it is undamaged and was made from the run's inputs."""
    try:
        result = load_result(run.folder / RESULT_FILE)
    except MechprobeError:
        return None
    return with_revision(run, result) if result.attrs.get("key") == run.key else None


def with_revision(run: Run, result: xr.Dataset) -> xr.Dataset:
    """A key holds a commit. The result also says what the user called it, for figures' legends."""
    return with_attributes(result, revision=run.revision) if run.revision else result


def is_done(run: Run) -> bool:
    """Whether the run's whole result is on disk."""
    if (result := stored_result(run)) is None and (file := run.folder / RESULT_FILE).exists():
        logging.getLogger(__name__).warning("%s is damaged, so its run is done again.", file)
    return result is not None and "incomplete" not in result.attrs


def restore(run: Run) -> None:
    """Make again whichever of a reused run's tables and figures is missing or damaged."""
    if run.status == "reused":
        for name, write in derived_files(load_result(run.folder)).items():
            if not _is_sound(run.folder / name, write):
                write(run.folder / name)
        _remove_drafts(run.folder)


def finish(run: Run, result: xr.Dataset, command: str) -> None:
    """Write a run's files beside its folder, then move them in at once."""
    result = with_attributes(with_revision(run, result), key=run.key, command=command)
    folder = run.folder
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.tmp")
    # One level down, where nothing looks for results.
    files = draft / "run"
    writers = derived_files(result) | {RESULT_FILE: partial(save_result, result)}
    try:
        for name, write in writers.items():
            write(files / name)
        try:
            files.rename(folder)
        except OSError:  # The folder exists, and may hold files of the user's own.
            for name in writers:
                (files / name).replace(folder / name)
    except (OSError, MechprobeError) as error:
        # Another process that finished the same run first has removed this draft.
        if stored_result(run) is None:
            cause = error.__cause__ or error
            raise MechprobeError(
                f"Can't write {folder}: {getattr(cause, 'strerror', None) or cause}. Check the "
                "permissions and the free space, then run the same command again: finished runs "
                "are kept."
            ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _remove_drafts(folder)
    run.status = "new"
    if missing := result.attrs.get("incomplete"):
        run.status, run.error = "failed", f"{missing} The rest is in {folder}."


def _remove_drafts(folder: Path) -> None:
    """Clear away what killed processes left of a run that is now finished."""
    for draft in folder.parent.glob(f".{glob.escape(folder.name)}.*.tmp"):
        shutil.rmtree(draft, ignore_errors=True)


def _is_sound(file: Path, write: _Writer) -> bool:
    """Whether a figure's checksums hold, or a table is what the result gives."""
    try:
        if file.suffix == ".png":
            with Image.open(file, formats=["PNG"]) as image:
                image.verify()
            return True
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, file.name))
            return filecmp.cmp(Path(folder, file.name), file, shallow=False)
    except (OSError, SyntaxError):  # Pillow raises the second for a wrong checksum.
        return False


def derived_files(result: xr.Dataset) -> dict[str, _Writer]:
    """By file name, what writes each of a result's figures and tables."""
    summary = summary_of(result)
    files: dict[str, _Writer] = {n: partial(_draw, f) for n, f in figure_files(summary).items()}
    for name, (table, kind) in summary.tables().items():
        files[f"{name}.csv"] = partial(write_table, table=table, version=kind.version)
    return files | summary.exports()


def _draw(figure: Callable[[], Figure], path: Path) -> None:
    with atomic_path(path) as temporary:
        figure().savefig(temporary, format="png")
