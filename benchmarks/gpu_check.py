"""Hold every analysis to the CPU's results, then time the main ones. It needs no network.

make gpu-check [DEVICE=cuda] [SHAPE=7b]

The 7B shape needs 14 GB of disk under TMPDIR, as much main memory, and a GPU of 24 GB.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
import tyro
from big_model import write_checkpoint
from circuits import score_edges
from forward import input_ids
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

import mechprobe as mp
from mechprobe.models.devices import describe_device, pick_device

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints import save_checkpoint
from tests.devices.agreement import differences, doors

_PAIRS = 4


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Wall time of a second run, once the device has finished."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        torch.zeros(1, device=device).item()
    return time.perf_counter() - started


@torch.no_grad()
def bare_seconds(folder: str, ids: list[list[int]], device: torch.device) -> float:
    """Hugging Face's base model on whole prompts sorted by length, at its best batch size."""
    model = AutoModel.from_pretrained(folder, dtype=torch.bfloat16).to(device).eval()
    rows = [torch.tensor(row, device=device) for row in sorted(ids, key=len)]

    def forward(size: int) -> None:
        for start in range(0, len(rows), size):
            model(pad_sequence(rows[start : start + size], batch_first=True), use_cache=False)

    return min(seconds(lambda size=size: forward(size), device) for size in (8, 32))


def timings(
    folder: str, device: torch.device, examples: int
) -> tuple[dict[str, float], list[list[int]]]:
    """Seconds for each kind of work, at the passwords' last four tokens; and the prompts' ids."""
    (task,) = mp.read_tasks("passwords")
    task = task.select([i for i in range(len(task)) if i % 30 < examples // 4])
    model, cells = (
        mp.load_model(folder, device=device, dtype="bfloat16"),
        {"positions": [-4, -3, -2, -1]},
    )
    acts = mp.capture(model, task, **cells)
    work = {
        f"capture of {len(task)} prompts": lambda: mp.capture(model, task, **cells),
        f"the estimator, at {acts.values[0, ..., 0].numel()} cells": lambda: mp.probe(acts),
    }
    for method in ("exact", "screened"):
        work[f"{method} patching of {_PAIRS} pairs"] = lambda method=method: mp.patch(
            model, task, acts.sites, method=method, max_pairs=_PAIRS, **cells
        )
    work[f"EAP-IG on {_PAIRS} short pairs"] = lambda: score_edges(
        model, doors().select(range(_PAIRS)), 5
    )
    taken = {name: seconds(each, device) for name, each in work.items()}
    return taken, input_ids(model, task)


def main(device: str = "cuda", shape: Literal["7b", "tiny"] = "7b") -> int:
    """Exits 1 if any analysis differs from the CPU's."""
    chosen, failed = pick_device(device), False
    print(f"Device: {describe_device(chosen)}, torch {torch.__version__}")
    for design in ("llama", "gpt2") if shape == "7b" else ("llama",):
        print(f"\nLargest difference from the CPU, as a share of the largest value ({design}):")
        for name, share, allowed in differences(chosen, design):
            failed |= not share <= allowed
            print(
                f"  {name:<20} {share:.0e}  {'ok' if share <= allowed else 'DIFFERS'}", flush=True
            )
    with tempfile.TemporaryDirectory() as folder:
        if shape == "7b":
            write_checkpoint(Path(folder), 32, torch.bfloat16)
        else:
            save_checkpoint(Path(folder), dtype=torch.bfloat16)
        taken, ids = timings(folder, chosen, 120 if shape == "7b" else 16)
        gc.collect()  # Ours leaves the device before Hugging Face's takes it.
        bare = bare_seconds(folder, ids, chosen)
    print(
        f"\nSeconds at the {shape} shape in bfloat16, and as a multiple of the bare forward pass:"
    )
    for name, each in ({"the bare forward pass": bare} | taken).items():
        print(f"  {name:<32} {each:8.2f}  {each / bare:6.2f}×")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(tyro.cli(main))
    except mp.MechprobeError as error:
        sys.exit(f"gpu-check: {error}")
