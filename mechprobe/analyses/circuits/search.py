"""Finding circuits: by each edge's attribution, or by a mask that is learned from there."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from mechprobe.analyses.circuits.forward import Mask
from mechprobe.analyses.circuits.graph import LOGITS, Graph, ends_of
from mechprobe.analyses.circuits.recording import PerPair, Recording
from mechprobe.analyses.circuits.runner import Runner
from mechprobe.stats.seeds import generator

# By method, the steps between the corrupted input and the clean one at which gradients are taken.
GRADIENT_STEPS = {"learned": 5, "eap-ig": 5, "eap": 1}
# A mask is learned in ten rounds through the pairs, but in no fewer steps than half the most.
_STEPS, _PAIRS_PER_STEP, _ROUNDS = 120, 8, 10
# A pass with its gradient takes about this many without.
_WITH_GRADIENT = 2.2
_RATE = 0.25
_KL_WEIGHT = 0.3
# A mask is learned on the edges of the largest attribution: this many, or thrice its size.
_CANDIDATES = 3000
# The part of the steps over which a mask's size falls from half the candidates to its own.
_FALLING = 0.6
# From this part of the steps on, each weight is 0 or 1, and the noise and the rate die away. A soft
# mask would keep its strongest edges at a fraction, and its circuit would then lose them.
_HARD_FROM = 0.4

Kept = Bool[Tensor, " edge"]
Advance = Callable[[float], None]


class Search:
    """Finds circuits on two halves of the pairs, or on both. `total` is by every pair's number."""

    def __init__(
        self,
        runner: Runner,
        halves: Sequence[Sequence[int]],
        total: PerPair,
        method: str,
        seed: int,
    ) -> None:
        self._runner, self._halves, self._method, self._seed = runner, halves, method, seed
        self._pairs = [pair for half in halves for pair in half]
        self._total = float(total[self._pairs].mean())
        with runner.bar("Scoring edges", len(self._pairs)) as advance:
            self._scores = [
                attribute(runner, own, GRADIENT_STEPS[method], advance) for own in halves
            ]
        # Each edge's estimated effect, as a share of the total.
        self.attribution = torch.stack(self._scores).sum(0) / (self._total * len(self._pairs))

    def circuits(self, sizes: Sequence[int]) -> list[Kept]:
        """A circuit of each size, which doesn't depend on the other sizes."""
        return self._find("Learning circuits", self._pairs, self.attribution, sizes)

    def on_halves(self, size: int) -> list[Kept]:
        """The circuit of this size that each half gives alone."""
        both = enumerate(zip(self._halves, self._scores, strict=True), 1)
        return [self._find(f"Learning on half {n}", *half, [size])[0] for n, half in both]

    def _find(
        self, description: str, pairs: Sequence[int], scores: Mask, sizes: Sequence[int]
    ) -> list[Kept]:
        grown = _grown(self._runner.graph, scores, max(sizes))
        found = {size: as_kept(grown[:size], len(scores)) for size in sizes}
        unsettled = [size for size in sizes if 0 < size < len(scores)]
        if self._method == "learned" and unsettled:
            self._runner.forget()
            noises = (
                generator(self._seed, f"{n} edges, {pairs[0]} to {pairs[-1]}") for n in unsettled
            )
            masks = [_LearnedMask(scores, *own) for own in zip(unsettled, noises, strict=True)]
            with self._runner.bar(description, _steps(len(pairs))) as advance:
                self._learn(masks, pairs, advance)
            found |= {mask.size: mask.kept() for mask in masks}
        return list(found.values())

    def _learn(self, masks: list["_LearnedMask"], pairs: Sequence[int], advance: Advance) -> None:
        """The loss is each pair's error in the metric, as a share of the total, and some KL."""
        random, steps = generator(self._seed, "steps"), _steps(len(pairs))
        # A step's pairs have windows of about one length, so little of its work is padding.
        order = sorted(
            random.permutation(pairs).tolist(), key=self._runner.plan.windows.__getitem__
        )
        starts = random.permutation(range(0, len(order), _PAIRS_PER_STEP))
        batches = [order[start : start + _PAIRS_PER_STEP] for start in starts]

        @torch.enable_grad()
        def gradient(recording: Recording, mask: _LearnedMask) -> Tensor:
            final = recording.run(mask.weights()).final
            error = (recording.scores(final) - recording.clean).abs() / abs(self._total)
            loss = (error + _KL_WEIGHT * recording.divergence(final)).sum() / _PAIRS_PER_STEP
            return torch.autograd.grad(loss, mask.logits)[0]

        def work(recording: Recording) -> None:
            for mask, own in [(mask, gradient(recording, mask)) for mask in masks]:
                mask.gradient += own

        for step in range(steps):
            for mask in masks:
                mask.begin(step / steps)
            self._runner.each(batches[step % len(batches)], work)
            for mask in masks:
                mask.optimiser.step()
            advance(1)


def search_passes(method: str, sizes: int, pairs: int) -> float:
    """The work of a search with its halves, in forward passes over its pairs."""
    whole, half = (_steps(n) * min(n, _PAIRS_PER_STEP) / pairs for n in (pairs, pairs // 2))
    learned = (sizes * whole + 2 * half) * (method == "learned")
    return _WITH_GRADIENT * (GRADIENT_STEPS[method] + learned)


def _steps(pairs: int) -> int:
    return min(max(_ROUNDS * pairs // _PAIRS_PER_STEP, _STEPS // 2), _STEPS)


def attribute(runner: Runner, pairs: Sequence[int], steps: int, advance: Advance) -> Mask:
    """Each edge's effect on the metric, estimated by gradient and summed over the pairs.

    It is its sender's change on the clean prompt, times its receiver's gradient. With one step that
    is edge attribution patching (EAP). With more, the gradient is averaged over inputs that go from
    corrupted to clean (EAP-IG, Hanna et al. 2024).
    """
    total = torch.zeros(runner.graph.size)

    @torch.enable_grad()
    def work(recording: Recording) -> None:
        mask, clean, gradients = torch.ones(len(total), requires_grad=True), None, []
        for step in range(steps, 0, -1):
            final, changes = recording.run(mask, step / steps, clean)
            clean = changes if clean is None else clean
            gradients.append(torch.autograd.grad(recording.scores(final).sum(), mask)[0])
        total.add_(torch.stack(gradients).mean(0))
        advance(len(recording.pairs))

    runner.each(pairs, work)
    return total


def _largest(scores: Mask, count: int) -> Int[Tensor, " count"]:
    """The edges whose scores are furthest from zero, in that order."""
    return scores.abs().argsort(descending=True, stable=True)[:count]


def _grown(graph: Graph, scores: Mask, count: int) -> list[int]:
    """Hanna et al.'s greedy search, which goes back from the logits.

    Each edge in turn is the largest that enters a node of the circuit so far. The largest of all
    would include many with no way to the logits, which do nothing.
    """
    order, names = _largest(scores, len(scores)).tolist(), graph.names()
    kept, reached = list[int](), {LOGITS}
    # By the node that they enter, the ranks of larger edges that can't be taken yet.
    waiting = defaultdict(list)
    for rank, edge in enumerate(order):
        waiting[node := ends_of(names[edge])[1]].append(rank)
        ready = waiting.pop(node) if node in reached else []
        while ready:
            kept.append(order[ready.pop(0)])
            reached.add(sender := ends_of(names[kept[-1]])[0])
            ready = sorted(ready + waiting.pop(sender, []))
        if len(kept) >= count:
            break
    return kept[:count]


def as_kept(edges: ArrayLike, graph_size: int) -> Kept:
    """A circuit, from its edges' numbers."""
    return torch.zeros(graph_size).bool().index_fill(0, torch.as_tensor(edges).long(), True)


class _LearnedMask:
    """A choice of the `size` best candidates, under logistic noise."""

    def __init__(self, scores: Mask, size: int, random: np.random.Generator) -> None:
        self.size, self._graph_size = size, len(scores)
        self._candidates = _largest(scores, max(_CANDIDATES, 3 * size))
        ranks = torch.arange(1, len(self._candidates) + 1)
        self.logits: Float[Tensor, " candidate"] = (-ranks.log()).requires_grad_()
        self.optimiser = torch.optim.Adam([self.logits], _RATE)
        self._random = random

    def begin(self, done: float) -> None:
        """Draw a step's weights, which add up to the size that it has fallen to."""
        self.gradient = self.logits.grad = torch.zeros_like(self.logits)
        count, hard = len(self._candidates), done >= _HARD_FROM
        wanted = self.size * max(1, count / 2 / self.size) ** max(0, 1 - done / _FALLING)
        self.optimiser.param_groups[0]["lr"] = _RATE * min(1, (1 - done) / 0.3)
        noise = self._random.logistic(size=count) * min(1, (1 - done) / 0.4)
        noisy, reach = (
            (self.logits.detach().numpy() + noise) * (1 if hard else 2),
            math.log(count) + 1,
        )
        ends = noisy.min() - reach, noisy.max() + reach
        soft = expit(noisy - brentq(lambda at: expit(noisy - at).sum() - wanted, *ends))
        weights = noisy >= np.sort(noisy)[-round(wanted)] if hard else soft
        self._weights, self._slopes = (
            torch.from_numpy(x).float() for x in (weights, soft * (1 - soft))
        )

    def weights(self) -> Mask:
        """Every edge's weight. The gradient is the soft choice's, whose sum is held fixed."""
        slopes, moves = self._slopes, self.logits - self.logits.detach()
        moved = slopes * (moves - slopes @ moves / slopes.sum().clamp(min=1e-20))
        return torch.zeros(self._graph_size).index_put([self._candidates], self._weights + moved)

    def kept(self) -> Kept:
        """The circuit, with no noise."""
        order = self.logits.argsort(descending=True, stable=True)
        return as_kept(self._candidates[order[: self.size]], self._graph_size)
