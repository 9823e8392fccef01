"""Reading an activation, or an attention pattern, at positions."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from mechprobe.engine.batches import Batch
from mechprobe.models.fused import PatternRows
from mechprobe.prompts.positions import Located

Columns = Int[Tensor, "example position 2"]

_QUERIES_AT_ONCE = 128


def batch_columns(located: Located, batch: Batch) -> Columns:
    """Each position's range of columns in a batch, whatever its padding and cached prefix."""
    columns = located.ranges[batch.examples] - batch.index[:, :1, None]
    assert columns.min() >= 0, "a position lies in the cached prefix, which never runs"
    return columns


def read_positions(
    activation: Float[Tensor, "batch token *feature"], columns: Columns
) -> Float[Tensor, "batch position *feature"]:
    """What a `Reader` gives, for one activation with a row for each example."""
    return Reader(columns, range(len(columns)), activation.shape[1])(activation)


class Reader:
    """Copies out each position's token, or the mean of its tokens in at least float32.

    Each example lies in one of the batch's `rows`, which are `width` tokens long. The indices are
    sent to a device once, since each sending waits for it.
    """

    def __init__(self, columns: Columns, rows: Sequence[int], width: int) -> None:
        self._shape = columns.shape[:2]
        start, stop = (columns + width * torch.tensor(rows)[:, None, None]).flatten(0, 1).unbind(1)
        counts = stop - start
        offsets = counts.cumsum(0) - counts
        tokens = torch.arange(int(counts.sum())) + (start - offsets).repeat_interleave(counts)
        self._on = cache(partial(_sent, (tokens, offsets)))

    def __call__(
        self, activation: Float[Tensor, "batch token *feature"]
    ) -> Float[Tensor, "example position *feature"]:
        tokens, offsets = self._on(activation.device)
        flat = activation.reshape(activation.shape[:2].numel(), -1)
        if len(tokens) == len(offsets):
            read = flat.index_select(0, tokens)
        else:
            wide = flat.to(torch.promote_types(flat.dtype, torch.float32))
            read = embedding_bag(tokens, wide, offsets, mode="mean").to(flat.dtype)
        return read.view(*self._shape, *activation.shape[2:])


class RowReader:
    """Reads the attention from one example's positions. A span's is the mean of its tokens'."""

    def __init__(self, columns: Int[Tensor, "position 2"], row: int) -> None:
        start, stop = columns[:, :1], columns[:, 1:]
        every = torch.arange(int(stop.max()))
        inside = (start <= every) & (every < stop)
        tokens = every[inside.any(0)]
        self._row, self._on = (
            row,
            cache(partial(_sent, (tokens, inside[:, tokens] / (stop - start)))),
        )

    def __call__(
        self, rows: PatternRows, device: torch.device
    ) -> Float[Tensor, "head position key"]:
        tokens, shares = self._on(device)
        parts = zip(tokens.split(_QUERIES_AT_ONCE), shares.split(_QUERIES_AT_ONCE, 1), strict=True)
        means = (share @ rows(self._row, some).float() for some, share in parts)
        return sum(means, next(means))


def _sent(tensors: tuple[Tensor, ...], device: torch.device) -> tuple[Tensor, ...]:
    return tuple(tensor.to(device) for tensor in tensors)
