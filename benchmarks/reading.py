"""Are reading and auditing linear in the rows? Prints a Markdown table.

python benchmarks/reading.py [--rows 5000 50000] [--formats csv jsonl xlsx parquet] [--repeats 3]

Times are the least CPU time of interleaved repeats. Memory is the peak that tracemalloc sees, in a
run of its own.
"""

import os
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
import tyro

import mechprobe as mp
from mechprobe.tasks.tables.grid import MAX_BYTES
from mechprobe.tasks.twins import effective_groups


def passages(rows: int) -> mp.ProbeTask:
    """One task, which is the audit's worst case. Every tenth passage nearly repeats another."""
    generator = random.Random(0)
    words = [f"w{number}" for number in range(5000)]
    labels = [f"label{row % 4}" for row in range(rows)]
    evidence = [" ".join([*generator.choices(words, k=80), label]) for label in labels]
    for row in range(9, rows, 10):
        evidence[row] = f"So {evidence[row - 4]}"
    return mp.ProbeTask("Which label?", evidence, labels, answers=labels)


def save(task: mp.ProbeTask, path: Path) -> Path:
    if path.suffix in (".xlsx", ".parquet"):
        columns = {"evidence": task.evidence, "label": task.labels, "answer": task.labels}
        frame = pd.DataFrame(columns).assign(question=task.question)
        (frame.to_excel if path.suffix == ".xlsx" else frame.to_parquet)(path, index=False)
    else:
        mp.tasks.write_tasks(task, path)
    return path


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def peak_mib(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def refuse(path: Path) -> None:
    with suppress(mp.MechprobeError):
        mp.read_tasks(path)
        raise AssertionError(f"{path} was read")


def main(
    rows: tuple[int, int] = (5000, 50000),
    formats: tuple[str, ...] = ("csv", "jsonl", "xlsx", "parquet"),
    repeats: int = 3,
) -> None:
    tasks = [passages(count) for count in rows]
    small, large = (f"{count:,} rows" for count in rows)
    print(f"| Step | Seconds, {small} | {large} | Ratio | Peak MiB, {small} | {large} | Ratio |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        steps = {
            f"Read {suffix}": [
                partial(mp.read_tasks, save(task, Path(folder, f"{len(task)}.{suffix}")))
                for task in tasks
            ]
            for suffix in formats
        }
        steps["Find twins"] = [partial(effective_groups, task) for task in tasks]
        steps["Audit"] = [partial(mp.tasks.audit, task) for task in tasks]
        for step, works in steps.items():
            runs = [[seconds(work) for work in works] for _ in range(repeats)]
            (a, b), (c, d) = map(min, zip(*runs, strict=True)), map(peak_mib, works)
            print(f"| {step} | {a:.2f} | {b:.2f} | {b / a:.1f} | {c:.0f} | {d:.0f} | {d / c:.1f} |")
        (large_file := Path(folder, "large.csv")).touch()
        os.truncate(large_file, MAX_BYTES + 1)
        (long_file := Path(folder, "long.csv")).write_text(
            "question,evidence,label\n" + "Q,e,l\n" * 5_000_000
        )
        print(f"\nRefusing a file over the size limit: {seconds(lambda: refuse(large_file)):.4f} s")
        print(f"Refusing 5,000,000 short rows: {seconds(lambda: refuse(long_file)):.1f} s")


if __name__ == "__main__":
    tyro.cli(main)
