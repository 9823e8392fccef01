"""Shares: an effect as a part of what swapping the whole prompt does."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.pairs import FEWEST_GROUPS, Pairs
from mechprobe.stats.intervals import interval, ratio_interval
from mechprobe.stats.whole_map import whole_map_p

# What follows a share's name in those of its `tested_shares`.
TESTED = ("", "_low", "_high", "_p_value")
# A smaller total, in nats, changes the odds of the answers by about a tenth or less.
_LEAST_TOTAL = 0.1
_VALUES_AT_ONCE = 2**20

Scores = Float[Tensor, "pair cell"]
Total = Float[Tensor, " pair"]


def pointwise_shares(scores: Scores, total: Total, out: Scores | None = None) -> Scores:
    """Values whose mean is each cell's share, and whose spread is that of this ratio of means.

    With s = mean(score) / mean(total), a pair's is s + (score - s total) / mean(total): the delta
    method. Both means are over the pairs that were scored in the cell.
    """
    out = torch.empty_like(scores) if out is None else out
    width = max(1, _VALUES_AT_ONCE // len(scores))
    for some, into in zip(scores.split(width, 1), out.split(width, 1), strict=True):
        totals = total.double()[:, None].where(~some.isnan(), torch.nan)
        mean = totals.nanmean(0)
        share = some.double().nanmean(0) / mean
        into.copy_(share + (some - share * totals) / mean)
    return out


def tested_shares(
    scores: Scores, total: Total, pairs: Pairs, seed: int
) -> Float[np.ndarray, "4 cell"]:
    """Each cell's share, the ends of its interval, and its whole-map p-value."""
    found = ratio_interval(scores, total, pairs.groups)
    return torch.stack([*found, whole_map_p(scores, pairs.groups, seed, two_sided=True)]).numpy()


def distinguishes(total: Total, pairs: Pairs) -> bool:
    """Whether a donor's prompt clearly moves the model towards the donor's answer."""
    total, groups = pairs.sign * total, pairs.groups
    least = _LEAST_TOTAL if pairs.metric.measure.unit == "nats" else 0
    mean, low, _ = interval(total[:, None], groups)
    always = len(set(groups)) < FEWEST_GROUPS and bool((total > 0).all())
    return bool(mean >= least) and (bool(low > 0) or always)
