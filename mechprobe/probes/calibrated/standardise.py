"""Give each feature unit variance, after clipping outliers such as a prompt's first token.

One outlier would set every feature's scale, and tilt every fit that it joins. Distances are from
the mean of the ordinary rows, in their standard deviations, and as a multiple of the distance that
three rows in four keep within.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.probes.calibrated.folds import CrossValidation
from mechprobe.probes.calibrated.readout import Doubt
from mechprobe.probes.features import CACHED_VALUES, Chunk, PerFeature
from mechprobe.probes.splits import MIN_PER_LABEL

# A row beyond this distance has no say in the mean and the deviations.
_ORDINARY = 2.0
# A row beyond this distance is an outlier.
_REACH = 10.0
_ROUNDS = 5


class Limit(NamedTuple):
    """A row is an outlier if `(x - centre) * metric` is longer than `reach`."""

    centre: PerFeature
    metric: PerFeature
    reach: Float[Tensor, "cell 1 1"]


class Centred(NamedTuple):
    """Features less their `mean`. One that spreads no further than `floor` counts as constant."""

    values: Chunk
    mean: PerFeature
    deviation: PerFeature
    floor: PerFeature


class Standardised(NamedTuple):
    """Features sorted by fold: the raw ones, clipped to `limit`, less `mean`, times `scale`.

    `doubt` smooths each example's prediction: it is the weight that is given to the null's. It is
    0.5 / the independent examples, or for an outlier `outlier_doubt`, 0.5 / the outliers.
    """

    values: Chunk
    mean: PerFeature
    scale: PerFeature
    doubt: Doubt
    limit: Limit
    outlier_doubt: Float[Tensor, "cell 1 1"]


def standardise(
    cv: CrossValidation, x: Chunk, basis: Float[Tensor, "example rank"] | None = None
) -> Standardised:
    """Give each feature unit variance over the training rows, once `basis` is projected out."""
    x = x[:, cv.order]
    centred, mean, deviation, floor = parts = _centre(x, cv.training)
    limit, outlier = _find_outliers(cv, x, parts)
    if (some := outlier.any(1)).any():
        clipped, _ = clip_outliers(x[some].double(), Limit(*(part[some] for part in limit)))
        for whole, part in zip(parts, _centre(clipped.to(x.dtype), cv.training), strict=True):
            whole[some] = part
    if basis is not None:
        floor = floor + max(1e-5, torch.finfo(x.dtype).eps) * deviation
        centred -= basis @ (basis.T @ centred)
        centred -= centred[:, cv.training].mean(1, keepdim=True)
        deviation = _spread(centred[:, cv.training])
    scale = _unit_scale(deviation, floor)
    outlier_doubt = 0.5 / outlier[:, cv.training].sum(1).clamp(1, cv.units).double()[:, None, None]
    doubt = outlier_doubt.where(outlier[:, None], 0.5 / cv.units)
    return Standardised(centred.mul_(scale), mean, scale, doubt, limit, outlier_doubt)


def _centre(x: Chunk, rows: slice | Int[Tensor, " row"]) -> Centred:
    """Centre each feature on its mean over `rows`, in float64.

    Standardising would blow rounding errors up into features, and those can betray the label: they
    depend on a prompt's length and on its batch. Hence the floor.
    """
    centred = x.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    mean = centred[:, rows].mean(1, keepdim=True)
    centred -= mean
    size, deviation = mean.abs(), _spread(centred[:, rows])
    epsilon = torch.finfo(x.dtype).eps
    # In half precision a real signal may be only a few rounding steps, so its floor has no margin.
    own, whole = (epsilon / 4, epsilon) if x.itemsize < 4 else (4 * epsilon, 256 * epsilon)
    # A forward pass leaves errors in proportion to the typical feature, even in a small one. That
    # looser bound holds only if the whole cell meets it, so features may differ widely in scale.
    typical = size.maximum(size.median(-1, keepdim=True).values)
    constant = (deviation <= whole * typical).all(-1, keepdim=True)
    return Centred(centred, mean, deviation, (own * size).masked_fill(constant, math.inf))


def _spread(centred: Chunk) -> PerFeature:
    """Each feature's standard deviation."""
    cells = max(1, CACHED_VALUES // centred[0].numel())
    sums = [some.square().sum(1, keepdim=True) for some in centred.split(cells)]
    return (torch.cat(sums) / centred.shape[1]).sqrt()


def _unit_scale(deviation: PerFeature, floor: PerFeature) -> PerFeature:
    """What gives each feature unit variance, or zeroes it if it spreads no further than `floor`."""
    return torch.where(deviation > floor, 1 / deviation, 0)


def _find_outliers(
    cv: CrossValidation, x: Chunk, centred: Centred
) -> tuple[Limit, Bool[Tensor, "cell example"]]:
    """Measure the training rows' spread, and say which rows are outliers."""
    rows = cv.training
    mean, (metric, distance) = centred.mean.clone(), _distances(centred, rows)
    for cell in (distance[:, rows] > _ORDINARY).any(1).nonzero()[:, 0].tolist():
        ordinary = torch.arange(rows.stop, device=x.device)
        for _ in range(_ROUNDS):
            if (near := distance[cell, ordinary] <= _ORDINARY).all():
                break
            ordinary = ordinary[near]
            own = _centre(x[cell, None], ordinary)
            mean[cell], metric[cell], distance[cell] = own.mean, *_distances(own, rows)
    reach = _REACH
    if cv.numeric:
        # Features that encode a heavy-tailed target are as extreme as it is, and aren't outliers.
        targets = cv.targets[rows]
        sizes = (targets - targets.median(0).values).abs()
        reach = max(reach, 3 * (sizes.amax(0) / sizes.quantile(0.75, 0)).max().item())
    outlier = distance > reach
    # Several outliers may be all the examples of a rare label. Those are clipped to a distance
    # of 3 and not 1, which keeps them apart from the ordinary rows.
    several = (outlier[:, rows].sum(1) >= MIN_PER_LABEL) & (not cv.numeric)
    landing = 1 + 2 * several.double()[:, None, None]
    return Limit(mean, metric / landing, reach / landing), outlier


def clip_outliers(
    x: Float[Tensor, "... d"], limit: Limit
) -> tuple[Float[Tensor, "... d"], Bool[Tensor, "..."]]:
    """Move outliers straight toward the centre, to a distance of 1, and say which they were."""
    offset = x - limit.centre
    distance = (offset * limit.metric).norm(dim=-1, keepdim=True)
    outlier = distance > limit.reach
    return torch.where(outlier, limit.centre + offset / distance, x), outlier[..., 0]


def _distances(centred: Centred, rows: slice) -> tuple[PerFeature, Float[Tensor, "cell example"]]:
    """The metric in which three rows in four lie within 1, and each row's distance in it."""
    scale = _unit_scale(centred.deviation, centred.floor)
    cells = max(1, CACHED_VALUES // centred.values[0].numel())
    parts = zip(centred.values.split(cells), scale.split(cells), strict=True)
    distance = torch.cat([(values * own).norm(dim=2) for values, own in parts])
    usual = distance[:, rows].kthvalue(math.ceil(0.75 * rows.stop), keepdim=True).values
    unit = torch.where(usual > 0, 1 / usual, 0)
    return scale * unit[..., None], distance * unit
