"""P-values and intervals that allow for every cell at once."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import betainc
from torch import Tensor

from mechprobe.stats.groups import Codes, encode_groups
from mechprobe.stats.intervals import PerCell, Pointwise, group_sums, interval
from mechprobe.stats.seeds import generator

_DRAWS = 1999

# More groups than this are treated in random bundles, which is as valid and bounds the cost.
_MAX_BUNDLES = 512


class Summary(NamedTuple):
    """Each cell's mean, the ends of its own 95% interval, and its whole-map p-value."""

    mean: PerCell
    low: PerCell
    high: PerCell
    p_value: PerCell


def summarize_scores(
    pointwise: Pointwise, groups: Any = None, seed: int = 0, *, two_sided: bool = False
) -> Summary:
    """Summarise scores that are independent between groups. NaN marks an unscored example.

    With g scored groups no p-value is under 1 / 2^g, or twice that if `two_sided`. A cell with no
    scores has NaN throughout.
    """
    mean, low, high = interval(pointwise, groups)
    p_value = whole_map_p(pointwise, groups, seed, two_sided=two_sided)
    return Summary(mean, low, high, p_value.where(~mean.isnan(), mean))


def whole_map_p(
    pointwise: Pointwise,
    groups: Any = None,
    seed: int = 0,
    *,
    two_sided: bool = False,
    t: PerCell | None = None,
) -> PerCell:
    """For each cell, the chance that any cell of a map with no effect would stand out as much.

    Tests for a mean above zero, or for any other than zero if `two_sided`. Flipping signs is exact
    for symmetric scores, and resampling allows for skewed ones, so a cell gets the larger p of the
    two. `t` gives each cell's Student's t, where the caller knows of more error than they show.
    """
    flipped = flipped_p(pointwise, groups, seed, two_sided=two_sided, t=t)
    return flipped.maximum(_resampled_p(pointwise, groups, seed, two_sided))


def flipped_p(
    pointwise: Pointwise,
    groups: Any = None,
    seed: int = 0,
    *,
    two_sided: bool = False,
    t: PerCell | None = None,
) -> PerCell:
    """`whole_map_p` for scores that are symmetric where there is no effect.

    The null flips the sign of whole groups, alike in every cell, and takes the map's largest t.
    """
    random = generator(seed, "flips")
    bundles = _bundle(pointwise, groups, random)
    signs = _signs(bundles.max() + 1, random)
    largest = torch.full((len(signs),), -math.inf, dtype=torch.float32)
    parts = []
    for sums, _ in group_sums(pointwise, bundles):
        # sum / sqrt(sum of squares) rises with Student's t, but is defined at zero variance, and
        # no flip changes its denominator.
        scaled = _unit_length(sums)
        flipped = signs @ scaled
        largest = largest.maximum((flipped.abs() if two_sided else flipped).amax(1))
        parts.append(scaled.sum(0))
    observed, count = torch.cat(parts), signs.shape[1]
    if t is not None:
        observed = (t * (count / (count - 1 + t.square())).sqrt()).flatten().float()
    return rank_among(largest, observed.abs() if two_sided else observed).reshape(
        pointwise.shape[1:]
    )


def _resampled_p(pointwise: Pointwise, groups: Any, seed: int, two_sided: bool) -> PerCell:
    """A bootstrap of the map's largest t, and of its largest moderated t. Each gets half the level.

    A sample of skewed scores may lack their rare, large values. Its mean is then off and its
    variance small, which gives a large t. Resamples of centred groups show how large. That sets a
    high bar for all cells, however small the skewed ones are. So a cell may pass by its size
    instead: the moderated t adds the map's mean variance to each cell's own.
    """
    random = generator(seed, "resamples")
    bundles = _bundle(pointwise, groups, random)
    count = bundles.max() + 1
    draws = torch.from_numpy(random.multinomial(count, np.full(count, 1 / count), _DRAWS)).float()
    moments = [
        torch.stack([sums.sum(0), _residuals(sums, counts).square().sum(0)])
        for sums, counts in group_sums(pointwise, bundles)
    ]
    totals, variances = torch.cat(moments, 1)
    if not (usual := variances.mean()) > 0:
        return torch.zeros(pointwise.shape[1:], dtype=torch.float64)
    # In units of the mean variance, so that float32 holds the squares of scores of any size.
    totals, variances = totals / usual.sqrt(), variances / usual

    def statistics(total: Tensor, variance: Tensor) -> Iterator[Tensor]:
        size = total.abs() if two_sided else total
        return (size * (variance + added).rsqrt() for added in (1e-30, 1))

    largest = torch.full((2, _DRAWS), -math.inf, dtype=torch.float32)
    for sums, counts in group_sums(pointwise, bundles):
        residuals = (_residuals(sums, counts) / usual.sqrt()).float()
        total = draws @ residuals
        variance = (draws @ residuals.square() - total.square() / count).clamp(min=0)
        largest = largest.maximum(torch.stack([t.amax(1) for t in statistics(total, variance)]))
    observed = torch.stack(list(statistics(totals, variances))).float()
    beaten = torch.searchsorted(largest.sort().values, observed).amax(0)
    return (2 - 2 * beaten.double() / _DRAWS).clamp(max=1).reshape(pointwise.shape[1:])


def whole_map_interval(
    pointwise: Pointwise, groups: Any = None, seed: int = 0
) -> tuple[PerCell, PerCell]:
    """The ends of intervals that cover the means of all cells together, in 95% of maps.

    They are `interval`'s, at a stricter level. Turning the groups' residuals in a random direction
    gives a map with no effect and the same correlations, and the level is the least p-value that
    5% of such maps reach. It is 0.05 for copies of one cell, and Bonferroni's at the strictest.
    """
    random = generator(seed, "rotations")
    bundles = _bundle(pointwise, groups, random)
    count = bundles.max() + 1
    draws = torch.from_numpy(random.standard_normal((count, _DRAWS)))
    directions = _unit_length(draws - draws.mean(0)).T
    largest, varying = torch.zeros(_DRAWS, dtype=torch.float32), 0
    for sums, counts in group_sums(pointwise, bundles):
        residuals = _unit_length(_residuals(sums, counts))
        largest = largest.maximum((directions @ residuals).abs().amax(1))
        varying += int(residuals.any(0).sum())
    # One less a squared cosine with a random direction has a beta distribution.
    sine = 1 - min(1.0, largest.quantile(0.95).item()) ** 2
    alpha = float(betainc((count - 2) / 2, 0.5, sine)) if count > 2 else 0.0
    return interval(pointwise, groups, min(0.05, max(alpha, 0.05 / max(varying, 1))))[1:]


def rank_among(null: Float[Tensor, " draw"], observed: PerCell) -> PerCell:
    """The p-value of each observed value. A draw that ties, up to rounding, counts against it."""
    below = torch.searchsorted(null.sort().values, observed - 1e-4)
    return (1 + len(null) - below).double() / (1 + len(null))


def _bundle(pointwise: Pointwise, groups: Any, random: np.random.Generator) -> Codes:
    """Each example's bundle. A group that was never scored adds nothing to the one it joins."""
    members = encode_groups(groups, len(pointwise))
    scored = np.zeros(members.max() + 1, dtype=bool)
    for _, counts in group_sums(pointwise, members):
        scored |= counts.any(1).numpy()
        if scored.all():
            break
    bundles = np.zeros(len(scored), dtype=np.int64)
    bundles[scored] = random.permutation(scored.sum()) % _MAX_BUNDLES
    return bundles[members]


def _signs(count: int, random: np.random.Generator) -> Float[Tensor, "flip bundle"]:
    """Every flip but the one that changes nothing, or random ones where those are too many."""
    if count <= math.log2(_DRAWS):
        coins = (np.arange(2**count - 1)[:, None] >> np.arange(count) & 1).astype(bool)
    else:
        coins = random.integers(0, 2, (_DRAWS, count), dtype=bool)
    return torch.from_numpy(coins).float().mul_(2).sub_(1)


def _residuals(
    sums: Float[Tensor, "bundle cell"], counts: Float[Tensor, "bundle cell"]
) -> Float[Tensor, "bundle cell"]:
    """Each bundle's sum, less what its cell's mean would give it."""
    return (sums - counts * sums.sum(0) / counts.sum(0)).nan_to_num(0)


def _unit_length(columns: Float[Tensor, "bundle column"]) -> Float[Tensor, "bundle column"]:
    return (columns / columns.square().sum(0).sqrt()).nan_to_num(0).float()
