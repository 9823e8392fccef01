"""Choose among the candidates' held-out scores, and turn them into a distribution.

A candidate is one regression. A probe picks one as its term, and another for a baseline if it has
one. Numbers get a Gaussian around the terms' sum, and classes a softmax.

A softmax of the scores themselves would mask a label whose mean lies between two others. Dividing
them by the covariance of their residuals gives linear discriminant analysis, which doesn't. A
temperature and a bias per label then correct for features that aren't Gaussian.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.calibrated.folds import CrossValidation
from mechprobe.probes.features import CACHED_VALUES

Scores = Float[Tensor, "cell candidate probe target example"]
Doubt = Float[Tensor, "cell 1 example"]

_NEWTON_STEPS = 30
_STEP_SIZES = (1.0, 0.5, 0.2, 0.05, 0.01, 0.0)
_WEIGHT_DECAY = 1e-6
# As a share of the targets' variance. It bounds an exact fit at about 15 bits for each target.
_LEAST_VARIANCE = 1e-9

Terms = Float[Tensor, "probe term label example"]
Logits = Float[Tensor, "probe label example"]
Parameters = Float[Tensor, "probe term_or_label"]
Errors = Float[Tensor, "*batch target example"]
Covariance = Float[Tensor, "*batch target target"]


class Readout(NamedTuple):
    """An affine map from candidates' scores to logits, or to standardised numbers."""

    picks: Int[Tensor, "cell probe term target"]
    matrix: Float[Tensor, "cell probe term output target"]
    bias: Float[Tensor, "cell probe output"]

    def apply(self, scores: Scores) -> Float[Tensor, "cell probe output example"]:
        """The map without its bias. Given the candidates' weights, it gives the probe's."""
        return (self.matrix @ pick(scores, self.picks)).sum(2)


class Fit(NamedTuple):
    """Probes, and what each says of every example.

    `expected` holds the labels' probabilities, or the numbers' means. `log_p` is that of the truth.
    `covariance` is that of the errors, for numbers.
    """

    expected: Float[Tensor, "cell probe target example"]
    log_p: Float[Tensor, "cell probe example"]
    readout: Readout | None = None
    covariance: Float[Tensor, "cell probe target target"] | None = None


def pick(
    scores: Scores, picks: Int[Tensor, "cell probe term target"]
) -> Float[Tensor, "cell probe term target example"]:
    """The scores of each probe's terms."""
    cells, probes, _, targets = (torch.arange(size, device=picks.device) for size in picks.shape)
    return scores[cells[:, None, None, None], picks, probes[:, None, None], targets]


def rescale(
    squares: Float[Tensor, "*batch term term"], products: Float[Tensor, "*batch term"]
) -> Float[Tensor, "*batch term"]:
    """Non-negative least squares, for one or two terms.

    Held-out scores of noise correlate negatively with the targets, since what one fold has more of
    the others lack. A negative scale would mistake that for a signal.
    """
    diagonal = squares.diagonal(dim1=-2, dim2=-1)
    diagonal += 1e-6 * diagonal + 1e-12
    alone = (products / diagonal).clamp(min=0)
    if products.shape[-1] == 1:
        return alone
    joint = torch.linalg.solve(squares, products)
    better = torch.nn.functional.one_hot((alone * products).argmax(-1), products.shape[-1])
    return torch.where((joint >= 0).all(-1, keepdim=True), joint, alone * better)


def softmax_null(cv: CrossValidation) -> Fit:
    """The labels' shares."""
    shares = cv.targets[cv.training].mean(0)
    expected = shares[:, None].expand(1, len(cv.tune), *cv.targets.T.shape)
    return Fit(expected, (cv.targets @ shares).log().expand(1, *cv.tune.shape))


def softmax_readout(cv: CrossValidation, scores: Scores, given: bool, doubt: Doubt) -> Fit:
    """Pick each probe's candidate, and fit a softmax, on the examples that it learns from.

    If `given`, the first candidate is a term of every probe.
    """
    targets = cv.targets.T.contiguous()
    shares = targets[:, cv.training].mean(1, keepdim=True)
    parts = [_discriminate(scores[:, :, p], given, targets, t) for p, t in enumerate(cv.tune)]
    best, matrix = (torch.stack(part, 1) for part in zip(*parts, strict=True))
    picks = best[..., None].expand(*best.shape, len(targets))
    terms = pick(scores, picks)
    means = terms @ (cv.tune / cv.tune.sum(1, keepdim=True))[:, None, :, None]
    terms = matrix @ (terms - means)
    # Label smoothing keeps the temperature finite where the classes are separable. The predictions
    # are smoothed too, which bounds what one mistake can cost.
    soft = torch.lerp(targets, shares, doubt[:, None]) * cv.tune[:, None]
    fitted = fit_softmax(terms.flatten(0, 1), soft.flatten(0, 1)).unflatten(0, soft.shape[:2])
    temperatures, bias = fitted.split([terms.shape[2], len(targets)], 2)
    # A label that is common in the held-out fold is rare in the others. Reset the prior to the
    # shares in all folds, which the null uses.
    bias = bias + (shares.T / soft.sum(3)).log()
    logits = (temperatures[..., None, None] * terms).sum(2) + bias[..., None]
    expected = logits.softmax(2).lerp_(shares, doubt[:, None])
    matrix = matrix * temperatures[..., None, None]
    readout = Readout(picks, matrix, bias - (matrix @ means).sum((2, 4)))
    return Fit(expected, (expected * targets).sum(2).log(), readout)


def _discriminate(
    scores: Float[Tensor, "cell candidate label example"],
    given: bool,
    targets: Float[Tensor, "label example"],
    tune: Float[Tensor, " example"],
) -> tuple[Int[Tensor, "cell term"], Float[Tensor, "cell term label label"]]:
    """Pick the terms where `tune` is 1, and give what turns each one's scores into discriminants.

    The best candidate leaves residuals of the least volume (Wilks's criterion), once the scores
    are rescaled to undo their shrinkage.
    """
    count = tune.sum()
    tuning = (scores - (scores @ (tune / count))[..., None]).mul_(tune).flatten(-2)[:, :, None]
    if given:
        tuning = torch.cat([tuning[:, :1].expand_as(tuning[:, 1:]), tuning[:, 1:]], 2)
    wanted = ((targets - (targets @ tune / count)[:, None]) * tune).flatten()
    scales = rescale(tuning @ tuning.mT, tuning @ wanted)
    residuals = _combine(wanted, -scales.flatten(0, 1), tuning.flatten(0, 1))
    residuals = residuals.view(*tuning.shape[:2], *targets.shape)
    covariance = residuals @ residuals.mT / count
    # A pseudo-example per label steadies the covariance of a small sample, and makes it invertible.
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    diagonal += diagonal.sum(-1, keepdim=True) / count + 1e-6
    best = torch.linalg.slogdet(covariance).logabsdet.argmin(1)
    place = torch.arange(len(best), device=best.device), best
    picks = torch.stack([torch.zeros_like(best), best + 1], 1) if given else best[:, None]
    return picks, torch.linalg.inv(covariance[place])[:, None] * scales[place][..., None, None]


def fit_softmax(terms: Terms, wanted: Logits) -> Parameters:
    """The weight of each term, and then a bias per label, that minimise the log loss of `wanted`.

    An example whose `wanted` is all 0 isn't fitted. This is Newton's method, with a line search.
    Each probe stops by itself, whatever it is batched with.
    """
    size = max(1, CACHED_VALUES // terms[0].numel())
    return torch.cat(list(map(_newton, terms.split(size), wanted.split(size))))


def _newton(terms: Terms, wanted: Logits) -> Parameters:
    weights = wanted.sum(1, keepdim=True)
    logits = (wanted.sum(2, keepdim=True) / weights.sum(2, keepdim=True)).log().expand_as(wanted)
    fitted = torch.cat([terms.new_zeros(terms.shape[:2]), logits[..., 0]], 1)
    active = torch.arange(len(terms), device=terms.device)
    for _ in range(_NEWTON_STEPS):
        change, step, decrement = _newton_step(terms, logits.softmax(1), wanted, weights)
        size = _best_size(logits, step, wanted)
        logits = logits.addcmul(size[:, None, None], step, value=-1)
        fitted.index_add_(0, active, size[:, None] * change, alpha=-1)
        going = (decrement > 1e-3) & (size > 0)
        if not going.all():
            kept = going.nonzero()[:, 0]
            active, terms, wanted, weights, logits = (
                values.index_select(0, kept) for values in (active, terms, wanted, weights, logits)
            )
            if not len(active):
                break
    return fitted


def _newton_step(
    terms: Terms, p: Logits, wanted: Logits, weights: Float[Tensor, "probe 1 example"]
) -> tuple[Parameters, Logits, Float[Tensor, " probe"]]:
    """What to subtract from the parameters and the logits, and twice the promised fall in loss."""
    count = terms.shape[1]
    mass = p * weights
    error = mass - wanted
    gradient = torch.cat([(terms * error[:, None]).sum((2, 3)), error.sum(2)], 1)
    centred = terms - (terms * p[:, None]).sum(2, keepdim=True)
    weighted = centred * mass[:, None]
    cross = weighted.sum(3)
    hessian = torch.cat(
        [
            torch.cat([weighted.flatten(2) @ centred.flatten(2).mT, cross], 2),
            torch.cat([cross.mT, torch.diag_embed(mass.sum(2)) - mass @ p.mT], 2),
        ],
        1,
    )
    hessian.diagonal(dim1=1, dim2=2).add_(_WEIGHT_DECAY)
    change = torch.linalg.solve(hessian, gradient)
    step = _combine(change[:, count:, None], change[:, :count, None], terms)
    return change, step, (change * gradient).sum(1)


def _combine(
    start: Float[Tensor, "..."],
    scales: Float[Tensor, "probe term ..."],
    terms: Float[Tensor, "probe term *values"],
) -> Float[Tensor, "probe *values"]:
    """Add the scaled terms to `start`. They are too few for a matrix product to be fast."""
    for scale, term in zip(scales.unbind(1), terms.unbind(1), strict=True):
        start = start.addcmul(scale[..., None], term)
    return start


def _best_size(logits: Logits, step: Logits, wanted: Logits) -> Float[Tensor, " probe"]:
    """The step size with the least loss. The loss is convex, so a search ends where it rises."""

    def loss(size: float) -> Float[Tensor, " probe"]:
        return -logits.sub(step, alpha=size).log_softmax(1).mul_(wanted).sum((1, 2))

    least = loss(_STEP_SIZES[0])
    sizes = torch.full_like(least, _STEP_SIZES[0])
    searching = torch.arange(len(sizes), device=sizes.device)
    for size in _STEP_SIZES[1:]:
        tried = loss(size)
        fell = (tried < least).nonzero()[:, 0]
        if not len(fell):
            break
        searching, least, logits, step, wanted = (
            values.index_select(0, fell) for values in (searching, tried, logits, step, wanted)
        )
        sizes[searching] = size
    return sizes


def gaussian_null(cv: CrossValidation) -> Fit:
    """The best constant prediction, from the examples that each probe learns from."""
    mean = cv.tune @ cv.targets / cv.tune.sum(1, keepdim=True)
    expected = mean[None, :, :, None].expand(1, *mean.shape, len(cv.targets))
    errors = cv.targets.T - expected
    covariance = _covariance(errors, cv.tune, fitted=1)
    log_p = log_density(errors, covariance, errors, covariance, 0.5 / cv.units)
    return Fit(expected, log_p, covariance=covariance)


def gaussian_readout(cv: CrossValidation, scores: Scores, given: bool, doubt: Doubt) -> Fit:
    """Give each target the candidate that predicts it best, once its shrinkage is undone.

    If `given`, the first candidate is a term of every probe.
    """
    constant = gaussian_null(cv)
    assert constant.covariance is not None
    wanted = cv.targets.T - constant.expected
    weights = (cv.tune / cv.tune.sum(1, keepdim=True))[:, None]
    means = (scores * weights).sum(-1, keepdim=True)
    tuning = (scores - means).mul_(cv.tune[:, None])[..., None, :]
    if given:
        tuning = torch.cat([tuning[:, :1].expand_as(tuning[:, 1:]), tuning[:, 1:]], -2)
    products = (tuning * wanted[..., None, :]).sum(-1)
    scales = rescale(tuning @ tuning.mT, products)
    best = (scales * products).sum(-1).argmax(1, keepdim=True)
    chosen = scales.take_along_dim(best[..., None], 1)[:, 0].mT
    picks = best.transpose(1, 2)
    if given:
        picks = torch.cat([torch.zeros_like(picks), picks + 1], 2)
    bias = constant.expected[..., 0] - (chosen * pick(means, picks)[..., 0]).sum(2)
    readout = Readout(picks, torch.diag_embed(chosen), bias)
    expected = readout.apply(scores) + bias[..., None]
    errors = cv.targets.T - expected
    covariance = _covariance(errors, cv.tune, fitted=1 + picks.shape[2])
    log_p = log_density(errors, covariance, wanted, constant.covariance, doubt)
    return Fit(expected, log_p, readout, covariance)


def log_density(
    errors: Errors,
    covariance: Covariance,
    null_errors: Errors,
    null_covariance: Covariance,
    doubt: Float[Tensor, "..."] | float,
) -> Float[Tensor, "*batch example"]:
    """Of a mixture: a Gaussian, and with the weight `doubt` a Cauchy centred on the null.

    A probe and its null share that tail, so one extreme target can't decide the bits.
    """
    count = errors.shape[-2]
    squares, log_width = _whiten(errors, covariance)
    gaussian = -0.5 * (squares + count * math.log(2 * math.pi)) - log_width
    squares, log_width = _whiten(null_errors, null_covariance)
    power = (count + 1) / 2
    cauchy = math.lgamma(power) - power * (math.log(math.pi) + squares.log1p()) - log_width
    share = torch.as_tensor(doubt, dtype=errors.dtype, device=errors.device)
    return torch.logaddexp(gaussian + (-share).log1p(), cauchy + share.log())


def _whiten(
    errors: Errors, covariance: Covariance
) -> tuple[Float[Tensor, "*batch example"], Float[Tensor, "*batch 1"]]:
    """Squared Mahalanobis distances, and half the log of the determinant."""
    lower = torch.linalg.cholesky(covariance)
    white = torch.linalg.solve_triangular(lower, errors, upper=False)
    return white.square().sum(-2), lower.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)


def _covariance(errors: Errors, tune: Float[Tensor, "probe example"], fitted: int) -> Covariance:
    count = (tune.sum(1) - fitted).clamp(min=1)
    covariance = (errors * tune[:, None]) @ errors.mT / count[:, None, None]
    covariance.diagonal(dim1=-2, dim2=-1).add_(_LEAST_VARIANCE)
    return covariance
