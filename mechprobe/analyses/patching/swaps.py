"""Swaps: which activations of a recording are written over which."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.analyses.patching.recording import Activation, Recording
from mechprobe.locations.sites import SITE_TABLE

Column = Int[Tensor, " swap"]


class Swaps(NamedTuple):
    """A table with an entry per token, or per token and head, that is replaced.

    A `row` is one patched run of a recipient. `site` numbers the recording's sites, and `donor`
    its texts. `token` and the donor's `source` count back from the end, where the last is -1.
    """

    row: Column
    site: Column
    layer: Column
    head: Column
    token: Column
    donor: Column
    source: Column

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


class Point(NamedTuple):
    """The swaps at one site and layer."""

    recording: Recording
    site: str
    layer: int
    swaps: Swaps

    def read(self, x: Activation, rows: Column) -> Float[Tensor, "swap feature"]:
        """What these rows of `x` hold at the places that are replaced."""
        return x[self._index(rows, self.swaps.token)]

    def donated(self) -> Float[Tensor, "swap feature"]:
        """The donors' activations."""
        return self._recorded[self._index(self.swaps.donor, self.swaps.source)]

    def own(self, recipients: Int[Tensor, " row"]) -> Float[Tensor, "swap feature"]:
        """What they replace, where nothing else is patched."""
        return self.read(self._recorded, recipients[self.swaps.row])

    def write(self, x: Activation, hook: Any = None) -> Activation:
        """`x` with the donors' activations in it. This is the hook that patches."""
        return torch.index_put(
            x, self._index(self.swaps.row, self.swaps.token), self.donated().to(x)
        )

    @property
    def _recorded(self) -> Activation:
        return self.recording.values[self.site, self.layer]

    def _index(self, rows: Column, tokens: Column) -> tuple[Column, ...]:
        return (rows, tokens, self.swaps.head) if SITE_TABLE[self.site].by_head else (rows, tokens)
