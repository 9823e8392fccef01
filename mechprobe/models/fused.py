"""Attention through torch's fused kernel, which is faster because it forms no pattern."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mechprobe.models.cache import Heads
from mechprobe.models.patches import is_hooked, only_hooks

ByHead = Float[Tensor, "batch head token d_head"]
Scores = Float[Tensor, "batch head query key"]
# It is added to the scores: 0 where a key is seen, and -inf elsewhere.
Mask = Float[Tensor, "#batch 1 query key"]
# From a row of the batch and some of its tokens, to their attention.
PatternRows = Callable[[int, Int[Tensor, " query"]], Float[Tensor, "head query key"]]

# Not cuDNN's, which torch prefers on an H100. It builds a graph for each new shape, and its masked
# backward pass can give NaN (pytorch#196678).
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, repr=False)
class PatternReader:
    """A hook for `hook_pattern` that reads a few rows, so that no others need be formed."""

    read: Callable[[PatternRows, torch.device], None]

    def __call__(self, pattern: Scores, hook: Any) -> None:
        self.read(lambda row, tokens: pattern[row][:, tokens], pattern.device)


def chosen_kernels() -> AbstractContextManager[Any]:
    """A context in which fused attention, ours or a library's, uses only kernels that we trust."""
    return sdpa_kernel(_KERNELS)


def as_mask(seen: Bool[Tensor, "#batch 1 query key"], dtype: torch.dtype) -> Mask:
    """Every token sees itself, even padding: a kernel may give NaN for a row that sees nothing."""
    columns = torch.arange(seen.shape[-1], device=seen.device)
    hidden = ~seen & (columns[-seen.shape[-2] :, None] != columns)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def mix(
    attention: Any, queries: ByHead, keys: ByHead, values: ByHead, mask: Mask | None, scale: float
) -> Heads:
    """Each head's output. With no `mask`, attention is causal.

    The scores and the pattern are formed only for hooks at `attention`'s points for them, and are
    used only if one changes them. So reading a pattern changes no digit of what follows.
    """
    copies = queries.shape[1] // keys.shape[1]

    def rows(row: int, tokens: Int[Tensor, " query"]) -> Float[Tensor, "head query key"]:
        hidden = None if mask is None else mask[row % len(mask)][:, tokens]
        return _scores(queries[row][:, tokens], keys[row], hidden, tokens, scale).softmax(-1)

    readers = only_hooks(attention.hook_pattern, PatternReader)
    if readers is None or is_hooked(attention.hook_attn_scores):
        every = torch.arange(queries.shape[2], device=queries.device)
        scores = _scores(queries, keys, mask, every, scale)
        scores, edited = _through(attention.hook_attn_scores, scores)
        # A hook may have hidden all of a token's keys, and then it attends to nothing.
        pattern = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        pattern, edited_too = _through(attention.hook_pattern, pattern)
        if edited or edited_too or pattern.requires_grad:  # A hook may need its gradient.
            mixed = pattern.to(values.dtype) @ values.repeat_interleave(copies, 1)
            return mixed.transpose(1, 2).contiguous()
    for reader in () if is_hooked(attention.hook_attn_scores) else readers or ():
        reader.read(rows, queries.device)

    # Given a mask, the GPU's kernels take no grouped heads. So either a group's heads go in as more
    # queries, with copies of the mask, or the keys and values are copied: whichever is smaller.
    shape = queries.shape
    if copies > 1 and mask is not None and shape[2] <= 2 * keys.shape[1] * shape[3]:
        queries, mask = _grouped(queries, keys), mask.repeat(1, 1, copies, 1)
    elif copies > 1:
        keys, values = keys.repeat_interleave(copies, 1), values.repeat_interleave(copies, 1)
    mixed = scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=mask is None, scale=scale
    )
    if queries.shape != shape:
        return mixed.unflatten(2, (copies, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3).contiguous()
    return mixed.transpose(1, 2).contiguous()


def _grouped(queries: Tensor, keys: Tensor) -> Float[Tensor, "*batch key_head query d_head"]:
    """The queries of all heads that share their keys, one head after the other."""
    return queries.reshape(*keys.shape[:-2], -1, queries.shape[-1])


def _scores(
    queries: Float[Tensor, "*batch head query d_head"],
    keys: Float[Tensor, "*batch key_head key d_head"],
    mask: Tensor | None,
    tokens: Int[Tensor, " query"],
    scale: float,
) -> Float[Tensor, "*batch head query key"]:
    scores = (_grouped(queries, keys) @ keys.mT).view(*queries.shape[:-1], -1) * scale
    later = torch.arange(scores.shape[-1], device=scores.device) > tokens[:, None]
    return scores.masked_fill(later, -torch.inf) if mask is None else scores + mask


def _through(point: Any, weights: Scores) -> tuple[Scores, bool]:
    """What the hooks at a point make of `weights`, and whether that differs."""
    if only_hooks(point, PatternReader) is not None:
        return point(weights), False
    before = weights.detach().clone()
    after = point(weights)
    return after, not torch.equal(after, before)
