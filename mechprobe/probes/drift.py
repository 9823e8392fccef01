"""Rows that drift with their order, so that a probe can read a row's place and not its target."""

import math

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.special import ndtri
from torch import Tensor

from mechprobe.probes.features import Features, read_cells
from mechprobe.probes.targets import Targets

_CELLS_CHECKED = 6
_FEWEST_NEIGHBOURS = 10
_LEAST_CORRELATION = 0.3
# How often independent rows may reach the bound, in the targets and again in the features.
_CHANCE = 0.01


def drift_warning(x: Features, targets: Targets) -> list[str]:
    """A warning, if neighbouring groups are alike in their mean targets and features.

    What the targets explain of the features is taken out first, or any sorted file would count.
    """
    apart = torch.from_numpy(np.diff(targets.groups) != 0)
    in_blocks = not targets.numeric and np.count_nonzero(np.diff(targets.codes)) < len(
        targets.names
    )
    if apart.sum() < _FEWEST_NEIGHBOURS or in_blocks or targets.test is not None:
        return []
    y = torch.from_numpy(targets.values - targets.values.mean(0))
    if not _neighbours_alike(y, apart, 1):
        return []
    explained = torch.linalg.qr(torch.cat([torch.ones_like(y[:, :1]), y], 1)).Q
    cells = np.unique(np.linspace(0, math.prod(x.shape[1:-1]) - 1, _CELLS_CHECKED).astype(int))
    for cell in cells.tolist():
        values = read_cells("x", x, range(cell, cell + 1), torch.device("cpu"))[0].double()
        left = values - explained @ (explained.T @ values)
        varying = left.norm(dim=0) > 1e-5 * values.norm(dim=0)
        if varying.any() and _neighbours_alike(left[:, varying], apart, len(cells)):
            return [
                "The rows drift with their order: neighbours are alike both in what is predicted "
                "and in their features. A probe can then read a row's place in the order, which "
                "invents bits and significance. Give each stretch of related rows one group, or "
                "test on later rows with a split of your own."
            ]
    return []


def _neighbours_alike(
    centred: Float[Tensor, "example column"], apart: Bool[Tensor, " pair"], tries: int
) -> bool:
    """Whether some column correlates from group to group, beyond chance in so many `tries`."""
    stretch = torch.nn.functional.pad(apart.cumsum(0), (1, 0))
    sums = centred.new_zeros(int(stretch[-1]) + 1, centred.shape[1]).index_add(0, stretch, centred)
    means = sums / stretch.bincount()[:, None]
    means = means.where(means.abs() > 1e-9 * centred.abs().amax(0), 0)  # Balanced groups give 0.
    before, after = means[:-1], means[1:]
    correlation = torch.cosine_similarity(before, after, 0, eps=1e-300).max().item()
    bound = math.tanh(-ndtri(_CHANCE / tries / centred.shape[1]) / math.sqrt(len(before) - 3))
    return correlation > max(bound, _LEAST_CORRELATION)
