"""Building a `HookedTransformer` around weights that already exist, without copying them."""

import copy
import dataclasses
import warnings
from typing import Any

import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.utilities.multi_gpu import get_device_for_block_index

from mechprobe.errors import MechprobeError
from mechprobe.models.architectures import Weights
from mechprobe.models.model import Model

# What Hugging Face's LLaMA, GPT-2 and GPT-NeoX draw their weights with before training.
_INITIAL_DEVIATION = 0.02


def assemble(
    cfg: HookedTransformerConfig, weights: Weights, tokenizer: Any = None
) -> HookedTransformer:
    """A model whose parameters are `weights`. Biases and norms left out keep their defaults."""
    cfg = copy.copy(cfg)
    cfg.init_weights, cfg.tokenizer_name = False, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        # Its own matrices are never written to, so they take no memory before they are replaced.
        hooked = HookedTransformer(cfg, move_to_device=False)
    missing = hooked.load_state_dict(weights, strict=False, assign=True).missing_keys
    if matrices := [name for name in missing if "W_" in name]:
        raise MechprobeError(f"{cfg.model_name} has no {matrices[0]}. Choose another checkpoint.")
    hooked.tokenizer = tokenizer  # `set_tokenizer` would reload it, to add a BOS of its own.
    return hooked.eval()


def place(hooked: HookedTransformer) -> HookedTransformer:
    """Move each part to the device on which TransformerLens's forward pass will look for it."""
    cfg = hooked.cfg
    try:
        for name, part in hooked.named_children():
            if name == "blocks":
                for layer, block in enumerate(part):
                    block.to(get_device_for_block_index(layer, cfg))
            else:
                nearest = cfg.n_layers - 1 if name in ("ln_final", "unembed") else 0
                part.to(get_device_for_block_index(nearest, cfg))
    except torch.OutOfMemoryError as error:
        raise MechprobeError(
            f"{cfg.model_name} doesn't fit in {cfg.n_devices} GPU(s) as {cfg.dtype}. "
            "Spread it over more with gpus, or set dtype to bfloat16."
        ) from error
    return hooked


def with_random_weights(model: Model, seed: int) -> Model:
    """The same architecture and tokenizer, as it might have been before training."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, trained in model.hooked.named_parameters():
        if "W_" in name:
            # Drawn in a fixed layout, then stored in the trained weight's, which is the fast one.
            drawn = torch.randn(trained.shape, generator=generator) * _INITIAL_DEVIATION
            weights[name] = torch.empty_like(trained, device="cpu").copy_(drawn)
    hooked = place(assemble(model.cfg, weights, model.tokenizer))
    return dataclasses.replace(model, hooked=hooked, name=f"{model.name} (random weights)")
