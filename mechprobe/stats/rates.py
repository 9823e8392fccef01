"""AUROC, recall and other rates, with 95% intervals that take groups as the sample."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from scipy.special import betaincinv
from scipy.stats import binom
from torch import Tensor

from mechprobe.stats.groups import Codes
from mechprobe.stats.intervals import Z_95, interval

# A rate, and the low and the high end of its interval.
Rate = Float[Tensor, "3 *cell"]
# A higher score says that the example has that label.
Scores = Float[Tensor, "*cell label example"]
Members = Bool[Tensor, "label example"]
Widening = Float[Tensor, "*cell"] | float

_TAIL = 0.025


def named(name: str, rate: Rate) -> dict[str, Float[Tensor, "*cell"]]:
    """A rate and its ends, under the names that a result gives them."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), rate, strict=True))


def log_odds(logits: Float[Tensor, "... label"]) -> Float[Tensor, "... label"]:
    """Each label against the rest. They rank as probabilities do, but don't round to a tie at 1."""
    largest, top = logits.max(-1, keepdim=True)
    logits = logits - largest
    weights = logits.exp()
    others = (weights.sum(-1, keepdim=True) - weights).log()
    # That subtraction loses all precision for the top label, so its rivals are summed afresh.
    others.scatter_(-1, top, logits.scatter(-1, top, -torch.inf).logsumexp(-1, keepdim=True))
    return logits - others


def mean_rate(hits: Bool[Tensor, "*cell label example"], among: Members, groups: Codes) -> Rate:
    """The share of hits among each label's members, averaged over the labels."""
    return _rate(*_influence(hits.double(), among), _units(among, groups), groups)


def highest(scores: Scores, among: Members, count: Int[Tensor, "*#cell label"]) -> Scores:
    """The score that is so many from the top among the members, counting from 1, on a last axis."""
    return _from_top(_descending(scores, among), count)


@dataclass(frozen=True)
class Ranking:
    """Examples that scores should tell apart: for each label, its `positives` from all the rest.

    Every label has some of both. `scorers` says which probe scored each example. A `widening`
    multiplies a variance, where the caller knows of more error than the scores show.
    """

    positives: Members
    groups: Codes
    scorers: Int[Tensor, " example"]
    fpr: float

    def auroc(self, scores: Scores, widening: Widening = 1) -> Rate:
        """The chance that a positive outscores a negative, with DeLong's variance.

        Examples are ranked only against those of the same probe: two probes' scores have different
        offsets, which depend on the labels that each didn't see.
        """
        placed, rivalled = torch.empty_like(scores), torch.empty_like(self.positives)
        for scorer in self.scorers.unique():
            rows = self.scorers == scorer
            own = self.positives[:, rows]
            placed[..., rows] = _placements(scores[..., rows], own)
            rivalled[:, rows] = own.any(1, keepdim=True) & ~own.all(1, keepdim=True)
        if not (ranked := rivalled.any(1)).any():
            return torch.full((3, *scores.shape[:-2]), torch.nan, dtype=torch.float64)
        sides = [(side & rivalled)[ranked] for side in (self.positives, ~self.positives)]
        (area, first), (_, second) = (_influence(placed[..., ranked, :], side) for side in sides)
        # An example that a probe can't place is still ranked rightly half the time.
        units = 2 * min(_units(side, self.groups) for side in sides)
        return _rate(area, first + second, units, self.groups, widening)

    def recall(self, scores: Scores, widening: Widening = 1) -> Rate:
        """The share of positives above a threshold that at most `fpr` of the negatives exceed.

        The threshold is itself an estimate. Its interval runs between two of the negatives' scores,
        and what that does to the recall is added in square to the positives' own margin.
        """
        negatives = ~self.positives
        count, ordered = negatives.sum(1), _descending(scores, negatives)

        def above(place: Tensor) -> Bool[Tensor, "*cell label example"]:
            return scores > _from_top(ordered, place)

        # Negatives of one group may be flagged together, and then count as fewer.
        levels = (0.5, min(0.5, 5 * self.fpr))
        alike = torch.maximum(*(self._design_effect(above(count * q + 1)) for q in levels))
        independent = (count / alike).floor().numpy()
        fewest, most = (
            alike * torch.from_numpy(binom.ppf(tail, independent, self.fpr))
            for tail in (_TAIL, 1 - _TAIL)
        )
        caught = _influence(above(count.double() * self.fpr + 1 + 1e-9).double(), self.positives)
        recall, low, high = _rate(
            *caught, _units(self.positives, self.groups), self.groups, widening
        )
        strict, lax = (_influence(above(n).double(), self.positives)[0] for n in (fewest, most + 1))
        low, high = (recall - low).hypot(recall - strict), (high - recall).hypot(lax - recall)
        return torch.stack([recall, recall - low, recall + high]).clamp(0, 1)

    def _design_effect(
        self, flagged: Bool[Tensor, "*cell label example"]
    ) -> Float[Tensor, "*cell label"]:
        """The factor by which grouping inflates the variance of the negatives' flagged share."""
        negatives = (~self.positives).double()
        share = (flagged * negatives).sum(-1, keepdim=True) / negatives.sum(1, keepdim=True)
        residuals = (flagged.double() - share) * negatives
        by_group = residuals.new_zeros(*residuals.shape[:-1], self.groups.max() + 1)
        by_group.index_add_(-1, torch.from_numpy(self.groups), residuals)
        ratio = by_group.square().sum(-1) / residuals.square().sum(-1)
        return ratio.nan_to_num(1).round(decimals=6).clamp(min=1)


def _descending(scores: Scores, among: Members) -> Scores:
    """Infinity, then the members' scores from the highest down, then minus infinity."""
    ordered = scores.masked_fill(~among, -torch.inf).sort(descending=True).values
    edge = torch.full_like(ordered[..., :1], torch.inf)
    return torch.cat([edge, ordered, -edge], -1)


def _from_top(ordered: Scores, place: Tensor) -> Scores:
    index = place.long().clamp(max=ordered.shape[-1] - 1).expand(ordered.shape[:-1])
    return ordered.gather(-1, index[..., None])


def _placements(scores: Scores, positives: Members) -> Scores:
    """The share of the other side that each example is rightly ranked against. Ties count half."""
    ordered, order = scores.contiguous().sort()
    own = positives.expand_as(scores).gather(-1, order)
    seen = torch.nn.functional.pad(own.cumsum(-1), (1, 0))
    start, stop = (torch.searchsorted(ordered, ordered, side=side) for side in ("left", "right"))
    positives_below = (seen.gather(-1, start) + seen.gather(-1, stop)).double() / 2
    negatives_below = (start + stop).double() / 2 - positives_below
    count = positives.sum(1, keepdim=True)
    beaten = negatives_below / (positives.shape[1] - count).clamp(min=1)
    placed = beaten.where(own, 1 - positives_below / count.clamp(min=1))
    return torch.empty_like(scores).scatter_(-1, order, placed.to(scores))


def _influence(
    values: Scores, among: Members
) -> tuple[Float[Tensor, "*cell"], Float[Tensor, "*cell example"]]:
    """The mean over labels of their members' mean, and each example's part in its error."""
    weights = among.double() / among.sum(1, keepdim=True)
    means = (values * weights).sum(-1, keepdim=True)
    return means.mean((-2, -1)), ((values - means) * weights).mean(-2)


def _units(among: Members, groups: Codes) -> float:
    """How many equal groups would be as good a sample of the members (Kish's count)."""
    weights = (among.double() / among.sum(1, keepdim=True)).mean(0)
    return 1 / torch.from_numpy(groups).bincount(weights).square().sum().item()


def _rate(
    rate: Float[Tensor, "*cell"],
    errors: Float[Tensor, "*cell example"],
    units: float,
    groups: Codes,
    widening: Widening = 1,
) -> Rate:
    """Clopper and Pearson's interval, from as many trials as the variance implies.

    A small sample may hold no mistake and so no variance. Half a unit that is wholly wrong is
    therefore added: a perfect rate then rests on `units` trials.
    """
    rate = rate.clamp(0, 1)
    mean, _, high = interval(errors.movedim(-1, 0) * errors.shape[-1], groups)
    variance = ((high - mean) / Z_95).square().nan_to_num(0.25) * widening
    trials = (rate * (1 - rate) + 0.5 / units) / (variance + 0.5 / units**2)
    hits, misses = (rate * trials).numpy(), ((1 - rate) * trials).numpy()
    low = torch.as_tensor(betaincinv(hits, misses + 1, _TAIL)).nan_to_num(0)
    high = torch.as_tensor(betaincinv(hits + 1, misses, 1 - _TAIL)).nan_to_num(1)
    return torch.stack([rate, low.minimum(rate), high.maximum(rate)])
