"""Fit each probe: score the candidate regressions, choose one, and keep it if it beats the null."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechprobe.probes.calibrated.folds import CrossValidation
from mechprobe.probes.calibrated.readout import (
    Doubt,
    Fit,
    Scores,
    gaussian_null,
    gaussian_readout,
    pick,
    softmax_null,
    softmax_readout,
)
from mechprobe.probes.calibrated.ridge import (
    TALL_PENALTIES,
    Ridge,
    Weights,
    choose_ridge,
    is_tall,
    nested_scores,
    ridge_weights,
)
from mechprobe.probes.calibrated.sparse import sparse_scores, sparse_sizes, sparse_weights
from mechprobe.probes.calibrated.standardise import standardise
from mechprobe.probes.features import Chunk

# What a probe must gain over the null, in nats on all its tuning rows, to be used at all.
LEAST_GAIN = 2.0


class Null(NamedTuple):
    """What a probe has to beat: a constant, or a probe on a baseline.

    For a baseline, `given` holds that probe's ridge scores and `doubt` its doubt. `basis` spans the
    baseline's features, if they are few enough to project out.
    """

    fit: Fit
    given: Scores | None = None
    basis: Float[Tensor, "example rank"] | None = None
    doubt: Doubt | None = None


def constant_null(cv: CrossValidation) -> Null:
    """The best that can be said with no features."""
    return Null(gaussian_null(cv) if cv.numeric else softmax_null(cv))


def baseline_null(cv: CrossValidation, baseline: Float[Tensor, "1 example k"]) -> Null:
    """A probe on `baseline`, so that a cell scores only what it adds."""
    constant = constant_null(cv)
    x = standardise(cv, baseline)
    varying = x.scale.flatten() > 0
    if not varying.any():
        return constant
    scaled = x.values[..., varying]
    # In a bag of tokens, standardising gives rare tokens as much weight as common ones. That can
    # weaken the baseline and so flatter the cell, so the raw features are candidates too.
    views = (scaled, scaled / x.scale[..., varying])
    scores = torch.cat([candidate_scores(cv, view) for view in views], 1)
    fit, _ = calibrate(cv, constant, scores, x.doubt)
    assert fit.readout is not None
    given = pick(scores, fit.readout.picks) * fit.readout.matrix.any(3)[..., None]
    basis = None
    # Projecting out k directions also takes about k / examples of whatever else a cell holds.
    if scaled.shape[2] <= scaled.shape[1] / 4:
        vectors, values, _ = torch.linalg.svd(scaled[0] - scaled[0].mean(0), full_matrices=False)
        basis = vectors[:, values > 1e-6 * values[0]]
    return Null(fit, given.transpose(1, 2), basis, x.doubt)


def bytes_per_cell(cv: CrossValidation, d: int) -> int:
    """About how much memory each cell takes."""
    examples, targets = cv.targets.shape
    matrices = 9 * d**2 if is_tall(cv.training.stop, d) else 4 * examples**2
    candidates = 2 * len(TALL_PENALTIES) + len(sparse_sizes(d, targets))
    scores = candidates * (len(cv.folds) + 8) * examples * targets
    return 8 * (3 * examples * d + matrices + scores)


def candidate_scores(cv: CrossValidation, x: Chunk) -> Scores:
    """For each probe, every candidate's score of each example, from a fit that never saw it."""
    rows = cv.training
    data = x[:, rows], cv.targets[rows], cv.folds
    scores = _all_candidates(nested_scores(*data, _ridge(cv, x)), sparse_scores(*data))
    if not cv.final:
        return scores
    parts = [scores[:, :, f, :, fold] for f, fold in enumerate(cv.folds)]
    if cv.training.stop < x.shape[1]:
        parts.append(candidate_weights(cv, x, -1) @ x[:, None, cv.scored[-1]].mT)
    final = torch.cat(parts, -1)[:, :, None]
    return torch.cat([scores, final], 2) if cv.fold_probes else final


def candidate_weights(cv: CrossValidation, x: Chunk, probe: int) -> Weights:
    """Every candidate's weights, fitted on the examples that a probe learns from."""
    data = x[:, cv.training], cv.targets[cv.training], cv.tune[probe, cv.training]
    return _all_candidates(ridge_weights(*data, _ridge(cv, x)), sparse_weights(*data))


def _all_candidates(
    ridge: Float[Tensor, "cell penalty *rest"], sparse: Float[Tensor, "cell size *rest"]
) -> Float[Tensor, "cell candidate *rest"]:
    """The mean of two neighbouring fits stands in for a penalty between theirs."""
    return torch.cat([ridge, (ridge[:, :-1] + ridge[:, 1:]) / 2, sparse], 1)


def _ridge(cv: CrossValidation, x: Chunk) -> Ridge:
    return choose_ridge(cv.training.stop, x.shape[2], cv.numeric)


def calibrate(
    cv: CrossValidation, null: Null, scores: Scores, doubt: Doubt
) -> tuple[Fit, Bool[Tensor, "cell probe"]]:
    """Fit each probe, and say whether it beats the null. If not, it predicts as the null does."""
    if null.given is not None and null.doubt is not None:
        doubt = doubt.maximum(null.doubt)
        scores = torch.cat([null.given.expand(len(scores), -1, -1, -1, -1), scores], 1)
    readout = gaussian_readout if cv.numeric else softmax_readout
    fit = readout(cv, scores, null.given is not None, doubt)
    useful = _beats_null(cv, fit.log_p - null.fit.log_p)
    return fit._replace(
        expected=fit.expected.where(useful[..., None, None], null.fit.expected),
        log_p=fit.log_p.where(useful[..., None], null.fit.log_p),
    ), useful


def _beats_null(
    cv: CrossValidation, gains: Float[Tensor, "cell probe example"]
) -> Bool[Tensor, "cell probe"]:
    """Whether the total gain on the tuning rows exceeds the least gain and one standard error."""
    total = (gains * cv.tune).sum(2)
    deviations = (gains - (total / cv.tune.sum(1))[..., None]) * cv.tune
    error = torch.zeros_like(gains).index_add_(2, cv.groups, deviations).square().sum(2).sqrt()
    return total > error.clamp(min=LEAST_GAIN)
