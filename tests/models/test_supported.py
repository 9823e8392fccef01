"""Which designs load, and that the name or the place of a checkpoint has no say in it."""

import json

import pytest
import torch

import mechprobe as mp
from mechprobe.models.loading.from_weights import with_random_weights
from tests.checkpoints import LENS_VERSION, bridge_only, save_checkpoint
from tests.models import supported
from tests.models.supported import DESIGNS, IDS, LINES, assert_matches, exactly


@pytest.mark.parametrize("name", supported.CASES)
def test_a_design_matches_hugging_face_or_is_refused_as_the_docs_say(tmp_path, name):
    found = supported.outcome(tmp_path, name)
    if LENS_VERSION in LINES:
        assert found == supported.documented()[name][LINES.index(LENS_VERSION)]


def test_the_docs_list_no_other_design():
    assert list(supported.documented()) == list(DESIGNS)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("Qwen2", "LLaMA-Factory/saves/qwen"),
        ("Mistral", "gemma-2-distilled"),
        ("Qwen3", "Qwen/Qwen3-8B-Base"),
        ("Gemma 2", "Llama-2-70b"),
    ],
)
def test_a_design_comes_from_its_config_and_not_its_path(tmp_path, monkeypatch, name, place):
    monkeypatch.chdir(tmp_path)
    model = mp.load_model(supported.save(place, name))
    assert_matches(model, place, DESIGNS[name], exactly)


@pytest.mark.parametrize("design", ["mistral", "qwen3"])
@torch.no_grad()
@pytest.mark.slow
def test_the_context_is_the_checkpoints_own(tmp_path, design):
    settings = {"max_position_embeddings": 32768, "head_dim": 8, "sliding_window": None}
    model = mp.load_model(save_checkpoint(tmp_path, design, **settings))
    assert model.cfg.n_ctx == 32768
    ids = IDS.repeat(1, 70)
    expected = supported.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits[:, -5:]
    torch.testing.assert_close(model.logits(model.run(ids)[:, -5:]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", ["Qwen/Qwen3-0.6B", "microsoft/phi-2", "mine"])
@pytest.mark.parametrize("kind", ["qwen3", "its_own"])
def test_a_checkpoints_own_code_never_runs(tmp_path, monkeypatch, place, kind):
    monkeypatch.chdir(tmp_path)
    folder = save_checkpoint(tmp_path / place, "qwen3", head_dim=8)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": classes, "model_type": kind})
    )
    if kind == "qwen3":
        with_random_weights(mp.load_model(place), 0)
    else:
        with pytest.raises(mp.MechprobeError, match="code of its own, which mechprobe never runs"):
            mp.load_model(place)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["BLOOM", pytest.param("Granite", marks=bridge_only)])
def test_a_skip_removes_just_what_a_scaled_or_summed_sublayer_adds(tmp_path, task, name):
    model, examples = mp.load_model(supported.save(tmp_path, name)), task.select([0, 4])
    acts = mp.capture(model, examples, edits=[mp.Skip("attn_out", 1), mp.Skip("mlp_out", 1)])
    stream = acts.values[:, 0]
    torch.testing.assert_close(stream[:, 1], stream[:, 0])
    assert not torch.allclose(stream[:, 2], stream[:, 1])


@pytest.mark.parametrize(
    ("name", "scale"), [("Gemma 2", 1), pytest.param("Granite", 0.25, marks=bridge_only)]
)
def test_the_scale_of_the_logits_is_known(tmp_path, name, scale):
    model, tokens = mp.load_model(supported.save(tmp_path, name)), torch.tensor([4, 7])
    rows = model.weights()["unembed.W_U"].T[tokens]
    assert torch.equal(model.unembedding(tokens)[0], scale * rows)


@pytest.mark.parametrize("name", ["BLOOM", "Gemma 3, with vision", "Mixtral", "GPT-J"])
@torch.no_grad()
@pytest.mark.slow
def test_the_random_control_runs_and_leaves_the_callers_generator_alone(tmp_path, name):
    folder, state = supported.save(tmp_path, name), torch.random.get_rng_state()
    model = mp.load_model(folder)
    first, again = (with_random_weights(model, 1).run(IDS) for _ in range(2))
    assert torch.equal(first, again) and not torch.allclose(first, model.run(IDS))
    assert torch.equal(state, torch.random.get_rng_state())
