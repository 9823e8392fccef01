"""Stand-ins for a block's parts, which compute the same in fewer steps and fire the same hooks."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import gelu, linear
from transformer_lens.components import Attention, GroupedQueryAttention
from transformer_lens.components.mlps.gated_mlp import GatedMLP
from transformer_lens.components.mlps.mlp import MLP
from transformer_lens.utilities.activation_functions import gelu_fast, gelu_new

from mechprobe.models.backend import Stream
from mechprobe.models.cache import Heads
from mechprobe.models.fused import Mask, as_mask, mix
from mechprobe.models.patches import is_hooked

Turn = Float[Tensor, "#batch token 1 rotary"]


class Tables:
    """What all layers of one run share. Each is made once for a device, on first use.

    `real` marks the tokens that aren't padding, among the cached ones and the `count` that run.
    """

    def __init__(self, count: int, real: Bool[Tensor, "batch key"] | None) -> None:
        self.keys = count if real is None else real.shape[1]
        self.earlier = self.keys - count
        # Padding that no token follows needs no mask, since attention is causal.
        self._real = real if real is not None and (real[:, 1:] > real[:, :-1]).any() else None
        self._made: dict[Hashable, Any] = {}

    def real(self, device: torch.device) -> Int[Tensor, "batch key"] | None:
        """TransformerLens's attention mask, if one is needed."""
        if (real := self._real) is None:
            return None
        return self._once(device, lambda: real.to(device, torch.int))

    def mask(self, attention: Any, like: Heads) -> Mask | None:
        """Which keys each token sees. None is plain causal attention."""
        window = attention.cfg.window_size if attention.attn_type == "local" else self.keys
        if self._real is None and not self.earlier and window >= self.keys:
            return None

        def make() -> Mask:
            columns = torch.arange(self.keys, device=like.device)
            back = (columns[self.earlier :, None] - columns)[None, None]
            seen, real = (back >= 0) & (back < window), self.real(like.device)
            return as_mask(seen if real is None else seen & real.bool()[:, None, None], like.dtype)

        return self._once(("mask", window, like.device), make)

    def turn(self, attention: Any) -> tuple[Turn, Turn]:
        """Cosine and sine at each token that runs. The sine has `rotate_every_two`'s sign."""
        device = attention.rotary_cos.device

        def make() -> tuple[Turn, Turn]:
            if self.keys > len(attention.rotary_cos):  # Its tables grow on demand.
                attention._extend_rotary_embeddings(2 * self.keys)
            at: Any = (None, slice(self.earlier, self.keys))
            if (real := self.real(device)) is not None:
                at = (real.cumsum(1)[:, self.earlier :] - 1).clamp(min=0)
            cos, sin = attention.rotary_cos[at][:, :, None], attention.rotary_sin[at][:, :, None]
            return cos, sin * attention.rotate_every_two(torch.ones_like(sin[0, 0, 0]))

        return self._once(("turn", attention.attn_type, device), make)

    def _once(self, name: Hashable, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]


def stand_ins(block: Any, tables: Tables) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """The parts that have one, each with its stand-in. A `forward` of the user's own is kept."""
    attention, norm, mlp = block.attn, block.ln1, getattr(block, "mlp", None)
    if "forward" not in vars(attention) and can_fuse(attention):
        yield attention, partial(_attend, attention, tables)
    if not any(map(is_hooked, norm.modules())):
        yield norm, _remembering(norm.forward)
    plain = type(mlp) in (MLP, GatedMLP) and not block.cfg.is_layer_norm_activation()
    if plain and "forward" not in vars(mlp):
        yield mlp, partial(_feed_forward, mlp)  # type: ignore[misc]


def can_fuse(attention: Any) -> bool:
    """Whether the design's attention is a plain softmax. float16's scores are always checked."""
    cfg = attention.cfg
    altered = (
        cfg.attn_scores_soft_cap > 0
        or cfg.use_attention_sinks
        or cfg.use_logn_attn
        or cfg.use_dynamic_ntk_rope
        or cfg.clip_qkv is not None
        or cfg.positional_embedding_type not in ("standard", "rotary")
        or (attention.q_norm is not None and not cfg.use_qk_norm)  # OLMo's spans all heads.
    )
    plain = type(attention) in (Attention, GroupedQueryAttention) and not cfg.load_in_4bit
    return plain and not (altered or cfg.use_attn_result or cfg.dtype == torch.float16)


def _attend(
    attention: Any,
    tables: Tables,
    query_input: Stream,
    key_input: Stream,
    value_input: Stream,
    past_kv_cache_entry: Any = None,
    attention_mask: Any = None,
) -> Stream:
    """Keys are cached after their rotation, as on a bridge, so that each is rotated once."""
    queries, keys, values = attention.calculate_qkv_matrices(query_input, key_input, value_input)
    if attention.cfg.positional_embedding_type == "rotary":
        queries = attention.hook_rot_q(_rotated(attention, queries, *tables.turn(attention)))
        keys = attention.hook_rot_k(_rotated(attention, keys, *tables.turn(attention)))
    if past_kv_cache_entry is not None:
        keys, values = past_kv_cache_entry.append(keys, values)
    mask, scale = tables.mask(attention, queries), 1 / float(attention.attn_scale)
    queries, keys, values = (heads.transpose(1, 2) for heads in (queries, keys, values))
    z = attention.hook_z(mix(attention, queries, keys, values, mask, scale))
    return linear(z.flatten(2), attention.W_O.flatten(0, 1).T, attention.b_O)


def _rotated(attention: Any, heads: Heads, cos: Turn, sin: Turn) -> Heads:
    width = cos.shape[-1]
    turning = heads[..., :width]
    if attention.cfg.rotary_adjacent_pairs:
        partners = turning.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    else:
        partners = turning.roll(width // 2, -1)
    turned = torch.addcmul(turning * cos, partners, sin)
    return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], -1)


def _remembering(norm: Callable[[Stream], Stream]) -> Callable[[Stream], Stream]:
    """A block norms the same tensor three times: for its queries, its keys and its values."""
    last: list[Stream] = []

    def remembered(stream: Stream) -> Stream:
        if not last or last[0] is not stream:
            last[:] = stream, norm(stream)
        return last[1]

    return remembered


def _feed_forward(mlp: Any, stream: Stream) -> Stream:
    # TransformerLens writes these two out, in eight steps.
    activate = (
        partial(gelu, approximate="tanh") if mlp.act_fn in (gelu_new, gelu_fast) else mlp.act_fn
    )
    if type(mlp) is MLP:
        hidden = activate(mlp.hook_pre(linear(stream, mlp.W_in.T, mlp.b_in)))
    else:
        gate = activate(mlp.hook_pre(linear(stream, mlp.W_gate.T)))
        hidden = torch.addcmul(mlp.b_in, gate, mlp.hook_pre_linear(linear(stream, mlp.W_in.T)))
    return linear(mlp.hook_post(hidden), mlp.W_out.T, mlp.b_out)
