import json
import shutil

import httpx
import pytest
import torch
from huggingface_hub import errors
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.models.checks import trial
from mechprobe.models.devices import pick_dtype
from mechprobe.models.loading import hub
from mechprobe.models.loading.from_weights import with_random_weights
from tests import oracle
from tests.checkpoints import LENS_CLASS, attention_only, bridge_only, hooked_only, save_checkpoint

YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"num_key_value_heads": 4, "chat": False},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.1},
        {"attention_bias": True, "tie_word_embeddings": True},
        {"head_dim": 16},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
        {"rope_parameters": YARN_ROPE},
        pytest.param({"mlp_bias": True}, marks=bridge_only),
        {"design": "gpt2"},
        {"design": "gpt2", "scale_attn_by_inverse_layer_idx": True},
        {"design": "gpt_neox", "use_parallel_residual": False},
    ],
    ids=str,
)
def test_checkpoints_of_each_design_match_hugging_face(tmp_path, task, settings):
    folder = save_checkpoint(tmp_path, **settings)
    oracle.assert_matches(mp.capture(folder, task.select([0, 4])), oracle.load(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4),
        ("openai-community/gpt2", 1e-4),
        ("EleutherAI/pythia-70m", 5e-3),  # Its attention scores are large enough to lose digits.
    ],
)
def test_real_models_match_hugging_face(task, name, tolerance):
    model = mp.load_model(name, device="cpu")
    assert type(model.hooked).__name__ == LENS_CLASS
    assert model.cfg.dtype == torch.float32
    acts = mp.capture(model, task.select([0, 4, 2]))
    oracle.assert_matches(acts, oracle.load(name), tolerance=tolerance)


def test_the_hooked_model_is_usable_by_itself(llama, reference):
    tokens = llama.hooked.to_tokens("the door")
    assert tokens[0].tolist() == llama.tokenizer("the door")["input_ids"]
    expected = oracle.run(reference, tokens[0].tolist())[1]
    torch.testing.assert_close(llama.hooked("the door")[0], expected, atol=1e-4, rtol=1e-4)


def test_dtype_is_chosen_by_size_not_by_the_checkpoint(tmp_path, task):
    folder = save_checkpoint(tmp_path, dtype=torch.bfloat16)
    full = mp.capture(folder, task)
    half = mp.capture(mp.load_model(folder, dtype="bfloat16"), task)
    assert (full.values.dtype, half.values.dtype) == (torch.float32, torch.bfloat16)
    assert (half.values - full.values).norm() < 0.05 * full.values.norm()
    assert pick_dtype(None, torch.device("cpu"), 7 * 10**9) == torch.bfloat16


@pytest.mark.parametrize("design", ["llama", "gpt2", "gpt_neox"])
def test_weights_are_held_once(tmp_path, design):
    stored = load_file(save_checkpoint(tmp_path, design) / "model.safetensors")
    held = (weight.untyped_storage() for weight in mp.load_model(tmp_path).hooked.parameters())
    size = sum({storage.data_ptr(): storage.nbytes() for storage in held}.values())
    # TransformerLens adds some biases, as zeros.
    assert size < 1.05 * sum(weight.nbytes for weight in stored.values())


@pytest.mark.parametrize(("dtype", "backends"), [("float32", []), ("bfloat16", ["pread"])])
def test_only_weights_that_are_converted_are_read_not_mapped(
    llama_folder, monkeypatch, dtype, backends
):
    used = []

    def watched(*arguments, **options):
        used.append(options["backend"])
        return safe_open(*arguments, **options)

    monkeypatch.setattr("mechprobe.models.patches.safe_open", watched)
    mp.load_model(llama_folder, dtype=dtype)
    assert used == backends


def test_a_users_own_model_is_used_as_it_is_and_known_by_its_weights():
    hooked = attention_only()
    model = mp.load_model(hooked)
    assert model.hooked is hooked
    assert mp.load_model(model) is model
    hooked.W_E.data[0, 0] += 1
    assert mp.load_model(hooked).revision != model.revision


def test_a_folders_revision_follows_its_weights(tmp_path, llama):
    assert mp.load_model(save_checkpoint(tmp_path / "same")).revision == llama.revision
    assert mp.load_model(save_checkpoint(tmp_path / "other", seed=1)).revision != llama.revision


def test_random_weights_are_seeded_and_leave_the_model_alone(llama):
    before = llama.hooked.W_E.clone()
    first, again, other = (with_random_weights(llama, seed) for seed in (0, 0, 1))
    assert torch.equal(first.hooked.W_Q, again.hooked.W_Q)
    assert not torch.equal(first.hooked.W_Q, other.hooked.W_Q)
    assert first.hooked.W_E.std().item() == pytest.approx(0.02, rel=0.05)
    assert (first.weights()["ln_final.w"] == 1).all()
    assert torch.equal(llama.hooked.W_E, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "abacus"}, "Choose cpu, cuda"),
        ({"dtype": "int8"}, "Choose from float32"),
        ({"gpus": 99}, "gpus can't be 99"),
        ({"revision": "main"}, "no revisions"),
        ({"revision": ["a", "b"]}, "Give one branch"),
    ],
)
def test_bad_options_are_named(llama_folder, options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_model(llama_folder, **options)


def test_what_is_no_model_is_refused(tmp_path):
    for source, message in [
        (tmp_path, "no config.json"),
        (tmp_path / "missing", "not a folder"),
        (torch.nn.Linear(1, 1), "not a model that mechprobe can hook"),
    ]:
        with pytest.raises(mp.MechprobeError, match=message):
            mp.load_model(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"quantization_config": {"quant_method": "gptq", "bits": 4}},
            "quantised. Load the unquantised",
        ),
        pytest.param({"mlp_bias": True}, "gate bias.*pip install", marks=hooked_only),
    ],
)
def test_designs_that_would_give_wrong_sites_are_refused(tmp_path, llama_folder, change, message):
    config = shutil.copytree(llama_folder, tmp_path / "odd") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_model(config.parent)


@pytest.mark.parametrize("design", ["bert", "mamba"])
def test_other_kinds_of_model_are_refused(tmp_path, design):
    with pytest.raises(mp.MechprobeError, match="can't give the sites"):
        mp.load_model(save_checkpoint(tmp_path, design))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", "{", "JSON files is damaged"),
        ("config.json", "{}", "names no model_type"),
        ("config.json", '{"model_type": "of_next_year"}', "Upgrade"),
        ("config.json", {"intermediate_size": 7}, "shapes"),
        ("config.json", {"hidden_size": "wide"}, "transformers can't read it"),
        ("model.safetensors", "version https://git-lfs", "weights is damaged or incomplete"),
        ("model.safetensors", None, "weights is missing"),
        ("tokenizer.json", "{", "damaged"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_damaged_folder_gets_its_cause_in_plain_words(
    tmp_path_factory, llama_folder, file, content, cause
):
    path = shutil.copytree(llama_folder, tmp_path_factory.mktemp("copy") / "model") / file
    if isinstance(content, dict):
        content = json.dumps(json.loads(path.read_text()) | content)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(mp.MechprobeError, match=cause) as refusal:
        mp.load_model(path.parent)
    assert "Error" not in str(refusal.value)


def test_missing_weights_are_never_left_random(tmp_path, llama_folder):
    file = shutil.copytree(llama_folder, tmp_path / "part") / "model.safetensors"
    weights = {name: w.clone() for name, w in load_file(file).items() if "1.mlp.up" not in name}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(mp.MechprobeError, match="lacks 1 of its weights"):
        mp.load_model(file.parent)


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "is gated.*HF_TOKEN"), ("RepositoryNotFoundError", "Check the name")],
)
def test_the_hubs_refusals_come_with_a_remedy(monkeypatch, error, message):
    def refuse(*arguments, **options):
        response = httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise getattr(errors, error)("403 Client Error", response=response)

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_model("meta-llama/Llama-2-7b-hf")


@pytest.mark.parametrize("error", ["RevisionNotFoundError", "LocalEntryNotFoundError"])
def test_a_missing_revision_is_blamed_and_not_the_name(monkeypatch, llama_folder, error):
    """The hub raises the first, and a mirror or an offline cache the second."""
    response = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/"))
    details = {"response": response} if error == "RevisionNotFoundError" else {}

    def download(name, file, revision):
        if name != "owner/real":
            raise errors.LocalEntryNotFoundError("not here")
        if revision is not None:
            raise getattr(errors, error)("not here", **details)
        return llama_folder / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(mp.MechprobeError, match="exists, but its revision 'step9' can't be found"):
        mp.load_model("owner/real", revision="step9")
    with pytest.raises(mp.MechprobeError, match="Check the name"):
        mp.load_model("owner/misspelt", revision="step9")


def test_doctor_passes_a_sound_model(llama_folder, capsys):
    assert main(["doctor", "--model", str(llama_folder), "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" ok") == 4
    assert f"torch {torch.__version__}" in printed
    assert "device: cpu" in printed


def test_doctor_fails_a_model_that_differs(llama_folder, capsys, monkeypatch):
    measure = trial.disagreement

    def with_a_wrong_norm(model, expected):
        model.weights()["blocks.2.ln2.w"].data *= 2
        return measure(model, expected)

    monkeypatch.setattr(trial, "disagreement", with_a_wrong_norm)
    assert main(["doctor", "--model", str(llama_folder)]) == 1
    verdicts = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()}
    assert (verdicts["attn_out"], verdicts["mlp_out"]) == ("ok", "DIFFERS")
