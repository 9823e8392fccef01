"""Does `method="screened"` miss a cell that matters? It is set beside exact patching.

python benchmarks/screening.py [--pairs 24]
"""

import torch
import tyro
from patching import INDIRECT_OBJECTS

import mechprobe as mp
from mechprobe.results.measures import USED_SHARE


def check(name: str, model: str, tasks: object, **options: object) -> None:
    loaded, (task,) = mp.load_model(model, device="cpu"), mp.read_tasks(tasks)
    exact, screened = (mp.patch(loaded, task, method=m, **options) for m in ("exact", "screened"))
    matters = abs(exact.share) >= USED_SHARE
    print(
        f"{name}: {int(matters.sum())} of {matters.size:,} cells have a share of {USED_SHARE:.0%} "
        f"or more, and screening left {int((matters & ~screened.measured).sum())} of them "
        f"unmeasured. It measured {int(screened.measured.sum())}. Its largest error in a share is "
        f"{float(abs(exact.share - screened.share).max()):.2%}.",
        flush=True,
    )


def main(pairs: int = 24) -> None:
    """Check GPT-2's heads, and this many of the demo's pairs. The demo itself patches 24."""
    torch.set_num_threads(1)
    check("Heads", "gpt2", INDIRECT_OBJECTS, sites="head_out", positions="all", together=True)
    check("The demo", "HuggingFaceTB/SmolLM2-135M-Instruct", "passwords", max_pairs=pairs)


if __name__ == "__main__":
    tyro.cli(main)
