"""Swaps: which activations of a recording are written over which."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.analyses.patching.recording import Activation, Recording
from mechprobe.locations.sites import by_cell, site_axis

Column = Int[Tensor, " swap"]


class Swaps(NamedTuple):
    """A table with an entry per token, or per token and head or neuron, that is replaced.

    A `row` is one patched run, of a `pair` at one `cell` or several. `site` numbers the recording's
    sites, and `donor` its texts. `token` and the donor's `source` count back from the last, at -1.
    `slot` says which of its position's tokens it is.
    """

    row: Column
    pair: Column
    cell: Column
    site: Column
    layer: Column
    part: Column
    token: Column
    donor: Column
    source: Column
    slot: Column

    def take(self, which: Column | Bool[Tensor, " swap"]) -> "Swaps":
        """Some of the entries."""
        return Swaps(*(column[which] for column in self))

    def by_point(self, recording: Recording) -> Iterator[tuple["Point", Column]]:
        """The entries of each site and layer, with their numbers in this table."""
        keys, order = (self.layer * len(recording.sites) + self.site).sort(stable=True)
        distinct, counts = keys.unique_consecutive(return_counts=True)
        for key, entries in zip(distinct.tolist(), order.split(counts.tolist()), strict=True):
            layer, site = divmod(key, len(recording.sites))
            yield Point(recording, recording.sites[site], layer, self.take(entries)), entries


Features = Float[Tensor, "swap feature"]
# What a patch puts in place of the recipient's own activations, given those and the donor's. It is
# differentiable, and gives `own` back where the two are equal.
Write = Callable[[Features, Features, Swaps], Features]


def overwrite(own: Features, donor: Features, swaps: Swaps) -> Features:
    """The usual write: the whole of the donor's activation."""
    return donor


class Point(NamedTuple):
    """The swaps at one site and layer."""

    recording: Recording
    site: str
    layer: int
    swaps: Swaps

    def read(self, x: Activation, rows: Column) -> Features:
        """What these rows of `x` hold at the places that are replaced."""
        return by_cell(self.site, x)[self._index(rows, self.swaps.token)]

    def donated(self) -> Features:
        """The donors' activations."""
        return by_cell(self.site, self._recorded)[self._index(self.swaps.donor, self.swaps.source)]

    def own(self, recipients: Int[Tensor, " row"]) -> Features:
        """What they replace, where nothing else is patched."""
        return self.read(self._recorded, recipients[self.swaps.row])

    def patched(self, write: Write, x: Activation, hook: Any = None) -> Activation:
        """`x` with the swaps written into it. This is the hook that patches."""
        index = self._index(self.swaps.row, self.swaps.token)
        new = write(self.read(x, self.swaps.row), self.donated().to(x), self.swaps)
        return torch.index_put(by_cell(self.site, x), index, new.to(x)).view(x.shape)

    @property
    def _recorded(self) -> Activation:
        return self.recording.values[self.site, self.layer]

    def _index(self, rows: Column, tokens: Column) -> tuple[Column, ...]:
        return (rows, tokens, self.swaps.part) if site_axis(self.site) else (rows, tokens)
