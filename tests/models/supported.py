"""The designs in the table of docs/models.md, each held to Hugging Face's own modules.

`python -m tests.models.supported` rewrites the column of the TransformerLens that is installed.
"""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

import mechprobe as mp
from mechprobe.models.cache import Cache
from tests.checkpoints import LENS_VERSION, save_checkpoint

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
LINES = [(3, 9), (4, 0), (4, 5)]
IDS = torch.randint(3, 400, (1, 30), generator=torch.Generator().manual_seed(0))


class Design(NamedTuple):
    """`attn` and `mlp` are the modules of a block whose outputs, times `scale`, join the stream."""

    kind: str
    settings: dict = {}  # noqa: RUF012
    attn: str = "self_attn"
    mlp: str = "mlp"
    blocks: str = "model.layers"
    scale: float = 1.0


# Windows and original contexts are far shorter than the prompt.
WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
POST_NORMS = {"attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 6}
QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 6, "moe_intermediate_size": 16}
GPT = {"attn": "attn", "blocks": "transformer.h"}
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 4}
LONG |= {"long_factor": [4.0] * 4}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24}
GEMMA3 = GEMMA | MIXED | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": PLAIN}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "image_size": 8}
VISION |= {"num_attention_heads": 2, "patch_size": 4}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 5.0}
GRANITE = {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 4.0}

DESIGNS = {
    "Apertus": Design("apertus"),
    "BLOOM": Design("bloom", {}, "self_attention.dense", "mlp.dense_4h_to_h", "transformer.h"),
    "Command R": Design("cohere"),
    "Falcon": Design("falcon", attn="self_attention", blocks="transformer.h"),
    "Gemma": Design("gemma", {"head_dim": 16}),
    "Gemma 2": Design("gemma2", GEMMA | WINDOW | CAPS, **POST_NORMS),
    "Gemma 3, text only": Design("gemma3_text", GEMMA3, **POST_NORMS),
    "Gemma 3, with vision": Design(
        "gemma3",
        {"text": GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 4},
        blocks="model.language_model.layers",
        **POST_NORMS,
    ),
    "GLM-4": Design("glm4", {"head_dim": 8}, "post_self_attn_layernorm", "post_mlp_layernorm"),
    "GPT-2": Design("gpt2", **GPT),
    "GPT-J": Design("gptj", {"rotary_dim": 4}, **GPT),
    "GPT-Neo": Design(
        "gpt_neo",
        {
            "attention_types": [[["global", "local", "global"], 1]],
            "num_layers": 3,
            "window_size": 8,
        },
        **GPT,
    ),
    "GPT-NeoX, Pythia": Design("gpt_neox", attn="attention", blocks="gpt_neox.layers"),
    "gpt-oss, unquantised": Design(
        "gpt_oss", EXPERTS | MIXED | {"head_dim": 8, "rope_parameters": YARN | {"truncate": False}}
    ),
    "Granite": Design("granite", GRANITE, scale=0.3),
    "Granite with experts": Design(
        "granitemoe", GRANITE | EXPERTS, mlp="block_sparse_moe", scale=0.3
    ),
    "LLaMA, SmolLM2": Design("llama"),
    "Mistral": Design("mistral", WINDOW | {"head_dim": 16}),
    "Mixtral": Design("mixtral", EXPERTS),
    "MPT": Design("mpt", {}, "attn", "ffn.down_proj", "transformer.blocks"),
    "OLMo": Design("olmo", {"num_key_value_heads": 4, "clip_qkv": 1.0}),
    "OLMo 2": Design("olmo2", **POST_NORMS),
    "OLMo 3": Design(
        "olmo3",
        MIXED | {"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}},
        **POST_NORMS,
    ),
    "OLMoE": Design("olmoe", {"num_experts_per_tok": 2, "num_experts": 6}),
    "OPT": Design(
        "opt", {"ffn_dim": 40, "word_embed_proj_dim": 32}, mlp="fc2", blocks="model.decoder.layers"
    ),
    "Phi-2": Design("phi", {"num_key_value_heads": 4}),
    "Phi-3, Phi-4": Design("phi3", WINDOW),
    "Phi-3 with LongRoPE": Design(
        "phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 256}
    ),
    "Qwen2": Design("qwen2", MIXED | {"use_sliding_window": True}),
    "Qwen2 with experts": Design(
        "qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 8}
    ),
    "Qwen3": Design("qwen3", {"head_dim": 16, "attention_bias": True, "rope_parameters": YARN}),
    "Qwen3 with experts": Design("qwen3_moe", QWEN_EXPERTS),
    "SmolLM3": Design("smollm3", {"no_rope_layer_interval": 2}),
    "StableLM": Design("stablelm"),
    "StarCoder2": Design("starcoder2", WINDOW),
}

# A plain design, a parallel one, and those with a soft cap, post-norms, multipliers and experts.
QUICK = ("LLaMA, SmolLM2", "GPT-NeoX, Pythia", "Gemma 2", "Granite", "Command R", "Mixtral")
CASES = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in DESIGNS]


def save(folder, name):
    return save_checkpoint(folder, DESIGNS[name].kind, **DESIGNS[name].settings)


@torch.no_grad()
def expected_sites(folder, design):
    reference, seen = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), {}
    parts = {"resid_post": ("", 1), "attn_out": (design.attn, design.scale)}
    parts["mlp_out"] = (design.mlp, design.scale)
    with ExitStack() as stack:
        for layer, block in enumerate(reference.get_submodule(design.blocks)):
            for site, (path, scale) in parts.items():

                def keep(_, inputs, output, name=f"blocks.{layer}.hook_{site}", scale=scale):
                    output = output[0] if isinstance(output, tuple) else output
                    seen[name] = scale * output.reshape(*IDS.shape, -1)

                stack.enter_context(block.get_submodule(path).register_forward_hook(keep))
        return seen, reference(IDS).logits


@torch.no_grad()
def assert_matches(model, folder, design, tolerance):
    """In two parts, the second from a cache, once with the patterns watched and once without."""
    expected, logits = expected_sites(folder, design)
    for watched in ([], [f"blocks.{layer}.attn.hook_pattern" for layer in range(3)]):
        seen, cache = {name: [] for name in [*expected, *watched]}, Cache.empty(1)
        hooks = [(n, lambda x, hook, rows=rows: rows.append(x.clone())) for n, rows in seen.items()]
        parts = [model.run(part, hooks, cache=cache, mask=part > 0) for part in IDS.split(19, 1)]
        for name, rows in expected.items():
            found = torch.cat([x.reshape(1, -1, 32) for x in seen[name]], 1)
            assert tolerance(found, rows), name
        assert tolerance(model.logits(torch.cat(parts, 1)), logits)


def exactly(found, expected):
    return (found - expected).abs().max() <= 3e-5 * expected.abs().max()


def roughly(found, expected):
    """By the median token, since rounding sends a few to other experts."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1


def outcome(folder, name):
    """The design's cell. A model that loads and is wrong is an `AssertionError`."""
    save(folder, name)
    loaded = []
    for dtype, tolerance in [("float32", exactly), ("bfloat16", roughly)]:
        try:
            model = mp.load_model(folder, device="cpu", dtype=dtype)
        except mp.MechprobeError as refusal:
            assert 'pip install "transformer-lens>=4.5,<5"' in str(refusal)
            assert "Error" not in str(refusal)
            break
        assert {weight.dtype for weight in model.hooked.parameters()} == {getattr(torch, dtype)}
        assert model.cfg.n_ctx == {"BLOOM": model.cfg.n_ctx, "Phi-3 with LongRoPE": 256}.get(
            name, 1024
        )
        assert_matches(model, folder, DESIGNS[name], tolerance)
        loaded.append(dtype)
    return ["No", "In float32", "Yes"][len(loaded)]


def documented():
    """The table's cells, by design."""
    rows = re.findall(r"^\| (.+?) \| `\w+` \| (.+) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
    return {name: cells.split(" | ") for name, cells in rows if name != "Design"}


def cell(name):
    """What the table says of the installed TransformerLens, or of the last release before it."""
    return documented()[name][LINES.index(max(line for line in LINES if line <= LENS_VERSION))]


def rewrite_column():
    old, rows = documented(), []
    for name, design in DESIGNS.items():
        cells = old.get(name, ["?"] * len(LINES))
        with tempfile.TemporaryDirectory() as folder:
            cells[LINES.index(LENS_VERSION)] = outcome(Path(folder), name)
        rows.append(f"| {name} | `{design.kind}` | {' | '.join(cells)} |\n")
    table = re.compile(r"(^\| Design \| `model_type` .*\n.*\n)(?:\|.*\n)*", re.MULTILINE)
    PAGE.write_text(table.sub(lambda m: m[1] + "".join(rows), PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    rewrite_column()
