"""Each edited run less the intact run of its task and model, kept in the edited run's folder."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from mechprobe.analyses.comparing.compare import compare
from mechprobe.errors import MechprobeError
from mechprobe.plot.maps import heatmap
from mechprobe.results.schema import with_attributes
from mechprobe.results.store import DIFFERENCE_FILE, load_result, save_result
from mechprobe.sweeps.folders import drawing, stored_result
from mechprobe.sweeps.plan import Job
from mechprobe.sweeps.runs import Run


def write_differences(jobs: Sequence[Job]) -> None:
    """Write those that are missing, for the runs of which both sides are finished."""
    intact = {(job.source, job.task.digest()): job for job in jobs if not job.edits}
    for job in jobs:
        if job.edits and (other := intact.get((job.source, job.task.digest()))):
            for edited, plain in zip(job.runs, other.runs, strict=True):
                _write(edited, plain)


def _write(edited: Run, intact: Run) -> None:
    file, key = edited.folder / DIFFERENCE_FILE, f"{edited.key} {intact.key}"
    with suppress(MechprobeError):
        if load_result(file).attrs.get("key") == key:
            return
    a, b = (stored_result(run.folder, run.key) for run in (edited, intact))
    if a is None or b is None:
        return
    try:
        difference = compare(a, b)
    except MechprobeError as error:  # As after an erasure, which leaves half of the examples.
        logging.getLogger(__name__).info("%s has no difference. %s", edited, error)
        return
    drawing(partial(heatmap, difference))(file.with_suffix(".png"))
    save_result(with_attributes(difference, key=key), file)
