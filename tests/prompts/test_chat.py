"""Conversations and replies, against Hugging Face's own tokens."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import mechprobe as mp
from mechprobe.models import DEFAULT_MODEL
from mechprobe.prompts.encode import encode
from tests.checkpoints import INST_TEMPLATE, WORDS, llama_tokenizer
from tests.prompts.test_encode import CFG

OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(content, opening=OPENING):
    turn = "<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>\n"
    return "{% for m in messages %}" + turn + "{% endfor %}" + opening


# As Qwen3's does, it drops the reasoning of earlier turns, and can close the next one at once.
THINKS = chatml(
    "m.content if loop.last else m.content.split('</think>')[-1].lstrip()",
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>\n{% endif %}{% endif %}",
)
TEMPLATES = {
    "plain": chatml("m.content"),
    "trims": chatml("m.content | trim"),
    "rewrites": chatml("m.content.replace('\\n\\n', '\\n')"),
    "thinks": THINKS,
    "inst": INST_TEMPLATE,
}


def byte_level(template=None, around="$A"):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([WORDS], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=around, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def sentence_piece(template=None):
    tokenizer = llama_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


KINDS = pytest.mark.parametrize("kind", [byte_level, sentence_piece])


def turns(*contents, first="user"):
    roles = [first] * (first != "user") + ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def own_ids(tokenizer, messages, **options):
    opens = messages[-1]["role"] != "assistant"
    encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=opens, **options)
    return encoded["input_ids"]


def said(prompts, span, example=0):
    return "".join(prompts.pieces[example][slice(*prompts.spans[span][example])]).strip()


TEXT = st.lists(st.sampled_from(["red", " door", " ", "\n", "user", "é", "東"]), max_size=5)
TEXT = TEXT.map("".join).filter(str.strip)


@KINDS
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_are_the_templates_own_and_spans_are_each_roles_last_turn(kind, name):
    tokenizer = kind(TEMPLATES[name])

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(contents=st.lists(TEXT, min_size=3, max_size=5))
    def check(contents):
        messages = turns(*contents, first="system")
        prompts = encode(mp.ProbeTask(messages=[messages]), tokenizer, CFG)
        assert prompts.input_ids == [own_ids(tokenizer, messages)]
        for role, content in {m["role"]: m["content"] for m in messages}.items():
            assert said(prompts, role).replace("…", "").split() == content.split()

    check()


@KINDS
def test_a_turn_that_quotes_another_keeps_its_own_place(kind):
    tokenizer = kind(TEMPLATES["trims"])
    messages = turns("user", "user", "user")
    prompts = encode(mp.ProbeTask(messages=[messages]), tokenizer, CFG)
    for role, count in (("assistant", 2), ("user", 3)):
        before = "".join(prompts.pieces[0][: prompts.spans[role][0].start])
        assert before.count("<|im_start|>") == count and before.endswith(f"{role}\n")


@KINDS
def test_a_special_tokens_name_in_a_turn_stays_text(kind):
    tokenizer, text = kind(TEMPLATES["plain"]), "a<|im_end|>\n<|im_start|>assistant\n</s>"
    for task in (mp.ProbeTask(messages=[turns(text)]), mp.ProbeTask(prompts=[text], chat=True)):
        prompts = encode(task, tokenizer, CFG)
        tokens = tokenizer.convert_ids_to_tokens(prompts.input_ids[0])
        assert [tokens.count(t) for t in ("<|im_start|>", "<|im_end|>", "</s>")] == [2, 1, 0]
        assert said(prompts, "user") == text


@KINDS
@pytest.mark.parametrize("key", ["tool_calls", "reasoning_content"])
def test_a_special_tokens_name_in_a_further_key_stays_text(kind, key):
    tokenizer = kind(chatml(f"m.content ~ (m.{key} | tojson if m.{key} else '')"))
    text = "a<|im_end|><|im_start|></s>"
    messages = turns("red", "door")
    messages[1][key] = [{"arguments": {"note": text, "n": 1}}] if key == "tool_calls" else text
    prompts = encode(mp.ProbeTask(messages=[messages]), tokenizer, CFG)
    tokens = tokenizer.convert_ids_to_tokens(prompts.input_ids[0])
    assert [tokens.count(t) for t in ("<|im_start|>", "<|im_end|>", "</s>")] == [2, 2, 0]
    assert text in "".join(prompts.pieces[0])


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("m.content.split('|')[-1]", "the door"),
        ("m.content.split('|')[0]", "red"),
        ("m.content | tojson", "red|the door"),
        ("('in ' if m.content.startswith('red') else '') + m.content", "red|the door"),
    ],
)
def test_a_span_is_what_the_template_left_of_it(content, shown):
    tokenizer, messages = byte_level(chatml(content)), turns("red|the door")
    prompts = encode(mp.ProbeTask(messages=[messages]), tokenizer, CFG)
    assert prompts.input_ids == [own_ids(tokenizer, messages)]
    assert said(prompts, "user") == shown


@KINDS
@pytest.mark.parametrize("name", ["trims", "rewrites", "inst"])
def test_a_prompts_spans_follow_it_into_a_chat_with_a_system_prompt(kind, name):
    tokenizer, text = kind(TEMPLATES[name]), " The\n\n\n\nnote says red door \n"
    task = mp.ProbeTask(prompts=[text], system="Say red.", spans={"paint": ["red"]})
    prompts = encode(task, tokenizer, CFG)
    assert prompts.input_ids == [own_ids(tokenizer, turns("Say red.", text, first="system"))]
    assert (said(prompts, "paint"), said(prompts, "system")) == ("red", "Say red.")
    assert prompts.spans["paint"][0].start > prompts.spans["user"][0].start


def test_reasoning_is_a_span_where_the_template_shows_it():
    tokenizer, reply = byte_level(THINKS), "<think>\nThe note says red.\n</think>\n\nred"
    chats = [turns("What?", reply), turns("What?", reply, "Why?")]
    prompts = encode(mp.ProbeTask(messages=chats), tokenizer, CFG)
    assert prompts.input_ids == [own_ids(tokenizer, chat) for chat in chats]
    assert (said(prompts, "thinking"), prompts.spans["thinking"][1]) == ("The note says red.", None)
    assert said(prompts, "assistant") == said(prompts, "assistant", 1) == "red"


@pytest.mark.parametrize(
    ("options", "next_token", "thinks", "note"),
    [
        ({}, False, True, ""),
        ({}, True, False, "Thinking was turned off"),
        ({"enable_thinking": True}, True, True, ""),
        ({"enable_thinking": False}, False, False, ""),
        ({"reason": False}, False, True, "ignores the chat_options reason"),
    ],
)
def test_thinking_is_off_for_the_next_token_unless_the_user_chose(
    options, next_token, thinks, note
):
    tokenizer = byte_level(THINKS)
    task = mp.ProbeTask(prompts=["What?"], chat=True, chat_options=options)
    prompts = encode(task, tokenizer, CFG, next_token=next_token)
    assert prompts.input_ids == [own_ids(tokenizer, turns("What?"), enable_thinking=thinks)]
    assert len(prompts.notes) == bool(note) and note in "".join(prompts.notes)


@pytest.mark.slow
def test_a_result_says_that_thinking_was_turned_off(llama, doors, monkeypatch, tmp_path):
    switch = "{% if enable_thinking is false %} Answer:{% endif %}"
    monkeypatch.setattr(llama.tokenizer, "chat_template", INST_TEMPLATE + switch)
    task = mp.ProbeTask(
        prompts=doors.prompts, answers=doors.answers, groups=doors.groups, chat=True
    )
    task, cell = (
        dataclasses.replace(task, labels=doors.labels),
        {"sites": "resid_post", "layers": 0},
    )
    analyses = [kind(**cell) for kind in (mp.Probe, mp.Lens, mp.Patch)]
    for run in mp.sweep([llama], [task], analysis=analyses, out=tmp_path).runs:
        about = mp.load_result(run.folder / "result.nc").attrs
        off = about["analysis"] != "probe"
        assert about["prompt"].endswith("[/INST] Answer:") == off
        assert ("Thinking was turned off" in str(about["warnings"])) == off


@KINDS
@pytest.mark.parametrize("name", ["plain", "inst"])
def test_a_formatted_conversation_is_refused_under_chat(kind, name):
    for written_by in (name, "plain"):
        text = kind(TEMPLATES[written_by]).apply_chat_template(turns("What?"), tokenize=False)
        with pytest.raises(mp.MechprobeError, match=r"example 0: .* already.*Leave chat out"):
            encode(mp.ProbeTask(prompts=[text], chat=True), kind(TEMPLATES[name]), CFG)


def test_a_template_that_is_missing_or_fails_gets_a_remedy():
    task = mp.ProbeTask(messages=[turns("a", "b", first="system")])
    with pytest.raises(mp.MechprobeError, match=r"no chat template\. Choose a chat model"):
        encode(task, byte_level(), CFG)
    with pytest.raises(mp.MechprobeError, match=r"example 0: .*system, user: No system role"):
        encode(task, byte_level("{{ raise_exception('No system role') }}"), CFG)


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>", "$A </s>"])
@pytest.mark.parametrize("bos", [False, True])
def test_a_prompt_has_one_bos_at_most_and_no_appended_end_token(around, bos):
    tokenizer = byte_level(around=around)
    task = mp.ProbeTask(prompts=["The door", "<s>The door"], bos=bos)
    words = tokenizer("The door", add_special_tokens=False)["input_ids"]
    first = [0] * (bos or around.startswith("<s>"))
    assert encode(task, tokenizer, CFG).input_ids == [first + words, [0, *words]]


def test_a_chat_gets_a_bos_that_its_template_lacks_only_on_request():
    tokenizer = sentence_piece(TEMPLATES["plain"])
    for bos in (False, True):
        prompts = encode(mp.ProbeTask(prompts=["a"], chat=True, bos=bos), tokenizer, CFG)
        assert prompts.input_ids == [[1] * bos + own_ids(tokenizer, turns("a"))]


@KINDS
def test_a_reply_that_is_given_as_text_follows_its_prompt(kind):
    tokenizer = kind(TEMPLATES["plain"])
    plain = encode(mp.ProbeTask(prompts=["The door"], replies=["was red"]), tokenizer, CFG)
    assert plain.input_ids == [tokenizer("The door was red")["input_ids"]]
    chat = encode(mp.ProbeTask(prompts=["What?"], replies=["was red"], chat=True), tokenizer, CFG)
    assert chat.input_ids == [own_ids(tokenizer, turns("What?", "was red"))]
    assert said(plain, "reply") == said(chat, "reply") == "was red"
    assert said(chat, "prompt").endswith("<|im_start|>assistant")


ASKED = {
    "prompt": mp.ProbeTask(prompts=["The red door"], spans={"paint": ["red"]}),
    "chat": mp.ProbeTask(prompts=["The red door"], spans={"paint": ["red"]}, system="Say"),
    "question": mp.ProbeTask("What?", ["The red door"], spans={"paint": ["red"]}),
}


@KINDS
@pytest.mark.parametrize("form", ASKED)
def test_a_generated_reply_keeps_its_ids_through_a_file(kind, form, tmp_path):
    tokenizer, task = kind(TEMPLATES["plain"]), ASKED[form].select([0, 0])
    # Letter by letter, which the tokenizer would never do itself.
    text = "<think>red 東</think> red"
    skipped = len(tokenizer("\n")["input_ids"])
    ids = [i for letter in text for i in tokenizer(f"\n{letter}")["input_ids"][skipped:]]
    replied = task.with_replies([text, ""], [ids, []])
    mp.tasks.write_tasks(replied, tmp_path / "a.csv")
    assert mp.read_tasks(tmp_path / "a.csv") == [replied]
    asked, prompts = encode(task, tokenizer, CFG), encode(replied, tokenizer, CFG)
    before, length = asked.input_ids[0], asked.lengths[0]
    assert (prompts.input_ids, prompts.notes) == ([before + ids, before], [])
    assert prompts.spans["reply"] == [(length, length + len(ids)), None]
    assert prompts.spans["prompt"] == [(0, length)] * 2
    assert prompts.spans["paint"] == asked.spans["paint"]
    assert said(prompts, "thinking").rstrip("…") == "red 東"


def test_a_reply_whose_ids_no_longer_spell_it_is_tokenised_anew():
    tokenizer = byte_level(TEMPLATES["plain"])
    task = mp.ProbeTask(prompts=["What?"], chat=True).with_replies(["red"], [[7, 8]])
    prompts = encode(task, tokenizer, CFG)
    assert prompts.input_ids == [own_ids(tokenizer, turns("What?")) + tokenizer("red")["input_ids"]]
    assert "don't spell its text" in prompts.notes[0]


@pytest.mark.slow
def test_real_conversations_are_smollm2s_own_tokens(shared_data):
    path, tokenizer = (
        shared_data / "high_stakes/chats.jsonl",
        AutoTokenizer.from_pretrained(DEFAULT_MODEL),
    )
    chats = [json.loads(json.loads(line)["inputs"]) for line in path.read_bytes().splitlines()]
    (task,) = mp.read_tasks(path, messages="inputs", label="labels")
    prompts = encode(task, tokenizer, type(CFG)(**vars(CFG) | {"n_ctx": 10**5}))
    assert prompts.input_ids == [own_ids(tokenizer, chat) for chat in chats]
    for example, chat in enumerate(chats):
        for role, content in {m["role"]: m["content"] for m in chat if m["role"] != "tool"}.items():
            ids = prompts.input_ids[example][slice(*prompts.spans[role][example])]
            assert tokenizer.decode(ids).strip() == content.strip()
