"""From fitted probes to held-out bits, and to what can be concluded from them.

Each example trains the others' probes, so their bits aren't independent. The intervals and
p-values of `mechprobe.stats` are widened here to allow for that.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.calibrated.fitting import (
    LEAST_GAIN,
    Null,
    calibrate,
    candidate_scores,
    constant_null,
)
from mechprobe.probes.calibrated.folds import CrossValidation
from mechprobe.probes.calibrated.readout import Fit, log_density
from mechprobe.probes.calibrated.ridge import factor_, gram_matrix, penalise, penalties, trace
from mechprobe.probes.calibrated.standardise import standardise
from mechprobe.probes.features import Chunk
from mechprobe.probes.ranking import Rates
from mechprobe.stats.groups import Codes, encode
from mechprobe.stats.intervals import Z_95, PerCell, interval
from mechprobe.stats.seeds import generator
from mechprobe.stats.whole_map import flipped_p, rank_among

PerExample = Float[Tensor, "cell scored"]

# The design effect is estimated from this many of a cell's features.
_SAMPLED_FEATURES = 32
# Under cross-validation two examples each train the other's probe, so one coincidence counts twice
# and only the square root of the ratio is safe. In every design of benchmarks/calibration.py,
# noise gives P(root > r) < _CHANCE / r, because most probes of noise don't beat the null.
_CHANCE = 0.2
# The permutation test costs the square of the units. With more, the likelihood ratio is enough.
_MAX_UNITS = 100
_PERMUTATIONS = 999
# As multiples of the mean eigenvalue: one for a faint direction, one for a noisy cell.
_PENALTIES = (1e-4, 1.0)


@dataclass(frozen=True)
class Permutations:
    """`pooling` averages examples into units. `alike` weighs the pairs of units that share a label.

    The first labelling is the true one.
    """

    pooling: Float[Tensor, "unit example"]
    pairs: Int[Tensor, "2 pair"]
    alike: Float[Tensor, "pair labelling"]


class Scored(NamedTuple):
    """The bits of the scored examples, sorted by fold, and what inference must allow for.

    `predicted` holds numbers, or the likeliest label's column. `instability` is the share of the
    bits' variance that is owed to the choice of training examples. `mistake` is about what one more
    wrong example would cost, and `inflation` is the mean design effect. `log_ratio` is the log
    likelihood ratio of probe to null. `observed` is the permutation test's statistic, and
    `permuted` its largest in a chunk of cells under each permutation. Both are 0 without that test.
    `rates` holds the AUROC and the recall, for classes.
    """

    pointwise: Float[Tensor, "cell scored"]
    predicted: Float[Tensor, "cell target scored"] | Int[Tensor, "cell scored"]
    instability: PerCell
    mistake: PerCell
    inflation: PerCell
    log_ratio: PerCell
    rates: Float[Tensor, "cell rate 3"]
    observed: PerCell
    permuted: Float[Tensor, "chunk permutation"]


@torch.inference_mode()
def score(
    cv: CrossValidation,
    null: Null,
    permutations: Permutations | None,
    rates: Rates | None,
    x: Chunk,
) -> Scored:
    """Score every example with the probe that never saw it."""
    scaled = standardise(cv, x, null.basis)
    fit, _ = calibrate(cv, null, candidate_scores(cv, scaled.values), scaled.doubt)
    gains = (fit.log_p - null.fit.log_p) / math.log(2)
    bits, expected = cv.held_out(gains), cv.held_out(fit.expected)
    # Noise in a probe falls as 1 / folds trained on. So dropping one of m folds moves an example's
    # bits by 1 / (m - 1) of the variance that they owe to training.
    trained = max(1, cv.fold_probes - 1)
    owed = (gains[..., cv.testing] - bits[:, None]).square().sum(1).mean(1) * (1 - 1 / trained)
    constant = constant_null(cv).fit
    inflation = design_effect(cv, constant).expand_as(bits)
    if cv.numeric:
        predicted = expected * cv.scale[:, None] + cv.offset[:, None]
        mistake = bits.abs().mean(1)
    else:
        predicted = expected.argmax(1)
        by_label = (expected / cv.held_out(null.fit.expected)).log2()
        mistake = (by_label.amax(1) - by_label.amin(1)).mean(1)
        # A balanced group has a design effect of 1. But its examples of one label may be near
        # copies, which are then right or wrong together.
        inflation = inflation.maximum(design_effect(cv, constant, scaled.values, by_label=True))
    fits = (
        fit_by_labelling(permutations, scaled.values) if permutations else bits.new_zeros(len(x), 2)
    )
    instability = (owed / bits.var(1)).nan_to_num(0).clamp(max=1)
    return Scored(
        pointwise=bits,
        predicted=predicted,
        instability=instability,
        mistake=mistake,
        inflation=inflation.mean(1),
        log_ratio=log_ratio(cv, null.fit, bits * math.log(2), scaled.values),
        rates=rates(expected, 1 + instability.cpu()) if rates else bits.new_zeros(len(x), 0, 3),
        observed=fits[:, 0].clone(),
        permuted=fits[:, 1:].amax(0, keepdim=True),
    )


def conclude(
    cv: CrossValidation, null: Null, scored: Scored, seed: int
) -> tuple[PerCell, PerCell, PerCell, PerCell]:
    """The bits, a 95% interval for what the probes score on fresh data, and whole-map p-values."""
    # In the examples' own order, so that a group's flips don't depend on its fold.
    order = cv.order[cv.testing].argsort().cpu()
    pointwise, groups = scored.pointwise.T[order], cv.groups[cv.testing].cpu()[order]
    bits, _, high = interval(pointwise, groups)
    share = scored.inflation / len(pointwise)
    # Two examples each train the other's probe, so variance owed to training counts twice.
    margin = (high - bits) * (1 + scored.instability).sqrt()
    # A probe that gains less than LEAST_GAIN is replaced by the null and scores exactly 0, with no
    # variance. The margin must still cover such a gain.
    margin = margin.clamp(min=LEAST_GAIN / math.log(2) * share)
    # A confident probe's mistakes are costly, and may be too rare to show in the sample's variance.
    # Two are allowed for. Where mixed groups hold near copies, the probe has taken them for more
    # evidence than they are and is overconfident, so up to four are.
    trusted = (cv.training.stop / cv.units / scored.inflation).clamp(max=1)
    unseen = (4 - 2 * trusted) * share * scored.mistake
    low, high = bits - margin.hypot(unseen), bits + margin
    if not cv.numeric:
        surprise = -cv.held_out(constant_null(cv).fit.log_p).mean() / math.log(2)
        high = high.clamp(max=surprise.item()).maximum(bits)
    p_value = flipped_p(pointwise.float(), groups, seed)
    # Where chance separates the labels of a few examples, they all score well, which fools the
    # sign-flip test. So a cell needs a high likelihood ratio too, or else to beat permuted labels.
    permutation_p = rank_among(scored.permuted.amax(0), scored.observed)
    p_value = p_value.maximum(ratio_p(cv, scored.log_ratio).minimum(permutation_p))
    if null.given is not None:
        # Two confident probes can differ by a tiny amount of one sign on every example, which
        # passes the sign-flip test. So a cell gets no lower p than its own interval implies.
        p_value = p_value.maximum(2 * torch.special.ndtr(-Z_95 * bits / (bits - low)).nan_to_num(1))
    return bits, low, high, p_value.clamp(max=1)


def log_ratio(
    cv: CrossValidation, null: Fit, gains: PerExample, x: Chunk
) -> Float[Tensor, " cell"]:
    """The log likelihood ratio of probe to null, with each gain divided by its design effect.

    If the features say nothing of the truth, the ratio on fresh, independent examples exceeds r at
    most once in r times (Markov's inequality). That holds for any probe.
    """
    weights = 1 / design_effect(cv, null, x).maximum(design_effect(cv, null))
    return (gains * weights).sum(1) - _constant_gain(cv, null, weights).clamp(min=0)


def ratio_p(cv: CrossValidation, log_ratios: Float[Tensor, " cell"]) -> Float[Tensor, " cell"]:
    """Whole-map p-values, by Bonferroni's bound."""
    alone = _CHANCE * (-log_ratios / 2).exp() if cv.fold_probes else (-log_ratios).exp()
    return (len(log_ratios) * alone).clamp(max=1)


def design_effect(
    cv: CrossValidation, null: Fit, x: Chunk | None = None, by_label: bool = False
) -> PerExample:
    """How many examples of each one's group amount to one independent example.

    It is the factor by which grouping inflates the variance of a feature's covariance with the
    null's errors. Without `x`, the feature is the same throughout a group: a group of one label
    then gets its size, and a group that is balanced gets 1. With `by_label`, each label of a group
    is taken as a group of its own.
    """
    errors = cv.targets[cv.testing].T - cv.held_out(null.expected)[0]
    if x is None:
        x = torch.ones_like(errors[:1, :, None])
    else:
        x = x[:, cv.testing, :: max(1, x.shape[2] // _SAMPLED_FEATURES)]
    codes = cv.groups * len(errors) + cv.targets.argmax(1) if by_label else cv.groups
    names, groups = codes[cv.testing].unique(return_inverse=True)
    if len(names) == len(groups):
        return torch.ones_like(x[..., 0])
    zeros = x.new_zeros(len(x), len(names), x.shape[2])
    joint = sum(zeros.index_add(1, groups, x * error[:, None]).square().sum(2) for error in errors)
    apart = zeros[..., 0].index_add(1, groups, x.square().sum(2) * errors.square().sum(0))
    return (joint / apart).nan_to_num(1).clamp(min=1)[:, groups]


def _constant_gain(cv: CrossValidation, null: Fit, weights: PerExample) -> Float[Tensor, " cell"]:
    """What the null would gain with no features, were it refitted to the weighted examples.

    They may be distributed unlike those that it was fitted to, and a probe gets no credit for that.
    """
    truth, expected = cv.targets[cv.testing], cv.held_out(null.expected)[0].T
    if not cv.numeric:
        seen = weights @ truth
        return torch.xlogy(seen, seen / (weights @ expected)).sum(1)
    shares = (weights / weights.sum(1, keepdim=True))[:, None]
    errors = (truth - expected).T - (shares @ (truth - expected)).mT
    covariance = (errors * shares) @ errors.mT
    covariance.diagonal(dim1=1, dim2=2).add_(1e-9)
    refitted = log_density(errors, covariance, errors, covariance, 0.5 / cv.units)
    return ((refitted - cv.held_out(null.log_p)) * weights).sum(1)


def permute(labels: Codes, groups: Codes, seed: int, device: torch.device) -> Permutations | None:
    """Draw the labellings of a permutation test, or give None if there are too many units.

    A unit is the examples of one group that share a label, averaged. Groups with the same number
    of units exchange their labels, which are then shuffled within each group.
    """
    units, names = encode("units", groups * (labels.max() + 1) + labels)
    if len(names) > _MAX_UNITS:
        return None
    random = generator(seed, "permutations")
    _, firsts, sizes = np.unique(units, return_index=True, return_counts=True)
    labels, groups = labels[firsts], groups[firsts]
    labellings = np.tile(labels, (1 + _PERMUTATIONS, 1))
    by_group = np.argsort(groups, kind="stable")
    widths = np.bincount(groups)[groups[by_group]]
    for width in np.unique(widths):
        rows = by_group[widths == width].reshape(-1, width)
        givers = random.permuted(np.tile(np.arange(len(rows)), (_PERMUTATIONS, 1)), axis=1)
        labellings[1:, rows] = random.permuted(labels[rows[givers]], axis=2)
    dealt = torch.as_tensor(labellings.T.astype(np.uint8, order="C"), device=device)
    weights = torch.as_tensor(1 / np.bincount(labels), device=device).float()[dealt.long()]
    first, second = pairs = torch.triu_indices(len(labels), len(labels), 1, device=device)
    pooling = (units == np.arange(len(sizes))[:, None]) / sizes[:, None]
    alike = weights[first].mul_(dealt[first] == dealt[second])
    return Permutations(torch.as_tensor(pooling, device=device), pairs, alike)


def fit_by_labelling(permutations: Permutations, x: Chunk) -> Float[Tensor, "cell labelling"]:
    """How well each labelling is fitted, in standard deviations among the cell's labellings.

    To refit every probe would be too slow, so the fit is that of one ridge regression on all units.
    """
    units, examples = permutations.pooling.shape
    means = permutations.pooling @ x if units < examples else x
    gram = gram_matrix(means - means.mean(1, keepdim=True))
    first, second = permutations.pairs
    places = (first * units + second).expand(len(x), -1)
    hats = []
    for penalty in penalties(trace(gram), min(units, x.shape[2]), _PENALTIES):
        # Off its diagonal, the hat matrix is in proportion to minus this inverse.
        hat = (
            torch.cholesky_inverse(factor_(penalise(gram, penalty))).mT.flatten(1).gather(1, places)
        )
        hats.append(torch.nn.functional.normalize(hat.mean(1, keepdim=True) - hat).float())
    fits = torch.stack(hats, 1) @ permutations.alike
    deviation, mean = torch.std_mean(fits, -1, keepdim=True)
    # The clamp keeps rounding errors small where every labelling fits equally well.
    return ((fits - mean) / deviation.clamp(min=1e-4)).amax(1)
