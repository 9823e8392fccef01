"""How does the memory that `transfer` takes grow with the classes?

    python -m benchmarks.many_classes [--rows 2500] [--classes 50 250]

Each test runs in a fresh process, and its figure is the rise in that process's peak memory.
"""

import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np
import tyro

import mechprobe as mp
from mechprobe.results.activations import Activations


def simulated(rows: int, classes: int, seed: int) -> Activations:
    labels, means = np.arange(rows) % classes, np.random.default_rng(0).normal(size=(classes, 16))
    noise = np.random.default_rng(seed).normal(size=(rows, 16))
    return mp.as_activations(2 * means[labels] + noise, [f"class {n}" for n in labels])


def peak_megabytes() -> float:
    """From Linux's own count: `getrusage` would include the peak of the parent process."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def rise(path: Path, rows: int, classes: int) -> float:
    transfer, probes, acts = mp.transfer, mp.load_probes(path), simulated(rows, classes, 2)
    before = peak_megabytes()
    transfer(probes, acts)
    return peak_megabytes() - before


def main(rows: int = 2500, classes: tuple[int, ...] = (50, 250)) -> None:
    for count in classes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "probes.safetensors"
            mp.fit_probes(simulated(4 * count, count, 1)).save(path)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                megabytes = pool.apply(rise, (path, rows, count))
        print(f"{rows:,} rows of {count} classes: {megabytes:,.0f} MB")


if __name__ == "__main__":
    tyro.cli(main)
