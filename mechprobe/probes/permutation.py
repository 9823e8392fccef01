"""A permutation test over the whole map, which a cell of a small task must pass as well.

Flipping signs takes the examples' bits to be independent. But each example trains the others'
probes, so a few examples that fall apart by chance all score well together, and among a thousand
cells some always do. Permuting the labels is exact at any size. To refit every probe would be too
slow, so the statistic is how well one ridge regression on all examples fits the labels.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.features import Cells
from mechprobe.probes.splits import Codes, generator

# The cost grows with the square of the units, and the need falls.
MAX_UNITS = 100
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


def permute(
    labels: Codes, groups: Codes, units: Codes, seed: int, device: torch.device
) -> Permutations:
    """Groups of as many units trade their labels, and deal them out in a new order."""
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


def fit_by_labelling(permutations: Permutations, x: Cells) -> Float[Tensor, "cell labelling"]:
    """How well each labelling is fitted, in standard deviations among the cell's labellings."""
    means = permutations.pooling @ x if len(permutations.pooling) < x.shape[1] else x
    means = means - means.mean(1, keepdim=True)
    gram = means @ means.mT
    eigenvalue = gram.diagonal(dim1=1, dim2=2).sum(1) / min(means.shape[1:])
    shifted = gram[:, None].repeat(1, len(_PENALTIES), 1, 1)
    penalties = eigenvalue.where(eigenvalue > 0, 1)[:, None] * x.new_tensor(_PENALTIES)
    shifted.diagonal(dim1=2, dim2=3).add_(penalties[..., None])
    # Off its diagonal, the hat matrix is in proportion to minus this inverse.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(shifted))
    first, second = permutations.pairs
    hat = -inverse[..., first, second]
    hat = torch.nn.functional.normalize(hat - hat.mean(-1, keepdim=True), dim=-1)
    fits = hat.float() @ permutations.alike
    deviation, mean = torch.std_mean(fits, -1, keepdim=True)
    # Where every labelling fits alike, what is left is rounding.
    return ((fits - mean) / deviation.clamp(min=1e-4)).amax(1)
