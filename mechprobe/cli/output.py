"""What the analyses' commands print: a sweep's results, or its plan."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from mechprobe.analyses.behaviour.scores import Scores, pooled, save_scores
from mechprobe.analyses.behaviour.summary import AccuracySummary
from mechprobe.analyses.summaries import summary_of
from mechprobe.models.devices import dtype_name
from mechprobe.reports.build import REPORT_FILE
from mechprobe.results.schema import attribute
from mechprobe.results.store import DIFFERENCE_FILE, load_result
from mechprobe.sweeps.job import Job
from mechprobe.sweeps.outcome import TABLE_FILE, Sweep
from mechprobe.sweeps.runs import Run, file_name, grouped, key_of
from mechprobe.text import visible

_MOST_ANSWERED = 4


def print_results(sweep: Sweep) -> None:
    """The answers of a few runs, or a line for each of many; then where the files are."""
    finished = [run for run in sweep.runs if run.status != "failed"]
    for run in finished:
        if len(finished) <= _MOST_ANSWERED:
            _print(*_answers(run))
        else:
            _print(f"{run}: {summary_of(load_result(run.folder)).line()}")
    counts = Counter(run.status for run in sweep.runs)
    if finished or not sweep.runs:
        new, reused, failed = counts["new"], counts["reused"], counts["failed"]
        _print(f"Runs: {new} new, {reused} already done, {failed} failed.")
    if not sweep.table.empty:
        _print(*(f"Failed: {run}" for run in sweep.failures))
        _print(f"Table: {sweep.out / TABLE_FILE}", f"Report: {sweep.out / REPORT_FILE}")


def print_warnings(sweep: Sweep, told: Collection[str] = ()) -> None:
    """Each warning of the runs that wasn't `told` before them. One of only some runs names one."""
    finished = [run for run in sweep.runs if run.status != "failed"]
    having: dict[str, list[Run]] = {}
    for run in finished:
        files = [run.folder, *run.folder.glob(DIFFERENCE_FILE)]
        for warning in dict.fromkeys(
            w for f in files for w in attribute(load_result(f), "warnings")
        ):
            having.setdefault(warning, []).append(run)
    for warning, (first, *others) in having.items():
        if warning not in told:
            where = f" (In {first}{f', and {len(others)} more' * bool(others)}.)"
            logging.getLogger(__name__).warning(
                "Warning: %s", warning + where * (len(others) + 1 < len(finished))
            )


def print_plan(jobs: Sequence[Job], memory_gb: float) -> None:
    """Each run, and what those that are missing would take."""
    for job in jobs:
        job.take_stock()
        tokens = job.cost().tokens + job.cost().captured
        for run in job.runs:
            state = {"failed": "fails", "missing": "to do", "reused": "done "}[run.status]
            _print(f"{state}  {run}: {run.error or f'{tokens:,} tokens to go'}")
    for source in dict.fromkeys(job.source for job in jobs):
        size = f"{source.parameters:,} parameters in {dtype_name(source.cfg.dtype)}"
        _print(f"Model: {source.label}, {size}.")
    costs = [job.cost() for job in jobs]
    waiting = [(job, left) for job, left in zip(jobs, costs, strict=True) if left.models]
    weights = max(
        (c.models * j.source.parameters * j.source.cfg.dtype.itemsize for j, c in waiting),
        default=0,
    )
    totals = {"capture": sum(c.captured for c in costs), "run": sum(c.tokens for c in costs)}
    largest = max((c.memory for c in costs), default=0)
    spills = any(job.capture.memory > memory_gb * 1e9 for job, _ in waiting)
    _print(
        f"Runs: {sum(len(j.missing) for j in jobs)} to do of {sum(len(j.runs) for j in jobs)}.",
        f"Tokens: {', and '.join(f'{n:,} to {what}' for what, n in totals.items() if n) or 0}.",
        f"Memory: {_size(weights)} of weights and {_size(largest)} of activations"
        + (" (past --memory-gb, so in a temporary file)" if spills else "")
        + ", plus about 1.5 GB.",
        f"Disk: about {_size(sum(c.disk for c in costs))}, and the report.",
    )


def print_pooled_scores(sweep: Sweep) -> None:
    """Save and print the replies to several tasks as one sample, for each model and its edits."""
    finished = [run for run in sweep.runs if run.status != "failed"]
    for runs in (same for same in grouped(finished, lambda r: (r.model, r.edits)) if same[1:]):
        scored = [Scores(AccuracySummary(load_result(run.folder)).replies) for run in runs]
        title = [f"{len(runs)} tasks", runs[0].model, runs[0].edits]
        folder = sweep.out / file_name(key_of({"runs": [run.key for run in runs]}), *title)
        save_scores(scored, folder)
        _print("", f"{', '.join(filter(None, title))}, with 95% intervals")
        _print(*repr(pooled(scored)).split("\n"), f"Files: {folder}")


def _answers(run: Run) -> list[str]:
    """A run's answers and their limits, and its difference's. The report has the details."""
    lines = summary_of(load_result(run.folder)).brief()
    if (file := run.folder / DIFFERENCE_FILE).exists():
        lines += ["Against the intact model:", *map(str, summary_of(load_result(file)).answers)]
    return [str(run), *(f"  {line}".rstrip() for line in lines), f"  Files: {run.folder}", ""]


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _print(*lines: str) -> None:
    for line in lines:
        print(visible(line))
