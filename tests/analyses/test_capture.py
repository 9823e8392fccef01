import dataclasses

import pytest
import torch
from safetensors.torch import save_file

import mechprobe as mp
from mechprobe.storage.formats import Format
from mechprobe.storage.tensors import save_tensors
from tests import oracle


@pytest.fixture(scope="module")
def acts(llama, task):
    return mp.capture(llama, task)


def test_every_example_matches_hugging_face_in_the_tasks_order(acts, llama, task, reference):
    assert acts.values.shape == (36, 3, 3, len(acts.tokens), 32)
    oracle.assert_matches(acts, reference)
    for ids, index, passage in zip(acts.input_ids, acts.token_index, task.evidence, strict=True):
        assert passage in llama.tokenizer.decode(ids)
        assert llama.tokenizer.decode([ids[i] for i in index]) == f"{task.question} [/INST] Answer:"


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 36}, {"memory_gb": 0}])
def test_batches_and_spilling_change_nothing(acts, llama, task, options):
    torch.testing.assert_close(mp.capture(llama, task, **options).values, acts.values)


def test_sites_and_layers_keep_the_order_asked_for(acts, llama, task):
    some = mp.capture(llama, task, ["attn_out", "resid_post"], [2, 0], "last")
    torch.testing.assert_close(some.values, acts.values[:, [2, 0]][:, :, [2, 0], -1:])
    assert torch.equal(some.token_index, acts.token_index[:, -1:])
    assert (some.tokens, some.positions) == ([":"], acts.positions[-1:])


def test_nothing_runs_past_the_last_layer_needed(llama, task):
    ran = []
    parts = {"needed": llama.hooked.blocks[1], "later": llama.hooked.blocks[2]}
    parts["head"] = llama.hooked.unembed
    handles = [p.register_forward_hook(lambda *_, n=n: ran.append(n)) for n, p in parts.items()]
    mp.capture(llama, task, layers=[0, 1])
    mp.capture(llama, task.select([0]), layers=1)
    for handle in handles:
        handle.remove()
    assert set(ran) == {"needed"}


def test_attention_matches_hugging_face_for_an_example_of_each_label(acts, reference):
    assert [acts.labels[example] for example in acts.shown] == ["red", "green", "blue"]
    for example, pattern in zip(acts.shown, acts.attention, strict=True):
        output = reference(torch.tensor([acts.input_ids[example]]), output_attentions=True)
        expected = torch.cat(output.attentions)[:, :, acts.token_index[example]]
        torch.testing.assert_close(pattern.float(), expected, atol=1e-3, rtol=0)


def test_a_non_finite_activation_names_the_example(llama, task):
    length = len(mp.capture(llama, task.select([4])).input_ids[0])
    overflow = mp.Hook("blocks.1.hook_mlp_out", lambda x, hook: x / (x.shape[1] != length))
    with pytest.raises(mp.MechprobeError, match=r"example 2: blocks\.1\.hook_mlp_out is not fin"):
        mp.capture(llama, task.select([0, 1, 4]), edits=[overflow])


def test_a_hook_that_never_fires_is_an_error(llama, task, monkeypatch):
    point = llama.hooked.hook_dict["blocks.1.hook_mlp_out"]
    monkeypatch.setattr(point, "_call_impl", point.forward)
    with pytest.raises(mp.MechprobeError, match=r"blocks\.1\.hook_mlp_out never fired"):
        mp.capture(llama, task)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [3]}, "no layer 3"),
        ({"layers": [-1]}, "no layer -1"),
        ({"layers": "2-1"}, "rising ranges"),
        ({"sites": ["resid"]}, "Choose from resid_post"),
        ({"sites": []}, "sites is empty"),
        ({"positions": "first"}, "Choose from last, question"),
        ({"batch_size": 0}, "batch_size"),
        ({"edits": [print]}, "not an edit"),
    ],
)
def test_bad_options_are_named(llama, task, options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.capture(llama, task, **options)


def test_saved_activations_open_whole(acts, tmp_path):
    acts.save(tmp_path / "acts.safetensors")
    opened = mp.load_activations(tmp_path / "acts.safetensors")
    for field in dataclasses.fields(acts):
        found, expected = getattr(opened, field.name), getattr(acts, field.name)
        if field.name in ("values", "attention"):
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
        else:
            assert found == expected
    assert mp.probe(opened).identical(mp.probe(acts))


def test_version_1_still_opens(stored):
    opened = mp.load_activations(stored / "activations-v1.safetensors")
    assert opened.values.shape == (12, 1, 1, 1, 32)
    assert (opened.sites, opened.layers, opened.tokens) == (["resid_post"], [1], [":"])
    assert opened.attention[0].float().sum(-1).flatten().tolist() == pytest.approx(
        [1] * 4, abs=0.01
    )
    assert mp.probe(opened).attrs["task"] == "door"


def test_other_files_are_refused_by_name(stored, tmp_path):
    whole = (stored / "activations-v1.safetensors").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-8])
    save_file({"x": torch.zeros(1)}, tmp_path / "foreign")
    save_tensors(tmp_path / "newer", Format("activations", (None,) * 98), {"x": torch.zeros(1)}, {})
    faults = {"cut": "damaged", "foreign": "holds no", "newer": "Upgrade", "absent": "not a file"}
    for name, message in faults.items():
        with pytest.raises(mp.MechprobeError, match=f"{name} .*{message}"):
            mp.load_activations(tmp_path / name)


def test_attention_that_overflows_float16_is_an_error(llama_folder, task):
    model = mp.load_model(llama_folder, dtype="float16")
    assert len(mp.accuracy(model, task, max_new_tokens=2).replies) == 36  # Padding is no overflow.
    for name, weight in model.weights().items():
        if name.startswith("blocks.1.") and name.endswith(("W_Q", "W_K")):
            weight.data *= 300
    with pytest.raises(mp.MechprobeError, match=r"blocks\.1\.attn.*float16 overflowed"):
        mp.capture(model, task)


@pytest.mark.parametrize("edited", [False, True])
def test_examples_of_one_prompt_share_its_pass(llama, reference, monkeypatch, edited):
    """Under an edit at each example's own word, no pass may serve another example."""
    sentences = [f"The note says that in question {n} a laptop was painted blue" for n in (1, 234)]
    rows = [(text, word) for text in sentences for word in ("laptop", "was painted", "blue")]
    prompts, words = zip(*rows, strict=True)
    task = mp.ProbeTask(prompts=prompts, labels=words, spans={"word": words})
    edits = [mp.Skip("mlp_out", 0, positions="word")] * edited
    passes, run = [], type(llama).run

    def counting(self, inputs, *args, **options):
        passes.extend([] if inputs.is_floating_point() else inputs)
        return run(self, inputs, *args, **options)

    monkeypatch.setattr(type(llama), "run", counting)
    acts = mp.capture(llama, task, positions="word", edits=edits)
    assert len(passes) == (6 if edited else 2)
    for example, (ids, text) in enumerate(zip(acts.input_ids, prompts, strict=True)):
        tokens = oracle.tokens_of(llama.tokenizer, text, words[example])
        skip = {("mlp_out", 0): lambda x, t=tokens: x.index_fill(0, torch.tensor(t), 0)}
        expected = oracle.run(reference, ids, skip if edited else None)[0][:, :, tokens].mean(2)
        torch.testing.assert_close(acts.values[example, :, :, 0], expected, atol=2e-4, rtol=1e-4)
        if example in acts.shown and not edited:
            found = acts.attention[acts.shown.index(example)][:, :, 0].float()
            patterns = torch.cat(reference(torch.tensor([ids]), output_attentions=True).attentions)
            torch.testing.assert_close(found, patterns[:, :, tokens].mean(2), atol=1e-3, rtol=0)


def test_an_excerpt_tells_a_sentences_words_apart_and_attention_has_some_context(llama):
    long = "The note on the laptop says that the door is red"
    words = ["red", "note", "door"]
    task = mp.ProbeTask(prompts=["red", long, long], labels=["a"] * 3, spans={"word": words})
    acts = mp.capture(llama, task, layers=0, positions="word:last")
    assert acts.excerpts == ["[red] red", f"[note] {long}", f"[door] {long}"]
    assert acts.shown == [2]


def test_a_conversations_excerpt_is_its_last_request(llama):
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Yes?"), ("user", "Help")]
    task = mp.ProbeTask(messages=[[{"role": role, "content": text} for role, text in turns]])
    assert mp.capture(llama, task, layers=0).excerpts == ["Help"]
