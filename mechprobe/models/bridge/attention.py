"""A bridge's attention: its cache, the fused kernel, toys, and moving rotary positions."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import PositionEmbeddingsAttentionBridge
from transformer_lens.utilities.activation_functions import apply_softcap
from transformers import AttentionInterface, DynamicCache
from transformers.models.llama.modeling_llama import rotate_half

from mechprobe.errors import MechprobeError
from mechprobe.models.backend import Stream
from mechprobe.models.bridge.describe import wrapped
from mechprobe.models.cache import Cache, Heads
from mechprobe.models.fused import ByHead, Mask, as_mask, mix
from mechprobe.models.patches import attention_kernel, is_hooked

# The designs that can be fused. Others may have a soft cap or sinks, or split projections.
_PLAIN = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "smollm3")
_FORKS = ("use_attn_result", "use_attn_in", "use_split_qkv_input")
_FIRED = ("hook_in", "hook_out", "hook_attn_scores", "hook_pattern")
_KERNEL = "mechprobe"
# Other designs may pair the rotary dimensions differently, or skip layers, with no setting for it.
_LLAMA_ROTARY = ("llama", "gpt_neox", "mistral", "qwen2", "qwen3", "gemma2", "olmo2")
# Hugging Face's latest mask, in which left padding sees no key at all, and ours for it.
Masks = list[Mask]


class Past(DynamicCache):
    """Our cache, in Hugging Face's form. It keeps every key, and leaves windows to the mask."""

    def __init__(self, cache: Cache, last: int | None = None) -> None:
        """The layer `last` is run only for its keys and values."""
        super().__init__()
        self._cache, self._length, self._last = cache, cache.mask.shape[1], last

    def update(
        self, keys: ByHead, values: ByHead, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[ByHead, ByHead]:
        new = keys.transpose(1, 2), values.transpose(1, 2)
        keys, values = self._cache.extend(layer_idx, *new, layer_idx == self._last)
        return keys.transpose(1, 2), values.transpose(1, 2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0


def can_fuse(bridge: TransformerBridge, attention: Any) -> bool:
    """Whether the design is plain, and has no hook at a point that the fused path skips."""
    reference = wrapped(bridge)
    if reference is None or reference.config.model_type not in _PLAIN:
        return False
    points = {name: p for name, p in attention.named_children() if isinstance(p, HookPoint)}
    return (
        type(attention) is PositionEmbeddingsAttentionBridge
        and reference.config._attn_implementation == "eager"  # Then there is always a mask.
        and bridge.cfg.dtype != torch.float16  # Its scores are always checked.
        and not bridge.compatibility_mode
        and not any(getattr(bridge.cfg, fork, False) for fork in _FORKS)
        and not any(is_hooked(point) for name, point in points.items() if name not in _FIRED)
    )


def attend_fused(
    attention: Any, masks: Masks, hidden_states: Stream, **options: Any
) -> tuple[Stream, None]:
    """Stands in for a block's `attn`. Its projections are still the bridge's, with their hooks."""
    theirs, own = options["attention_mask"], attention.original_component
    if not masks or masks[0] is not theirs:
        masks[:] = theirs, as_mask(theirs == 0, theirs.dtype)
    options |= {"attention_mask": masks[1], "hook_points": attention}
    with attention_kernel(own, _KERNEL):
        output, _ = own(attention.hook_in(hidden_states), **options)
    return attention.hook_out(output), None


def _kernel(
    module: Any,
    queries: ByHead,
    keys: ByHead,
    values: ByHead,
    mask: Mask,
    scaling: float,
    hook_points: Any,
    **options: Any,
) -> tuple[Heads, None]:
    return mix(hook_points, queries, keys, values, mask, scaling), None


AttentionInterface.register(_KERNEL, _kernel)


def attend_native(
    attention: Any,
    layer: int,
    past: Past | None,
    stream: Stream,
    attention_mask: Bool[Tensor, "batch key"],
    position_ids: Int[Tensor, "batch token"],
    shortformer_pos_embed: Stream | None = None,
) -> tuple[Stream, Float[Tensor, "batch head token key"]]:
    """Stands in for a block's `attn` in the models that `boot_native` makes, such as toys.

    Their own attention has no cache, and gives `hook_attn_scores` the pattern, not the scores.
    """
    native, stream = attention.original_component, attention.hook_in(stream)

    def by_head(flat: Float[Tensor, "batch token width"]) -> ByHead:
        return flat.unflatten(-1, (-1, native.d_head)).transpose(1, 2)

    placed = stream if shortformer_pos_embed is None else stream + shortformer_pos_embed
    queries, keys, values = map(by_head, (native.q(placed), native.k(placed), native.v(stream)))
    if native.rotary is not None:
        queries, keys = native.rotary.apply_rope(queries, keys, position_ids=position_ids)
    if past is not None:
        keys, values = past.update(keys, values, layer)
    keys, values = (heads.repeat_interleave(native.kv_repeats, 1) for heads in (keys, values))

    scores = apply_softcap(queries @ keys.mT / native.scale, native.attn_scores_soft_cap)
    columns = torch.arange(keys.shape[2], device=scores.device)
    rows = columns[-stream.shape[1] :, None]
    # Padding attends to itself, so that no row is empty.
    seen = (columns < rows) & attention_mask[:, None, None] | (columns == rows)
    scores = attention.hook_attn_scores(scores.masked_fill(~seen, -torch.inf))
    # A hook may have hidden all of a token's keys, and then it attends to nothing.
    pattern = attention.hook_pattern(scores.softmax(-1).nan_to_num(0))
    return attention.hook_out(native.o((pattern @ values).transpose(1, 2).flatten(2))), pattern


def rotate(
    bridge: TransformerBridge, heads: Heads, layer: int, steps: Int[Tensor, "batch token"]
) -> Heads:
    reference = wrapped(bridge)
    if reference is None or reference.config.model_type not in _LLAMA_ROTARY:
        raise MechprobeError(
            f"mechprobe can't move the positions of {bridge.cfg.model_name} on a bridge. "
            f"It can for {', '.join(_LLAMA_ROTARY)}, and for every rotary design that "
            'TransformerLens 3.9 loads by name: pip install "transformer-lens==3.9.*".'
        )
    rotary, wide = bridge.rotary_emb.original_component, heads.float()
    # YaRN and others scale cos and sin. The heads are scaled already, so divide that out.
    tables = rotary(wide, steps.to(heads.device))
    cos, sin = (table.to(wide)[:, :, None] / rotary.attention_scaling for table in tables)
    width = cos.shape[-1]
    turned = wide[..., :width] * cos + rotate_half(wide[..., :width]) * sin
    return torch.cat([turned.to(heads.dtype), heads[..., width:]], -1)
