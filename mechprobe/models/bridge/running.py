"""Running some of a `TransformerBridge`'s layers.

The bridge's own `start_at_layer` computes the earlier layers all the same, with their hooks, and
its `stop_at_layer` fires the next layer's `hook_resid_pre`. So neither is used.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from mechprobe.errors import MechprobeError
from mechprobe.models.backend import Hooks, Inputs, Logits, Stream
from mechprobe.models.bridge.attention import Masks, Past, attend_fused, attend_native, can_fuse
from mechprobe.models.bridge.describe import wrapped
from mechprobe.models.cache import Cache, KeysKept
from mechprobe.models.patches import forward_replaced, hook_points_of, hooks_added


class _Reached(Exception):
    """Leaves the model's own loop over its layers, with the stream."""


def forward(
    bridge: TransformerBridge,
    inputs: Inputs,
    hooks: Hooks,
    layers: range,
    cache: Cache | None,
    mask: Bool[Tensor, "batch token"] | None,
    keys_only: bool = False,
) -> Stream:
    entering = inputs.is_floating_point()
    if entering and not layers:
        return inputs
    past, real = None, torch.ones(inputs.shape[:2], dtype=torch.bool)
    if cache is not None and mask is not None:
        past, real = (
            Past(cache, layers[-1] if keys_only else None),
            torch.cat([cache.mask, mask], 1),
        )
    real = real.to(inputs.device)
    positions = (real.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
    blocks = bridge.blocks
    # Some designs list the rotary hooks but never fire them, so a `Gap` would silently do nothing.
    silent = {
        name for name, _ in hooks if ".hook_rot_" in name and int(name.split(".")[1]) in layers
    }
    watchers = [(name, lambda heads, hook: silent.discard(hook.name)) for name in silent]
    with hooking(bridge, [*hooks, *watchers]), ExitStack() as stack:
        if entering:
            for block in list(blocks)[: layers.start]:
                stack.enter_context(forward_replaced(block, lambda *args, **kwargs: (inputs,)))
            enter = blocks[layers.start].register_forward_pre_hook(
                lambda block, arguments: (inputs, *arguments[1:]), prepend=True
            )
            stack.enter_context(enter)
        if layers:
            stack.enter_context(blocks[layers[-1]].register_forward_hook(_stop_after))
        else:
            stack.enter_context(blocks[0].register_forward_pre_hook(_stop_before))
        masks: Masks = []
        for layer in layers:
            attention = blocks[layer].attn
            if wrapped(bridge) is None:
                attend = partial(attend_native, attention, layer, past)
                stack.enter_context(forward_replaced(attention, attend))
            elif can_fuse(bridge, attention):
                stack.enter_context(
                    forward_replaced(attention, partial(attend_fused, attention, masks))
                )
        try:
            bridge.original_model(
                **{"inputs_embeds" if entering else "input_ids": inputs},
                attention_mask=real,
                position_ids=positions,
                past_key_values=past,
                use_cache=past is not None,
            )
        except KeysKept:
            return inputs
        except _Reached as reached:
            if silent:
                raise MechprobeError(
                    f"{min(silent)} never fires in {bridge.cfg.model_name} on this version of "
                    'TransformerLens. Upgrade it: pip install "transformer-lens>=4.5,<5".'
                ) from None
            return reached.args[0]
    raise RuntimeError("the model returned without running the bridge's layers")


def finish_logits(bridge: TransformerBridge, logits: Logits) -> Logits:
    return bridge.adapter.apply_output_logits_transform(logits)


def _stop_before(block: nn.Module, arguments: Any) -> NoReturn:
    raise _Reached(arguments[0])


def _stop_after(block: nn.Module, arguments: Any, output: Stream | tuple[Stream, ...]) -> NoReturn:
    raise _Reached(output if isinstance(output, Tensor) else output[0])


def hooking(bridge: TransformerBridge, hooks: Hooks) -> AbstractContextManager[None]:
    hooks = [(n, partial(_in_place, h) if n.endswith("hook_resid_mid") else h) for n, h in hooks]
    return hooks_added(bridge.cfg.model_name, hook_points_of(bridge), hooks, True)


def _in_place(edit: Callable[..., Any], stream: Stream, hook: Any) -> None:
    """The bridge's `hook_resid_mid` is the MLP's input: a new tensor would miss the stream."""
    if (edited := edit(stream, hook=hook)) is not None:
        stream.copy_(edited)
