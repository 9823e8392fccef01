"""Attention through torch's fused kernel, which is faster because it forms no pattern."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mechprobe.models.cache import Heads
from mechprobe.models.patches import is_hooked

ByHead = Float[Tensor, "batch head token d_head"]
Scores = Float[Tensor, "batch head query key"]
Mask = Bool[Tensor, "*batch query key"] | Float[Tensor, "batch 1 query key"]


def mix(
    attention: Any, queries: ByHead, keys: ByHead, values: ByHead, mask: Mask | None, scale: float
) -> Heads:
    """Each head's output. `mask` marks the keys that are seen, or is added; None is causal.

    The scores and the pattern are formed only for hooks at `attention`'s points for them, and are
    used only if one changes them. So reading a pattern changes no digit of what follows.
    """
    # Given a mask, the GPU's fused kernels take no grouped heads.
    if (copies := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(copies, 1), values.repeat_interleave(copies, 1)
    if is_hooked(attention.hook_attn_scores) or is_hooked(attention.hook_pattern):
        scores, edited = _through(attention.hook_attn_scores, _scores(queries, keys, mask, scale))
        # A hook may have hidden all of a token's keys, and then it attends to nothing.
        pattern = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        pattern, edited_too = _through(attention.hook_pattern, pattern)
        if edited or edited_too or pattern.requires_grad:  # A hook may need its gradient.
            return (pattern.to(values.dtype) @ values).transpose(1, 2).contiguous()
    mixed = scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=mask is None, scale=scale
    )
    return mixed.transpose(1, 2).contiguous()


def _scores(queries: ByHead, keys: ByHead, mask: Mask | None, scale: float) -> Scores:
    scores = queries @ keys.mT * scale
    if mask is None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)


def _through(point: Any, weights: Scores) -> tuple[Scores, bool]:
    """What the hooks at a point make of `weights`, and whether that differs."""
    if not is_hooked(point):
        return weights, False
    before = weights.detach().clone()
    after = point(weights)
    return after, not torch.equal(after, before)
