"""Hugging Face models that the user has already loaded."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import mechprobe as mp
from tests import oracle
from tests.checkpoints import llama_tokenizer, save_checkpoint

IDS = torch.arange(5, 25)[None]


@pytest.mark.parametrize("design", ["llama", "gpt2", "gpt_neox", "gemma2"])
def test_it_matches_and_is_left_as_it_was(tmp_path, task, design):
    theirs = AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path, design, head_dim=8))
    logits, layout, attention = theirs(IDS).logits, repr(theirs), theirs.config._attn_implementation
    acts = mp.capture(theirs.train(), task.select([0, 4]))
    oracle.assert_matches(acts, oracle.load(tmp_path))
    assert theirs.training and theirs.config._attn_implementation == attention
    assert repr(theirs) == layout and torch.equal(theirs.eval()(IDS).logits, logits)


def test_its_weights_are_shared_and_identify_it(llama_folder):
    theirs = oracle.load(llama_folder)
    model = mp.load_model(theirs)
    assert model.weights()["embed.W_E"].data_ptr() == theirs.model.embed_tokens.weight.data_ptr()
    assert model.revision == mp.load_model(oracle.load(llama_folder)).revision
    theirs.lm_head.weight.data[0, 0] += 1
    assert mp.load_model(theirs).revision != model.revision


def test_its_dtype_is_kept_unless_another_is_asked_for(llama_folder):
    theirs = AutoModelForCausalLM.from_pretrained(llama_folder, dtype=torch.bfloat16)
    assert mp.load_model(theirs).run(IDS).dtype == torch.bfloat16
    assert mp.load_model(theirs, dtype="float32").run(IDS).dtype == torch.float32
    assert theirs.dtype == torch.bfloat16


def test_a_tokenizer_that_cannot_be_found_is_asked_for(reference, task):
    theirs, tokenizer = copy.deepcopy(reference), llama_tokenizer()
    theirs.name_or_path, tokenizer.padding_side = "", "left"
    with pytest.raises(mp.MechprobeError, match="tokenizer=tokenizer"):
        mp.load_model(theirs)
    model = mp.load_model(theirs, tokenizer=tokenizer)
    oracle.assert_matches(mp.capture(model, task.select([0])), reference)
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("left", None)


def test_a_hook_that_changes_nothing_on_the_test_text_is_told_of(llama_folder):
    theirs = oracle.load(llama_folder)
    theirs(IDS, output_hidden_states=True)
    assert not mp.load_model(theirs).warnings
    theirs.model.layers[1].register_forward_hook(lambda module, inputs, output: None)
    assert "the first on model.layers.1" in mp.load_model(theirs).warnings[0]


def scale_slightly(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, x: 1.01 * x)


def replace_forward(model):
    model.model.layers[2].mlp.forward = torch.zeros_like


def change_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.GELU()


def cool_the_logits(model):
    model.register_forward_hook(lambda module, inputs, out: type(out)(logits=out.logits / 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("change", "place"),
    [
        (scale_slightly, "model.layers.1.mlp,"),
        (replace_forward, "model.layers.2.mlp,"),
        (change_activation, "model.layers.0.mlp.act_fn"),
        (cool_the_logits, "the logits"),
    ],
)
def test_a_changed_model_is_not_measured_as_the_stock_one(llama_folder, change, place, dtype):
    theirs = oracle.load(llama_folder).to(dtype)
    mp.load_model(theirs)
    change(theirs)
    with pytest.raises(mp.MechprobeError, match=f"first at {place}.*mp.Hook"):
        mp.load_model(theirs)


def test_a_hook_that_fails_on_the_test_text_is_refused(llama_folder):
    theirs = oracle.load(llama_folder).train()
    theirs.model.norm.register_forward_hook(lambda module, inputs, x: x[:, 999])
    with pytest.raises(mp.MechprobeError, match=r"fails on a short text.*mp\.Hook"):
        mp.load_model(theirs)
    assert theirs.training


def test_what_is_not_transformers_own_causal_model_is_refused(llama_folder):
    changed = oracle.load(llama_folder)
    changed.model.layers[1].mlp = torch.nn.Identity()
    for source in (changed, AutoModel.from_pretrained(llama_folder)):
        with pytest.raises(mp.MechprobeError, match="Load it with AutoModelForCausalLM"):
            mp.load_model(source)
    with pytest.raises(mp.MechprobeError, match="already loaded"):
        mp.load_model(llama_folder, tokenizer=llama_tokenizer())
    with pytest.raises(mp.MechprobeError, match="not a tokenizer"):
        mp.load_model(oracle.load(llama_folder), tokenizer="gpt2")
