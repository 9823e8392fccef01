"""Screening: estimate every cell by attribution patching, and measure those that could matter."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechprobe.analyses.patching.alignment import Alignment
from mechprobe.analyses.patching.patcher import Patcher
from mechprobe.errors import MechprobeError
from mechprobe.results.measures import USED_SHARE
from mechprobe.stats.seeds import generator

# A cell is measured if its estimates, whatever their signs, average this share or more.
_CANDIDATE = 0.015
_SAMPLE = 24
# How many times the sample's worst error a cell must stay below the least share that counts.
_MARGIN = 3

Mask = Bool[Tensor, " cell"]


@dataclass(frozen=True)
class Screened:
    """The cells that were `measured`. The others are exactly zero, or only `estimated`.

    `error` is the largest error of an estimated share, in a `sample` that was measured too.
    """

    measured: Mask
    estimated: int = 0
    sample: int = 0
    error: float = 0.0

    def note(self) -> str:
        """What was done, for the summary."""
        if not self.estimated:
            return "Screening left no cell to its estimate, so every score is exact."
        return (
            f"{int(self.measured.sum()):,} of {len(self.measured):,} cells were measured exactly, "
            f"and {self.estimated:,} estimated by gradient. In {self.sample} cells that were "
            f"measured at random, an estimate's share was off by at most {self.error:.2%}."
        )


def screen(patcher: Patcher, seed: int) -> Screened:
    """Fill in the patcher's scores."""
    aligned = patcher.aligned
    measured = aligned.differing()  # The two activations are far apart there, and a gradient fails.
    if measured.all():
        patcher.measure(torch.arange(aligned.size))
        return Screened(measured)
    _estimate(patcher)
    estimates, sizes = _shares(patcher)
    measured |= ~(sizes < _CANDIDATE)
    # Most cells with no gradient at all are ones that no pair changes, which cost nothing.
    flat = sizes == 0
    rest = (~measured & ~flat).nonzero()[:, 0]
    sample = rest[generator(seed, "screening").permutation(len(rest))[:_SAMPLE]]
    measured[sample] = True
    patcher.measure((measured | flat).nonzero()[:, 0])
    shares, sizes = _shares(patcher)
    measured |= flat & (sizes > 0)
    error = float((shares - estimates)[sample].abs().max()) if len(sample) else 0.0
    doubtful = ~measured & (sizes + _MARGIN * error >= USED_SHARE)
    patcher.measure(doubtful.nonzero()[:, 0], "Patching more cells")
    measured |= doubtful
    return Screened(measured, int((~measured & ~flat).sum()), len(sample), error)


def screening_tokens(aligned: Alignment) -> float:
    """About the work of screening, if a few cells of the map matter."""
    differing = aligned.differing()
    rest = (~differing).nonzero()[:, 0]
    part = min(1.0, 3 * _SAMPLE / max(1, len(rest)))
    tokens = aligned.total_tokens(differing.nonzero()[:, 0]) + part * aligned.total_tokens(rest)
    return tokens + 3 * float(aligned.windows.sum()) * bool(len(rest))


def _estimate(patcher: Patcher) -> None:
    try:
        patcher.estimate()
    except RuntimeError as error:
        if patcher.study.executor.batching.pad:
            raise
        raise MechprobeError(
            f"Screening needs gradients, and a hook doesn't let them through: {error} "
            "Write the hook in torch alone, or choose the method exact."
        ) from error


def _shares(patcher: Patcher) -> tuple[Float[Tensor, " cell"], Float[Tensor, " cell"]]:
    """Each cell's share, and what it would be if no pair's effect cancelled another's."""
    aligned = patcher.aligned
    position = aligned.unravel(torch.arange(aligned.size))[2]
    sums, sizes = torch.zeros(2, aligned.size, dtype=torch.float64)
    for scores, scored in zip(patcher.scores, aligned.equal_width, strict=True):
        scores = scores.where(scored[position], 0)
        sums, sizes = sums + scores, sizes + scores.abs()
    totals = (patcher.total[:, None] * aligned.equal_width).sum(0)[position]
    return sums / totals, sizes / totals.abs()
