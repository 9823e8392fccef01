"""Time the sweep over 0 to 5 irrelevant passages, with and without reuse of shared beginnings.

python benchmarks/reuse.py TASKS [--model M] [--examples 40]
"""

import math
import tempfile
from unittest.mock import patch

import torch
import tyro
import xarray as xr
from forward import Clock, spread, token_count

import mechprobe as mp
from mechprobe.engine import prefixes
from mechprobe.models import DEFAULT_MODEL


def main(tasks: str, /, model: str = DEFAULT_MODEL, examples: int = 40) -> None:
    """Time whole sweeps, to their reports. Reuse goes before and after, and its mean counts."""
    torch.set_num_threads(1)
    task, clock = spread(mp.read_tasks(tasks)[0], examples), Clock()
    variants = [mp.tasks.with_irrelevant(task, count) for count in range(6)]
    loaded = mp.load_model(model, device="cpu", dtype="float32")
    mp.probe(loaded, task, layers=0, positions="last")

    def sweep(name: str) -> list[xr.DataArray]:
        with tempfile.TemporaryDirectory() as out:
            with clock.timing(name):
                done = mp.sweep(loaded, variants, out, sites="resid_post", positions="last")
            return [result.bits for result in done.results()]

    reused = sweep("with")
    with patch.object(prefixes, "LEAST_SAVING", math.inf):
        plain = sweep("without")
    sweep("with")
    tokens = sum(token_count(loaded, variant) for variant in variants)
    gap = max(float(abs(a - b).max()) for a, b in zip(reused, plain, strict=True))
    print(f"{model}: 6 variants of {len(task)} examples, {tokens} tokens")
    print(f"with reuse: {clock['with'] / 2:.1f} s\nwithout: {clock['without']:.1f} s")
    print(f"{2 * clock['without'] / clock['with']:.2f} times faster; bits differ by {gap:.1e}")


if __name__ == "__main__":
    tyro.cli(main)
