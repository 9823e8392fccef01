import csv
import dataclasses
import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.tasks import audit, with_irrelevant, with_newlines, write_tasks
from mechprobe.tasks.audit import audit_all
from tests.tasks.test_reading import TEXT, read

FIXTURES = Path(__file__).parent / "fixtures"
FRAME = pd.DataFrame(
    {
        "Statement": ["Oslo is in Norway, ", " Lima is in\nChile", 'He said "Oslo" or Oslo'],
        "label": [1, 0, 1],
        "City Name": ["Oslo", "lima", "Oslo"],
        "Size": [0.7, -9.5, 1e-07],
    }
)
SAVERS = {
    "csv": lambda path: FRAME.to_csv(path),
    "tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "txt": lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False),
    "json": lambda path: FRAME.to_json(path),
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "xlsx": lambda path: FRAME.to_excel(path),
}


def spanned(task, name):
    return [task.text_of(i)[start:stop] for i, (start, stop) in enumerate(task.locate(name))]


@pytest.mark.parametrize("suffix", [*SAVERS, None])
def test_prompts_are_read_as_they_are_from_every_format(tmp_path, suffix):
    source = FRAME
    if suffix:
        SAVERS[suffix](source := tmp_path / f"towns.{suffix}")
    (task,) = mp.read_tasks(source, prompt="statement", spans="City Name", group="city name")
    assert task.name.split(".")[0] == ("towns" if suffix else "prompts")
    assert task.prompts == list(FRAME["Statement"])
    assert (task.labels, task.groups) == (["1", "0", "1"], ["Oslo", "lima", "Oslo"])
    assert task.locate("City Name") == [(0, 4), (1, 5), (18, 22)]
    (numeric,) = mp.read_tasks(source, prompt="{City Name}", target="size")
    assert (numeric.labels, numeric.targets) == ([], {"size": [0.7, -9.5, 1e-07]})


@pytest.mark.parametrize(
    ("pattern", "prompt", "place"),
    [
        ("{a} is in is ", "is is in is ", (0, 2)),
        ("{a}, { a }", "is, is", (4, 6)),
        ("{{{a}}} {{b}}", "{is} {b}", (1, 3)),
        ('{"x": {"y": "{a}"}}', '{"x": {"y": "is"}}', (13, 15)),
        ('{"x": 1} {} {a} }', '{"x": 1} {} is }', (12, 14)),
        ("{b}{a}", " {a} is", (5, 7)),
    ],
)
def test_a_field_is_a_span_at_its_own_place(pattern, prompt, place):
    (task,) = mp.read_tasks(pd.DataFrame({"a": ["is"], "b": [" {a} "]}), prompt=pattern)
    assert (task.prompts, task.locate("a")) == ([prompt], [place])
    assert "b" not in task.spans or spanned(task, "b") == ["{a}"]


def test_of_two_spellings_the_one_that_was_named_is_read():
    (task,) = mp.read_tasks(pd.DataFrame({"a": ["x"], "A": ["y"]}), prompt="{A}{a}")
    assert task.prompts == ["yx"]


def test_a_prompt_column_needs_no_option_and_a_task_column_splits_it(tmp_path):
    text = "Task, Prompt, Answer, Rival\nb, One is, 1|one, 2\na, Two is, 2, 1\nb, Six is, 6, 1\n"
    b, a = read(tmp_path, "sums.csv", text, chat=True)
    assert (b.name, b.prompts, b.labels, b.chat) == ("b", ["One is", "Six is"], [], True)
    assert (b.answers, a.rivals) == ([["1", "one"], ["6"]], [["1"]])
    assert read(tmp_path, "a.csv", "word\nword\nbird\n", prompt="word")[0].rows == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has the columns 'Statement', 'label', 'City Name', 'Size'. Name .*--prompt"),
        ({"prompt": "text"}, "no \"text\" column; it has 'Statement', 'label', 'City Name'"),
        ({"prompt": "In {town}"}, "no \"town\" column; it has 'Statement'"),
        ({"prompt": "Statement", "spans": ["town"]}, "no \"town\" column; it has 'Statement'"),
        ({"prompt": "Statement", "spans": ["Size"]}, "rows 2, 3, 4: the span.*--drop-unmatched"),
        ({"prompt": "Statement", "spans": "Size", "drop_unmatched": True}, "none would be left"),
        ({"prompt": "Statement", "target": "City Name"}, "row 2: the target .* is 'Oslo'"),
        ({"prompt": "Statement", "target": "Size", "label": "label"}, "one of the two"),
        ({"prompt": "Statement", "label": ["label"]}, "as text"),
    ],
)
def test_a_wrong_option_gets_its_remedy(options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.read_tasks(FRAME, **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "−2", "+.5", "1E3"], [1.234, -2, 0.5, 1000]),
        (["４７．５", "2"], [47.5, 2]),
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1,234", "2.5", "1,000,000"], [1234, 2.5, 1e6]),
        (["1.234,5", "1 000"], [1234.5, 1000]),
        (["7", "1,234"], "row 3: .* could be 1234.0 or 1.234"),
        (["2,5", "2.5"], "spelt as the others are"),
        (["1", " "], 'row 3: "y" is empty'),
        (["1", "nan"], "row 3: the target"),
        (["1", "1e999"], "row 3: the target"),
    ],
)
def test_the_whole_column_decides_how_numbers_are_spelt(cells, expected):
    frame = pd.DataFrame({"prompt": "p", "y": cells})
    if isinstance(expected, list):
        assert mp.read_tasks(frame, target="y")[0].targets == {"y": expected}
    else:
        with pytest.raises(mp.MechprobeError, match=expected):
            mp.read_tasks(frame, target="y")


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["950", "24.476", "3", "8"], "with a point for decimals, as in 24.476 (row 3)"),
        (["1.5", "2", "4", "7.5"], "sum of all the others (row 5)"),
    ],
)
def test_doubtful_targets_get_a_warning(cells, warning):
    (task,) = mp.read_tasks(pd.DataFrame({"prompt": list("abcd"), "y": cells}), target="y")
    (found,) = audit(task)
    assert warning in found


def test_unmatched_rows_are_dropped_with_a_note(tmp_path):
    text = "text,who,when\nAda ran,Ada,now\nBo ran,Cy,now\nDi ran,di,\nEd ran,Ed,now\n"
    options = {"prompt": "{text} {when}", "spans": ["who"], "drop_unmatched": True}
    (task,) = read(tmp_path, "a.csv", text, **options)
    assert (task.rows, spanned(task, "who")) == ([2, 5], ["Ada", "Ed"])
    first, second = audit(task)
    assert "dropped 1 of 4" in first and "row 4" in first and "row 3" in second


def test_columns_are_mapped_in_a_file_of_questions_and_evidence(tmp_path):
    text = "question,evidence,side,says,not,doc,who\nWho?,Ada ran.,a,Ada,Bo,1,ran\n"
    options = {"label": "side", "answer": "says", "rival": "not", "group": "doc", "spans": "who"}
    (task,) = read(tmp_path, "a.csv", text, **options)
    assert task == mp.ProbeTask(
        "Who?",
        ["Ada ran."],
        ["a"],
        answers=["Ada"],
        rivals=["Bo"],
        groups=[1],
        spans={"who": "ran"},
    )
    assert set(mp.read_tasks("passwords", label="group")[0].labels) >= {"twins-1", "twins-30"}


def test_the_answer_as_a_declared_span_may_be_any_alias(tmp_path):
    text = "question,evidence,label,answer\nQ?,In Lyons.,a,Lyon|Lyons\nQ?,Nowhere.,b,Nice\n"
    (task,) = read(tmp_path, "a.csv", text, spans="answer", drop_unmatched=True)
    assert spanned(task, "answer") == ["Lyons"]


def test_columns_that_the_first_release_ignored_change_no_digest(tmp_path):
    (plain,) = read(tmp_path, "a.csv", "question,evidence,label\nQ?,e,a\n")
    text = "prompt,question,evidence,label,rival,chat,span:x,target:y\np,Q?,e,a,r,true,e,1\n"
    (task,) = read(tmp_path, "b.csv", text)
    write_tasks(task, tmp_path / "c.csv")
    assert plain.digest() == task.digest() == mp.read_tasks(tmp_path / "c.csv")[0].digest()


MANY = """task,question,evidence,label,truth,entities
t,Where is Oslo?,In Peru.,false,Norway,Oslo
t,Where is Lima?,In Peru.,true,Peru,
t,Where  is Oslo?,In Norway.,true,,
t,Where is Lima?,In Norway.,false,,Lima
"""


def test_a_named_task_may_have_many_questions(tmp_path):
    (task,) = read(tmp_path, "a.csv", MANY)
    assert task.question == ["Where is Oslo?", "Where is Lima?"] * 2
    assert [task.truth_of(i) for i in range(4)] == [["Norway"], ["Peru"]] * 2
    assert [task.entities_of(i) for i in range(4)] == [["Oslo"], ["Lima"]] * 2
    assert not any("duplicate" in warning or "entity" in warning for warning in audit(task))


def test_conflictqa_is_one_task_grouped_by_question():
    (task,) = mp.read_tasks(FIXTURES / "popqa.json")
    assert (task.name, task.labels) == ("popqa", ["memory", "counter"] * 10)
    assert task.groups == task.question and len(set(task.groups)) == 9
    assert task.answers[:2] == [["Lima", "City of Kings"], ["Cusco"]]
    assert task.truth_of(3) == ["politician", "pol"]


KINDS = [
    mp.ProbeTask(
        prompts=[" =1 ", "Oslo\r\nis"],
        name="numbers",
        targets={"x": [0.1 + 0.2, -3], "X": [1.234, 1e300]},
        spans={"what": [(1, 3), "oslo"]},
        chat=True,
    ),
    mp.ProbeTask(prompts=["One", "Two"], answers=["1", "2"], rivals=[["2", "a|b"], []]),
    mp.ProbeTask(
        ["Who?", "Why?"],
        [" Ada ", "Rain"],
        ["a", "b"],
        truths=["Bo", "Sun"],
        own_entities=["Who", "Why"],
        rivals=["Cy", "Fog"],
        groups=["g", "h"],
    ),
    mp.ProbeTask("Which?", ["This", "That"]),
]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl"])
def test_every_kind_of_task_reads_back_alone_or_with_others(tmp_path, suffix):
    for tasks in (KINDS, *([task] for task in KINDS)):
        write_tasks(tasks, path := tmp_path / f"a.{suffix}")
        assert [t.digest() for t in mp.read_tasks(path)] == [t.digest() for t in tasks]


def test_format_version_2_stays_readable():
    assert mp.read_tasks(FIXTURES / "tasks-v2.csv") == KINDS


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(texts=st.lists(TEXT, min_size=5, max_size=5))
def test_any_prompt_reads_back_unchanged(tmp_path_factory, suffix, texts):
    a, b, c, d, e = texts
    task = mp.ProbeTask(prompts=[a, b], labels=[c, d], rivals=[e, c], spans={"s": [a, (0, 1)]})
    write_tasks(task, path := tmp_path_factory.getbasetemp() / f"prompts.{suffix}")
    assert mp.read_tasks(path) == [task]


def test_convert_takes_the_reading_flags_and_keeps_other_columns(tmp_path):
    FRAME.assign(id=["=a", "", "c"]).to_csv(source := tmp_path / "a.csv", index=False)
    flags = ["--prompt", r"Q: {City Name}\nA:", "--target", "Size", "--out", f"{tmp_path}/b.csv"]
    assert main(["convert", str(source), *flags]) == 0
    assert mp.read_tasks(tmp_path / "b.csv") == mp.read_tasks(
        source, prompt="Q: {City Name}\nA:", target="Size"
    )
    kept = pd.read_csv(tmp_path / "b.csv", keep_default_na=False)
    assert (list(kept["id"]), list(kept["original_label"])) == (["'=a", "", "c"], [1, 0, 1])


def test_variants_keep_spans_on_their_words():
    (prompts,) = mp.read_tasks(FRAME, prompt="the {City Name} of", target="Size")
    asked = mp.ProbeTask("Is it?", ["the end "], spans={"City Name": ["the"], "verb": ["Is"]})
    for task in (prompts, asked):
        longer, moved = with_irrelevant(task, 2), with_newlines(task.select([0]), [0, 3])
        assert len(longer.text_of(0)) > 100 and longer.text_of(0)[-3:] == task.text_of(0)[-3:]
        assert moved.labels == ["0", "3"] and "\n\n\n" in moved.text_of(1)
        for name in task.spans:
            assert spanned(longer, name) == spanned(task, name)
            assert spanned(moved, name) == spanned(task, name)[:1] * 2
    assert with_irrelevant(asked, 2).locate("City Name") == [(0, 3)]


def test_a_shared_template_makes_no_near_duplicates():
    frame = pd.DataFrame({"word": [f"w{i:03}" for i in range(40)], "label": [0, 1] * 20})
    preamble = " ".join(f"shot{i}" for i in range(60))
    (task,) = mp.read_tasks(frame, prompt=preamble + " {word} is")
    assert audit(task) == []
    spaced = dataclasses.replace(task, prompts=[task.prompts[0] + " ", *task.prompts[1:]])
    assert "sets 1 prompt apart from the others (row 2)" in audit(spaced)[0]


def test_a_warning_that_recurs_is_given_once_with_a_count(tmp_path, capsys):
    text = "question,evidence,label\n" + "".join(f"Q{i}?,e,a\n" for i in range(100))
    (warning,) = audit_all(read(tmp_path, "a.csv", text))
    assert "only one label" in warning and "99 more tasks" in warning and "rows 3-101" in warning
    main(["check", str(tmp_path / "a.csv")])
    assert len(capsys.readouterr().out.splitlines()) < 15


def test_the_fields_own_data_sets_are_read(shared_data):
    path = shared_data / "geometry_of_truth" / "cities.csv"
    (cities,) = mp.read_tasks(path, prompt="statement", spans=["city", "country"], group="city")
    with path.open(encoding="utf-8") as file:
        assert spanned(cities, "country") == [row["country"] for row in csv.DictReader(file)]
    path = shared_data / "world_models" / "world_places.csv"
    (places,) = mp.read_tasks(path, prompt="{name}", target=["latitude", "longitude"])
    assert places.targets["longitude"] == pytest.approx(list(pd.read_csv(path)["longitude"]))
    (grouped,) = audit(places)
    assert "grouped examples that share an exact target" in grouped
    assert "more than once in 3 prompts" in "".join(audit(cities))
    path = shared_data / "comp_mech" / "redefine.json"
    (facts,) = mp.read_tasks(path, answer="target_new", rival="target_true", spans=["subject"])
    assert facts.prompts == [row["prompt"] for row in json.loads(path.read_bytes())]
    path = shared_data / "conflictqa" / "conflictQA-strategyQA-gpt4.json"
    (conflicts,) = mp.read_tasks(path)
    first = json.loads(path.read_bytes().splitlines()[0])
    assert conflicts.evidence[:2] == [first["parametric_memory"].strip(), first["counter_memory"]]
    assert (len(conflicts), len(set(conflicts.groups))) == (2712, 1355)
