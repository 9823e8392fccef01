"""Ridge regression onto one-hot labels or numbers, for every penalty and split of nested folds.

With rows sorted by fold, `scores[cell, penalty, f, :, i]` comes from the fit that saw neither fold
`f` nor the fold of example `i`. Rows inside `f` are thus its test scores, and the others are
held-out scores to tune on, which owe nothing to the labels of `f`.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.probes.calibrated.readout import Scores
from mechprobe.probes.features import Chunk

# As multiples of the mean eigenvalue of the smaller of the Gram and covariance matrices.
# The smallest keep low-variance directions, which only a fit on many examples can use.
TALL_PENALTIES = (1e-8, 1e-5, 1e-3, 1e-2, 1e-1, 1.0, 20.0)
WIDE_PENALTIES = (0.015, 0.3, 6.0)
# A large cell's time goes into its factorisations. These penalties are high enough for float32.
_LARGE_WIDE_PENALTIES = (0.05, 2.0)
_LARGE_TALL_PENALTIES = (1e-3, *WIDE_PENALTIES)
_LARGE_EXAMPLES, _LARGE_D = 2000, 512
# The Gram matrix is built in strips. Narrower ones save operations, but multiply slowly.
_STRIP_ROWS, _MOST_STRIPS = 100, 12

Responses = Float[Tensor, "example target"]
Weights = Float[Tensor, "cell candidate target d"]
PerTarget = Float[Tensor, "*fit target 1"]
Gram = Float[Tensor, "cell example example"]


class Ridge(NamedTuple):
    """How to fit. `dtype` is that of the factorisations.

    A penalty shrinks a fit on few rows more than one on many, so a scale that was tuned on inner
    splits would overshoot on an outer one. Each fit therefore undoes its own shrinkage, by least
    squares on its own rows: with a factor for each target if `by_target`, or else one for all.
    """

    penalties: Sequence[float]
    by_target: bool
    dtype: torch.dtype = torch.float64


def is_tall(examples: int, d: int) -> bool:
    """Whether to fit by covariances, on the longer grid of penalties, or by the Gram matrix."""
    return d < 0.6 * examples


def choose_ridge(examples: int, d: int, numeric: bool) -> Ridge:
    """The penalties and the precision for a cell of this size."""
    tall = is_tall(examples, d)
    if examples >= _LARGE_EXAMPLES and d >= _LARGE_D:
        grid = _LARGE_TALL_PENALTIES if tall else _LARGE_WIDE_PENALTIES
        return Ridge(grid, numeric, torch.float32)
    return Ridge(TALL_PENALTIES if tall else WIDE_PENALTIES, numeric)


def nested_scores(x: Chunk, targets: Responses, folds: Sequence[slice], ridge: Ridge) -> Scores:
    """Predict the targets, less their training mean, from centred features."""
    solve = _by_covariance if is_tall(*x.shape[1:]) else _by_gram
    try:
        return solve(x, targets, folds, ridge)
    except torch.linalg.LinAlgError:
        # A caller may have told torch to multiply float32 matrices more coarsely.
        return solve(x, targets, folds, ridge._replace(dtype=torch.float64))


def ridge_weights(
    x: Chunk, targets: Responses, train: Float[Tensor, " example"], ridge: Ridge
) -> Weights:
    """The weights behind `nested_scores`, for the examples where `train` is 1."""
    examples, d = x.shape[1:]
    tall = is_tall(examples, d)
    rows, wanted = x[:, train > 0], targets[train > 0]
    rows, wanted = rows - rows.mean(1, keepdim=True), wanted - wanted.mean(0)
    squares, right = (rows.mT @ rows, rows.mT @ wanted) if tall else (gram_matrix(rows), wanted)
    total = torch.linalg.vector_norm(x, dim=(1, 2)).square()
    grid = penalties(total, min(examples, d), ridge.penalties)
    solved = [torch.cholesky_solve(right, factor_(penalise(squares, p))).mT for p in grid]
    weights = torch.cat(solved, 1) if tall else torch.cat(solved, 1) @ rows
    fitted = (weights @ rows.mT).unflatten(1, (len(grid), -1))
    factor = _unshrink(_dot(fitted, wanted.T), _dot(fitted, fitted), ridge.by_target)
    return weights.unflatten(1, (len(grid), -1)) * factor


def _unshrink(products: PerTarget, squares: PerTarget, by_target: bool) -> PerTarget:
    """What undoes a fit's shrinkage: (fitted · targets) / (fitted · fitted)."""
    if not by_target:
        products, squares = products.sum(-2, keepdim=True), squares.sum(-2, keepdim=True)
    return (products / squares).where(squares > 1e-12, 1)


def _dot(a: Float[Tensor, "... n"], b: Float[Tensor, "... n"]) -> Float[Tensor, "... 1"]:
    return (a * b).sum(-1, keepdim=True)


def _by_covariance(x: Chunk, targets: Responses, folds: Sequence[slice], ridge: Ridge) -> Scores:
    """Subtract the held-out rows from the moments of all rows. Linear in the examples."""
    squares = [x[:, fold].mT @ x[:, fold] for fold in folds]
    all_squares, all_products = sum(squares[1:], squares[0]), x.mT @ targets
    grid = penalties(trace(all_squares), x.shape[2], ridge.penalties)
    scores = x.new_empty(len(x), len(grid), len(folds), *targets.T.shape)
    for first, second in combinations_with_replacement(range(len(folds)), 2):
        out = sorted({first, second})
        held = torch.cat([x[:, folds[f]] for f in out], 1)
        wanted = torch.cat([targets[folds[f]] for f in out])
        count = len(targets) - len(wanted)
        mean = -held.sum(1, keepdim=True) / count
        covariance = all_squares - sum(squares[f] for f in out) - count * mean.mT @ mean
        products = all_products - held.mT @ wanted - mean.mT * (targets.sum(0) - wanted.sum(0))
        held -= mean
        covariance, right = covariance.to(ridge.dtype), products.to(ridge.dtype)
        size = folds[first].stop - folds[first].start
        for index, penalty in enumerate(grid):
            weights = torch.cholesky_solve(
                right, factor_(penalise(covariance, penalty))
            ).mT.double()
            explained = _dot(weights, products.mT)
            fitted = explained - penalty[:, None, None] * _dot(weights, weights)
            predicted = (weights * _unshrink(explained, fitted, ridge.by_target)) @ held.mT
            scores[:, index, second, :, folds[first]] = predicted[..., :size]
            if first != second:
                scores[:, index, first, :, folds[second]] = predicted[..., size:]
    return scores


def _by_gram(x: Chunk, targets: Responses, folds: Sequence[slice], ridge: Ridge) -> Scores:
    """Solve the dual problem, which has a weight per training example. Linear in the features."""
    scores = x.new_empty(len(x), len(ridge.penalties), len(folds), *targets.T.shape)
    x, targets = x.to(ridge.dtype), targets.to(ridge.dtype)
    gram = gram_matrix(x)
    grid = penalties(trace(gram), min(x.shape[1:]), ridge.penalties)
    with_ones = torch.cat([targets, torch.ones_like(targets[:, :1])], 1)
    for index, penalty in enumerate(grid):
        splits, solved = solve_splits(gram, penalty, with_ones, folds)
        if not index:
            train = training_rows(splits, folds, x)[:, None]
            means = train @ targets / train.sum(2, keepdim=True)
            wanted = (targets.T - means.mT) * train
            by_fold = [[splits.index({f, g}) for g in range(len(folds))] for f in range(len(folds))]
            fits = torch.tensor(by_fold, device=x.device)
        # With no penalty on it, the intercept makes each target's weights sum to 0.
        totals = solved.sum(3, keepdim=True)
        intercepts = totals[:, :, :-1] / totals[:, :, -1:]
        weights = solved[:, :, :-1].addcmul(intercepts, solved[:, :, -1:], value=-1)
        intercepts -= means.mT
        # A training example's weight is its residual over the penalty.
        fitted = wanted.addcmul(penalty[:, None, None, None], weights, value=-1)
        factor = _unshrink(_dot(fitted, wanted), _dot(fitted, fitted), ridge.by_target)
        weights, intercepts = weights.mul_(factor), intercepts * factor
        for fold, own in zip(folds, fits, strict=True):
            predicted = weights.index_select(1, own).flatten(1, 2) @ gram[..., fold]
            scores[:, index, ..., fold] = (
                predicted.unflatten(1, (len(folds), -1)) + intercepts[:, own]
            )
    return scores


def training_rows(
    splits: Sequence[set[int]], folds: Sequence[slice], x: Chunk
) -> Float[Tensor, "split example"]:
    """1 outside the folds that each split leaves out."""
    train = x.new_ones(len(splits), x.shape[1])
    for rows, split in zip(train, splits, strict=True):
        for f in split:
            rows[folds[f]] = 0
    return train


class _Strip(NamedTuple):
    """A fold's columns of a symmetric system, from its diagonal down.

    `below` has a row for each example of a later fold, and then one for each target.
    """

    diagonal: Float[Tensor, "cell column column"]
    below: Float[Tensor, "cell row column"]


def gram_matrix(x: Chunk) -> Gram:
    """`x @ x.mT`, with the upper triangle computed in strips and the lower one copied."""
    cells, examples, _ = x.shape
    gram = x.new_empty(cells, examples, examples)
    rows = math.ceil(examples / min(math.ceil(examples / _STRIP_ROWS), _MOST_STRIPS))
    for start in range(0, examples, rows):
        stop = start + rows
        strip = x[:, start:stop] @ x[:, start:].mT
        gram[:, start:stop, start:] = strip
        gram[:, stop:, start:stop] = strip[..., rows:].mT
    return gram


def trace(squares: Float[Tensor, "cell k k"]) -> Float[Tensor, " cell"]:
    """The sum of the eigenvalues."""
    return squares.diagonal(dim1=1, dim2=2).sum(1)


def penalties(
    total: Float[Tensor, " cell"], rank: int, multiples: Sequence[float]
) -> Float[Tensor, "penalty cell"]:
    """Multiples of the mean eigenvalue, where `rank` of them add up to `total`."""
    return total.new_tensor(multiples)[:, None] * (total / rank).where(total > 0, 1)


def penalise(
    squares: Float[Tensor, "cell k k"], penalty: Float[Tensor, " cell"]
) -> Float[Tensor, "cell k k"]:
    """A copy, with the penalty added to its diagonal."""
    shifted = squares.clone(memory_format=torch.contiguous_format)
    shifted.diagonal(dim1=1, dim2=2).add_(penalty[:, None])
    return shifted


def factor_(squares: Float[Tensor, "cell k k"]) -> Float[Tensor, "cell k k"]:
    """The lower Cholesky factor, written over its input."""
    # Transposing a symmetric matrix is free, and gives the layout that LAPACK works in.
    return torch.linalg.cholesky(squares.mT, out=squares.mT)


def solve_splits(
    gram: Gram,
    penalty: Float[Tensor, " cell"],
    targets: Float[Tensor, "example label"],
    folds: Sequence[slice],
) -> tuple[list[set[int]], Float[Tensor, "cell split label example"]]:
    """Solve `(gram + penalty) weights = targets` without each fold, and without each pair of them.

    Gives the folds that each split leaves out, and its weights, which are 0 in those folds.

    This is Cholesky's method, a fold at a time. Splits that begin with the same folds begin with
    the same steps, so they form a tree, and each step is taken once.
    """
    wanted = targets.T.expand(len(gram), -1, -1)
    strips = [
        _Strip(
            penalise(gram[:, f, f], penalty), torch.cat([gram[:, f.stop :, f], wanted[..., f]], 1)
        )
        for f in folds
    ]
    weights = gram.new_zeros(len(gram), math.comb(len(folds) + 1, 2), *targets.T.shape)
    return _descend(strips, folds, set(range(len(folds))), weights), weights


def _descend(
    strips: Sequence[_Strip],
    folds: Sequence[slice],
    unused: set[int],
    weights: Float[Tensor, "cell split label example"],
) -> list[set[int]]:
    """List the splits that can be reached from here, and fill in their weights in the last folds.

    `strips` are those folds' equations, once the folds not in `unused` have been eliminated. They
    are overwritten.
    """
    cells, _, labels, _ = weights.shape
    splits = [unused] if len(unused) <= 2 else []
    for offset, (diagonal, below) in enumerate(strips):
        f = len(folds) - len(strips) + offset
        if sum(skipped < f for skipped in unused) > 2:
            break
        lower, stop = factor_(diagonal), folds[f].stop
        torch.linalg.solve_triangular(lower.mT, below, upper=True, left=False, out=below)
        # Every split leaves a fold out, so if only two were unused this step is the last.
        later = strips[offset + 1 :] if len(unused) > 2 else []
        reduced = [
            _eliminate(strip, below[:, fold.start - stop :])
            for strip, fold in zip(later, folds[f + 1 :], strict=False)
        ]
        found = _descend(reduced, folds, unused - {f}, weights[:, len(splits) :])
        rows = weights[:, len(splits) : len(splits) + len(found)].view(cells, -1, weights.shape[3])
        known = torch.cat([below[:, -labels:]] * len(found), 1)
        if reduced:
            known.baddbmm_(rows[..., stop:], below[:, :-labels], alpha=-1)
        torch.linalg.solve_triangular(lower, known, upper=False, left=False, out=known)
        rows[..., folds[f]] = known
        splits += found
    return splits


def _eliminate(strip: _Strip, solved: Float[Tensor, "cell row earlier"]) -> _Strip:
    """Remove an earlier fold, given its columns of the Cholesky factor from this strip down."""
    size = strip.diagonal.shape[1]
    own = solved[:, :size]
    return _Strip(
        strip.diagonal.baddbmm(own, own.mT, alpha=-1),
        strip.below.baddbmm(solved[:, size:], own.mT, alpha=-1),
    )
