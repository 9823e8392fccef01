"""Building a `HookedTransformer` around weights that already exist, and reading them off it."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.utilities.activation_functions import SUPPORTED_ACTIVATIONS
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mechprobe.models.backend import Draw, Linear, Weights
from mechprobe.models.checks.refusals import refusal, refusing
from mechprobe.models.hooked.designs import DESIGNS
from mechprobe.models.spread import homes, settle

# BLOOM's configuration gives no context. It was trained on this many tokens.
_USUAL_CONTEXT = 2048


def convert(
    name: str, reference: Any, cfg: HookedTransformerConfig, tokenizer: Any
) -> HookedTransformer:
    return _assemble(cfg, _converted_weights(reference, cfg), tokenizer)


def from_weights(settings: dict[str, Any], weights: Weights) -> HookedTransformer:
    return _assemble(HookedTransformerConfig(**settings), weights)


def untrained(hooked: HookedTransformer, draw: Draw, seed: int) -> HookedTransformer:
    weights = {
        # `empty_like` keeps the trained weight's strides, which make matrix products fast.
        name: torch.empty_like(trained, device="cpu").copy_(draw(trained.shape))
        for name, trained in hooked.named_parameters()
        if "W_" in name
    }
    return _assemble(hooked.cfg, weights, hooked.tokenizer)


def widened(hooked: HookedTransformer) -> HookedTransformer:
    cfg = copy.copy(hooked.cfg)
    cfg.dtype = torch.float32
    named = hooked.named_parameters(remove_duplicate=False)  # GPT-J's two norms are one.
    wide = _assemble(cfg, {name: weight.detach() for name, weight in named}, hooked.tokenizer)
    settle(wide, homes(hooked))
    return wide


def _assemble(
    cfg: HookedTransformerConfig, weights: Weights, tokenizer: Any = None
) -> HookedTransformer:
    """A model whose parameters are `weights`. Biases and norms left out keep their defaults."""
    cfg = copy.copy(cfg)
    cfg.init_weights, cfg.tokenizer_name = False, None
    with warnings.catch_warnings(), no_init_weights():
        warnings.simplefilter("ignore", DeprecationWarning)
        # Uninitialised matrices take no memory before they are replaced.
        hooked = HookedTransformer(cfg, move_to_device=False)
    missing = hooked.load_state_dict(weights, strict=False, assign=True).missing_keys
    if matrices := [name for name in missing if "W_" in name]:
        raise refusal(cfg.model_name, f"TransformerLens finds no {matrices[0]} in it")
    hooked.tokenizer = tokenizer  # `set_tokenizer` would reload it, to add a BOS of its own.
    return hooked.eval()


def configure(name: str, config: Any) -> HookedTransformerConfig:
    kind, text = config.model_type, config.get_text_config()
    if kind not in DESIGNS:
        raise refusal(name, f"TransformerLens 3.9 doesn't run the design {kind}")
    with refusing(name, f"TransformerLens 3.9 can't express its {kind} configuration"):
        shared = {
            "model_name": Path(name).name,
            "original_architecture": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind],
            "n_layers": text.num_hidden_layers,
            "n_heads": text.num_attention_heads,
            "n_ctx": getattr(text, "max_position_embeddings", _USUAL_CONTEXT),
            "d_model": text.hidden_size,
            "d_head": text.hidden_size // text.num_attention_heads,
            "d_vocab": text.vocab_size,
            "init_weights": False,
            "device": "cpu",
        }
        try:
            settings = DESIGNS[kind].settings(text)
            if settings["act_fn"] not in SUPPORTED_ACTIVATIONS:
                raise NotImplementedError(f"its activation function is {settings['act_fn']}")
        except NotImplementedError as lack:
            raise refusal(name, f"{lack}, which TransformerLens 3.9 can't express") from None
        return HookedTransformerConfig(**(shared | settings))


def _converted_weights(reference: Any, cfg: HookedTransformerConfig) -> Weights:
    """Views of `reference`'s weights under TransformerLens's names, where they needn't change."""
    weights = DESIGNS[reference.config.model_type].weights(reference, cfg)
    weights |= _attention_biases(reference, cfg)
    if cfg.positional_embedding_type == "alibi":  # The model has this table, and never reads it.
        weights["pos_embed.W_pos"] = torch.zeros(cfg.n_ctx, cfg.d_model)
    # Gemma's converter gives float32 norms, whatever the dtype.
    return {name: weight.to(cfg.dtype) for name, weight in weights.items()}


def _attention_biases(reference: Any, cfg: HookedTransformerConfig) -> Weights:
    """Most converters leave these at zero, though the designs may have them."""
    grouped = "_" if cfg.n_key_value_heads else ""
    names = {"q": "b_Q", "k": f"{grouped}b_K", "v": f"{grouped}b_V", "o": "b_O"}
    found = {}
    for layer, block in enumerate(getattr(reference.get_decoder(), "layers", ())):
        for letter, name in names.items():
            linear = getattr(getattr(block, "self_attn", None), f"{letter}_proj", None)
            if (bias := getattr(linear, "bias", None)) is not None:
                shape = (-1,) if letter == "o" else (-1, cfg.d_head)
                found[f"blocks.{layer}.attn.{name}"] = bias.view(shape)
    return found


def weights(hooked: HookedTransformer) -> Weights:
    return dict(hooked.named_parameters())


def unembedding(hooked: HookedTransformer) -> Linear:
    return hooked.unembed.W_U, hooked.unembed.b_U


def identity(hooked: HookedTransformer) -> tuple[dict[str, Any], Weights]:
    return hooked.cfg.to_dict(), weights(hooked)


def wrapped(hooked: HookedTransformer) -> None:
    """It runs TransformerLens's code alone."""


def is_folded(hooked: HookedTransformer) -> bool:
    return str(hooked.cfg.normalization_type).endswith("Pre")


def is_read_only(hooked: HookedTransformer, point: str) -> bool:
    return False
