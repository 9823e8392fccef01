"""How a sweep's time and memory grow with its tasks and with their examples. Needs Linux.

python benchmarks/growth.py [--parts tasks examples]

Each row is a fresh process on one thread, measured after a small sweep has warmed it up.
"""

import multiprocessing
import random
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

import mechprobe as mp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints import WORDS, save_checkpoint


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def colours(examples: int) -> mp.ProbeTask:
    """Passages of twenty random words and a colour."""
    draw, labels = random.Random(0), ["red", "green", "blue", "painted"] * (examples // 4)
    words = [word for word in WORDS.split() if word not in labels]
    evidence = [" ".join([*draw.choices(words, k=20), label]) for label in labels]
    return mp.ProbeTask("What is the colour of the door?", evidence, labels)


def measure(model: Path, tasks: list[mp.ProbeTask], options: dict[str, Any]) -> dict[str, float]:
    """CPU-seconds, and the peaks of all resident memory and of that which no file backs."""
    torch.set_num_threads(1)
    private = [0.0]

    def watch() -> None:
        while True:
            private[0] = max(private[0], megabytes("RssAnon"))
            time.sleep(0.02)

    with tempfile.TemporaryDirectory() as out:
        mp.sweep(model, colours(20), Path(out, "warm"), positions="last")
        threading.Thread(target=watch, daemon=True).start()
        before, started = megabytes("VmRSS"), time.thread_time()
        done = mp.sweep(model, tasks, Path(out, "measured"), **options)
        seconds, peak = time.thread_time() - started, megabytes("VmHWM")
        assert not done.failures
        cells = next(done.results()).bits.size
    return {"s": seconds, "before": before, "peak": peak, "private": private[0], "cells": cells}


def in_child(*arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def by_tasks(folder: Path) -> None:
    model, facts = save_checkpoint(folder / "narrow"), mp.read_tasks("facts")
    print("| Tasks | CPU-seconds | Per task | Peak, MB |\n|---|---|---|---|")
    for count in (5, 50):
        m = in_child(model, facts[:count], {})
        print(f"| {count} | {m['s']:.1f} | {m['s'] / count:.2f} | {m['peak']:.0f} |", flush=True)


def by_examples(folder: Path, width: int = 576) -> None:
    model = save_checkpoint(folder / "wide", hidden_size=width, num_hidden_layers=1)
    print(
        "| Examples | memory_gb | Cells | Activations, MB | CPU-seconds | Peak, MB "
        "| Peak less the start, MB | Peak that no file backs, MB |\n" + "|---" * 8 + "|"
    )
    for examples, budget in ((400, 4), (4000, 4), (4000, 0.1)):
        m = in_child(model, [colours(examples)], {"memory_gb": budget})
        print(
            f"| {examples} | {budget} | {m['cells']} | {examples * m['cells'] * width * 4e-6:.0f} "
            f"| {m['s']:.1f} | {m['peak']:.0f} | {m['peak'] - m['before']:.0f} "
            f"| {m['private']:.0f} |",
            flush=True,
        )


def main(parts: tuple[Literal["tasks", "examples"], ...] = ("tasks", "examples")) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            {"tasks": by_tasks, "examples": by_examples}[part](Path(folder))
            print()


if __name__ == "__main__":
    tyro.cli(main)
