import csv
import dataclasses
import itertools
import json
import random
import re
import subprocess
import sys

import pytest
from scipy.stats import mannwhitneyu

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.tasks import audit, write_tasks
from mechprobe.tasks.audit.duplicates import NEAR, PassageIndex
from mechprobe.tasks.matching import is_verdict, mentions, spans


def prose(seed, words=30):
    generator = random.Random(seed)
    return " ".join(f"w{generator.randrange(100, 999)}" for _ in range(words))


LABELS = ["red", "tan"] * 20
SOUND = mp.ProbeTask(
    "What colour is the door?",
    [f"{prose(i)} {label}" for i, label in enumerate(LABELS)],
    LABELS,
    name="door",
    answers=LABELS,
    entities=["door"],
    rows=range(2, 42),
)


def changed(example, passage, **fields):
    evidence = [passage if i == example else old for i, old in enumerate(SOUND.evidence)]
    return dataclasses.replace(SOUND, evidence=evidence, **fields)


def test_a_sound_task_has_no_warnings():
    assert audit(SOUND) == []


@pytest.mark.parametrize(
    ("task", "warning"),
    [
        (changed(4, f"{prose(99)} bored"), "missing from 1 passage (row 6)"),
        (changed(4, SOUND.evidence[0], groups=range(40)), "1 duplicate passage (row 6 repeats 2)"),
        (
            changed(5, SOUND.evidence[0], answers=None, groups=range(40)),
            "under another label (row 7 repeats 2)",
        ),
        (changed(4, f"So {SOUND.evidence[0]}"), "near-duplicate passage, sharing at least 75%"),
        (changed(4, SOUND.evidence[0]), "grouped 1 set of exact repeats (the first is rows 2, 6)"),
        (dataclasses.replace(SOUND, labels=["1", "1.0"] * 20), "lookalike labels: '1.0' (rows 3,"),
        (dataclasses.replace(SOUND, labels=["a", "a\u200b"] * 20), "labels: 'a\\u200b' (rows 3,"),
        (SOUND.select(range(10)), '"red" has 5 (rows 2, 4, 6, 8, 10)'),
        (SOUND.select(range(0, 40, 2)), "only one label"),
        (dataclasses.replace(SOUND, labels=["a"] * 30 + ["b"] * 10), "reach 0.81 bits, not 1.00"),
        (dataclasses.replace(SOUND, labels=["a", "A."] * 20), "only in case, spacing"),
        (dataclasses.replace(SOUND, groups=LABELS), "too few groups"),
        (dataclasses.replace(SOUND, entities=["doo"]), 'entity "doo" (rows 2-41) is not in'),
    ],
)
def test_each_fault_gives_one_warning_with_its_rows(task, warning):
    (found,) = audit(task)
    assert warning in found


def test_grouped_twins_and_verdicts_are_no_fault():
    groups = ["0" if i == 4 else str(i) for i in range(40)]
    assert audit(changed(4, f"So {SOUND.evidence[0]}", groups=groups)) == []
    assert audit(dataclasses.replace(SOUND, answers=["True", "False"] * 20)) == []


def test_telling_lengths_agree_with_scipy():
    evidence = [prose(i, 20 + i % 7 + 4 * (i % 2)) for i in range(40)]
    (warning,) = audit(dataclasses.replace(SOUND, evidence=evidence, answers=None))
    lengths = [len(passage) for passage in evidence]
    share = mannwhitneyu(lengths[1::2], lengths[::2]).statistic / 400
    assert f"longer than the others in {share:.0%} of pairs" in warning


def test_near_duplicates_are_those_that_comparing_all_pairs_finds():
    generator, passages = random.Random(0), []
    for seed in range(150):
        words = prose(seed % 50, 40).split()
        for _ in range(generator.randrange(4)):
            words[generator.randrange(40)] = f"x{generator.random():.6f}".replace(".", "")
        passages.append(words)
    pairs = [set(itertools.pairwise(["", *words, ""])) for words in passages]
    expected = [
        any(len(a & b) >= NEAR * len(a | b) for b in pairs[:i]) for i, a in enumerate(pairs)
    ]
    index = PassageIndex()
    assert [index.add(" ".join(words)) is not None for words in passages] == expected
    assert 20 < sum(expected) < 100


@pytest.mark.parametrize(
    ("text", "alias", "found"),
    [
        ("It is PARIS.", "Paris", True),
        ("A comparison", "Paris", False),
        ("It is (R#7$t).", "R#7$t", True),
        ("R#7$t2", "R#7$t", False),
        ("Tell us", "US", False),
        ("C++ is", "C", False),
        ("about 3.14", "3", False),
        ("It was -3.", "3", False),
        ("−3", "3", False),
        ("It was -3.", "-3", True),
        ("in 1912-1913", "1913", True),
        ("1,912", "912", False),
        ("in 1912, it", "1912", True),
        ("O’Hara  Smith", "O'Hara Smith", True),
        ("首都は東京です", "東京", True),
        ("서울입니다", "서울", True),
        ("수도는 서울이에요.", "서울", True),
        ("서울에서는 비가", "서울", True),
        ("서울이었습니다", "서울", True),
        ("Paris입니다", "Paris", True),
        ("1912년에", "1912", True),
        ("서울대학교입니다", "서울", False),
        ("인도네시아", "인도", False),
        ("동서울", "서울", False),
        ("يسكن بباريس", "باريس", True),
        ("הוא גר בירושלים", "ירושלים", True),
        ("مصري", "مصر", False),
        ("ທີ່ວຽງຈັນແລ້ວ", "ວຽງຈັນ", True),
        ("anything", "", False),
    ],
)
def test_aliases_match_whole_words(text, alias, found):
    assert mentions(text, [alias]) == bool(spans(text, alias)) == found


def test_verdicts():
    assert is_verdict(["True", "yes."]) and not is_verdict(["No", "Norway"]) and not is_verdict([])


def test_check_names_the_seven_real_rows_that_lack_their_password(shared_data, capsys):
    path = shared_data / "passwords.csv"
    with path.open(newline="", encoding="utf-8") as file:
        rows = enumerate(csv.DictReader(file), start=2)
        expected = [number for number, row in rows if row["label"] not in row["evidence"]]
    assert main(["check", str(path), "--json"]) == 0
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert len(expected) == 7
    assert re.search(r"7 passages \(rows (.*?)\)", warning)[1] == ", ".join(map(str, expected))


def test_check_prints_the_promised_json(tmp_path, capsys):
    write_tasks(SOUND, tmp_path / "a.csv")
    assert main(["check", str(tmp_path / "a.csv"), "--json"]) == 0
    summary = {"name": "door", "question": SOUND.question, "examples": 40}
    summary["labels"] = {"red": 20, "tan": 20}
    assert json.loads(capsys.readouterr().out) == {"tasks": [summary], "warnings": []}


def test_check_spells_out_control_characters(tmp_path, capsys):
    write_tasks(dataclasses.replace(SOUND, name="\x1b[2Jdoor"), tmp_path / "a.csv")
    main(["check", str(tmp_path / "a.csv")])
    assert r"\x1b[2Jdoor: 40 examples" in capsys.readouterr().out


def test_check_needs_neither_torch_nor_a_unicode_terminal(tmp_path, monkeypatch):
    write_tasks(dataclasses.replace(SOUND, name="東京"), tmp_path / "a.csv")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    code = "import sys; from mechprobe.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "check", tmp_path / "a.csv"]
    assert b"40 examples" in subprocess.run(command, capture_output=True, check=True).stdout
