"""Building a `TransformerBridge` around weights that already exist, without copying them."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge import JointQKVAttentionBridge, TransformerBridge
from transformer_lens.model_bridge.sources import (
    build_bridge_config_from_hf,
    build_bridge_from_module,
)
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from mechprobe.models.backend import Draw, Weights
from mechprobe.models.bridge import describe
from mechprobe.models.checks.refusals import refusal, refusing
from mechprobe.models.loading.pretrained import blank_model


def configure(name: str, config: Any) -> Any:
    if not getattr(config, "scale_attn_weights", True):
        remedy = 'TransformerLens 3.9 loads it by name: pip install "transformer-lens==3.9.*".'
        raise refusal(name, "a TransformerBridge ignores its scale_attn_weights", remedy)
    with refusing(name, f"this TransformerLens doesn't run the design {config.model_type}"):
        design = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
        cfg = build_bridge_config_from_hf(config, design, Path(name).name, torch.float32)
        cfg = ArchitectureAdapterFactory.select_architecture_adapter(cfg).cfg
    if config.model_type in ("gpt2", "gpt_neox"):
        cfg.n_key_value_heads = None  # The bridge would obey a setting that these designs ignore.
    # The bridge reads the MLP's width from settings that these designs don't use.
    if config.model_type in ("opt", "falcon"):
        cfg.d_mlp = config.ffn_dim if config.model_type == "opt" else config.ffn_hidden_size
    elif config.model_type in ("bloom", "mpt"):
        cfg.d_mlp = 4 * config.hidden_size
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # It rescales by the batch's longest prompt.
        cfg.n_ctx = min(cfg.n_ctx, rope["original_max_position_embeddings"])
    return cfg


def convert(name: str, reference: Any, cfg: Any, tokenizer: Any) -> TransformerBridge:
    with torch.random.fork_rng(devices=[]):
        bridge = build_bridge_from_module(reference, cfg.architecture, tl_config=cfg)
    for part in bridge.modules():
        if isinstance(part, JointQKVAttentionBridge) and "qkv" in part.submodules:
            # It has been split into three, and would be a second copy of them.
            fused = part.qkv.original_component
            fused.weight = fused.bias = None
    # Given to the builder, the tokenizer would be reloaded, to add a BOS of its own.
    bridge.tokenizer = tokenizer
    bridge.cfg.default_prepend_bos = cfg.default_prepend_bos
    return bridge


@torch.no_grad()
def from_weights(settings: dict[str, Any], weights: Weights) -> TransformerBridge:
    with torch.random.fork_rng(devices=[]):
        bridge = TransformerBridge.boot_native(
            settings | {"init_weights": False}, model_name=settings["model_name"]
        )
    head = bridge.unembed.original_component
    head.bias = nn.Parameter(head.bias)  # As a buffer, it would be left out of further training.
    for name, weight in describe.weights(bridge).items():
        weight.copy_(weights[name])
    return bridge.eval()


@torch.no_grad()
def untrained(bridge: TransformerBridge, draw: Draw, seed: int) -> TransformerBridge:
    """What `describe.weights` leaves out is as the design's own code draws it from `seed`."""
    cfg, trained = copy.deepcopy(bridge.cfg), describe.wrapped(bridge)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if trained is None:
            cfg.init_weights, cfg.seed = True, None
            fresh = TransformerBridge.boot_native(cfg, dtype=cfg.dtype, model_name=cfg.model_name)
            fresh.tokenizer = bridge.tokenizer
        else:
            config = copy.deepcopy(trained.config)
            config.tie_word_embeddings = False
            blank = blank_model(config, dtype=cfg.dtype, attn_implementation="eager")
            fresh = convert(cfg.model_name, blank.eval(), cfg, bridge.tokenizer)
    for name, weight in describe.weights(fresh).items():
        if "W_" in name:
            weight.copy_(draw(weight.shape))
    fresh.cfg.device, fresh.cfg.n_devices = str(bridge.W_E.device), cfg.n_devices
    return fresh


def widened(bridge: TransformerBridge) -> TransformerBridge:
    """Hugging Face computes its rotary tables in float32 as it goes."""
    return bridge
