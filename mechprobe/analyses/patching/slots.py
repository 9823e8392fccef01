"""Slots: the tokens of a position, counted alike in prompts where it has different lengths."""

import torch
from jaxtyping import Int
from torch import Tensor

# A longer stretch of tokens shares this many slots.
_MOST = 16


def rescale(step: Tensor, count: Tensor, onto: Tensor) -> Tensor:
    """One of `count` steps as one of `onto`: first to first, last to last, and evenly between."""
    return (step.minimum(count - 1) * (onto - 1) / (count - 1).clamp(min=1)).round().long()


class Slots:
    """A position has a slot for each token of its stretches, where they are longest."""

    def __init__(self, ranges: Int[Tensor, "example position stretch 2"]) -> None:
        self._ranges = ranges
        self._counts = ranges.diff()[..., 0].amax(0).clamp(max=_MOST)
        self._firsts = self._counts.cumsum(1) - self._counts
        self.counts: Int[Tensor, " position"] = self._counts.sum(1)

    def of(self, position: Tensor, stretch: Tensor, step: Tensor, width: Tensor) -> Tensor:
        """A token's slot, given its step in a stretch of this width. Later ones get the last."""
        at = position, stretch
        return self._firsts[at] + rescale(step, width, self._counts[at])

    def tokens(self, position: int) -> Int[Tensor, "example slot"]:
        """The token that stands for each slot."""
        counts = self._counts[position]
        stretch = torch.repeat_interleave(counts)
        step = torch.arange(len(stretch)) - self._firsts[position, stretch]
        start, stop = self._ranges[:, position, stretch].unbind(-1)
        return start + rescale(step, counts[stretch], stop - start)
