"""Running some of a `HookedTransformer`'s layers.

Its own `forward` and `hooks` visit every layer and hook point on each call, which costs more than
a small layer does. So this has its own loop over the blocks.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from transformer_lens import HookedTransformer
from transformer_lens.utilities.activation_functions import apply_softcap

from mechprobe.models.backend import Hooks, Inputs, Logits, Stream
from mechprobe.models.cache import Cache, Heads, KeysKept
from mechprobe.models.hooked.faster import Tables, stand_ins
from mechprobe.models.patches import forward_replaced, hooks_added


def forward(
    hooked: HookedTransformer,
    inputs: Inputs,
    hooks: Hooks,
    layers: range,
    cache: Cache | None,
    mask: Bool[Tensor, "batch token"] | None,
    keys_only: bool = False,
) -> Stream:
    real = None if cache is None or mask is None else torch.cat([cache.mask, mask], 1)
    cache, tables = None if real is None else cache, Tables(inputs.shape[1], real)
    with hooking(hooked, hooks), suppress(KeysKept):
        stream, added = (
            (inputs, None) if inputs.is_floating_point() else _embed(hooked, inputs, tables)
        )
        for layer in layers:
            block = hooked.blocks[layer]
            device = block.attn.W_O.device
            past = cache and _Past(cache, layer, keys_only and layer == layers[-1])
            with _sped_up(block, tables):
                stream = block(
                    stream.to(device),
                    shortformer_pos_embed=None if added is None else added.to(device),
                    past_kv_cache_entry=past,
                    attention_mask=tables.real(device),
                )
    return stream


def _embed(
    hooked: HookedTransformer, tokens: Int[Tensor, "batch token"], tables: Tables
) -> tuple[Stream, Stream | None]:
    """The stream, and the positions that a shortformer adds in every layer."""
    tokens = hooked.hook_tokens(tokens) if hooked.cfg.use_hook_tokens else tokens
    embedded, real = hooked.hook_embed(hooked.embed(tokens)), tables.real(tokens.device)
    return hooked.get_residual(embedded, tables.earlier, attention_mask=real, tokens=tokens)


@contextmanager
def _sped_up(block: Any, tables: Tables) -> Iterator[None]:
    if block.cfg.positional_embedding_type == "alibi":
        # A bias cached from a longer prompt adds a large constant to the scores, and loses digits.
        block.attn.alibi = None
    with ExitStack() as stack:
        for part, replacement in stand_ins(block, tables):
            stack.enter_context(forward_replaced(part, replacement))
        yield


class _Past:
    """One layer of our cache, with what TransformerLens's attention asks of its own."""

    def __init__(self, cache: Cache, layer: int, keys_only: bool) -> None:
        self._cache, self._layer, self._keys_only = cache, layer, keys_only
        self.past_keys = cache.mask  # Only its length is read.

    def append(self, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        return self._cache.extend(self._layer, keys, values, self._keys_only)


def finish_logits(hooked: HookedTransformer, logits: Logits) -> Logits:
    return apply_softcap(logits, hooked.cfg.output_logits_soft_cap)


def hooking(hooked: HookedTransformer, hooks: Hooks) -> AbstractContextManager[Any]:
    return hooks_added(hooked.cfg.model_name, hooked.hook_dict, hooks)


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
