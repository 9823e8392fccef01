"""What the analyses' commands print: a sweep's results, or its plan."""

from collections import Counter
from collections.abc import Sequence

from mechprobe.analyses.summaries import summary_of
from mechprobe.models.devices import dtype_name
from mechprobe.reports.build import REPORT_FILE
from mechprobe.results.store import DIFFERENCE_FILE, load_result
from mechprobe.sweeps.costs import cost, to_do
from mechprobe.sweeps.outcome import TABLE_FILE, Sweep
from mechprobe.sweeps.plan import Job
from mechprobe.sweeps.runs import Run
from mechprobe.text import visible

_MOST_IN_FULL = 4


def print_results(sweep: Sweep) -> None:
    """A few runs in full, or a line for each of many; then where the files are."""
    finished = [run for run in sweep.runs if run.status != "failed"]
    for run in finished:
        _print(
            *(
                _in_full(run, run is finished[-1])
                if len(finished) <= _MOST_IN_FULL
                else [_in_brief(run)]
            )
        )
    counts = Counter(run.status for run in sweep.runs)
    if finished or not sweep.runs:
        new, reused, failed = counts["new"], counts["reused"], counts["failed"]
        _print(f"Runs: {new} new, {reused} already done, {failed} failed.")
    if not sweep.table.empty:
        _print(*(f"Failed: {run}" for run in sweep.failures))
        _print(f"Table: {sweep.out / TABLE_FILE}", f"Report: {sweep.out / REPORT_FILE}")


def print_plan(jobs: Sequence[Job], memory_gb: float) -> None:
    """Each run, and what those that are missing would take."""
    missing = [to_do(job) for job in jobs]
    costs = list(map(cost, jobs, missing))
    for job, numbers in zip(jobs, missing, strict=True):
        for number, run in enumerate(job.runs):
            state = "fails" if job.error else "to do" if number in numbers else "done "
            _print(f"{state}  {run}: {job.error or f'{job.tokens:,} tokens'}")
    for source in dict.fromkeys(job.source for job in jobs):
        _print(
            f"Model: {source.name}, {source.parameters:,} parameters in "
            f"{dtype_name(source.cfg.dtype)}."
        )
    waiting = [(job, left) for job, left in zip(jobs, costs, strict=True) if left.models]
    weights = max(
        (c.models * j.source.parameters * j.source.cfg.dtype.itemsize for j, c in waiting),
        default=0,
    )
    tokens = {"capture": sum(c.captured for c in costs), "run": sum(c.tokens for c in costs)}
    largest = max((c.memory for c in costs), default=0)
    spills = any(job.capture.memory > memory_gb * 1e9 for job, _ in waiting)
    _print(
        f"Runs: {sum(map(len, missing))} to do of {sum(len(job.runs) for job in jobs)}.",
        f"Tokens: {', and '.join(f'{n:,} to {what}' for what, n in tokens.items() if n) or 0}.",
        f"Memory: {_size(weights)} of weights and {_size(largest)} of activations"
        + (" (past --memory-gb, so in a temporary file)" if spills else "")
        + ", plus about 1.5 GB.",
        f"Disk: about {_size(sum(c.disk for c in costs))}, and the report.",
    )


def _in_full(run: Run, define: bool) -> list[str]:
    """A run's summary, and that of its difference. With `define`, the terms are explained."""
    compared = (file := run.folder / DIFFERENCE_FILE).exists()
    lines = summary_of(load_result(run.folder)).lines(define=define and not compared)
    if compared:
        lines += [
            "",
            "Against the intact model:",
            *summary_of(load_result(file)).lines(define=define),
        ]
    return [str(run), *(f"  {line}".rstrip() for line in lines), f"  Files: {run.folder}", ""]


def _in_brief(run: Run) -> str:
    return f"{run}: {summary_of(load_result(run.folder)).line()}"


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _print(*lines: str) -> None:
    for line in lines:
        print(visible(line))
