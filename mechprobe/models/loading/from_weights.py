"""Models whose weights come from no checkpoint: the random-weights control, and toys."""

import dataclasses

import torch

from mechprobe.models.backend import Weights
from mechprobe.models.loading.load import fitting, load_model
from mechprobe.models.model import Model, backend
from mechprobe.models.spread import homes, settle

# What Hugging Face's LLaMA, GPT-2 and GPT-NeoX draw their weights with before training.
_INITIAL_DEVIATION = 0.02


def with_random_weights(model: Model, seed: int) -> Model:
    """The same architecture and tokenizer, as it might have been before training."""
    generator = torch.Generator().manual_seed(seed)
    hooked = model.backend.untrained(
        model.hooked,
        lambda shape: torch.randn(shape, generator=generator) * _INITIAL_DEVIATION,
        seed,
    )
    name = f"{model.name} (random weights)"
    with fitting(name, hooked.cfg):
        settle(hooked, homes(model.hooked))
    return dataclasses.replace(model, hooked=hooked, name=name, warnings=())


def toy_model(name: str, weights: Weights, layers: int) -> Model:
    """A pre-LayerNorm, ReLU model on the CPU, whose sizes are those of `weights`."""
    heads, d_model, d_head = weights["blocks.0.attn.W_Q"].shape
    d_mlp = len(weights.get("blocks.0.mlp.b_in", ()))
    settings = {
        "model_name": name,
        "n_layers": layers,
        "n_heads": heads,
        "d_model": d_model,
        "d_head": d_head,
        "d_mlp": d_mlp,
        "attn_only": not d_mlp,
        "act_fn": "relu",
        "normalization_type": "LN",
        "n_ctx": len(weights["pos_embed.W_pos"]),
        "d_vocab": len(weights["embed.W_E"]),
        "default_prepend_bos": False,
        "device": "cpu",
    }
    return load_model(backend.from_weights(settings, weights))
