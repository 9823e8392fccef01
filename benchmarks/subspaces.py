"""Learning every cell's subspace at once, against a plain loop that trains one cell at a time.

    python benchmarks/subspaces.py

Both learn one direction for each cell and half of the pairs, with one loss, and score it on the
other half. The loop has the donors' activations cached, takes 4 pairs a step, and stops as soon as
its mean held-out share is within 0.02 of ours. Only its training is timed; ours is the whole call.
Times are CPU seconds on one thread. The names are model-written.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tyro
from forward import Clock, input_ids
from torch import Tensor

import mechprobe as mp
from mechprobe.models.model import Model

NAMES = {
    "he": "John James David Paul Mark Peter Tom Michael Robert George Daniel Richard Steve Frank "
    "Henry Jack Adam Eric Brian Kevin",
    "she": "Mary Sarah Anna Lisa Emma Laura Susan Jane Alice Karen Emily Helen Rachel Julia Kate "
    "Amy Maria Linda Nancy Lucy",
}
VERBS = ("left", "smiled", "ran", "cried")
TOKENS, STEPS_BETWEEN_CHECKS = [1, 2, 3], 10


def pronouns() -> mp.ProbeTask:
    rows = [
        (f"Then {name} {VERBS[number % len(VERBS)]} because", answer, str(number))
        for number, names in enumerate(zip(*map(str.split, NAMES.values()), strict=True))
        for name, answer in zip(names, NAMES, strict=True)
    ]
    prompts, answers, groups = map(list, zip(*rows, strict=True))
    return mp.ProbeTask(prompts=prompts, answers=answers, groups=groups)


class Loop:
    """Example i is the recipient, and its twin i ^ 1 the donor."""

    def __init__(self, model: Model, task: mp.ProbeTask, rate: float) -> None:
        self.hooked, self.ids, self.rate = model.hooked, torch.tensor(input_ids(model, task)), rate
        he, she = (model.tokenizer.encode(f" {name}")[-1] for name in NAMES)
        self.reader = (self.hooked.W_U[:, she] - self.hooked.W_U[:, he]).detach()
        self.every = torch.arange(len(task))
        with torch.no_grad():
            self.before = self.metric(self.every, [])
            self.cache = self.hooked.run_with_cache(self.ids, return_type=None)[1]
        self.total = -self.before[self.every ^ 1] - self.before

    def metric(self, rows: Tensor, hooks: list[Any]) -> Tensor:
        depth = self.hooked.cfg.n_layers
        stream = self.hooked.run_with_hooks(self.ids[rows], stop_at_layer=depth, fwd_hooks=hooks)
        return self.hooked.ln_final(stream[:, -1:])[:, 0] @ self.reader * (1 - 2 * (rows % 2))

    def change(self, rows: Tensor, layer: int, token: int, vector: Tensor) -> Tensor:
        point, unit = f"blocks.{layer}.hook_resid_post", vector / vector.norm()

        def swap(x: Tensor, hook: Any) -> Tensor:
            amount = (self.cache[point][rows ^ 1, token] - x[:, token]) @ unit
            return x.index_add(1, torch.tensor([token]), amount[:, None, None] * unit)

        return self.metric(rows, [(point, swap)]) - self.before[rows]

    def train(self, layer: int, token: int, half: int, clock: Clock) -> Iterator[float]:
        """After each few steps, the share on the other half."""
        held = self.every // 2 % 2 == half
        train, test = self.every[~held], self.every[held]
        vector = torch.nn.functional.normalize(torch.randn(len(self.reader)), dim=0)
        optimizer = torch.optim.Adam([vector.requires_grad_()], self.rate)
        while True:
            with clock.timing("loop"):
                for _ in range(STEPS_BETWEEN_CHECKS):
                    rows = train[torch.randperm(len(train))[:4]]
                    loss = (self.change(rows, layer, token, vector) - self.total[rows]).square()
                    loss.mean().backward(inputs=[vector])
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                share = self.change(test, layer, token, vector).mean() / self.total.mean()
            yield float(share)


def main(
    model: str = "EleutherAI/pythia-70m",
    layers: tuple[int, ...] = (1, 2, 3, 4),
    rate: float = 0.005,
    most_steps: int = 100,
) -> None:
    """Print both times and shares. The loop's `rate` and `most_steps` are CausalGym's."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    loaded, task, clock = mp.load_model(model, device="cpu"), pronouns(), Clock()
    mp.patch(loaded, task, "resid_post", layers[-1], "last", along="learned")  # Warm.
    with clock.timing("ours"):
        ours = mp.patch(loaded, task, "resid_post", layers, TOKENS, along="learned").share
    print(f"Ours: {ours.size} cells, a mean share of {ours.mean():.3f}, in {clock['ours']:.1f} s")
    loop = Loop(loaded, task, rate)
    cells = [loop.train(*cell, clock) for cell in itertools.product(layers, TOKENS, (0, 1))]
    for steps in range(STEPS_BETWEEN_CHECKS, most_steps + 1, STEPS_BETWEEN_CHECKS):
        share, ratio = np.mean(list(map(next, cells))), clock["loop"] / clock["ours"]
        print(
            f"Loop, {steps} steps: {share:.3f}, in {clock['loop']:.1f} s: {ratio:.1f}x", flush=True
        )
        if share >= ours.mean() - 0.02:
            break


if __name__ == "__main__":
    tyro.cli(main)
