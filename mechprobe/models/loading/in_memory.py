"""Hugging Face models that the user has already loaded, which must be left as they are."""

import copy
from contextlib import suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from jaxtyping import Int
from torch import Tensor, nn

from mechprobe.errors import MechprobeError
from mechprobe.models.checks.changes import check_unchanged
from mechprobe.models.loading.hub import explained, locate
from mechprobe.models.loading.lora import LostInRounding, merged
from mechprobe.models.loading.pretrained import blank_model
from mechprobe.models.loading.tokenizer import read_tokenizer
from mechprobe.models.spread import homes, settle


def own_copy(
    name: str,
    source: Any,
    device: torch.device | None,
    dtype: torch.dtype,
    tokens: Int[Tensor, "1 token"],
) -> Any:
    """Stock modules with plain attention, which share the tensors that needn't be moved or cast.

    They must compute what `source` does on `tokens`. With no `device`, each weight stays where it
    is. An adapter may need float32 in place of `dtype`.
    """
    if any(weight.is_meta for weight in source.parameters()):
        raise MechprobeError(
            f"Some weights of {name} are offloaded or not loaded. Give its folder or hub id."
        )
    if getattr(source, "peft_config", None):
        source = _with_adapter_merged(name, source, dtype)
        dtype = source.dtype
    check_unchanged(name, source, _stock(name, source, None, source.dtype), tokens)
    return _stock(name, source, device, dtype)


def _with_adapter_merged(name: str, source: Any, dtype: torch.dtype) -> Any:
    """It is cast first, since merging rounds to the dtype that the weights then have."""
    shared = {id(w): nn.Parameter(w.data, w.requires_grad) for w in source.parameters()}
    with suppress(LostInRounding):
        adapted = copy.deepcopy(source, shared)
        for weight in adapted.parameters() if dtype != source.dtype else ():
            weight.data = weight.to(dtype)
        return merged(name, adapted)
    del adapted, shared
    return _with_adapter_merged(name, source, torch.float32)


def _stock(name: str, source: Any, device: torch.device | None, dtype: torch.dtype) -> Any:
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        own = blank_model(copy.deepcopy(source.config), dtype=dtype, attn_implementation="eager")
    weights, wanted = source.state_dict(keep_vars=True), own.state_dict()
    same_parts = _shapes(weights) == _shapes(wanted)
    if not same_parts or type(source).forward is not type(own).forward:
        raise MechprobeError(
            f"{name} is a {type(source).__name__} that differs from transformers' own "
            f"{type(own).__name__}. Load it with AutoModelForCausalLM and leave its modules as "
            "they are, or give its folder or hub id."
        )
    placed: dict[int, Any] = {}  # Tied weights stay tied.
    for key, weight in weights.items():
        if id(weight) not in placed:
            moved = weight.detach().to(device or weight.device, wanted[key].dtype)
            placed[id(weight)] = nn.Parameter(moved) if wanted[key].is_meta else moved
    own.load_state_dict({key: placed[id(weight)] for key, weight in weights.items()}, assign=True)
    settle(own, homes(own))
    return own.eval()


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


def _shapes(weights: dict[str, Any]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _no_tokenizer(name: str) -> str:
    return f"No tokenizer can be found for {name}. Give it: load_model(model, tokenizer=tokenizer)."
