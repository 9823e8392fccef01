"""Finding circuits: by each edge's attribution, or by a mask that is learned from there."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from mechprobe.analyses.circuits.forward import Mask
from mechprobe.analyses.circuits.recording import Recording
from mechprobe.analyses.circuits.runner import Runner
from mechprobe.stats.seeds import generator

# By method, the steps between the corrupted input and the clean one at which gradients are taken.
GRADIENT_STEPS = {"learned": 5, "eap-ig": 5, "eap": 1}
STEPS, PAIRS_PER_STEP = 120, 8
_RATE = 0.25
_KL_WEIGHT = 0.3
# A mask is learned on the edges of the largest attribution: this many, or thrice its size.
_CANDIDATES = 3000
# The part of the steps over which a mask's size falls from half the candidates to its own.
_FALLING = 0.6

Kept = Bool[Tensor, " edge"]
Advance = Callable[[float], None]


def attribution(runner: Runner, pairs: Sequence[int], steps: int, advance: Advance) -> Mask:
    """Each edge's effect on the metric, estimated by gradient and summed over the pairs.

    It is its sender's change on the clean prompt, times its receiver's gradient. With one step that
    is edge attribution patching (EAP). With more, the gradient is averaged over inputs that go from
    corrupted to clean (EAP-IG, Hanna et al. 2024).
    """
    total = torch.zeros(runner.graph.size)

    @torch.enable_grad()
    def work(recording: Recording) -> None:
        mask, clean = torch.ones(len(total), requires_grad=True), None
        for step in range(steps, 0, -1):
            final, changes = recording.run(mask, step / steps, clean)
            clean = changes if clean is None else clean
            recording.scores(final).sum().backward(inputs=[mask])
        total.add_(mask.grad / steps)
        advance(len(recording.pairs))

    runner.each(pairs, work)
    return total


def largest(scores: Mask, count: int) -> Int[Tensor, " count"]:
    """The edges whose scores are furthest from zero, in that order."""
    return scores.abs().argsort(descending=True, stable=True)[:count]


def as_kept(edges: Sequence[int] | Int[Tensor, " count"], graph_size: int) -> Kept:
    """A circuit, from its edges' numbers."""
    return torch.zeros(graph_size).bool().index_fill(0, torch.as_tensor(edges).long(), True)


def learn(
    runner: Runner,
    pairs: Sequence[int],
    scores: Mask,
    sizes: Sequence[int],
    total: float,
    seed: int,
    advance: Advance,
) -> list[Kept]:
    """A circuit of each size, which doesn't depend on the other sizes.

    The loss is each pair's error in the metric, as a share of the mean `total`, and some of its KL.
    """
    masks = [_LearnedMask(scores, size, seed) for size in sizes]
    unsettled = [mask for mask in masks if 0 < mask.size < len(scores)]
    order = generator(seed, "steps").permutation(pairs).tolist()
    batches = [order[n : n + PAIRS_PER_STEP] for n in range(0, len(order), PAIRS_PER_STEP)]

    @torch.enable_grad()
    def work(gradients: dict[tuple[int, int], Mask], recording: Recording) -> None:
        for number, mask in enumerate(unsettled):
            final = recording.run(mask.weights()).final
            error = (recording.scores(final) - recording.clean).abs() / abs(total)
            loss = (error + _KL_WEIGHT * recording.divergence(final)).sum() / PAIRS_PER_STEP
            (gradients[number, recording.pairs[0]],) = torch.autograd.grad(loss, mask.logits)

    for step in range(STEPS if unsettled else 0):
        gradients: dict[tuple[int, int], Mask] = {}
        for mask in unsettled:
            mask.draw(step / STEPS)
        runner.each(batches[step % len(batches)], partial(work, gradients))
        for number, mask in enumerate(unsettled):
            mask.logits.grad = sum(own for (n, _), own in gradients.items() if n == number)
            mask.optimiser.step()
        advance(1)
    return [mask.kept() for mask in masks]


class _LearnedMask:
    """A soft choice of the `size` best candidates, under logistic noise."""

    def __init__(self, scores: Mask, size: int, seed: int) -> None:
        self.size, self._graph_size = size, len(scores)
        self._candidates = largest(scores, max(_CANDIDATES, 3 * size))
        ranks = torch.arange(1, len(self._candidates) + 1)
        self.logits: Float[Tensor, " candidate"] = (-ranks.log()).requires_grad_()
        self.optimiser = torch.optim.Adam([self.logits], _RATE)
        self._random = generator(seed, f"mask of {size}")

    def draw(self, done: float) -> None:
        """Fix one step's noise, and the threshold at which the weights add up to its size."""
        count = len(self._candidates)
        wanted = self.size * max(1, count / 2 / self.size) ** max(0, 1 - done / _FALLING)
        noise = self._random.logistic(size=count)
        noisy, reach = self.logits.detach().numpy() + noise, math.log(count) + 1
        ends = noisy.min() - reach, noisy.max() + reach
        threshold = brentq(lambda at: expit(noisy - at).sum() - wanted, *ends)
        self._offset = torch.from_numpy(noise - threshold).float()

    def weights(self) -> Mask:
        """Every edge's weight. The gradient allows for the threshold, which keeps their sum."""
        weights = (self.logits.detach() + self._offset).sigmoid()
        slopes, moves = weights * (1 - weights), self.logits - self.logits.detach()
        weights = weights + slopes * (moves - slopes @ moves / slopes.sum().clamp(min=1e-20))
        return torch.zeros(self._graph_size).index_put([self._candidates], weights)

    def kept(self) -> Kept:
        """The circuit, with no noise."""
        order = self.logits.argsort(descending=True, stable=True)
        return as_kept(self._candidates[order[: self.size]], self._graph_size)
