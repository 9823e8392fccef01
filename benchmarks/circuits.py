"""Circuits of 100 edges in GPT-2: how faithful they are on held-out pairs, and what they cost.

python benchmarks/circuits.py FOLDER [--parts ioi greater-than scores]
PYTHONPATH=.venv/bridge python benchmarks/circuits.py FOLDER --parts peer

FOLDER holds Hanna et al.'s ioi.csv and greater_than.csv. Costs are in bare forward passes: Hugging
Face's base model on the clean prompts alone, at its best batch size.
"""

from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from forward import Clock, bare, best_batch_size, input_ids, load_both

import mechprobe as mp
from mechprobe.analyses.circuits.plan import Plan
from mechprobe.analyses.circuits.runner import Runner
from mechprobe.analyses.circuits.search import attribute
from mechprobe.analyses.patching.pairs import pair_up
from mechprobe.analyses.study import Scope, Study
from mechprobe.engine.runtime import Runtime

Part = Literal["ioi", "greater-than", "scores", "peer"]
_PEER_PAIRS = 4


def greater_than(model: Any, task: mp.ProbeTask) -> Any:
    """The probability of the later years' endings, less that of the others."""
    endings = [model.tokenizer.convert_tokens_to_ids(f"{year:02}") for year in range(100)]
    later = torch.arange(100) > torch.tensor(list(map(int, task.labels)))[:, None]

    def later_years(logits: torch.Tensor, examples: torch.Tensor) -> torch.Tensor:
        return (logits.softmax(1)[:, endings] * (2.0 * later[examples] - 1)).sum(1)

    return later_years


def score_edges(model: Any, task: mp.ProbeTask, steps: int) -> None:
    """Every edge's attribution on all pairs, with their recording."""
    plan = Plan(pair_up(Study(model, task, (), Scope(), Runtime())))
    attribute(Runner(plan), plan.usable, steps, lambda _: None)


def beside_peer(model: Any, task: mp.ProbeTask, clock: Clock) -> None:
    """TransformerLens 4 takes prompts of one length, and scores each edge at each token."""
    from transformer_lens.tools.analysis import EdgeAttributionConfig, attribution_patch

    both = input_ids(model, task.with_corrupted_examples())
    with clock.timing("EAP"):
        score_edges(model, task, 1)
    with clock.timing("TransformerLens 4's EAP"):
        for row, (answer, rival) in enumerate(zip(task.answer_ids, task.rival_ids, strict=True)):
            attribution_patch(
                model.hooked,
                *(torch.tensor([ids]) for ids in both[row :: len(task)]),
                lambda logits, a=answer, r=rival: logits[0, -1, a] - logits[0, -1, r],
                EdgeAttributionConfig(granularity="edge"),
            )


def main(
    folder: Path, /, parts: tuple[Part, ...] = ("ioi", "greater-than", "scores"), pairs: int = 160
) -> None:
    """Use the first `pairs` rows of each file. 60% of them find a circuit."""
    ours, theirs = load_both("gpt2")
    columns = {"prompt": "clean", "corrupted": "corrupted", "bos": True}
    answers = {"answer_ids": "correct_idx", "rival_ids": "incorrect_idx"}
    (ioi,) = mp.read_tasks(folder / "ioi.csv", **columns, **answers)
    (years,) = mp.read_tasks(folder / "greater_than.csv", **columns)
    for part in parts:
        task, clock = years if part == "greater-than" else ioi, Clock()
        task = task.select(range(_PEER_PAIRS if part == "peer" else pairs))
        bare(ours, theirs, task, clock, best_batch_size(ours, theirs, task))
        if part == "peer":
            beside_peer(ours, task, clock)
        elif part == "scores":
            with clock.timing("EAP-IG's scores, 5 steps"):
                score_edges(ours, task, 5)
        else:
            metric = greater_than(ours, task) if part == "greater-than" else None
            with clock.timing("the search with its halves, and the scoring"):
                found = mp.circuit(ours, task, 100, metric=metric, test_edges=False)
            print(f"{part}: {mp.summary_of(found).details[0]} Overlap {found.overlap:.0%}.")
        once = clock.pop("Hugging Face")
        for name, seconds in clock.items():
            print(f"{part}, {len(task)} pairs: {name}: {seconds / once:.1f} passes of {once:.2f} s")


if __name__ == "__main__":
    tyro.cli(main)
