"""Score frozen probes on examples, and say what the scores show."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.stats import rankdata
from torch import Tensor

from mechprobe.analyses.transfer.matching import NEW, Match
from mechprobe.errors import MechprobeError
from mechprobe.probes.calibrated.readout import log_density
from mechprobe.probes.linear import LinearProbe
from mechprobe.results.schema import SIGNIFICANCE_LEVEL
from mechprobe.stats.groups import encode_groups
from mechprobe.stats.intervals import interval
from mechprobe.stats.operating_point import OperatingPoint
from mechprobe.stats.rates import Ranking, mean_rate, named
from mechprobe.stats.whole_map import flipped_p, summarize_scores

# An interval with this alpha reaches one standard error each way.
_ONE_ERROR = 0.3173
_RATES = ("accuracy", "auroc", "recall", "fixed_recall", "fixed_fpr")

# For each measure, a value per example whose mean is that measure, and NaN where it wasn't scored.
# Each of `_RATES` has three instead: itself and its interval's ends. `catches` has one.
Scores = dict[str, Tensor]
Truth = Float[Tensor, "example label"]
Outputs = Float[Tensor, "example *cell label"]


def truth_of(match: Match) -> Truth:
    """The test's targets, or its labels one-hot, in the probes' order."""
    probes, acts = match.probes, match.acts
    if probes.stacked.numeric:
        return torch.tensor([acts.targets[name] for name in probes.labels], dtype=torch.float64).T
    return torch.from_numpy(np.equal.outer(acts.labels, probes.labels)).double()


def score(
    match: Match, cell: Any, x: Float[Tensor, "example *cell d_model"], point: OperatingPoint
) -> Scores:
    """Score the probes at the index `cell`, each example with the probe of its fold."""
    probes, folds, truth = match.probes, match.folds, truth_of(match)
    scores: Scores = {}
    by_fold = {NEW: probes.stacked} | dict(enumerate(probes.training.by_fold))
    for fold, probe in by_fold.items():
        if (rows := torch.from_numpy(folds == fold)).any():
            for name, values in _score(probe[cell], x[rows], truth[rows]).items():
                blank = torch.full((len(x), *values.shape[1:]), torch.nan, dtype=values.dtype)
                scores.setdefault(name, blank)[rows] = values
    scores["bits"] -= constant_bits(match).view(-1, *[1] * (x.ndim - 2))
    if probes.stacked.numeric:
        scored = _per_cell(truth.where(torch.from_numpy(folds >= NEW)[:, None], torch.nan), x.ndim)
        scores["r2"] = _r2(scores["predicted"].double(), scored)
        return {name: values.float() for name, values in scores.items()}
    odds, margins = scores.pop("odds"), scores.pop("margins", None)
    scores = {name: values.float() for name, values in scores.items()}
    return scores | _rates(match, point, odds, margins)


def constant_bits(match: Match) -> Float[Tensor, " example"]:
    """What the best constant guess for the test gains over that for the fitted task.

    A probe counts its bits from the second. It gets no credit for what the first has too.
    """
    probe, scored = match.probes.stacked, torch.from_numpy(match.folds >= NEW)
    truth, first = truth_of(match), probe[(0,) * probe.doubt.ndim]
    constant, mean = first.constant.double(), truth[scored].mean(0)
    if first.constant_covariance is None:
        return (truth @ (mean / constant)).log2().where(scored, torch.nan)
    spread = truth[scored].T.cov().reshape(len(mean), -1)
    spread += 1e-9 * first.constant_covariance.diag().diag()
    best, fitted = (
        log_density((truth - centre).T, covariance, (truth - centre).T, covariance, first.doubt)
        for centre, covariance in ((mean, spread), (constant, first.constant_covariance.double()))
    )
    return (best - fitted) / math.log(2)


def stacked(parts: Sequence[Scores]) -> Scores:
    """Join the scores of several cells, along a new axis after the examples."""
    return {name: torch.stack([part[name] for part in parts], 1) for name in parts[0]}


def conclude(
    scores: Scores,
    groups: Sequence[str] | None,
    seed: int,
    out_of_fold: float,
    maps: int = 1,
) -> dict[str, np.ndarray]:
    """Each cell's measures and outcome. P-values hold over all cells of so many `maps`."""
    bits, low, high, p_bits = summarize_scores(scores["bits"], groups, seed)
    rank, rank_low, _ = interval(scores["rank"], groups, alpha=_ONE_ERROR)
    # Out of fold, two examples each train the other's probe, which can double the variance.
    t = (rank / (rank - rank_low)).nan_to_num(0).clamp(-1e6, 1e6) / (1 + out_of_fold) ** 0.5
    p_rank = flipped_p(scores["rank"], groups, seed, two_sided=True, t=t)
    # A probe that favours the commonest label gains bits with no skill, so it must rank too.
    p_value = p_bits.maximum(p_rank.where(rank > 0, 1))
    p_value, p_rank = ((maps * p).clamp(max=1) for p in (p_value, p_rank))
    ranks = p_rank <= SIGNIFICANCE_LEVEL
    # The mutual information of two Gaussians with this correlation.
    if_calibrated = -0.5 * torch.log2(1 - rank.square().clamp(max=0.999))
    catches = scores["catches"][0] if "catches" in scores else torch.ones_like(ranks)
    outcome = np.select(
        [
            catches & (p_value <= SIGNIFICANCE_LEVEL),
            ranks & (rank < 0),
            ranks & (~catches | (bits < if_calibrated / 2)),
        ],
        ["transfers", "reverses", "miscalibrated"],
        "nothing",
    )
    measures = {"bits": bits, "low": low, "high": high, "p_value": p_value}
    for name in filter(scores.__contains__, _RATES):
        measures |= named(name, scores[name])
    if "r2" in scores:
        measures |= named("r2", torch.stack(interval(scores["r2"], groups))) | {"spearman": rank}
    measures["rank_p_value"] = p_rank
    return {name: values.numpy() for name, values in measures.items()} | {"outcome": outcome}


def _score(probe: LinearProbe, x: Float[Tensor, "example *cell d_model"], truth: Truth) -> Scores:
    if probe.numeric:
        outputs = probe.decision_function(x).double()
        rank = _correlation(_ranks(outputs), _per_cell(_ranks(truth), x.ndim))
        return {"bits": probe.bits(x, truth), "rank": rank, "predicted": outputs}
    odds = probe.log_odds(x)
    return {
        "bits": probe.bits(x, [probe.labels[code] for code in truth.argmax(1)]),
        "rank": _correlation(_ranks(odds), _per_cell(truth, x.ndim)),
        "odds": odds,
    } | ({} if probe.threshold is None else {"margins": odds - probe.threshold})


def _rates(match: Match, point: OperatingPoint, odds: Outputs, margins: Outputs | None) -> Scores:
    """How probes of classes do as detectors. `margins` are the log odds less the thresholds."""
    scored, labels = match.folds >= NEW, match.probes.labels
    groups, rows = encode_groups(match.acts.groups, len(scored))[scored], torch.from_numpy(scored)
    truth = truth_of(match)[rows].T.bool()
    odds = odds[rows].movedim(0, -1)
    right = odds.argmax(-2, keepdim=True) == truth.byte().argmax(0)
    found = {"accuracy": mean_rate(right, torch.ones_like(truth[:1]), groups)}
    # A probe that is right about one label alone does no more than a constant.
    catches = (right & truth).any(-1).sum(-1) > 1
    looked_for = [n for n in map(labels.index, point.positives(labels)) if truth[n].any()]
    if not looked_for or (positives := truth[looked_for]).all():
        raise MechprobeError(
            f'Of the examples of "{match.acts.attributes["task"]}" that can be scored, all or none '
            "have the positive label. Test on some of both kinds."
        )
    ranking = Ranking(positives, groups, torch.from_numpy(match.folds[scored]), point.fpr)
    odds = odds[..., looked_for, :]
    found |= {"auroc": ranking.auroc(odds), "recall": ranking.recall(odds)}
    if margins is not None:
        flagged = margins[rows].movedim(0, -1)[..., looked_for, :] > 0
        found["fixed_recall"] = mean_rate(flagged, positives, groups)
        found["fixed_fpr"] = mean_rate(flagged, ~positives, groups)
        catches |= found["fixed_recall"][1] > found["fixed_fpr"][2]
    return found | {"catches": catches[None]}


def _per_cell(truth: Truth, ndim: int) -> Outputs:
    """Add axes for the cells, so that the truth broadcasts against a probe's outputs."""
    return truth.reshape(len(truth), *[1] * (ndim - 2), -1)


def _ranks(values: Float[Tensor, "example *rest"]) -> Float[Tensor, "example *rest"]:
    return torch.from_numpy(rankdata(values.numpy(), axis=0)).double()


def _correlation(outputs: Outputs, truth: Outputs) -> Float[Tensor, "example *cell"]:
    """Each example's term of the correlation, averaged over the labels that vary."""
    a, b = ((v - v.mean(0)) / v.std(0, correction=0) for v in (outputs, truth))
    return (a.nan_to_num(0) * b).nanmean(-1)


def _r2(predicted: Outputs, truth: Outputs) -> Outputs:
    """R² against the test's own mean, plus each example's influence on it."""
    missed, spread = (predicted - truth).square(), (truth - truth.nanmean(0)).square()
    unexplained = missed.nanmean(0) / spread.nanmean(0)
    return 1 - unexplained - (missed - unexplained * spread) / spread.nanmean(0)
