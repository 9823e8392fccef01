"""Hugging Face models that the user has already loaded, which must be left as they are."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from mechprobe.errors import MechprobeError
from mechprobe.models.loading.hub import explained, locate
from mechprobe.models.loading.lora import merged
from mechprobe.models.loading.pretrained import blank_model
from mechprobe.models.loading.tokenizer import read_tokenizer


def own_copy(name: str, source: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """New modules with plain attention, which share the tensors that needn't be moved or cast."""
    if any(weight.is_meta for weight in source.parameters()):
        raise MechprobeError(
            f"Some weights of {name} are offloaded or not loaded. Give its folder or hub id."
        )
    if getattr(source, "peft_config", None):
        shared = {id(w): nn.Parameter(w.data, w.requires_grad) for w in source.parameters()}
        source = merged(name, copy.deepcopy(source, shared))
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        own = blank_model(copy.deepcopy(source.config), dtype=dtype, attn_implementation="eager")
    weights, wanted = source.state_dict(), own.state_dict()
    same_parts = _shapes(weights) == _shapes(wanted)
    if not same_parts or type(source).forward is not type(own).forward:
        raise MechprobeError(
            f"{name} is a {type(source).__name__} that differs from transformers' own "
            f"{type(own).__name__}. Load it with AutoModelForCausalLM and leave its modules as "
            "they are, or give its folder or hub id."
        )
    placed: dict[int, Any] = {}  # Tied weights stay tied.
    for key, weight in weights.items():
        if weight.data_ptr() not in placed or placed[weight.data_ptr()].shape != weight.shape:
            moved = weight.to(device, wanted[key].dtype)
            placed[weight.data_ptr()] = nn.Parameter(moved) if wanted[key].is_meta else moved
        weights[key] = placed[weight.data_ptr()]
    own.load_state_dict(weights, assign=True)
    return own.to(device).eval()


def tokenizer_of(name: str, source: Any) -> Any:
    """The tokenizer that lies where the model was loaded from."""
    try:
        with explained(name):
            if source.name_or_path:
                commit = getattr(source.config, "_commit_hash", None)
                return read_tokenizer(locate(source.name_or_path, commit))
    except MechprobeError as error:
        raise MechprobeError(_no_tokenizer(name)) from error
    raise MechprobeError(_no_tokenizer(name))


def hook_warnings(source: nn.Module) -> tuple[str, ...]:
    """The copy has none of the user's hooks. transformers' own only collect outputs."""
    for name, part in source.named_modules():
        hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            return (
                f"The Hugging Face model has hooks, the first on {name or 'itself'}, and they play "
                "no part in this result. Give them as Hook edits.",
            )
    return ()


def _shapes(weights: dict[str, Any]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _no_tokenizer(name: str) -> str:
    return f"No tokenizer can be found for {name}. Give it: load_model(model, tokenizer=tokenizer)."
