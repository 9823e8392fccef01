"""Turn held-out ridge scores into probabilities.

A softmax of the scores themselves would mask a label whose mean lies between two others. Dividing
them by the covariance of their residuals gives linear discriminant analysis, which doesn't. A
temperature and a bias per label then correct for features that aren't Gaussian.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.probes.ridge import Targets

_NEWTON_STEPS = 30
_STEP_SIZES = (1.0, 0.5, 0.2, 0.05, 0.01, 0.0)
_WEIGHT_DECAY = 1e-6

Terms = Float[Tensor, "cell term example label"]
Logits = Float[Tensor, "cell example label"]


def best_terms(
    scores: Float[Tensor, "cell penalty example label"],
    given: Float[Tensor, "1 example label"] | None,
    targets: Targets,
    tune: Float[Tensor, " example"],
) -> tuple[Terms, Terms]:
    """Pick each cell's penalty on the rows where `tune` is 1. Give its scores and discriminants.

    The best penalty leaves residuals of the least volume (Wilks's criterion), once the scores are
    rescaled to undo their shrinkage. Scores that are `given` count as a first term in every cell.
    """
    count = tune.sum()
    terms = scores[:, :, None]
    if given is not None:
        terms = torch.cat([given.expand_as(terms), terms], 2)
    terms = terms - (tune / count @ terms)[..., None, :]
    tuning = (terms * tune[:, None]).flatten(-2)
    wanted = ((targets - tune / count @ targets) * tune[:, None]).flatten()
    scales = _rescale(tuning @ tuning.mT, tuning @ wanted)
    residuals = (wanted - (scales[..., None, :] @ tuning)).reshape(scores.shape)
    covariance = residuals.mT @ residuals / count
    # A pseudo-example per label steadies the covariance of a small sample, and makes it invertible.
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    diagonal += diagonal.sum(-1, keepdim=True) / count + 1e-6
    best = torch.linalg.slogdet(covariance).logabsdet.argmin(1)
    pick = torch.arange(len(best), device=best.device), best
    chosen = terms[pick] * scales[pick][..., None, None]
    return chosen, chosen @ torch.linalg.inv(covariance[pick])[:, None]


def _rescale(
    squares: Float[Tensor, "*batch term term"], products: Float[Tensor, "*batch term"]
) -> Float[Tensor, "*batch term"]:
    """Least squares, but never a negative scale, which could only exploit the splitting itself."""
    diagonal = squares.diagonal(dim1=-2, dim2=-1)
    diagonal += 1e-6 * diagonal + 1e-12
    joint = torch.linalg.solve(squares, products)
    alone = (products / diagonal).clamp(min=0)
    better = torch.nn.functional.one_hot((alone * products).argmax(-1), products.shape[-1])
    return torch.where((joint >= 0).all(-1, keepdim=True), joint, alone * better)


def fit_softmax(terms: Terms, targets: Targets, tune: Float[Tensor, " example"]) -> Logits:
    """Weigh the terms and add a bias per label, to minimise log loss where `tune` is 1.

    Newton's method, with a line search. Each cell stops by itself, whatever it is batched with.
    """
    cells, count, _, labels = terms.shape
    rows = tune > 0
    # Labels go before examples, so that sums over labels run along whole vectors.
    seen, wanted = terms[:, :, rows].mT.contiguous(), targets[rows].T.contiguous()
    theta = terms.new_zeros(cells, count + labels)
    theta[:, count:] = wanted.mean(1).log()
    sizes = terms.new_tensor(_STEP_SIZES)
    active = torch.arange(cells, device=terms.device)
    for _ in range(_NEWTON_STEPS):
        features, now = seen[active], theta[active]
        logits = _logits(features, now)
        step, decrement = _newton_step(features, logits.softmax(1), wanted, now)
        tried = logits[:, None] - sizes[:, None, None] * _logits(features, step)[:, None]
        loss = -(tried.log_softmax(2) * wanted).sum((2, 3))
        size = sizes[loss.argmin(1)]
        theta[active] = now - size[:, None] * step
        active = active[(decrement > 1e-3) & (size > 0)]
        if not len(active):
            break
    return _logits(terms.mT, theta).mT


def _logits(
    terms: Float[Tensor, "cell term label example"], theta: Float[Tensor, "cell parameter"]
) -> Float[Tensor, "cell label example"]:
    count = terms.shape[1]
    return (terms * theta[:, :count, None, None]).sum(1) + theta[:, count:, None]


def _newton_step(
    terms: Float[Tensor, "cell term label example"],
    p: Float[Tensor, "cell label example"],
    wanted: Float[Tensor, "label example"],
    theta: Float[Tensor, "cell parameter"],
) -> tuple[Float[Tensor, "cell parameter"], Float[Tensor, " cell"]]:
    """The step to subtract, and twice the fall in total loss that it promises."""
    error = p - wanted
    centred = terms - (terms * p[:, None]).sum(2, keepdim=True)
    weighted = centred * p[:, None]
    gradient = torch.cat([(terms * error[:, None]).sum((2, 3)), error.sum(2)], 1)
    cross = weighted.sum(3)
    hessian = torch.cat(
        [
            torch.cat([weighted.flatten(2) @ centred.flatten(2).mT, cross], 2),
            torch.cat([cross.mT, torch.diag_embed(p.sum(2)) - p @ p.mT], 2),
        ],
        1,
    )
    hessian.diagonal(dim1=1, dim2=2).add_(_WEIGHT_DECAY)
    step = torch.linalg.solve(hessian, gradient)
    return step, (step * gradient).sum(1)
