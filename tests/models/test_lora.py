"""Adapters that peft wrote, against peft's own unmerged model."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import mechprobe as mp
from mechprobe.models.chat import ChatModel
from mechprobe.models.checks.trial import in_float32
from mechprobe.models.loading import hub
from tests import oracle
from tests.checkpoints import llama_tokenizer, save_checkpoint

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(5, 25)[None]


def adapted(base, config=None, seed=0):
    config = config or peft.LoraConfig(r=2, target_modules="all-linear")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = peft.get_peft_model(oracle.load(base), config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    return model.eval()


@torch.no_grad()
def assert_same_logits(model, reference):
    expected = reference(IDS).logits
    torch.testing.assert_close(model.logits(model.run(IDS)), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def beside(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "both")
    adapted(llama_folder).save_pretrained(folder)
    return folder


def test_an_adapter_beside_its_base_is_applied(beside, llama_folder, llama, task):
    acts = mp.capture(beside, task.select([0, 4]))
    oracle.assert_matches(acts, adapted(llama_folder).get_base_model())
    assert not torch.allclose(acts.values, mp.capture(llama, task.select([0, 4])).values, atol=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"], "use_rslora": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    ],
    ids=str,
)
def test_an_adapter_alone_finds_its_base_and_unties_what_it_must(tmp_path, settings):
    base = save_checkpoint(tmp_path / "base", tie_word_embeddings=True)
    kind = peft.IA3Config if "feedforward_modules" in settings else peft.LoraConfig
    (reference := adapted(base, kind(**settings))).save_pretrained(tmp_path / "adapter")
    assert_same_logits(mp.load_model(tmp_path / "adapter"), reference)


def test_the_revision_follows_the_adapter_and_its_base(tmp_path):
    base, adapter, revisions = save_checkpoint(tmp_path / "base"), tmp_path / "adapter", set()
    for seed in (0, 1):
        adapted(base, seed=seed).save_pretrained(adapter)
        revisions.add(mp.load_model(adapter).revision)
    save_checkpoint(base, seed=1)
    assert len({*revisions, mp.load_model(adapter).revision, mp.load_model(base).revision}) == 4


def test_an_adapters_own_tokenizer_is_used(llama_folder, tmp_path):
    adapted(llama_folder).save_pretrained(tmp_path)
    assert mp.load_model(tmp_path).tokenizer.chat_template
    llama_tokenizer(chat=False).save_pretrained(tmp_path)
    assert not mp.load_model(tmp_path).tokenizer.chat_template


def test_a_revision_pins_both_commits_on_the_hub(llama_folder, tmp_path, monkeypatch):
    from mechprobe.models.loading.pretrained import open_pretrained

    def download(name, filename, revision):
        if (filename == "config.json") == (name == "someone/lora"):
            raise hub.errors.LocalEntryNotFoundError(filename)
        file = tmp_path / (revision or f"newest-{name[-4:]}") / filename
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"base_model_name_or_path": "someone/base"}))
        return file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.Location, "read", lambda location, loader: location.pinned)
    assert open_pretrained("someone/lora").revision == "newest-lora+base:newest-base"
    pinned = open_pretrained("someone/lora", "aa+base:bb")
    assert (pinned.revision, pinned.config) == ("aa+base:bb", {"revision": "bb"})


@pytest.mark.parametrize("how", ["peft", "transformers"])
def test_a_loaded_model_brings_its_adapter_and_keeps_it(llama_folder, beside, how):
    theirs = (
        adapted(llama_folder) if how == "peft" else AutoModelForCausalLM.from_pretrained(beside)
    )
    before = {name: weight.clone() for name, weight in theirs.state_dict().items()}
    assert_same_logits(mp.load_model(theirs), adapted(llama_folder))
    torch.testing.assert_close(theirs.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("loaded", [False, True], ids=["folder", "loaded"])
@pytest.mark.parametrize(("size", "dtype"), [(1e-4, torch.float32), (0.1, torch.bfloat16)])
@torch.no_grad()
def test_half_precision_keeps_an_adapters_effect(tmp_path, caplog, loaded, size, dtype):
    """A light one would be rounded away, so its model runs in float32."""
    base = save_checkpoint(tmp_path / "base", dtype=torch.bfloat16)
    theirs = adapted(base)
    for name, weight in theirs.named_parameters():
        weight *= size / 0.05 if "lora_B" in name else 1
    theirs.save_pretrained(source := tmp_path / "adapter")
    if loaded:
        half = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        source = peft.PeftModel.from_pretrained(half, source)
    model = mp.load_model(source, dtype=None if loaded else "bfloat16")
    assert model.cfg.dtype == dtype
    assert ("runs in float32" in caplog.text) == (dtype == torch.float32)
    with in_float32(model) as wide:
        error = wide.logits(wide.run(IDS)) - theirs(IDS).logits
    assert error.norm() < 0.05 * (theirs(IDS).logits - oracle.load(base)(IDS).logits).norm()


def test_a_local_writer_has_the_adapter_too(beside, llama_folder, tmp_path):
    adapted(llama_folder).merge_and_unload().save_pretrained(tmp_path / "merged")
    llama_tokenizer().save_pretrained(tmp_path / "merged")
    ours, merged, base = (
        ChatModel(str(folder), "cpu").reply(["red"], [0], 0, 8)
        for folder in (beside, tmp_path / "merged", llama_folder)
    )
    assert ours == merged != base


def test_without_peft_the_extra_is_named(beside, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(mp.MechprobeError, match="`peft` extra"):
        mp.load_model(beside)


@pytest.mark.parametrize(
    ("file", "message"),
    [("adapter_model", "weights of the adapter .* are missing"), ("model", "lacks 1 of its")],
)
def test_no_missing_weight_is_passed_over(beside, file, message):
    file = beside / f"{file}.safetensors"
    weights = {name: w.clone() for name, w in load_file(file).items() if "1.mlp.up" not in name}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_model(beside)


def test_an_adapter_that_cannot_be_applied_is_refused(llama_folder, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted(llama_folder, prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(mp.MechprobeError, match="can't be merged"):
        mp.load_model(tmp_path / "prompt")
    adapted(base := save_checkpoint(tmp_path / "base")).save_pretrained(tmp_path / "lora")
    save_checkpoint(base, hidden_size=16)
    with pytest.raises(mp.MechprobeError, match="doesn't fit its base"):
        mp.load_model(tmp_path / "lora")
    shutil.rmtree(base)
    with pytest.raises(mp.MechprobeError, match=r"base model .* isn't here"):
        mp.load_model(tmp_path / "lora")
