"""The designs that a `HookedTransformer` can run, by their configuration's `model_type`.

TransformerLens's own table goes by a checkpoint's name, reads the hub's newest configuration,
shortens some contexts, and may run a checkpoint's code. So only its converters are used.

The trial at loading runs too few tokens to show a wrong window or rotary scaling. So a setting
that TransformerLens can't express is a `NotImplementedError`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformer_lens.pretrained import weight_conversions as convert
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mechprobe.models.backend import Weights

Settings = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Design(NamedTuple):
    """`settings` reads Hugging Face's configuration, and `weights` its model."""

    settings: Callable[[Any], Settings]
    weights: Callable[[Any, Any], Weights]


def _windows(config: Any) -> Settings:
    """Which layers attend only to the last so many tokens."""
    size = getattr(config, "sliding_window", None)
    every = [_SLIDING if size else _FULL] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or every
    if others := set(kinds) - {_FULL, _SLIDING}:
        raise NotImplementedError(f"it has layers of the kind {min(others)}")
    if _SLIDING not in kinds:
        return {}
    types = ["local" if kind == _SLIDING else "global" for kind in kinds]
    return {"use_local_attn": True, "window_size": size, "attn_types": types}


def _rotary(config: Any, d_head: int, windowed: bool = False) -> Settings:
    """`windowed` says that some layers slide. They may have an embedding of their own."""
    rope = config.rope_parameters
    by_layer = _FULL in rope or _SLIDING in rope
    full = rope.get(_FULL) or rope[_SLIDING] if by_layer else rope
    sliding = rope.get(_SLIDING) or full
    settings = {
        "positional_embedding_type": "rotary",
        "rotary_base": full["rope_theta"],
        "rotary_dim": int(d_head * full.get("partial_rotary_factor", 1.0)),
    }
    rule, sliding_rule = (each.get("rope_type", "default") for each in (full, sliding))
    if windowed and sliding["rope_theta"] != full["rope_theta"]:
        settings["rotary_base_local"] = sliding["rope_theta"]
    # TransformerLens scales sliding layers never by the linear rule, and always by LLaMA 3's.
    plain = sliding_rule == "default" and rule != "llama3"
    if windowed and not (plain or (sliding == full and rule != "linear")):
        raise NotImplementedError(f"its sliding layers are scaled by the {sliding_rule} rule")
    match rule:
        case "default" | "dynamic":  # Dynamic scaling starts only past the context that we allow.
            return settings
        case "linear":
            return settings | {"rotary_scaling_factor": full["factor"]}
        case "llama3":
            return settings | {
                "use_NTK_by_parts_rope": True,
                "NTK_by_parts_factor": full["factor"],
                "NTK_by_parts_low_freq_factor": full["low_freq_factor"],
                "NTK_by_parts_high_freq_factor": full["high_freq_factor"],
                "NTK_original_ctx_len": full["original_max_position_embeddings"],
            }
        case "yarn":
            original = full["original_max_position_embeddings"]
            scale = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=_FULL if by_layer else None)[1]
            return settings | {
                "use_yarn_rope": True,
                "yarn_global_attn_only": sliding_rule == "default",
                "yarn_factor": full.get("factor") or config.max_position_embeddings / original,
                "yarn_attention_factor": scale,
                "yarn_beta_fast": full.get("beta_fast") or 32.0,
                "yarn_beta_slow": full.get("beta_slow") or 1.0,
                "yarn_original_max_position_embeddings": original,
                "yarn_truncate": full.get("truncate", True),
            }
    raise NotImplementedError(f"it scales its rotary embedding by the {rule} rule")


def _d_head(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _gated(config: Any, window: bool = True) -> Settings:
    """What LLaMA's descendants share: RMS norms, rotary positions and a gated MLP."""
    if getattr(config, "mlp_bias", False):
        raise NotImplementedError("its MLP has a gate bias")
    sliding = _windows(config) if window else {}
    settings = {
        "d_head": _d_head(config),
        "d_mlp": config.intermediate_size,
        "n_key_value_heads": config.num_key_value_heads,
        "act_fn": getattr(config, "hidden_activation", None) or config.hidden_act,
        "eps": getattr(config, "rms_norm_eps", 1e-5),
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
    }
    return settings | sliding | _rotary(config, _d_head(config), bool(sliding))


def _ungrouped(config: Any, window: bool = True) -> Settings:
    """For converters that know plain attention too, whose weights TransformerLens can expose."""
    same = config.num_key_value_heads == config.num_attention_heads
    return _gated(config, window) | ({"n_key_value_heads": None} if same else {})


def _llama(config: Any) -> Settings:
    whole_head = {"rotary_dim": _d_head(config)}
    return _ungrouped(config, window=False) | whole_head


def _qwen3(config: Any) -> Settings:
    return _ungrouped(config) | {"use_qk_norm": True}


def _apertus(config: Any) -> Settings:
    return _qwen3(config) | {"gated_mlp": False}


def _gemma2(config: Any) -> Settings:
    return _gated(config) | {
        "attn_scale": config.query_pre_attn_scalar**0.5,
        "attn_scores_soft_cap": config.attn_logit_softcapping or -1.0,
        "output_logits_soft_cap": config.final_logit_softcapping or -1.0,
        "use_normalization_before_and_after": True,
    }


def _gemma3(config: Any) -> Settings:
    return _gemma2(config) | {"use_qk_norm": True}


def _olmo(config: Any) -> Settings:
    layer_norms = {"normalization_type": "LN", "final_rms": False}
    return _ungrouped(config) | layer_norms | {"clip_qkv": config.clip_qkv}


def _experts(config: Any) -> Settings:
    return _gated(config) | {
        "num_experts": getattr(config, "num_local_experts", None) or config.num_experts,
        "experts_per_token": config.num_experts_per_tok,
        "norm_topk_prob": getattr(config, "norm_topk_prob", True),
        "clip_qkv": getattr(config, "clip_qkv", None),
    }


def _gpt_oss(config: Any) -> Settings:
    return _experts(config) | {"use_attention_sinks": True}


def _gpt2(config: Any) -> Settings:
    return {
        "d_mlp": config.n_inner or 4 * config.n_embd,
        "act_fn": config.activation_function,
        "eps": config.layer_norm_epsilon,
        "use_attn_scale": getattr(config, "scale_attn_weights", True),
        "scale_attn_by_inverse_layer_idx": getattr(
            config, "scale_attn_by_inverse_layer_idx", False
        ),
    }


def _gptj(config: Any) -> Settings:
    return _gpt2(config) | {
        "parallel_attn_mlp": True,
        "positional_embedding_type": "rotary",
        "rotary_dim": config.rotary_dim,
        "rotary_adjacent_pairs": True,
    }


def _neo(config: Any) -> Settings:
    return {
        "d_mlp": config.intermediate_size or 4 * config.hidden_size,
        "act_fn": config.activation_function,
        "eps": config.layer_norm_epsilon,
        "use_attn_scale": False,
        "use_local_attn": True,
        "window_size": config.window_size,
        "attn_types": config.attention_layers,
    }


def _phi(config: Any) -> Settings:
    return _rotary(config, config.hidden_size // config.num_attention_heads) | {
        "d_mlp": config.intermediate_size,
        "act_fn": config.hidden_act,
        "eps": config.layer_norm_eps,
        "parallel_attn_mlp": True,
    }


def _neox(config: Any) -> Settings:
    if not config.attention_bias:
        raise NotImplementedError("its attention has no biases")
    return _phi(config) | {"parallel_attn_mlp": config.use_parallel_residual}


def _opt(config: Any) -> Settings:
    return {"d_mlp": config.ffn_dim, "act_fn": config.activation_function}


def _bloom(config: Any) -> Settings:
    return {
        "d_mlp": 4 * config.hidden_size,
        "act_fn": "gelu_fast",
        "eps": config.layer_norm_epsilon,
        "post_embedding_ln": True,
        "positional_embedding_type": "alibi",
    }


DESIGNS = {
    "apertus": Design(_apertus, convert.convert_apertus_weights),
    "bloom": Design(_bloom, convert.convert_bloom_weights),
    "gemma": Design(_gated, convert.convert_gemma_weights),
    "gemma2": Design(_gemma2, convert.convert_gemma_weights),
    "gemma3": Design(_gemma3, convert.convert_gemma_weights),
    "gemma3_text": Design(_gemma3, convert.convert_gemma_weights),
    "gpt2": Design(_gpt2, convert.convert_gpt2_weights),
    "gpt_neo": Design(_neo, convert.convert_neo_weights),
    "gpt_neox": Design(_neox, convert.convert_neox_weights),
    "gpt_oss": Design(_gpt_oss, convert.convert_gpt_oss_weights),
    "gptj": Design(_gptj, convert.convert_gptj_weights),
    "llama": Design(_llama, convert.convert_llama_weights),
    "mistral": Design(_gated, convert.convert_mistral_weights),
    "mixtral": Design(_experts, convert.convert_mixtral_weights),
    "olmo": Design(_olmo, convert.convert_olmo_weights),
    "olmo2": Design(_ungrouped, convert.convert_olmo3_weights),  # Its own lacks grouped heads.
    "olmo3": Design(_gated, convert.convert_olmo3_weights),
    "olmoe": Design(_experts, convert.convert_olmoe_weights),
    "opt": Design(_opt, convert.convert_opt_weights),
    "phi": Design(_phi, convert.convert_phi_weights),
    "phi3": Design(_ungrouped, convert.convert_phi3_weights),
    "qwen2": Design(_gated, convert.convert_qwen2_weights),
    "qwen3": Design(_qwen3, convert.convert_qwen3_weights),
}
