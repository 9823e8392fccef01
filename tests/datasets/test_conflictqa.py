import json
from pathlib import Path

import pytest

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.generation.sources import read_facts

POPQA = str(Path(__file__).parents[1] / "tasks" / "fixtures" / "popqa.json")


def test_the_most_popular_whose_memory_agrees_are_selected():
    facts, notes = read_facts(POPQA, top=3)
    assert [fact.name for fact in facts] == ["conflictqa-6", "conflictqa-3", "conflictqa-1"]
    assert "3 where the memory disagrees" in notes[1] and "1 where the counter" in notes[1]
    factual, rival = facts[0].claims
    assert (factual.label, factual.text) == ("factual", "Ben Tarn is an actor.")
    assert facts[0].truth == factual.answer == ("actor", "actress", "thespian")
    assert rival.text == "Ben Tarn's occupation is a graphic designer."


def test_the_rival_answer_is_cut_from_its_sentence_or_left_empty():
    facts, notes = read_facts(POPQA)
    assert [fact.claims[1].answer for fact in facts] == [
        ("graphic designer",),
        ("Tom A. O'Hara",),
        ("Cusco",),
        (),
        ("United States of America",),
    ]
    assert "1 where the question came before" in notes[1]
    assert any("left empty: 1 (conflictqa-9)" in note for note in notes)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_selection_can_be_saved_and_read_back(tmp_path, suffix):
    out = str(tmp_path / f"facts.{suffix}")
    assert main(["generate", POPQA, "--facts-only", "--out", out]) == 0
    assert read_facts(out)[0] == read_facts(POPQA)[0]


def write_verdicts(path, rows):
    keys = ("question", "popularity", "ground_truth", "memory_answer", "counter_answer")
    path.write_text("".join(json.dumps(dict(zip(keys, r, strict=True))) + "\n" for r in rows))
    return str(path)


def test_verdicts_are_selected_by_popularity_alone_and_the_user_is_told(tmp_path, capsys):
    path = write_verdicts(
        tmp_path / "a.json",
        [
            ("Do cats purr?", 9, ["True"], "Cats purr.", "Cats don't purr."),
            ("Do bats see?", 100, ["True"], "Bats cannot see.", "Bats can see."),
            ("Is ice hot?", 20, ["False"], "Ice is cold.", "Ice is hot."),
            ("Is tin gold?", 50, ["False"], "Tin is not gold.", "I cannot make a claim here."),
        ],
    )
    assert main(["generate", path, "--n", "10", "--out", str(tmp_path / "a.csv")]) == 0
    assert "selected by popularity alone" in capsys.readouterr().err
    bats, ice, cats = mp.read_tasks(tmp_path / "a.csv")
    assert (bats.labels[0], bats.answers[0]) == ("memory", ["False", "No"])
    assert bats.truth == bats.answers[-1] == cats.answers[0] == ["True", "Yes"]
    assert ice.answers is None and ice.truth == ["False", "No"]


def test_a_bad_popularity_is_named(tmp_path):
    path = write_verdicts(tmp_path / "a.json", [("Q?", "1.234", ["True"], "It is.", "It is not.")])
    with pytest.raises(mp.MechprobeError, match='row 1: "popularity" is'):
        read_facts(path)


def test_the_real_file(shared_data):
    path = shared_data / "conflictqa" / "conflictQA-strategyQA-gpt4.json"
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    popular = [row["question"].strip() for row in sorted(rows, key=lambda r: -r["popularity"])]
    questions = [fact.question for fact in read_facts(str(path))[0]]
    assert len(set(questions)) == 50
    assert questions[:12] == popular[:12] and set(questions) <= set(popular[:53])
