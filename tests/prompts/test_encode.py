import dataclasses
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import mechprobe as mp
from mechprobe.engine.batches import Batching, for_each_batch
from mechprobe.models import DEFAULT_MODEL
from mechprobe.prompts.answers import encode_answers
from mechprobe.prompts.encode import encode
from tests.checkpoints import llama_tokenizer

CFG = SimpleNamespace(d_vocab=10**5, n_ctx=1024, default_prepend_bos=True, model_name="tiny")
CHAT, BASE = llama_tokenizer(chat=True), llama_tokenizer(chat=False)


def body(task, example=0):
    return (
        "Answer the question using only the evidence below.\n\n"
        f"Evidence: {task.evidence[example]}\n\nQuestion: {task.question}"
    )


def with_role(prompts, role):
    return "".join(t for t, r in zip(prompts.question, prompts.roles, strict=True) if r == role)


def test_a_base_prompt_is_the_tokenizers_own_encoding(task):
    assert encode(task, BASE, CFG).input_ids[0] == BASE(f"{body(task)}\nAnswer:")["input_ids"]


def test_the_cue_opens_the_assistants_turn(task):
    ids = encode(task, CHAT, CFG).input_ids[0]
    assert ids == CHAT(f"[INST] {body(task)} [/INST] Answer:")["input_ids"]
    assert CHAT.convert_ids_to_tokens(ids[:2]) == ["<s>", "▁["]


@pytest.mark.slow
def test_smollm2s_prompt_is_its_chat_template_with_no_added_bos(task):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    turn = [{"role": "user", "content": body(task)}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    prompts = encode(task, tokenizer, CFG)
    assert prompts.input_ids[0] == tokenizer(f"{text}Answer:")["input_ids"]
    assert with_role(prompts, "template") == "<|im_end|>\n<|im_start|>assistant\n"


def test_roles_come_from_entities(task):
    prompts = encode(task, CHAT, CFG)
    assert with_role(prompts, "entity") == " colour door"
    assert with_role(prompts, "other") == " What is the of the?"
    assert with_role(prompts, "template") == " [/INST]"
    assert with_role(prompts, "cue") == " Answer:"


def test_an_entity_is_a_whole_word_where_it_can_be():
    task = mp.ProbeTask("Is Mozart's art old?", ["Yes."], ["a"], entities=["Art"])
    assert with_role(encode(task, BASE, CFG), "entity") == " art"


AWKWARD = st.sampled_from(["<s>", "</s>", "{question}", "{x}", "😀", "\n", " ", "Question:", "é"])
TEXTS = st.lists(AWKWARD | st.text("ab ?", max_size=4), max_size=6).map(lambda p: "x" + "".join(p))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(question=TEXTS, passages=st.lists(TEXTS, min_size=2, max_size=2), chat=st.booleans())
def test_any_text_gets_one_bos_and_the_same_question_tokens(question, passages, chat):
    tokenizer = CHAT if chat else BASE
    passages[0] += question
    prompts = encode(mp.ProbeTask(question, passages, ["a", "b"]), tokenizer, CFG)
    first, second = prompts.input_ids
    assert first[-len(prompts.question) :] == second[-len(prompts.question) :]
    assert tokenizer.decode(first[-len(prompts.question) :]).startswith(question)
    for ids, passage in zip(prompts.input_ids, passages, strict=True):
        assert (ids[0], ids.count(1), ids.count(2)) == (1, 1, 0)
        assert passage in tokenizer.decode(ids)


def test_a_users_template_may_have_braces_and_its_own_cue(task):
    prompts = encode(task, BASE, CFG, 'Use {"json"}. {evidence}\nQ: {question}\nA:')
    expected = f'Use {{"json"}}. {task.evidence[0]}\nQ: {task.question}\nA:'
    assert prompts.input_ids[0] == BASE(expected)["input_ids"]
    assert with_role(prompts, "cue") == "A:"


@pytest.mark.parametrize("template", ["{question} {evidence}", "{evidence}", "{evidence}" * 2])
def test_a_template_must_put_evidence_before_the_question(task, template):
    with pytest.raises(mp.MechprobeError, match="must hold"):
        encode(task, BASE, CFG, template)


def test_a_question_that_merges_with_the_evidence_is_refused():
    task = mp.ProbeTask("or?", ["a do", "a b"], ["a", "b"])
    with pytest.raises(mp.MechprobeError, match="changes how the question is tokenised"):
        encode(task, BASE, CFG, "{evidence}{question}")


def test_a_long_prompt_is_an_error_that_names_its_row(task):
    long = dataclasses.replace(
        task.select([0, 1]), evidence=["short", "red " * 2000], source="a.csv", rows=[2, 9]
    )
    with pytest.raises(mp.MechprobeError, match=r"a\.csv, row 9: .* context is 1024"):
        encode(long, BASE, CFG)


def test_an_answer_is_encoded_as_it_follows_the_cue(task):
    prompts = encode(task, BASE, CFG)
    whole = BASE(f"{body(task)}\nAnswer: red door")["input_ids"]
    assert [
        *prompts.input_ids[0],
        *encode_answers(prompts, BASE, CFG, given=["red door", None]).own[0][0],
    ] == whole


def test_running_out_of_gpu_memory_halves_the_batch(task):
    prompts, done = encode(task, BASE, CFG), []

    def work(examples, room=5):
        if len(examples) > room:
            raise torch.OutOfMemoryError
        done.append(examples)

    batching = Batching(torch.device("cpu"), size=32)
    for_each_batch(prompts, range(36), batching, "", work)
    assert [len(batch) for batch in done] == [4] * 9
    assert sorted(example for batch in done for example in batch) == list(range(36))
    with pytest.raises(mp.MechprobeError, match="too little memory"):
        for_each_batch(prompts, range(36), batching, "", lambda examples: work(examples, room=0))
