"""What only a `TransformerBridge` can do, or get wrong. On 3.9, only a user can bring one."""

import pytest
import torch
from ray import cloudpickle
from transformer_lens.model_bridge import TransformerBridge

import mechprobe as mp
from mechprobe.models.cache import Cache
from mechprobe.models.loading.from_weights import with_random_weights
from tests import oracle
from tests.checkpoints import bridge_only, built_by_hand, save_checkpoint

OPT = {"design": "opt", "ffn_dim": 48, "word_embed_proj_dim": 32}


def boot(folder):
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


@pytest.mark.parametrize("design", ["llama", "gemma2", "olmo2"])
def test_a_users_own_bridge_matches_hugging_face(tmp_path, task, design):
    bridge = boot(save_checkpoint(tmp_path, design, head_dim=8))
    model = mp.load_model(bridge)
    assert model.hooked is bridge
    acts = mp.capture(model, task.select([0, 4]))
    oracle.assert_matches(acts, oracle.load(tmp_path))
    assert not [w for w in acts.attributes["warnings"] if "folded" in w or "Hooks" in w]
    assert mp.load_model(boot(tmp_path)).revision == model.revision == model.fingerprint()


def test_a_users_own_bridge_is_held_to_the_context_in_which_batches_dont_matter(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 4.0}
    bridge = boot(save_checkpoint(tmp_path, rope_parameters=rope))
    with pytest.raises(mp.MechprobeError, match=r"cfg\.n_ctx to 256"):
        mp.load_model(bridge)
    bridge.cfg.n_ctx = 256
    assert mp.load_model(bridge).hooked is bridge


def test_a_users_own_bridge_can_be_sent_to_a_ray_worker(llama_folder, task, reference):
    arrived = cloudpickle.loads(cloudpickle.dumps(mp.load_model(boot(llama_folder))))
    oracle.assert_matches(mp.capture(arrived, task.select([0, 4])), reference)


def test_results_warn_of_processed_weights_and_of_hooks_left(tmp_path, task):
    bridge = boot(save_checkpoint(tmp_path, "mistral"))
    bridge.enable_compatibility_mode()
    bridge.add_hook("blocks.1.hook_resid_post", lambda x, hook: 0 * x)
    acts = mp.capture(bridge, task, "resid_post", 1)
    assert (acts.values == 0).all()
    warnings = " ".join(acts.attributes["warnings"])
    assert "folded norms" in warnings
    assert "the first at blocks.1.hook_resid_post" in warnings
    assert not with_random_weights(mp.load_model(bridge), 0).left_hooks


def test_a_bridge_with_dropout_on_is_refused(llama_folder):
    with pytest.raises(mp.MechprobeError, match=r"\.eval\(\)"):
        mp.load_model(boot(llama_folder).train())


@pytest.mark.parametrize("load", [pytest.param(str, marks=bridge_only), boot])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (OPT | {"do_layer_norm_before": False}, ""),  # It norms the stream itself.
        ({"design": "gpt2", "scale_attn_weights": False}, "scale_attn_weights"),
    ],
    ids=str,
)
def test_a_design_that_would_be_wrong_is_refused_by_name(tmp_path, load, settings, reason):
    source = load(save_checkpoint(tmp_path / "odd-one", **settings))
    with pytest.raises(mp.MechprobeError, match=f"sites of .*odd-one correctly: .*{reason}"):
        mp.load_model(source)


def test_a_site_read_before_its_post_norm_is_refused(tmp_path):
    bridge = boot(save_checkpoint(tmp_path, "gemma2", head_dim=8))
    norm = bridge.blocks[1].ln2_post
    norm.register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.raises(mp.MechprobeError, match=r"in layer 1, .* added to the residual stream"):
        mp.load_model(bridge)


@bridge_only
def test_edits_that_the_bridge_would_drop_are_refused(tmp_path, task):
    model = mp.load_model(save_checkpoint(tmp_path / "opt", **OPT))
    with pytest.raises(mp.MechprobeError, match="only after it has been used"):
        mp.capture(model, task, edits=mp.Hook("blocks.0.attn.hook_pattern", lambda x, hook: 0 * x))
    model = mp.load_model(save_checkpoint(tmp_path / "smollm3", "smollm3"))
    with pytest.raises(mp.MechprobeError, match="can't move the positions"):
        model.rotate(torch.zeros(1, 1, 4, 8), 0, torch.ones(1, 1, dtype=torch.long))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"positional_embedding_type": "rotary", "n_key_value_heads": 2, "attn_scores_soft_cap": 1},
    ],
    ids=str,
)
@bridge_only
@torch.no_grad()
def test_a_native_model_goes_on_from_a_padded_cache(settings):
    shape = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_heads": 4, "d_vocab": 9, "n_ctx": 8}
    bridge, ids = built_by_hand(**shape | settings), torch.tensor([[0, 0, 3, 1, 4, 1, 5, 8]])
    model, cache = mp.load_model(bridge), Cache.empty(1)
    parts = [model.run(part, cache=cache, mask=part > 0) for part in ids.split(5, 1)]
    torch.testing.assert_close(model.logits(torch.cat(parts, 1))[:, 2:], bridge(ids[:, 2:]))
