"""Intervals and whole-map p-values for means of pointwise values. NaN marks an unscored example."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor

from mechprobe.probes.splits import Codes, encode_groups, generator

Z_95 = NormalDist().inv_cdf(0.975)

_FLIPS = 1999
# More groups than this are flipped in random bundles, which is as valid and bounds the cost.
_MAX_BUNDLES = 512
_CHUNK_VALUES = 2**21

Pointwise = Float[Tensor, "example *cell"] | Float[np.ndarray, "example *cell"]
PerCell = Float[Tensor, "*cell"]


def interval(pointwise: Pointwise, groups: Any = None) -> tuple[PerCell, PerCell, PerCell]:
    """The mean over examples, and the ends of its 95% interval, with groups as the sampled units.

    The variance and Student's degrees of freedom allow for few or unequal groups (Bell and
    McCaffrey's correction). With fewer than two scored groups, the ends are NaN.
    """
    parts = []
    for sums, counts in _group_sums(pointwise, encode_groups(groups, len(pointwise))):
        total = counts.sum(0)
        mean, share = sums.sum(0) / total, counts / total
        error = ((sums - counts * mean).square() / (1 - share)).sum(0).sqrt() / total
        leverage = share.square() / (1 - share)
        freedom = 1 / (share.square().sum(0) + leverage.sum(0) ** 2 - leverage.square().sum(0))
        margin = error * torch.from_numpy(stdtrit(freedom.numpy(), 0.975))
        parts.append(torch.stack([mean, mean - margin, mean + margin]))
    mean, low, high = torch.cat(parts, 1).reshape(3, *pointwise.shape[1:])
    return mean, low, high


def whole_map_p(
    pointwise: Pointwise,
    groups: Any = None,
    seed: int = 0,
    *,
    two_sided: bool = False,
    t: PerCell | None = None,
) -> PerCell:
    """For each cell, the chance that any cell of a map with no effect would stand out as much.

    Tests for a mean above zero, or for any other than zero if `two_sided`. The null flips the
    sign of whole groups, alike in every cell, and takes the map's largest statistic. `t` gives
    each cell's Student's t, where the caller knows of more error than the values show.
    """
    random = generator(seed, "flips")
    members = encode_groups(groups, len(pointwise))
    bundles = (random.permutation(members.max() + 1) % _MAX_BUNDLES)[members]
    coins = random.integers(0, 2, (_FLIPS, bundles.max() + 1), dtype=bool)
    signs = torch.from_numpy(coins).float().mul_(2).sub_(1)
    largest = torch.full((_FLIPS,), -math.inf, dtype=torch.float32)
    parts = []
    for sums, _ in _group_sums(pointwise, bundles):
        # sum / sqrt(sum of squares) rises with Student's t, but is defined at zero variance, and
        # no flip changes its denominator.
        scaled = (sums / sums.square().sum(0).sqrt()).nan_to_num(0).float()
        flipped = signs @ scaled
        largest = largest.maximum((flipped.abs() if two_sided else flipped).amax(1))
        parts.append(scaled.sum(0))
    observed, count = torch.cat(parts), signs.shape[1]
    if t is not None:
        observed = (t * (count / (count - 1 + t.square())).sqrt()).flatten().float()
    return rank_among(largest, observed.abs() if two_sided else observed).reshape(
        pointwise.shape[1:]
    )


def rank_among(null: Float[Tensor, " draw"], observed: PerCell) -> PerCell:
    """The p-value of each observed value. A draw that ties, up to rounding, counts against it."""
    below = torch.searchsorted(null.sort().values, observed - 1e-4)
    return (1 + len(null) - below).double() / (1 + len(null))


def _group_sums(
    pointwise: Pointwise, groups: Codes
) -> Iterator[tuple[Float[Tensor, "group cell"], Float[Tensor, "group cell"]]]:
    """Yield each group's sum and its count of scored examples, for some cells at a time."""
    if isinstance(pointwise, Tensor):
        values = pointwise.detach().cpu()
    else:
        values = torch.from_numpy(np.array(pointwise))
    index = torch.from_numpy(groups)
    width = max(1, _CHUNK_VALUES // max(len(values), _FLIPS))
    for chunk in values.reshape(len(values), -1).split(width, 1):
        scored = ~chunk.isnan()
        zeros = torch.zeros(groups.max() + 1, chunk.shape[1], dtype=torch.float64)
        sums = zeros.index_add(0, index, chunk.where(scored, 0).double())
        yield sums, zeros.index_add(0, index, scored.double())
