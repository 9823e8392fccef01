"""k-sparse probes: regression on the few best features, whose signal ridge would lose in the rest.

Features are ranked anew in every split, on its training rows alone. Scores are laid out as in
`ridge`, with a number of features in place of each penalty.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.calibrated.readout import Scores
from mechprobe.probes.calibrated.ridge import Responses, Weights, training_rows
from mechprobe.probes.features import Chunk

# As a share of each feature's sum of squares. Without it, copies of a feature make a fit singular.
_PENALTY = 1e-2


def sparse_sizes(d: int, targets: int) -> list[int]:
    """How many features each candidate takes. Each label may have a feature of its own."""
    return [size for size in sorted({1, 4, 16, targets}) if size < max(d, 2)]


def sparse_scores(x: Chunk, targets: Responses, folds: Sequence[slice]) -> Scores:
    """Predict the targets, less their training mean, without each fold and each pair of folds."""
    pairs = list(combinations_with_replacement(range(len(folds)), 2))
    _, weights, chosen = _fit(x, targets, training_rows([set(pair) for pair in pairs], folds, x))
    predicted = (weights.flatten(2, 3) @ chosen).unflatten(2, weights.shape[2:4])
    scores = x.new_empty(len(x), weights.shape[2], len(folds), *targets.T.shape)
    for split, (first, second) in enumerate(pairs):
        for outer, inner in {(first, second), (second, first)}:
            scores[:, :, outer, :, folds[inner]] = predicted[:, split, ..., folds[inner]]
    return scores


def sparse_weights(x: Chunk, targets: Responses, train: Float[Tensor, " example"]) -> Weights:
    """The weights behind `sparse_scores`, for the examples where `train` is 1."""
    index, weights, _ = (part[:, 0] for part in _fit(x, targets, train[None]))
    whole = weights.new_zeros(*weights.shape[:3], x.shape[2])
    return whole.scatter_(3, index[:, None, None].expand_as(weights), weights)


def _fit(
    x: Chunk, targets: Responses, train: Float[Tensor, "split example"]
) -> tuple[
    Int[Tensor, "cell split chosen"],
    Float[Tensor, "cell split size target chosen"],
    Float[Tensor, "cell split chosen example"],
]:
    """Each split's best features, their weights, and their values less their training mean."""
    counts = sparse_sizes(x.shape[2], targets.shape[1])
    most = counts[-1]
    shares = train / train.sum(1, keepdim=True)
    wanted = (targets.T - (shares @ targets)[..., None]) * train[:, None]
    # Features have unit variance, so these are correlations, up to one factor for each split.
    lengths = wanted.norm(dim=2, keepdim=True).clamp(min=1e-9)
    # float32 is enough to rank them.
    products = (wanted / lengths).flatten(0, 1).float() @ x.float()
    index = products.square_().unflatten(1, wanted.shape[:2]).sum(2).topk(most).indices
    chosen = x.mT[torch.arange(len(x), device=x.device)[:, None, None], index].contiguous()
    chosen -= chosen @ shares[..., None]
    squares = (chosen * train[:, None]) @ chosen.mT
    diagonal = squares.diagonal(dim1=2, dim2=3)
    diagonal += _PENALTY * diagonal + 1e-9 * diagonal.amax(2, keepdim=True) + 1e-100
    # The Cholesky factor of the first few features is a corner of that of all.
    lower = torch.linalg.cholesky(squares)
    steps = torch.linalg.solve_triangular(lower, chosen @ wanted.mT, upper=False).mT
    taken = torch.arange(most, device=x.device) < index.new_tensor(counts)[:, None, None]
    weights = torch.linalg.solve_triangular(
        lower, (steps[:, :, None] * taken).flatten(2, 3), upper=False, left=False
    )
    return index, weights.unflatten(2, (len(counts), targets.shape[1])), chosen
