"""Subspaces: writes that change only some directions of an activation."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from mechprobe.analyses.capture import activations_of
from mechprobe.analyses.patching.alignment import Alignment, Numbers
from mechprobe.analyses.patching.swaps import Features, Swaps
from mechprobe.analyses.study import Setup, Study
from mechprobe.engine.memory import allocate
from mechprobe.locations.sites import site_axis, site_shape
from mechprobe.prompts.positions import Located
from mechprobe.stats.groups import Codes, encode

# Of `memory_gb`, for the directions and for the activations that are worked on at once.
_MEMORY = 0.1

Rows = Float[Tensor, "fold place direction feature"]
Folds = Int[Tensor, " example"]


def cell_width(setup: Setup) -> int:
    """How many features a cell has."""
    return (*site_shape(setup.sites[0], setup.cfg), 1)[bool(site_axis(setup.sites[0]))]


class Places:
    """What gets a subspace of its own: each slot of each of these cells."""

    def __init__(self, study: Study, aligned: Alignment, cells: Numbers) -> None:
        self.study, self.aligned, self.cells = study, aligned, cells
        counts = aligned.slots.counts[aligned.unravel(cells)[2]]
        self.cell = cells.repeat_interleave(counts)
        self._first = torch.zeros(aligned.size, dtype=torch.long)
        self._first[cells] = counts.cumsum(0) - counts
        self.width = cell_width(study)

    def __len__(self) -> int:
        return len(self.cell)

    def of(self, swaps: Swaps) -> Numbers:
        """Each swap's place."""
        return self._first[swaps.cell] + swaps.slot

    def blank(self, folds: int, directions: int) -> Rows:
        """Room for so many directions at each place."""
        shape = folds, len(self), directions, self.width
        return allocate(shape, torch.float32, _MEMORY * self.study.runtime.memory_gb)

    def _at(self, ranges: Int[Tensor, "example slot 2"]) -> Study:
        study, count = copy.copy(self.study), ranges.shape[1]
        study.done = {}
        study.located = Located([*range(count)], [""] * count, ["span"] * count, ranges, -1)
        return study

    def activations(self) -> Iterator[tuple[slice, Float[Tensor, "example place feature"]]]:
        """Those of the task's examples, for some places at a time."""
        study, aligned, size = self.study, self.aligned, len(self.study.task)
        site, layer, position, part = torch.unravel_index(self.cell, (*aligned.shape, 1)[:4])
        wanted, column = position.unique(return_inverse=True)
        tokens = [aligned.slots.tokens(each)[:size] for each in wanted.tolist()]
        ranges = torch.cat(tokens, 1)[..., None] + torch.arange(2)
        if not aligned.together and torch.equal(ranges, study.located.ranges[:, wanted]):
            column = position  # Each is a single token, which a probe may have captured already.
        else:
            study = study.once(("slots", ranges.numpy().tobytes()), lambda: self._at(ranges))
            counts = aligned.slots.counts[wanted]
            slot = torch.arange(len(self)) - self._first[self.cell]
            column = (counts.cumsum(0) - counts)[column] + slot
        values = activations_of(study).values
        values = values.view(*values.shape[:4], -1, self.width)
        step = max(1, int(_MEMORY * study.runtime.memory_gb * 1e9 / (16 * size * self.width)))
        for some in (slice(start, start + step) for start in range(0, len(self), step)):
            yield some, values[:, site[some], layer[some], column[some], part[some]]


class Subspaces:
    """Some directions at each place, for each fold. A pair gets those of its own fold."""

    def __init__(self, places: Places, rows: Rows, folds: Folds) -> None:
        self.places, self.rows = places, rows
        self.folds = folds[torch.tensor(places.aligned.pairs.recipients) % len(folds)]

    def at(self, swaps: Swaps) -> Float[Tensor, "swap direction feature"]:
        """Each swap's directions."""
        return self.rows[self.folds[swaps.pair], self.places.of(swaps)]

    def swap(self, own: Features, donor: Features, swaps: Swaps) -> Features:
        """The write that swaps their span, if they are orthonormal."""
        return swap_along(self.at(swaps), own, donor)


def swap_along(
    basis: Float[Tensor, "*swap direction feature"], own: Features, donor: Features
) -> Features:
    """own + P(donor - own), in float32, where P projects onto these orthonormal rows."""
    basis, own = basis.to(own.device), own.float()
    amounts = basis @ (donor.float() - own)[..., None]
    return own + (amounts * basis).sum(1)


def orthonormal(rows: Float[Tensor, "*place direction feature"]) -> Tensor:
    """Orthonormal rows with the same span. Those that it doesn't need are zero."""
    # However long a row is, it counts, unless it is only rounding.
    lengths = rows.double().norm(dim=-1, keepdim=True)
    units = (rows / lengths).where(lengths > 1e-9 * lengths.amax(-2, keepdim=True), 0)
    _, sizes, basis = torch.linalg.svd(units, full_matrices=False)
    basis = basis * (sizes > 1e-5 * sizes[..., :1])[..., None]
    return torch.nn.functional.pad(basis, (0, 0, 0, rows.shape[-2] - basis.shape[-2])).float()


def independent_sets(aligned: Alignment, groups: list[str] | None, size: int) -> Codes:
    """Numbers for the task's examples, equal for those that a group or a pair links."""
    pairs, linked = aligned.pairs, DisjointSet(range(size))
    firsts: dict[tuple[str, str], int] = {}
    for example, group in enumerate(groups or ()):
        linked.merge(example, firsts.setdefault(("group", group), example))
    for donor, recipient, unit in zip(pairs.donors, pairs.recipients, pairs.groups, strict=True):
        linked.merge(donor % size, recipient % size)
        linked.merge(donor % size, firsts.setdefault(("unit", unit), donor % size))
    return encode("groups", np.array([linked[example] for example in range(size)]))[0]
