"""Peak memory of capturing a span's mean, as the span and the number of examples grow.

python benchmarks/long_turns.py

Each capture has a new process, on a random LLaMA of 8 layers and width 128. Needs Linux.
"""

import re
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

import torch

import mechprobe as mp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints import save_checkpoint

_SHAPE = {"hidden_size": 128, "num_hidden_layers": 8, "max_position_embeddings": 4096}


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure(folder: str, examples: int, words: int) -> None:
    torch.set_num_threads(1)
    turns = [f"{i} {'red ' * words}door" for i in range(examples)]
    labels, prompts = ["a", "b"] * (examples // 2), [f"{turn} is" for turn in turns]
    task = mp.ProbeTask(prompts=prompts, labels=labels, spans={"turn": turns})
    model = mp.load_model(folder, device="cpu")
    Path("/proc/self/clear_refs").write_text("5")  # This process's peak starts again from here.
    before = megabytes("VmRSS")
    acts = mp.capture(model, task, positions="turn")
    means, peak = acts.values.nbytes / 1e6, megabytes("VmHWM") - before
    print(f"| {examples} | {words} | {means:.2f} | {means * words:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    print("| Examples | Tokens | The means, MB | Every token would take | Peak over the model's |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), **_SHAPE)
        for size in ((4, 500), (4, 2000), (16, 2000)):
            process = get_context("fork").Process(target=measure, args=(folder, *size))
            process.start()
            process.join()
