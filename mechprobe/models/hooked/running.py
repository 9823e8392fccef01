"""Running some of a `HookedTransformer`'s layers, with attention through the fused kernel."""

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import linear
from transformer_lens import HookedTransformer
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.components import Attention, GroupedQueryAttention
from transformer_lens.utilities.activation_functions import apply_softcap

from mechprobe.models.backend import Hooks, Inputs, Logits, Stream
from mechprobe.models.cache import Cache, Heads
from mechprobe.models.fused import mix
from mechprobe.models.patches import forward_replaced


def forward(
    hooked: HookedTransformer,
    inputs: Inputs,
    hooks: Hooks,
    layers: range,
    cache: Cache | None,
    mask: Bool[Tensor, "batch token"] | None,
) -> Stream:
    start = layers.start if inputs.is_floating_point() else None
    past = attention_mask = None
    if cache is not None and mask is not None:
        past = TransformerLensKeyValueCache.init_cache(hooked.cfg, inputs.device, len(mask))
        for layer in cache.layers.keys() & layers:
            past[layer].past_keys, past[layer].past_values = cache.layers.pop(layer)
        past.previous_attention_mask = cache.mask.to(inputs.device, torch.int)
        # TransformerLens puts the past's mask in front only when it embeds.
        covered = mask if start is None else torch.cat([cache.mask, mask], 1)
        attention_mask = covered.to(inputs.device, torch.int)
    if hooked.cfg.positional_embedding_type == "alibi":
        # A bias cached from a longer prompt adds a large constant to the scores, and loses digits.
        for block in hooked.blocks:
            block.attn.alibi = None
    with hooking(hooked, hooks), ExitStack() as stack:
        for layer in layers:
            attention = hooked.blocks[layer].attn
            if can_fuse(attention):
                stack.enter_context(forward_replaced(attention, partial(attend_fused, attention)))
            if hooked.cfg.n_devices > 1:
                stack.enter_context(
                    attention.register_forward_pre_hook(_bring_mask, with_kwargs=True)
                )
        stream = hooked(
            inputs,
            start_at_layer=start,
            stop_at_layer=layers.stop,
            past_kv_cache=past,
            attention_mask=attention_mask,
            padding_side="right",
        )
    if cache is not None and past is not None:
        cache.layers |= {n: (past[n].past_keys, past[n].past_values) for n in layers}
    return stream


def _bring_mask(attention: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """TransformerLens would send the scores to the mask, on the first GPU, and the pattern back."""
    if (mask := options["attention_mask"]) is not None:
        options = options | {"attention_mask": mask.to(attention.W_Q.device)}
    return arguments, options


def finish_logits(hooked: HookedTransformer, logits: Logits) -> Logits:
    return apply_softcap(logits, hooked.cfg.output_logits_soft_cap)


def hooking(hooked: HookedTransformer, hooks: Hooks) -> AbstractContextManager[Any]:
    return hooked.hooks(fwd_hooks=list(hooks))


def rotate(
    hooked: HookedTransformer, heads: Heads, layer: int, steps: Int[Tensor, "batch token"]
) -> Heads:
    attention, width = hooked.blocks[layer].attn, hooked.cfg.rotary_dim
    if (needed := int(steps.max()) + 1) > len(attention.rotary_cos):  # Its tables grow on demand.
        attention._extend_rotary_embeddings(needed)
    cos, sin = attention.rotary_cos, attention.rotary_sin
    # YaRN and others scale cos and sin. The heads are scaled already, so divide that out.
    cos, sin = (table[steps.to(table.device)][:, :, None] / cos[0] for table in (cos, sin))
    turning = heads[..., :width]
    turned = turning * cos + attention.rotate_every_two(turning) * sin
    return torch.cat([turned.to(heads.dtype), heads[..., width:]], -1)


def can_fuse(attention: Any) -> bool:
    """Whether the design's attention is a plain softmax. float16's scores are always checked."""
    cfg = attention.cfg
    altered = (
        cfg.attn_scores_soft_cap > 0
        or cfg.use_attention_sinks
        or cfg.use_logn_attn
        or cfg.clip_qkv is not None
        or cfg.positional_embedding_type not in ("standard", "rotary")
        or (attention.q_norm is not None and not cfg.use_qk_norm)  # OLMo's spans all heads.
    )
    plain = type(attention) in (Attention, GroupedQueryAttention) and not cfg.load_in_4bit
    return plain and not (altered or cfg.use_attn_result or cfg.dtype == torch.float16)


def attend_fused(
    attention: Any,
    query_input: Stream,
    key_input: Stream,
    value_input: Stream,
    past_kv_cache_entry: Any = None,
    attention_mask: Int[Tensor, "batch key"] | None = None,
) -> Stream:
    """Stands in for the `forward` of a block's `attn`."""
    queries, keys, values = attention.calculate_qkv_matrices(query_input, key_input, value_input)
    if past_kv_cache_entry is not None:
        keys, values = past_kv_cache_entry.append(keys, values)
    earlier = keys.shape[1] - queries.shape[1]
    if attention.cfg.positional_embedding_type == "rotary":
        queries = attention.hook_rot_q(attention.apply_rotary(queries, earlier, attention_mask))
        keys = attention.hook_rot_k(attention.apply_rotary(keys, 0, attention_mask))

    window = attention.cfg.window_size if attention.attn_type == "local" else None
    seen = None
    if earlier or window or attention_mask is not None:
        columns = torch.arange(keys.shape[1], device=keys.device)
        back = columns[earlier:, None] - columns
        seen = (back > 0) & (back < (window or len(columns)))
        if attention_mask is not None:
            seen = seen & attention_mask.bool()[:, None, None]
        seen = seen | (back == 0)  # Padding too attends to itself, so that no row is empty.
    queries, keys, values = (heads.transpose(1, 2) for heads in (queries, keys, values))
    scale = 1 / float(attention.attn_scale)
    z = attention.hook_z(mix(attention, queries, keys, values, seen, scale))
    return linear(z.flatten(2), attention.W_O.flatten(0, 1).T, attention.b_O)
