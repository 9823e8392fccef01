"""Distributed alignment search (DAS): learn the subspace whose swap does what the donor does.

All cells learn at once. Each is a row of the same batches, which runs from its own layer on.
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.alignment import Alignment, Numbers
from mechprobe.analyses.patching.patcher import Advance, Patcher, Recorded
from mechprobe.analyses.patching.subspaces import (
    Folds,
    Places,
    Rows,
    Subspaces,
    independent_sets,
    swap_along,
)
from mechprobe.analyses.patching.swaps import Features, Point, Swaps
from mechprobe.errors import MechprobeError
from mechprobe.stats.seeds import generator

# Training sees at least this many pairs, over as many epochs as that takes, and so many a step.
_PAIRS_SEEN, _BATCH = 160, 8
# About the angle, in radians, by which the first step turns a direction. It then falls to zero.
_RATE = 0.1
_PLACES_AT_ONCE = 64
_NO_GRADIENT = (
    'along="learned" needs gradients, and an edit doesn\'t let them through. Write it in torch '
    "alone, or choose another direction."
)


def learn(patcher: Patcher, places: Places, rank: int, seed: int) -> Subspaces:
    """Two subspaces at each place. Each half of the groups gets the one that the other taught."""
    aligned, random = patcher.aligned, generator(seed, "learned")
    folds = _halves(places, random)
    start = Subspaces(places, places.blank(2, rank), folds)
    _first_order(patcher, start, random)
    weights = start.rows.clone().requires_grad_()
    rate = _RATE / math.sqrt(places.width)
    optimizer = torch.optim.Adam([weights], rate, eps=1e-12)
    epochs, seen = _epochs(aligned), 0

    def step(recorded: Recorded, pairs: Numbers, advance: Advance) -> None:
        runs, count = aligned.metric.runs(pairs), len(places.cells)
        basis = _basis(weights)
        current = basis.detach().requires_grad_()

        def write(own: Features, donor: Features, swaps: Swaps) -> Features:
            return swap_along(current[1 - start.folds[swaps.pair], places.of(swaps)], own, donor)

        def descend(rows: Numbers, metric: Float[Tensor, " row"]) -> None:
            loss = (metric - recorded.after[runs[rows // count]]).square().sum()
            loss.backward(inputs=[current])

        tokens = 3 * aligned.tokens(runs, places.cells).flatten()
        patcher.reruns(recorded, runs, places.cells, tokens, advance, write).each_batch(descend)
        if current.grad is not None:
            basis.backward(current.grad)
            optimizer.step()
            optimizer.zero_grad()

    def work(recorded: Recorded, pairs: Numbers, runs: Numbers, advance: Advance) -> None:
        nonlocal seen
        for some in pairs[random.permutation(len(pairs))].split(_BATCH):
            optimizer.param_groups[0]["lr"] = rate * (1 - seen / (epochs * len(aligned.pairs)))
            step(recorded, some, advance)
            seen += len(some)

    tokens = 3 * aligned.total_tokens(places.cells)
    with torch.enable_grad():
        for epoch in range(epochs):
            patcher.each_part(f"Learning, {epoch + 1} of {epochs}", places.cells, tokens, work)
    return Subspaces(places, _basis(weights.detach()), folds)


def learning_tokens(aligned: Alignment) -> float:
    """The work of learning every cell's subspaces."""
    steps = _epochs(aligned) * aligned.total_tokens(torch.arange(aligned.size))
    return 3 * (steps + float(aligned.windows.sum()))


def _epochs(aligned: Alignment) -> int:
    return math.ceil(_PAIRS_SEEN / len(aligned.pairs))


def _halves(places: Places, random: np.random.Generator) -> Folds:
    """The examples in two folds, which have as many of the sets that are patched."""
    size = len(places.study.task)
    sets = independent_sets(places.aligned, places.study.groups, size)
    patched = np.unique(sets[np.array(places.aligned.pairs.recipients) % size])
    return torch.from_numpy(np.isin(sets, random.permutation(patched)[::2])).long()


def _basis(weights: Rows) -> Rows:
    return torch.linalg.qr(weights.mT).Q.mT


def _first_order(patcher: Patcher, into: Subspaces, random: np.random.Generator) -> None:
    """Fill in the subspaces that are best to first order, from one gradient for each pair.

    Swapping along u changes the metric by (gradient · u)(u · difference). So they are the leading
    eigenvectors of the symmetrised sum of difference ⊗ gradient, each weighed by its pair's total.
    """
    aligned, places = patcher.aligned, into.places
    # By side: the differences, and the weighted gradients.
    found = places.blank(2, len(aligned.lengths)).zero_()

    def work(recorded: Recorded, pairs: Numbers, runs: Numbers, advance: Advance) -> None:
        totals = recorded.after - recorded.before

        def keep(point: Point, entries: Numbers, own: Features, gradient: Features | None) -> None:
            if gradient is None:
                raise MechprobeError(_NO_GRADIENT)
            run = runs[reruns.swaps.row[entries]]
            sides = (point.donated().float() - own).cpu(), gradient.cpu() * totals[run, None]
            for side, values in zip(found, sides, strict=True):
                side.index_put_((places.of(point.swaps), run), values, accumulate=True)

        reruns = patcher.reruns(recorded, runs, places.cells, 3 * aligned.windows[runs], advance)
        reruns.each_gradient(keep)

    patcher.each_part("Starting to learn", places.cells, 3 * float(aligned.windows.sum()), work)
    for fold, rows in enumerate(into.rows):
        teachers = into.folds[aligned.metric.rows] != fold
        both = zip(rows.split(_PLACES_AT_ONCE), found.split(_PLACES_AT_ONCE, 1), strict=True)
        for some, sides in both:
            # A little noise keeps the rows independent where the pairs span too little.
            some.copy_(torch.from_numpy(1e-4 * random.standard_normal(some.shape)))
            leading = _leading(*sides[:, :, teachers])[:, : some.shape[1]]
            some[:, : leading.shape[1]] += leading


def _leading(
    differences: Float[Tensor, "place run feature"], gradients: Float[Tensor, "place run feature"]
) -> Float[Tensor, "place direction feature"]:
    """Those eigenvectors, the largest first. They lie in the span of the two."""
    span, parts = torch.linalg.qr(torch.cat([differences, gradients], 1).mT.double())
    one, other = parts.chunk(2, -1)
    product = one @ other.mT
    return (span @ torch.linalg.eigh(product + product.mT).eigenvectors.flip(-1)).mT.float()
