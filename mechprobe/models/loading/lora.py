"""Merging an adapter that `peft` wrote, such as a LoRA, into the weights that it adapts."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechprobe.errors import MechprobeError, is_out_of_memory
from mechprobe.models.devices import HALF, InFloat32
from mechprobe.models.loading.hub import Location

_ON_ITS_BASE = "Give it the base model that it was trained on, or merge it yourself and save that."
LIGHT_ADAPTER = "half precision would round away part of its adapter's effect"
# The share of an adapter's effect on the logits that merging may lose.
_MOST_LOST = 0.05
_ROUNDING = 1e-5


class LostInRounding(MechprobeError):
    """Half precision can't hold an adapter's small changes to the weights, as float32 can."""


def import_peft(name: str) -> ModuleType:
    """`peft`, which the adapter of the model `name` needs."""
    try:
        import peft
    except ImportError as error:
        raise MechprobeError(
            f"{name} has an adapter, such as a LoRA, which needs peft. Install mechprobe with its "
            "`peft` extra, or run: pip install peft"
        ) from error
    return peft


def with_adapter(base: Any, adapter: Location) -> Any:
    """Hugging Face's model `base`, changed in place."""
    peft = import_peft(adapter.name)
    config = peft.PeftConfig.from_pretrained(adapter.name, **adapter.pinned)
    config.inference_mode = True
    try:
        with torch.random.fork_rng(devices=[]):
            adapted = peft.get_peft_model(base, config)
        keys = adapted.load_adapter(adapter.name, "default", torch_device="cpu", **adapter.pinned)
    except (RuntimeError, ValueError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        raise MechprobeError(
            f"The adapter in {adapter.name} doesn't fit its base model, or lacks its weights. "
            f"{_ON_ITS_BASE}"
        ) from error
    # peft would go on without them, and give something between the two models.
    if unmatched := [*keys.missing_keys, *keys.unexpected_keys]:
        raise MechprobeError(
            f"{len(unmatched)} weights of the adapter in {adapter.name} are missing or have no "
            f"place in the base model, such as {unmatched[0]}. {_ON_ITS_BASE}"
        )
    return merged(adapter.name, adapted)


@torch.no_grad()
def merged(name: str, adapted: Any) -> Any:
    """The plain model that computes what `adapted` does. No tensor of `adapted` is written to.

    It raises `LostInRounding` where the caller must start again in float32.
    """
    peft = import_peft(name)
    plain = adapted.get_base_model() if isinstance(adapted, peft.PeftModel) else adapted
    tokens = torch.arange(1, 9, device=plain.device)[None]
    unmergeable = MechprobeError(
        f"The adapter of {name} is of a kind that can't be merged into the weights, so no site "
        "would show its effect. LoRA, DoRA and IA3 can be."
    )
    if any(config.is_prompt_learning for config in adapted.peft_config.values()):
        raise unmergeable
    layers = [m for m in plain.modules() if isinstance(m, peft.tuners.tuners_utils.BaseTunerLayer)]
    adapted.eval()

    def logits() -> Float[Tensor, "1 token d_vocab"]:
        with InFloat32():
            return plain(tokens).logits

    expected = logits()
    with ExitStack() as stack:
        for layer in layers:
            if not (layer.disable_adapters or layer.merged):
                layer.enable_adapters(False)
                stack.callback(layer.enable_adapters, True)
        effect = (logits() - expected).norm()
    try:
        _merge_below(plain, peft)
    except (NotImplementedError, ValueError, AttributeError) as error:
        raise unmergeable from error
    # As a share of the logits, a light adapter's whole effect would pass for rounding.
    if not (logits() - expected).norm() <= _MOST_LOST * effect + _ROUNDING * expected.norm():
        raise LostInRounding if plain.dtype in HALF else unmergeable
    return plain


def _merge_below(parent: nn.Module, peft: Any) -> None:
    """`merge_and_unload` serves only a `PeftModel`, and would change both of two tied weights."""
    for name, part in list(parent.named_children()):
        layer: Any = part
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            inner = layer.get_base_layer()
            for key, weight in list(inner.named_parameters(recurse=False)):
                setattr(inner, key, nn.Parameter(weight.clone()))
        if hasattr(type(layer), "unload_and_optionally_merge_module"):
            setattr(parent, name, layer.unload_and_optionally_merge_module(True, False, None))
        elif isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            layer.merge()
            setattr(parent, name, layer.get_base_layer())
        else:
            _merge_below(layer, peft)
