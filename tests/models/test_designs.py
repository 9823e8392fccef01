"""Each design against Hugging Face, in every way that the package runs a model."""

import pytest
import torch
from ray import cloudpickle

import mechprobe as mp
from mechprobe.locations.sites import hook_name
from mechprobe.models.cache import Cache
from tests import oracle
from tests.checkpoints import LENS_VERSION, save_checkpoint

# The windows are far shorter than the prompts.
DESIGNS = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 8},
    "qwen2-sliding": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "gemma2": {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 0.5},
    "olmo2": {},
}
QUICK = ("llama", "gpt2", "gpt_neox", "gemma2")
CASES = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in DESIGNS]
IDS = torch.randint(3, 400, (3, 30), generator=torch.Generator().manual_seed(0))


def save(folder, name):
    return save_checkpoint(folder, name.split("-")[0], **DESIGNS[name])


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("checkpoint"), request.param)
    return mp.load_model(folder), oracle.load(folder)


def assert_close(found, expected):
    assert (found - expected).abs().max() <= 2e-5 * expected.abs().max()


def test_sites_and_patterns_match_hugging_face(pair, task):
    model, reference = pair
    acts = mp.capture(model, task.select([0, 4, 2]))
    oracle.assert_matches(acts, reference, tolerance=2e-5)
    for example, pattern in zip(acts.shown, acts.attention, strict=True):
        output = reference(torch.tensor([acts.input_ids[example]]), output_attentions=True)
        expected = torch.cat(output.attentions)[:, :, acts.token_index[example]]
        torch.testing.assert_close(pattern.float(), expected, atol=1e-3, rtol=0)


def test_the_sublayers_are_what_is_added_to_the_stream(pair, task):
    residual, mlp, attention = mp.capture(pair[0], task.select([0])).values[0]
    assert_close(residual[:-1] + attention[1:] + mlp[1:], residual[1:])


def test_a_skip_removes_what_is_added(pair, task):
    model, reference = pair
    edits = [mp.Skip("attn_out", 0), mp.Skip("mlp_out", 1)]
    changes = dict.fromkeys([("attn_out", 0), ("mlp_out", 1)], torch.zeros_like)
    acts = mp.capture(model, task.select([0, 4]), edits=edits)
    oracle.assert_matches(acts, reference, lambda example: changes, tolerance=2e-5)


@pytest.mark.parametrize("stop", [2, 3])
@torch.no_grad()
def test_new_tokens_go_on_from_pasts_of_any_length(pair, stop):
    """Each row is padding, its past, new tokens and padding."""
    model, reference = pair
    whole, pasts, ends = Cache.empty(3), [17, 0, 5], [30, 11, 9]
    model.run(IDS, stop=stop, cache=whole, mask=torch.ones_like(IDS, dtype=torch.bool))
    cache = Cache.stack([whole.row(row, slice(count)) for row, count in enumerate(pasts)])
    rows = [ids[past:end] for ids, past, end in zip(IDS, pasts, ends, strict=True)]
    new = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    stream = model.run(new, stop=stop, cache=cache, mask=new > 0)
    for row, (past, end) in enumerate(zip(pasts, ends, strict=True)):
        sites, logits = oracle.run(reference, IDS[row, :end].tolist())
        assert_close(stream[row, : end - past], sites[0, stop - 1, past:])
        if stop == 3:
            assert_close(model.logits(stream)[row, : end - past], logits[past:])
    assert {keys.shape[:2] for keys, _ in cache.layers.values()} == {(3, 30)}
    assert cache.layers.keys() == set(range(stop))


@torch.no_grad()
def test_a_layer_at_a_time_fires_each_hook_once(pair):
    model, reference = pair
    fired, mask = [], torch.ones_like(IDS, dtype=torch.bool)
    points = [hook_name(site, n) for n in range(3) for site in ("resid_pre", "resid_post")]
    hooks = [(point, lambda x, hook: fired.append(hook.name)) for point in points]
    stream = model.run(IDS, hooks, stop=0)
    for layer in range(3):
        cache, part = Cache.empty(3), {"start": layer, "stop": layer + 1}
        lead = model.run(stream[:, :19], **part, cache=cache, mask=mask[:, :19])
        tail = model.run(stream[:, 19:], hooks, **part, cache=cache, mask=mask[:, 19:])
        stream = torch.cat([lead, tail], 1)
    assert fired == points
    assert_close(model.logits(stream), reference(IDS).logits)


@torch.no_grad()
def test_rotating_equals_a_gap_in_the_positions(pair, task):
    model, reference = pair
    if reference.config.model_type == "gpt2":
        with pytest.raises(mp.MechprobeError, match="no rotary embedding"):
            mp.capture(model, task, edits=mp.Gap(3))
        return
    if reference.config.model_type == "gpt_neox" and (4, 0) <= LENS_VERSION < (4, 5):
        with pytest.raises(mp.MechprobeError, match=r"hook_rot_k never fires.*Upgrade"):
            mp.capture(model, task, edits=mp.Gap(3))
        return
    assert model.cfg.positional_embedding_type == "rotary"
    steps = (torch.arange(30) >= 14) * torch.tensor([[40], [0], [3]])
    mask, cache, streams = torch.ones_like(IDS, dtype=torch.bool), Cache.empty(3), []
    for part in (slice(20), slice(20, 30)):

        def turn(heads, hook, end=part.stop):
            return model.rotate(heads, hook.layer(), steps[:, end - heads.shape[1] : end])

        hooks = [(f"blocks.{n}.attn.hook_rot_{x}", turn) for n in range(3) for x in "qk"]
        streams.append(model.run(IDS[:, part], hooks, cache=cache, mask=mask[:, part]))
    expected = reference(IDS, attention_mask=mask, position_ids=torch.arange(30) + steps).logits
    assert_close(model.logits(torch.cat(streams, 1)), expected)


@pytest.mark.parametrize("length", [2, 4, 8, 32])
@torch.no_grad()
def test_a_length_that_equals_another_size_confuses_no_axis(pair, length):
    model, reference = pair
    ids, seen = IDS.flatten()[None, :length], []
    model.run(ids, [("blocks.1.attn.hook_pattern", lambda x, hook: seen.append(x))])
    assert_close(seen[0], reference(ids, output_attentions=True).attentions[1])


@torch.no_grad()
def test_a_model_in_memory_can_be_sent_to_a_ray_worker(pair, task):
    model, reference = pair
    mp.capture(model, task.select([0]))
    arrived = cloudpickle.loads(cloudpickle.dumps(model))
    assert arrived.fingerprint() == model.fingerprint()
    acts = mp.capture(arrived, task.select([0, 4]), edits=mp.Skip("mlp_out", 1))
    oracle.assert_matches(acts, reference, lambda example: {("mlp_out", 1): torch.zeros_like})
