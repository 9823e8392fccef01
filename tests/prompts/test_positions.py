import dataclasses

import pytest
import torch

import mechprobe as mp
from mechprobe.prompts.answers import encode_answers
from mechprobe.prompts.encode import encode
from tests import oracle

POSITIONS = ["city:first", "city:last", "city", "paint", "last"]
BYTE_LEVEL = pytest.param("byte-level", marks=pytest.mark.slow)  # It downloads GPT-2.


@pytest.fixture(scope="module", params=["sentencepiece", BYTE_LEVEL])
def pair(request):
    if request.param == "sentencepiece":
        return request.getfixturevalue("llama"), request.getfixturevalue("reference")
    return request.getfixturevalue("gpt2"), oracle.load("gpt2")


@pytest.mark.parametrize("batch_size", [None, 5])
def test_spans_match_hugging_faces_hooks(pair, places, batch_size):
    model, reference = pair
    places = places.select(range(0, 24, 1 if model.cfg.n_layers < 4 else 3))
    acts = mp.capture(model, places, positions=POSITIONS, batch_size=batch_size)
    assert acts.tokens == POSITIONS
    for example, prompt in enumerate(places.prompts):
        assert acts.input_ids[example] == model.tokenizer(prompt)["input_ids"]
        whole = oracle.run(reference, acts.input_ids[example])[0]
        city, paint = (
            oracle.tokens_of(model.tokenizer, prompt, places.spans[name][example])
            for name in ("city", "paint")
        )
        chosen = [city[:1], city[-1:], city, paint, [-1]]
        expected = torch.stack([whole[:, :, tokens].mean(2) for tokens in chosen], 2)
        error = (acts.values[example] - expected).abs().amax(3)
        assert (error <= 2e-4 * expected.abs().amax(3)).all()


def test_the_attention_of_a_span_is_the_mean_of_its_tokens(llama, reference, places):
    acts = mp.capture(llama, places, positions=["city", "last"])
    for example, pattern in zip(acts.shown, acts.attention, strict=True):
        ids, prompt = acts.input_ids[example], places.prompts[example]
        whole = torch.cat(reference(torch.tensor([ids]), output_attentions=True).attentions)
        city = oracle.tokens_of(llama.tokenizer, prompt, places.spans["city"][example])
        expected = torch.stack([whole[:, :, city].mean(2), whole[:, :, -1]], 2)
        torch.testing.assert_close(pattern.float(), expected, atol=1e-3, rtol=0)


def test_the_answer_is_read_where_the_evidence_states_it(llama, reference, task):
    longer = mp.tasks.with_newlines(task.select(range(6)), [0, 1, 2])  # Shares it as a prefix.
    acts = mp.capture(llama, longer, positions="answer:last,evidence:first,question:first,last")
    oracle.assert_matches(acts, reference)
    words = [
        [llama.tokenizer.decode(ids[i]).strip() for i in index]
        for ids, index in zip(acts.input_ids, acts.token_index, strict=True)
    ]
    assert words == [[answer, "The", "What", ":"] for (answer,) in longer.answers]


def test_heads_are_what_enters_the_output_projection(llama, reference, places):
    acts, seen = mp.capture(llama, places, "head_out", 1, ["last"]), []
    projection = reference.model.layers[1].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, given: seen.append(given[0][0, -1])):
        for ids in acts.input_ids:
            oracle.run(reference, ids)
    expected = torch.stack(seen).unflatten(1, (4, 8))
    torch.testing.assert_close(acts.values[:, 0, 0, 0], expected, atol=1e-4, rtol=1e-4)
    assert mp.probe(acts).bits.dims == ("site", "layer", "position", "head")


def test_the_default_suits_the_task(llama, task, places):
    many = dataclasses.replace(task, question=[f"{'So, ' * (i % 3)}which?" for i in range(36)])
    default = [mp.capture(llama, each, "mlp_out", 0).tokens for each in (places, many, task)]
    assert default[0] == ["city:last", "paint:last", "last"]
    assert default[1] == ["evidence:last", "answer:last", "last"]
    assert "".join(default[2]).strip().startswith(task.question)


def test_a_token_has_one_number_in_every_map(llama, task):
    whole, last, mixed = (
        mp.capture(llama, task, "mlp_out", 0, positions)
        for positions in ("question", ["last"], ["answer", 2, "last"])
    )
    assert (last.positions, last.tokens) == (whole.positions[-1:], [":"])
    assert (mixed.positions, mixed.tokens) == ([3, 2, 4], ["answer", whole.tokens[2], "last"])
    assert mixed.attributes["last_position"] == 4


def test_all_reads_every_token_of_equally_long_prompts(llama, reference):
    task = mp.ProbeTask(prompts=["The red door", "The blue door"], labels=[0, 1])
    acts = mp.capture(llama, task, positions="all")
    assert acts.tokens == ["<s>", "The", "[red]", " door"]
    assert acts.token_index.tolist() == [[0, 1, 2, 3]] * 2
    oracle.assert_matches(acts, reference)


@pytest.mark.slow
def test_chat_is_the_tokenizers_own_template(smol):
    task = mp.ProbeTask(prompts=["Is Oslo big?"], labels=[1], chat=True, spans={"city": ["oslo"]})
    acts = mp.capture(smol, task, "mlp_out", 0, "city")
    turns = [{"role": "user", "content": "Is Oslo big?"}]
    ids = smol.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert acts.input_ids == [ids]
    assert smol.tokenizer.decode(ids[slice(*acts.token_ranges[0][0])]) == " Oslo"


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ("all", r"examples 0, .*equal length.*such as last"),
        ("town", "can't be 'town'.*Choose from last, all, city, paint"),
        ("city:middle", "can't be 'city:middle'.*:first or :last"),
        ("question", "can't be 'question'"),
        ("rival", r"examples 0-23: the span \"rival\" is not in the prompt"),
        ([], "positions is empty"),
        (500, "no position 500"),
    ],
)
def test_a_position_that_is_not_there_is_refused(llama, places, positions, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.capture(llama, places, positions=positions)


def test_rows_that_lack_a_span_are_named_or_dropped_and_counted(llama, task):
    evidence = ["It has no paint.", "Nor has this.", *task.evidence[2:]]
    task = dataclasses.replace(task, evidence=evidence, source="a.csv", rows=range(2, 38))
    with pytest.raises(mp.MechprobeError, match=r"a.csv, rows 2, 3: .*--drop-unmatched"):
        mp.probe(llama, task, positions="answer")
    result = mp.probe(llama, task, layers=0, positions="answer", drop_unmatched=True)
    assert result.row.values.tolist() == list(range(4, 38))
    assert "dropped 2 of 36" in result.attrs["warnings"]


@pytest.mark.parametrize(
    ("prompt", "answer", "written"),
    [
        ("It is in", " Paris", " Paris"),
        ("It is in ", "Paris", "Paris"),
        ("City:\n", "New York", "New York"),
        ("日本の首都は", "東京", "東京"),
        ("The year", "1066", " 1066"),
        ('It says "', "red", "red"),
        ('It says "a"', "red", " red"),
        ("The answer is (", "A", "A"),
    ],
)
def test_an_answer_follows_after_one_space_where_one_belongs(pair, prompt, answer, written):
    tokenizer = pair[0].tokenizer
    prompts = encode(mp.ProbeTask(prompts=[prompt], answers=[answer]), tokenizer, pair[0].cfg)
    ids = [*prompts.input_ids[0], *encode_answers(prompts, tokenizer, pair[0].cfg).own[0][0]]
    assert tokenizer.decode(ids, skip_special_tokens=True) == prompt + written


def test_a_token_past_the_embedding_is_named(llama_folder):
    model = mp.load_model(llama_folder)
    model.tokenizer.add_tokens(["<new>"])
    with pytest.raises(mp.MechprobeError, match=r"example 0: the token '<new>'.*resize"):
        mp.capture(model, mp.ProbeTask(prompts=["The<new>"], labels=[0]))
