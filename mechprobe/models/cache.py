"""The key-value cache, in a form that can be split by prompt and joined again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Heads = Float[Tensor, "batch token head d_head"]


class KeysKept(Exception):
    """Leaves a layer that was run only for its keys and values."""


@dataclass(eq=False)
class Cache:
    """The keys and values of a batch's tokens so far, for each layer that has run.

    `mask` is false on padding. Padding never stands between a row's tokens, since a sliding window
    would count it. A run replaces the tensors, and never writes to them.
    """

    mask: Bool[Tensor, "batch token"]
    layers: dict[int, tuple[Heads, Heads]] = field(default_factory=dict)

    @classmethod
    def empty(cls, batch_size: int) -> "Cache":
        """The cache before any token."""
        return cls(torch.zeros(batch_size, 0, dtype=torch.bool))

    @classmethod
    def stack(cls, rows: Sequence["Cache"]) -> "Cache":
        """Single rows as one batch, padded on the left. Some may be empty."""

        def padded(tensors: Sequence[Tensor]) -> Tensor:
            return pad_sequence([t[0] for t in tensors], batch_first=True, padding_side="left")

        stacked = cls(padded([row.mask for row in rows]))
        for layer, pair in max((row.layers for row in rows), key=len).items():
            nothing = tuple(heads[:, :0] for heads in pair)
            keys, values = zip(*(row.layers.get(layer, nothing) for row in rows), strict=True)
            stacked.layers[layer] = padded(keys), padded(values)
        return stacked

    @classmethod
    def join(cls, pieces: Sequence["Cache"]) -> "Cache":
        """One row from its pieces, in their order."""
        if len(pieces) < 2:
            return pieces[0] if pieces else cls.empty(1)
        joined = cls(torch.cat([piece.mask for piece in pieces], 1))
        for layer in pieces[0].layers:
            keys, values = zip(*(piece.layers[layer] for piece in pieces), strict=True)
            joined.layers[layer] = torch.cat(keys, 1), torch.cat(values, 1)
        return joined

    def extend(self, layer: int, keys: Heads, values: Heads, stop: bool) -> tuple[Heads, Heads]:
        """A layer's keys and values, with these after them. With `stop`, it raises `KeysKept`."""
        if self.mask.shape[1]:
            old_keys, old_values = self.layers[layer]
            keys, values = torch.cat([old_keys, keys], 1), torch.cat([old_values, values], 1)
        self.layers[layer] = keys, values
        if stop:
            raise KeysKept
        return keys, values

    def fork(self) -> "Cache":
        """A cache that goes on from the same tokens, and shares their memory."""
        return Cache(self.mask, dict(self.layers))

    def row(self, row: int, tokens: slice = slice(None)) -> "Cache":
        """One row's tokens, or some of them, as a view with no padding."""
        first = int(self.mask[row].int().argmax())
        part = slice(row, row + 1), slice(first, first + int(self.mask[row].sum()))
        layers = {
            layer: (keys[part][:, tokens], values[part][:, tokens])
            for layer, (keys, values) in self.layers.items()
        }
        return Cache(self.mask[part][:, tokens], layers)

    def rows(self, rows: list[int]) -> "Cache":
        """Some of the rows, less the padding that they all have. This cache is left empty."""
        first = int(self.mask[rows].any(0).int().argmax())
        kept = Cache(self.mask[rows, first:])
        for layer in list(self.layers):  # One at a time, so that only one is ever held twice.
            keys, values = self.layers.pop(layer)
            kept.layers[layer] = keys[rows, first:], values[rows, first:]
        return kept

    def copy(self) -> "Cache":
        """A deep copy, since a view would keep its whole batch in memory."""
        return Cache(self.mask, {n: (k.clone(), v.clone()) for n, (k, v) in self.layers.items()})
