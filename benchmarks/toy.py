"""How much faster is one stacked model than a loop over `HookedTransformer`s?

python benchmarks/toy.py [--seeds 16] [--steps 50] [--rounds 5]
"""

import statistics
import time
from functools import partial

import torch
import tyro
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

import mechprobe as mp
from mechprobe.toy.stacked import stack, stacked_logits
from mechprobe.toy.train import fit_stack


def last_logits(toy: mp.toy.Toy) -> Float[Tensor, "fact d_vocab"]:
    return toy.model.hooked(torch.tensor(toy.task.input_ids))[:, -1]


def looped(toys: list[mp.toy.Toy], steps: int, fused: bool | None) -> None:
    """The plain way: one model after another."""
    for toy in toys:
        hooked, ids = toy.model.hooked, torch.tensor(toy.task.input_ids)
        optimizer = torch.optim.Adam(hooked.parameters(), toy.recipe.learning_rate, fused=fused)
        for _ in range(steps):
            optimizer.zero_grad()
            cross_entropy(hooked(ids)[:, -1], toy.facts.flatten()).backward()
            optimizer.step()


def stacked(toys: list[mp.toy.Toy], steps: int) -> None:
    """What `train_toy` does."""
    recipe, starts = toys[0].recipe, [toy.weights() for toy in toys]
    answers = torch.stack([toy.facts.flatten() for toy in toys])
    fit_stack(partial(stacked_logits, recipe), starts, answers, [recipe.learning_rate] * steps)


def race(n: int, seeds: int, steps: int) -> list[float]:
    """CPU milliseconds per step of each contender, from the same weights."""
    times = []
    for train in (stacked, partial(looped, fused=None), partial(looped, fused=True)):
        toys = mp.train_toy(n, seeds=range(seeds), steps=0)
        started = time.process_time()
        train(toys, steps)
        times.append(1000 * (time.process_time() - started) / steps)
    return times


@torch.no_grad()
def gaps(toys: list[mp.toy.Toy]) -> list[float]:
    """The largest gaps in logits: stack to export in float32 and in float64, export to itself."""
    recipe, weights = toys[0].recipe, stack([toy.weights() for toy in toys])
    ours, exported = [], []
    for dtype in (torch.float32, torch.float64):
        cast = {name: weight.to(dtype) for name, weight in weights.items()}
        ours.append(stacked_logits(recipe, cast)[..., : recipe.n**2])
        for toy in toys:
            toy.model.hooked.to(dtype, print_details=False)
        exported.append(torch.stack([last_logits(toy).T for toy in toys]))
    return [(a - b).abs().max().item() for a, b in [*zip(ours, exported, strict=True), exported]]


def main(seeds: int = 16, steps: int = 50, rounds: int = 5) -> None:
    """Time the contenders in turn on one thread, with 4 heads and d_mlp 32. Prints Markdown.

    Args:
        seeds: How many models.
        steps: Training steps in each round.
        rounds: The table gives the median of the rounds, and their range.
    """
    torch.set_num_threads(1)
    print(
        "| n | Stack, ms a step | Times faster than the loop | Than the loop with fused Adam "
        "| Gap, float32 | Gap, float64 | TransformerLens's own rounding |\n" + "|---" * 7 + "|"
    )
    for n in (15, 20):
        errors = [f"{gap:.1e}" for gap in gaps(mp.train_toy(n, seeds=range(seeds)))]
        times = [race(n, seeds, steps) for _ in range(rounds)]
        columns = zip(*([t, plain / t, fused / t] for t, plain, fused in times), strict=True)
        cells = [f"{statistics.median(c):.1f} ({min(c):.1f} to {max(c):.1f})" for c in columns]
        print("|", " | ".join([str(n), *cells, *errors]), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
