"""Intervals for means of pointwise values. NaN marks an unscored example."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor

from mechprobe.stats.groups import Codes, encode_groups

Z_95 = NormalDist().inv_cdf(0.975)

_CHUNK_VALUES = 2**21
# The whole-map test makes about this many rows of a chunk, one for each flip of signs.
_LEAST_ROWS = 2000

Pointwise = Float[Tensor, "example *cell"] | Float[np.ndarray, "example *cell"]
PerCell = Float[Tensor, "*cell"]
ByGroup = Float[Tensor, "group cell"]


def interval(
    pointwise: Pointwise, groups: Any = None, alpha: float = 0.05
) -> tuple[PerCell, PerCell, PerCell]:
    """The mean over examples, and an interval that misses `alpha` of the time, cell by cell.

    Groups are the sampled units. The variance and Student's degrees of freedom allow for few or
    unequal ones (Bell and McCaffrey's correction). With fewer than two scored, the ends are NaN.
    """
    parts = []
    for sums, counts in group_sums(pointwise, encode_groups(groups, len(pointwise))):
        total = counts.sum(0)
        mean = sums.sum(0) / total
        margin = _scaled_residuals(sums, counts, alpha).norm(dim=0) / total
        parts.append(torch.stack([mean, mean - margin, mean + margin]))
    mean, low, high = torch.cat(parts, 1).reshape(3, *pointwise.shape[1:])
    return mean, low, high


def ratio_interval(
    numerators: Float[Tensor, "example *cell"],
    denominators: Float[Tensor, " example"],
    groups: Any = None,
    alpha: float = 0.05,
) -> tuple[PerCell, PerCell, PerCell]:
    """The ratio of two means over each cell's scored examples, and Fieller's interval for it.

    That holds every r for which `interval` of numerator - r denominator holds zero. It has no ends,
    and is given as infinite, where the denominator's own interval holds zero. Where the groups are
    skewed, the end on the side of their long tail is moved out.
    """
    codes, parts = encode_groups(groups, len(numerators)), []
    z = NormalDist().inv_cdf(1 - alpha / 2)
    for chunk in _chunks(numerators):
        above, counts = _summed(chunk, codes)
        below, _ = _summed(denominators.cpu()[:, None].where(~chunk.isnan(), torch.nan), codes)
        total = below.sum(0)
        ratio = above.sum(0) / total
        off, doubt = (
            _scaled_residuals(sums, counts, alpha) / total
            for sums in (above - ratio * below, below)
        )
        # The ends lie at ratio + d, where |d| = |off - d doubt|: a quadratic in d.
        room, tilt = 1 - doubt.square().sum(0), (off * doubt).sum(0)
        reach = (tilt.square() + room * off.square().sum(0)).sqrt()
        # The first term of the Cornish-Fisher expansion of Student's t, as a share of the margin.
        skew = (off / off.norm(dim=0)).pow(3).sum(0).nan_to_num(0) * (2 * z**2 + 1) / (6 * z)
        ends = []
        for side in (-1, 1):
            step = (side * reach - tilt) / room * (1 + (side * skew).clamp(min=0))
            ends.append((ratio + step).masked_fill(room <= 0, side * torch.inf))
        parts.append(torch.stack([ratio, *ends]))
    ratio, low, high = torch.cat(parts, 1).reshape(3, *numerators.shape[1:])
    return ratio, low, high


def group_sums(pointwise: Pointwise, groups: Codes) -> Iterator[tuple[ByGroup, ByGroup]]:
    """Each group's sum and its count of scored examples, for some cells at a time."""
    return (_summed(chunk, groups) for chunk in _chunks(pointwise))


def _chunks(pointwise: Pointwise) -> tuple[Float[Tensor, "example cell"], ...]:
    if isinstance(pointwise, Tensor):
        values = pointwise.detach().cpu()
    else:
        values = torch.from_numpy(np.array(pointwise))
    width = max(1, _CHUNK_VALUES // max(len(values), _LEAST_ROWS))
    return values.reshape(len(values), -1).split(width, 1)


def _summed(chunk: Float[Tensor, "example cell"], groups: Codes) -> tuple[ByGroup, ByGroup]:
    index, scored = torch.from_numpy(groups), ~chunk.isnan()
    zeros = torch.zeros(groups.max() + 1, chunk.shape[1], dtype=torch.float64)
    sums = zeros.index_add(0, index, chunk.where(scored, 0).double())
    return sums, zeros.index_add(0, index, scored.double())


def _scaled_residuals(sums: ByGroup, counts: ByGroup, alpha: float) -> ByGroup:
    """The groups' residuals, scaled so that their length is the margin of the cell's sum."""
    share = counts / counts.sum(0)
    leverage = share.square() / (1 - share)
    freedom = 1 / (share.square().sum(0) + leverage.sum(0) ** 2 - leverage.square().sum(0))
    quantile = torch.from_numpy(stdtrit(freedom.numpy(), 1 - alpha / 2))
    return quantile * (sums - share * sums.sum(0)) / (1 - share).sqrt()
