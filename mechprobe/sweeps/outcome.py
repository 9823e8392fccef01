"""What a sweep leaves: its runs, their differences, their combined table and the report."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import xarray as xr

from mechprobe.analyses.comparing.compare import compare
from mechprobe.errors import MechprobeError
from mechprobe.reports.build import report_folder
from mechprobe.results.schema import with_attributes
from mechprobe.results.store import DIFFERENCE_FILE, load_result, save_result
from mechprobe.results.table import Setting, combine, save_table
from mechprobe.sweeps.folders import derived_files, stored_result, with_revision
from mechprobe.sweeps.job import Job
from mechprobe.sweeps.runs import Run

TABLE_FILE = "table.csv"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` returns.

    `runs` are this shard's, in order. `table` averages over the tasks whose runs are finished,
    whichever shard did them, and counts them in `tasks`.
    """

    out: Path
    runs: Sequence[Run]
    table: pd.DataFrame

    @property
    def failures(self) -> list[Run]:
        """The runs that failed, each with its `error`."""
        return [run for run in self.runs if run.status == "failed"]

    def results(self) -> Iterator[xr.Dataset]:
        """The results of the other runs, read one at a time."""
        finished = (run for run in self.runs if run.status != "failed")
        return (with_revision(run, load_result(run.folder)) for run in finished)

    def __repr__(self) -> str:
        counts = Counter(run.status for run in self.runs).items()
        return f"Sweep({str(self.out)!r}{''.join(f', {n} {status}' for status, n in counts)})"


def conclude(out: Path, runs: Sequence[Run], all_shards: Sequence[Run]) -> Sweep:
    """Write the table and the report from what is on disk."""
    table = combine(
        (Setting(run.model, run.edits, run.protocol), result)
        for run in all_shards
        if (result := stored_result(run)) is not None
    )
    if not table.empty:
        save_table(table, out / TABLE_FILE)
        report_folder(out, current=[run.folder for run in all_shards])
    return Sweep(out, runs, table)


def write_differences(jobs: Sequence[Job]) -> None:
    """Keep each edited run less its intact run in the former's folder, once both are finished."""
    runs = [((job.task.digest(), run.model, run.protocol), run) for job in jobs for run in job.runs]
    intact = {setting: run for setting, run in runs if not run.edits}
    for setting, run in runs:
        if run.edits and setting in intact:
            _write_difference(run, intact[setting])


def _write_difference(edited: Run, intact: Run) -> None:
    file, key = edited.folder / DIFFERENCE_FILE, f"{edited.key} {intact.key}"
    with suppress(MechprobeError):
        if load_result(file).attrs.get("key") == key:
            return
    if (a := stored_result(edited)) is None or (b := stored_result(intact)) is None:
        return
    try:
        difference = compare(a, b)
    except MechprobeError as error:  # As after an erasure, which leaves half of the examples.
        logging.getLogger(__name__).info("%s has no difference. %s", edited, error)
        return
    draw_first_figure, *_ = derived_files(difference).values()
    draw_first_figure(file.with_suffix(".png"))
    save_result(with_attributes(difference, key=key), file)
