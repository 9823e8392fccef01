"""Score frozen probes on examples, and say what the scores show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.stats import rankdata
from torch import Tensor

from mechprobe.analyses.transfer.matching import NEW, Match
from mechprobe.probes.linear import LinearProbe
from mechprobe.results.schema import SIGNIFICANCE_LEVEL
from mechprobe.stats.intervals import Z_95, PerCell, interval
from mechprobe.stats.whole_map import summarize_scores, whole_map_p

# An interval with this alpha reaches one standard error each way.
_ONE_ERROR = 0.3173

# For each measure, a value per example whose mean is that measure. NaN where it wasn't scored.
Contributions = dict[str, Float[Tensor, "example *cell"]]
Truth = Float[Tensor, "example label"]
Outputs = Float[Tensor, "example *cell label"]


def truth_of(match: Match) -> Truth:
    """The test's targets, or its labels one-hot, in the probes' order."""
    probes, acts = match.probes, match.acts
    if probes.stacked.numeric:
        return torch.tensor([acts.targets[name] for name in probes.labels], dtype=torch.float64).T
    return torch.from_numpy(np.equal.outer(acts.labels, probes.labels)).double()


def score(match: Match, cell: Any, x: Float[Tensor, "example *cell d_model"]) -> Contributions:
    """Score the probes at the index `cell`, each example with the probe of its fold.

    Examples are ranked only against others of the same probe: two probes' outputs have different
    offsets, which depend on the labels that each didn't see.
    """
    probes, folds, truth = match.probes, match.folds, truth_of(match)
    scores: Contributions = {}
    by_fold = {NEW: probes.stacked} | dict(enumerate(probes.training.by_fold))
    for fold, probe in by_fold.items():
        if (rows := torch.from_numpy(folds == fold)).any():
            for name, values in _score(probe[cell], x[rows], truth[rows]).items():
                blank = torch.full((len(x), *values.shape[1:]), torch.nan)
                scores.setdefault(name, blank)[rows] = values.float()
    if "predicted" in scores:
        scored = _per_cell(truth.where(torch.from_numpy(folds >= NEW)[:, None], torch.nan), x.ndim)
        scores["r2"] = _r2(scores["predicted"].double(), scored).float()
    return scores


def stacked(parts: Sequence[Contributions]) -> Contributions:
    """Join the scores of several cells, along a new axis after the examples."""
    return {name: torch.stack([part[name] for part in parts], 1) for name in parts[0]}


def conclude(
    scores: Contributions,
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
    p_rank = whole_map_p(scores["rank"], groups, seed, two_sided=True, t=t)
    # A probe that favours the commonest label gains bits with no skill, so it must rank too.
    p_value = p_bits.maximum(p_rank.where(rank > 0, 1))
    p_value, p_rank = ((maps * p).clamp(max=1) for p in (p_value, p_rank))
    ranks = p_rank <= SIGNIFICANCE_LEVEL
    # The mutual information of two Gaussians with this correlation.
    if_calibrated = -0.5 * torch.log2(1 - rank.square().clamp(max=0.999))
    outcome = np.select(
        [p_value <= SIGNIFICANCE_LEVEL, ranks & (rank < 0), ranks & (bits < if_calibrated / 2)],
        ["transfers", "reverses", "miscalibrated"],
        "nothing",
    )
    measures = {"bits": bits, "low": low, "high": high, "p_value": p_value}
    for name in ("accuracy", "auroc", "r2"):
        if name in scores:
            ends = interval(scores[name], groups)
            if name != "r2":
                ends = _wilson(ends[0], ends[2], scores[name], groups)
            measures |= dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))
    if "r2" in scores:
        measures["spearman"] = rank
    measures["rank_p_value"] = p_rank
    return {name: values.numpy() for name, values in measures.items()} | {"outcome": outcome}


def _score(
    probe: LinearProbe, x: Float[Tensor, "example *cell d_model"], truth: Truth
) -> Contributions:
    outputs = probe.decision_function(x).double()
    if probe.numeric:
        rank = _correlation(_ranks(outputs), _per_cell(_ranks(truth), x.ndim))
        return {"bits": probe.bits(x, truth), "rank": rank, "predicted": outputs}
    codes, wanted = truth.argmax(1), _per_cell(truth, x.ndim)
    odds = _log_odds(outputs)
    return {
        "bits": probe.bits(x, [probe.labels[code] for code in codes]),
        "rank": _correlation(_ranks(odds), wanted),
        "accuracy": outputs.argmax(-1) == wanted.argmax(-1),
        "auroc": _auroc(odds, truth),
    }


def _log_odds(logits: Outputs) -> Outputs:
    """Each label against the rest. They rank as probabilities do, but don't round to a tie at 1."""
    largest, top = logits.max(-1, keepdim=True)
    logits = logits - largest
    weights = logits.exp()
    others = (weights.sum(-1, keepdim=True) - weights).log()
    # That subtraction loses all precision for the top label, so its rivals are summed afresh.
    others.scatter_(-1, top, logits.scatter(-1, top, -torch.inf).logsumexp(-1, keepdim=True))
    return logits - others


def _per_cell(truth: Truth, ndim: int) -> Outputs:
    """Add axes for the cells, so that the truth broadcasts against a probe's outputs."""
    return truth.reshape(len(truth), *[1] * (ndim - 2), -1)


def _ranks(values: Float[Tensor, "example *rest"]) -> Float[Tensor, "example *rest"]:
    return torch.from_numpy(rankdata(values.numpy(), axis=0)).double()


def _correlation(outputs: Outputs, truth: Outputs) -> Float[Tensor, "example *cell"]:
    """Each example's term of the correlation, averaged over the labels that vary."""
    a, b = ((v - v.mean(0)) / v.std(0, correction=0) for v in (outputs, truth))
    return (a.nan_to_num(0) * b).nanmean(-1)


def _auroc(odds: Outputs, truth: Truth) -> Float[Tensor, "example *cell"]:
    """The mean one-against-rest AUROC, plus each example's influence on it (DeLong's method)."""
    terms = []
    for values, own in zip(odds.unbind(-1), truth.T.bool(), strict=True):
        if own.all() or not own.any():
            continue
        ranks, term = _ranks(values), torch.empty_like(values)
        beaten = (ranks[own] - _ranks(values[own])) / (~own).sum()
        beating = 1 - (ranks[~own] - _ranks(values[~own])) / own.sum()
        area, share = beaten.mean(0), own.double().mean()
        term[own], term[~own] = (beaten - area) / share, (beating - area) / (1 - share)
        terms.append(area + term)
    return torch.stack(terms).mean(0) if terms else torch.full(odds.shape[:-1], torch.nan)


def _r2(predicted: Outputs, truth: Outputs) -> Outputs:
    """R² against the test's own mean, plus each example's influence on it."""
    missed, spread = (predicted - truth).square(), (truth - truth.nanmean(0)).square()
    unexplained = missed.nanmean(0) / spread.nanmean(0)
    return 1 - unexplained - (missed - unexplained * spread) / spread.nanmean(0)


def _wilson(
    mean: PerCell, high: PerCell, terms: Tensor, groups: Sequence[str] | None
) -> tuple[PerCell, PerCell, PerCell]:
    """Wilson's interval for a share, from as many independent examples as its margin implies."""
    share, scored = mean.clamp(0, 1), (~terms.isnan()).sum(0)
    count = (Z_95**2 * share * (1 - share) / (high - mean).square()).minimum(scored)
    units = scored.clamp(max=len(set(groups))) if groups else scored
    count = count.where(share * (1 - share) > 1e-6, units)
    margin = Z_95 * (count * share * (1 - share) + Z_95**2 / 4).sqrt()
    low, high = ((count * share + Z_95**2 / 2 + s * margin) / (count + Z_95**2) for s in (-1, 1))
    return share, low.clamp(min=0).minimum(share), high.clamp(max=1).maximum(share)
