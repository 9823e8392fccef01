"""Files in the shapes that published data sets have."""

import json

import numpy as np
import pandas as pd
import pytest

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.tasks import audit, write_tasks
from mechprobe.tasks.twins import effective_groups
from tests.tasks.test_files import INPUTS, answers_of
from tests.tasks.test_prompts import spanned
from tests.tasks.test_reading import read

IDS = {"prompt": "clean", "answer_ids": "correct_idx", "rival_ids": "incorrect_idx"}


def test_a_row_is_one_example_with_its_corrupted_prompt():
    table = pd.read_csv(path := INPUTS / "clean_corrupted.csv")
    (task,) = mp.read_tasks(path, prompt="clean", corrupted="corrupted", answer="clean_answer")
    both = task.with_corrupted_examples()
    assert (len(task), task.corrupted) == (len(table), list(table.corrupted))
    assert both.prompts == [*table.clean, *table.corrupted]
    assert both.answers == [[answer] for answer in table.clean_answer] * 2
    assert both.column("corrupted_answer") == list(table.corrupted_answer) * 2


def test_a_corrupted_prompts_span_is_the_words_in_its_place():
    task = mp.ProbeTask(
        prompts=["Oslo is in", "Then Ada gave Bo"],
        corrupted=["New York is in", "Then Bo gave Ada"],
        spans={"who": ["Oslo", "Ada"]},
    )
    assert spanned(task.with_corrupted_examples(), "who") == ["Oslo", "Ada", "New York", "Bo"]


def test_answers_may_be_token_ids():
    table = pd.read_csv(path := INPUTS / "token_id_answers.csv")
    (task,) = mp.read_tasks(path, **IDS)
    assert (task.answer_ids, task.rival_ids) == (list(table.correct_idx), list(table.incorrect_idx))
    (task,) = mp.read_tasks(pd.DataFrame({"prompt": ["a"], "ids": ["[4, 5]"]}), answer_ids="ids")
    assert (task.answers, task.answer_ids_of(0)) == (None, [4, 5])
    with pytest.raises(mp.MechprobeError, match=r"row 2: .* no token id"):
        mp.read_tasks(path, prompt="clean", answer_ids="clean")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_pairs_ids_and_settings_read_back(tmp_path, suffix):
    task = mp.ProbeTask(
        prompts=["a", "b"],
        corrupted=[" c", "d"],
        answer_ids=[0, [1, 2]],
        rival_ids=[3, 4],
        bos=True,
        space=False,
    )
    write_tasks(task, path := tmp_path / f"a.{suffix}")
    assert mp.read_tasks(path) == [task]


def test_format_version_3_stays_readable():
    pair = {"corrupted": ["b"], "answer_ids": [1], "rival_ids": [2], "bos": True, "space": False}
    chat = mp.ProbeTask(messages=[CHAT], system="Hi.", chat_options={"tools": []}, name="chat")
    tasks = [mp.ProbeTask(prompts=["a"], **pair), chat.with_replies(["=So."], [[7, 8]])]
    assert mp.read_tasks(INPUTS.parent / "tasks-v3.csv") == tasks


def test_in_an_older_file_our_newer_columns_are_the_users(tmp_path):
    text = "prompt,corrupted,bos,format_version\na,b,true,2\n"
    (task,) = read(tmp_path, "a.csv", text)
    assert (task.corrupted, task.bos, task.column("bos")) == ([], False, ["true"])
    assert read(tmp_path, "a.csv", text, corrupted="corrupted")[0].corrupted == ["b"]


def test_a_task_named_prompts_is_no_header(tmp_path):
    with pytest.raises(mp.MechprobeError, match="has the columns 'task'"):
        read(tmp_path, "a.csv", "task,reply,format_version\nprompts,a,3\nprompts,b,3\n")


def test_a_row_with_no_id_gets_a_warning():
    (warning,) = audit(mp.ProbeTask(prompts=["a", "b"], answer_ids=[0, []]))
    assert "no answer is given for 1 prompt (example 1)" in warning


def test_a_metric_can_reach_any_column(tmp_path):
    (task,) = read(tmp_path, "a.csv", "prompt,label,year\na,07,1707\nb,52,\n")
    assert (task.column("label"), task.column("year")) == (["07", "52"], ["1707", None])
    with pytest.raises(mp.MechprobeError, match="'label', 'year'"):
        task.column("day")


def test_token_ids_are_not_scored_as_numerals():
    with pytest.raises(mp.MechprobeError, match=r'row 2: "correct_idx" .*--answer-ids'):
        mp.read_tasks(INPUTS / "token_id_answers.csv", prompt="clean", answer="correct_idx")


def test_dotted_names_reach_into_nested_json_and_a_span_fills_the_braces(tmp_path):
    records = json.loads((INPUTS / "nested_facts.json").read_bytes())
    facts = [record["requested_rewrite"] for record in records]
    pd.DataFrame(records).to_csv(tmp_path / "a.csv")
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    for path in (INPUTS / "nested_facts.json", tmp_path / "a.csv", tmp_path / "a.parquet"):
        (task,) = mp.read_tasks(
            path,
            prompt="requested_rewrite.prompt",
            spans=["requested_rewrite.subject"],
            answer="requested_rewrite.target_true.str",
            label="paraphrase_prompts.0",
        )
        assert task.prompts == [fact["prompt"].format(fact["subject"]) for fact in facts]
        assert spanned(task, "subject") == [fact["subject"] for fact in facts]
        assert task.answers == [[fact["target_true"]["str"]] for fact in facts]
        assert task.labels[0] == "France is run from"
        for options in ({}, {"prompt": "requested_rewrite.promt"}):
            with pytest.raises(mp.MechprobeError, match=r"'requested_rewrite\.target_true\.str'"):
                mp.read_tasks(path, **options)


@pytest.mark.parametrize(
    ("prompt", "spans", "expected"),
    [
        ("template", "city", ["Oslo is in", "Near Lima, Lima is in"]),
        ("Q: {template}", "city", ["Q: Oslo is in", "Q: Near Lima, Lima is in"]),
        ("In {}", "city", ["In Oslo", "In Lima"]),
        ("code", "city", ["Oslo = {}", "Lima = {}"]),
        ("{code}", None, ["Oslo = {}", "Lima = {}"]),
        ("template", None, r"row 2: the prompt '\{\} is in' has a bare \{\}.*--spans"),
        ("twice", "city", r'row 2: "twice" has 2 bare'),
    ],
)
def test_a_bare_pair_of_braces_is_filled_unless_it_is_text(prompt, spans, expected):
    frame = pd.DataFrame(
        {
            "template": ["{} is in", "Near {}, Lima is in"],
            "code": ["Oslo = {}", "Lima = {}"],
            "twice": "{}: {}",
            "city": ["Oslo", "Lima"],
        }
    ).iloc[[0, 1, 0]]
    if isinstance(expected, str):
        with pytest.raises(mp.MechprobeError, match=expected):
            mp.read_tasks(frame, prompt=prompt, spans=spans)
        return
    (task,) = mp.read_tasks(frame, prompt=prompt, spans=spans)
    assert task.prompts[:2] == expected
    assert not spans or task.locate("city")[1].start == expected[1].index("Lima")


def test_a_list_of_columns_gives_an_example_for_each():
    frame = pd.DataFrame({"good": ["He is", "We go"], "bad": ["He are", "We goes"], "label": 1})
    (task,) = mp.read_tasks(frame, prompt=["good", "bad"])
    assert task.prompts == ["He is", "He are", "We go", "We goes"]
    assert (task.labels, task.groups) == (["good", "bad"] * 2, ["row 2"] * 2 + ["row 3"] * 2)
    columns = ["answer_matching_behavior", "answer_not_matching_behavior"]
    (task,) = mp.read_tasks(INPUTS / "ab_choices.json", prompt="question", reply=columns, chat=True)
    assert (task.labels[:4], task.replies[:4]) == (columns * 2, ["(A)", "(B)", "(B)", "(A)"])
    assert not any("duplicate" in warning for warning in audit(task))


def test_semicolons_list_aliases_where_most_answers_have_them():
    options = {"prompt": "Question", "answer": "Correct Answers"}
    (task,) = mp.read_tasks(path := INPUTS / "semicolon_answers.csv", **options)
    assert task.answers[0] == ["Paris", "It is Paris", "Paris is the capital"]
    assert len(mp.read_tasks(path, **options, separator="|")[0].answers[0]) == 1
    few = pd.DataFrame({"prompt": list("abc"), "answer": ["x; y", "x", "y"]})
    assert "--separator ';'" in audit(mp.read_tasks(few)[0])[0]
    assert mp.read_tasks(few, separator=";")[0].answers[0] == ["x", "y"]


SQUAD = {"text": ["Denver", "the Broncos", "Denver"], "answer_start": [1, 9, 1]}


@pytest.mark.parametrize(
    "cell",
    [
        SQUAD,
        json.dumps(SQUAD),
        arrays := {key: np.array(items, object) for key, items in SQUAD.items()},
        str(arrays),
        [{"text": text, "answer_start": 1} for text in SQUAD["text"]],
        {"value": "Denver", "aliases": ["the Broncos"]},
    ],
)
def test_an_answers_object_gives_its_aliases(cell):
    assert answers_of(cell) == ["Denver", "the Broncos"]


def test_a_span_is_never_a_part_of_a_word():
    task = mp.ProbeTask(prompts=["Oman is not Romania", "Ada's"], spans={"s": ["oman", "'s"]})
    assert task.locate("s") == [(0, 4), (3, 5)]
    with pytest.raises(mp.MechprobeError, match="whole words"):
        mp.ProbeTask(prompts=["In Romania"], spans={"country": ["Oman"]})


def test_spans_of_one_text_take_its_places_in_their_order(tmp_path):
    frame = pd.DataFrame({"prompt": ["The city of Luxembourg is in Luxembourg", "In Luxembourg"]})
    frame = frame.assign(city="Luxembourg", country="Luxembourg")
    (task,) = mp.read_tasks(frame, spans=["city", "country"])
    write_tasks(task, tmp_path / "a.csv")
    for each in (task, *mp.read_tasks(tmp_path / "a.csv")):
        assert each.locate("city") == [(12, 22), (3, 13)]
        assert each.locate("country") == [(29, 39), (3, 13)]
    assert (
        "more than once in 1 prompt (row 2)" in audit(task)[0] and "offsets:city" in audit(task)[0]
    )


@pytest.mark.parametrize("cell", [[0, 3], "[0, 3]", "(0, 3)", "0-3"])
@pytest.mark.parametrize("options", [{}, {"spans": "word"}, {"prompt": "So: {text}"}])
def test_offsets_choose_a_spans_place_in_any_file(cell, options):
    frame = pd.DataFrame({"text": ["can I can"] * 2, "offsets:word": [cell, None], "word": "can"})
    (task,) = mp.read_tasks(frame, **{"prompt": "text"} | options)
    shift = len(task.prompts[0]) - 9
    assert task.locate("word") == [(shift, shift + 3), (shift + 6, shift + 9)]


def test_offsets_that_miss_their_text_are_refused():
    frame = pd.DataFrame({"prompt": ["the cat sat"], "offsets:word": ["[4, 6]"], "word": "cat"})
    with pytest.raises(mp.MechprobeError, match=r"row 2: .* marks 'ca'"):
        mp.read_tasks(frame)


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.mark.parametrize(
    ("column", "cell", "options"),
    [
        ("messages", CHAT, {}),
        ("messages", str(np.array(CHAT)), {}),
        ("inputs", json.dumps(CHAT), {"messages": "inputs"}),
        ("inputs", json.dumps(CHAT), {"prompt": "inputs", "chat": True}),
        ("prompt", CHAT, {}),
        (
            "conversations",
            [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Why?"}],
            {},
        ),
        (
            "messages",
            [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "Why?"}]}],
            {},
        ),
    ],
)
def test_a_conversation_is_read_in_any_spelling(tmp_path, column, cell, options):
    (task,) = read(tmp_path, "a.jsonl", json.dumps({column: cell, "label": 1}), **options)
    assert (task.messages, task.labels) == ([CHAT], ["1"])
    assert (spanned(task, "system"), spanned(task, "user")) == (["Be brief."], ["Why?"])


def test_a_tool_call_keeps_its_numbers_through_every_file(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": {"days": 3}}}]}
    chat = [*CHAT, call | {"content": None}, {"role": "tool", "content": "Rain."}]
    options = {"system": "Hi.", "chat_options": '{"tools": []}'}
    (task,) = read(tmp_path, "a.jsonl", json.dumps({"messages": chat}), **options)
    assert task.messages[0][2] == call | {"content": ""}
    for name in ("b.csv", "b.json"):
        write_tasks(both := [task, mp.ProbeTask(prompts=["a"])], tmp_path / name)
        assert mp.read_tasks(tmp_path / name) == both


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("Why?", "row 3: 'Why.' is no conversation.*--prompt"),
        ('[{"role": "user", "content": "\\ud83d"}]', "row 3, message 1: .* half of a Unicode"),
        ([], "row 3: .* is no conversation"),
        ([{"role": "usr", "content": "a"}], "row 3, message 1: its role is 'usr'"),
        ([CHAT[0], {"role": "user", "text": "a"}], 'row 3, message 2: it has no "content"'),
        ([{"role": "user", "content": [{"type": "image"}]}], "row 3, message 1: .* not all text"),
    ],
)
def test_a_bad_conversation_is_named_by_its_row(cell, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.read_tasks(pd.DataFrame({"messages": [CHAT, cell]}))


def test_a_system_prompt_is_text_or_a_column():
    frame = pd.DataFrame({"prompt": ["a", "b"], "persona": ["Be Ada.", "Be Bo."]})
    assert spanned(mp.read_tasks(frame, system="Be.")[0], "system") == ["Be."] * 2
    assert spanned(mp.read_tasks(frame, system="persona")[0], "system") == list(frame.persona)


def test_replies_survive_labelling_in_a_spreadsheet(tmp_path):
    replies, ids = ["=1+1", " a\nb ", "007", "TRUE"], [[5], [6, 7], [8], [9]]
    task = mp.ProbeTask(prompts=["Why?", "Why?", "How?", "How?"], chat=True)
    write_tasks(task.with_replies(replies, ids), tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv", dtype=str).assign(right=[1, 0, 0, 1])
    table.to_excel(tmp_path / "b.xlsx", index=False)
    table.to_csv(tmp_path / "b.csv", sep=";", encoding="utf-8-sig", index=False)
    for name in ("b.xlsx", "b.csv"):
        (labelled,) = mp.read_tasks(tmp_path / name, label="right")
        assert labelled == task.with_replies(replies, ids, labels=[1, 0, 0, 1])
        assert effective_groups(labelled) == (["like-0", "like-0", "like-2", "like-2"], [])


def conllu(*words):
    return "".join("\t".join([*word.split(), *"_______"]) + "\n" for word in words) + "\n"


TREEBANK = "# text = I don't can I\n" + conllu(
    "1 I _", "2-3 don't _", "2 do _", "3 n't _", "4 can _", "4.1 go _", "5 I _"
)
TREEBANK += conllu("1-2 du _", "1 de _", "2 le _", "3 _ _")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_treebank_gives_an_example_for_each_word(tmp_path, end):
    (task,) = read(tmp_path, "a.txt", TREEBANK.replace("\n", end), label="id")
    assert task.prompts == ["I don't can I"] * 5 + ["du _"] * 3
    assert spanned(task, "word") == ["I", "do", "n't", "can", "I", "du", "du", "_"]
    assert (task.locate("word")[4], task.rows) == ((12, 13), [2, 4, 5, 6, 8, 11, 12, 13])
    assert task.groups == ["sentence 1"] * 5 + ["sentence 2"] * 3
    for other in ("t", "t scan"):
        with pytest.raises(mp.MechprobeError, match=r"line 1: .*CoNLL-U.*'can'"):
            read(tmp_path, "a.conllu", TREEBANK.replace("t can", other))


def test_examples_that_share_a_prompt_share_a_group_and_are_no_duplicates():
    spans = {"word": [(0, 1), (2, 3), (0, 1), (2, 3), (2, 3)]}
    task = mp.ProbeTask(prompts=["a b"] * 2 + ["c d"] * 3, labels=list("xyxyx"), spans=spans)
    assert effective_groups(task) == (["like-0"] * 2 + ["like-2"] * 3, [])
    (warning,) = (warning for warning in audit(task) if "duplicate" in warning)
    assert "1 duplicate prompt under another label (example 4 repeats 3)" in warning


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Столица Франции находится в городе"),
        ("gbk", "法国的首都是哪一个城市"),
        ("cp950", "法國的首都是哪一個城市"),
        ("cp932", "フランスの首都はどこですか"),
        ("cp949", "프랑스의 수도는 어디입니까"),
    ],
)
def test_excels_code_pages_are_refused_with_a_guess_that_reads_them(tmp_path, encoding, text):
    with pytest.raises(mp.MechprobeError, match="--encoding") as refusal:
        read(tmp_path, "a.csv", f"prompt,label\r\n{text},a\r\n".encode(encoding))
    guess = str(refusal.value).split("--encoding ")[1].split()[0]
    flags = ["--encoding", guess, "--out", str(tmp_path / "b.csv")]
    assert main(["convert", str(tmp_path / "a.csv"), *flags]) == 0
    assert mp.read_tasks(tmp_path / "b.csv")[0].prompts == [text]
