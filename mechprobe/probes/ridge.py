"""Ridge regression onto one-hot labels, for every penalty and every split of nested folds.

With rows sorted by fold, `scores[cell, penalty, f, i]` comes from the fit that saw neither fold
`f` nor the fold of example `i`. Rows inside `f` are thus its test scores, and the others are
held-out scores to tune on, which owe nothing to the labels of `f`.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.features import Cells

# As multiples of the mean eigenvalue of the smaller of the Gram and covariance matrices.
# Only many examples can make use of a faint direction, which the smallest penalties leave alone.
WIDE_PENALTIES = (1e-2, 1e-1, 1.0, 20.0)
TALL_PENALTIES = (1e-8, 1e-5, 1e-3, *WIDE_PENALTIES)

Targets = Float[Tensor, "example label"]
Scores = Float[Tensor, "cell penalty fold example label"]
_Fit = tuple[int, int, int, Float[Tensor, "cell held label"]]


def nested_scores(x: Cells, targets: Targets, folds: Sequence[slice]) -> Scores:
    """Predict the targets, less their training mean, from centred features."""
    cells, examples, d = x.shape
    eigenvalue = torch.linalg.vector_norm(x, dim=(1, 2)).square() / min(examples, d)
    tall = is_tall(examples, d)
    fits, grid = (_by_covariance, TALL_PENALTIES) if tall else (_by_gram, WIDE_PENALTIES)
    penalties = eigenvalue.where(eigenvalue > 0, 1)[:, None] * x.new_tensor(grid)
    scores = x.new_empty(cells, len(grid), len(folds), *targets.shape)
    for penalty, first, second, held in fits(x, targets, folds, penalties):
        size = folds[first].stop - folds[first].start
        scores[:, penalty, second, folds[first]] = held[:, :size]
        if first != second:
            scores[:, penalty, first, folds[second]] = held[:, size:]
    return scores


def is_tall(examples: int, d: int) -> bool:
    """Whether factoring covariances takes fewer operations than factoring the Gram matrix."""
    return d < 0.6 * examples


def _pairs(
    folds: Sequence[slice], device: torch.device
) -> Iterator[tuple[int, int, Int[Tensor, " held"]]]:
    for first, second in combinations_with_replacement(range(len(folds)), 2):
        spans = [folds[fold] for fold in sorted({first, second})]
        yield (
            first,
            second,
            torch.cat([torch.arange(s.start, s.stop, device=device) for s in spans]),
        )


def _by_covariance(
    x: Cells, targets: Targets, folds: Sequence[slice], penalties: Float[Tensor, "cell penalty"]
) -> Iterator[_Fit]:
    """Subtract the held-out rows from the moments of all rows. Linear in the examples."""
    squares = [x[:, fold].mT @ x[:, fold] for fold in folds]
    all_squares, all_products = sum(squares[1:], squares[0]), x.mT @ targets
    for first, second, rows in _pairs(folds, x.device):
        held, count = x[:, rows], len(targets) - len(rows)
        mean = -held.sum(1, keepdim=True) / count
        covariance = all_squares - sum(squares[f] for f in {first, second}) - count * mean.mT @ mean
        products = all_products - held.mT @ targets[rows]
        products -= mean.mT * (targets.sum(0) - targets[rows].sum(0))
        held -= mean
        for index, penalty in enumerate(penalties.T):
            weights = torch.cholesky_solve(products, _factor(covariance, penalty))
            yield index, first, second, held @ weights


def _by_gram(
    x: Cells, targets: Targets, folds: Sequence[slice], penalties: Float[Tensor, "cell penalty"]
) -> Iterator[_Fit]:
    """Invert once per penalty, and get every split from blocks of that inverse.

    If M takes the targets Y to the residuals of a fit on all rows, a fit without the rows S
    misses them by (M_SS)^-1 (M Y)_S.
    """
    examples = len(targets)
    gram = x @ x.mT
    # The constant vector is a null direction of centred rows. Lifting it keeps M accurate.
    gram += gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] / examples
    pairs = list(_pairs(folds, x.device))
    for index, penalty in enumerate(penalties.T):
        inverse = torch.cholesky_inverse(_factor(gram, penalty)).mT
        # An intercept with no penalty removes that direction.
        inverse -= inverse.mean((1, 2), keepdim=True)
        residuals = inverse @ targets
        for first, second, rows in pairs:
            spans = [folds[fold] for fold in sorted({first, second})]
            strips = [torch.cat([inverse[:, a, b] for b in spans], 2) for a in spans]
            block = torch.linalg.cholesky(torch.cat(strips, 1).mT)
            missed = torch.cholesky_solve(residuals[:, rows], block)
            mean = (targets.sum(0) - targets[rows].sum(0)) / (examples - len(rows))
            yield index, first, second, targets[rows] - mean - missed


def _factor(
    matrix: Float[Tensor, "cell k k"], penalty: Float[Tensor, " cell"]
) -> Float[Tensor, "cell k k"]:
    shifted = matrix.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(penalty[:, None])
    # Transposing a symmetric matrix is free, and gives the layout that LAPACK wants.
    return torch.linalg.cholesky(shifted.mT)
