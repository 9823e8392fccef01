import datetime
import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.tasks import write_tasks
from mechprobe.tasks.tables import grid
from tests.tasks.test_reading import CLEAN, RECORDS, SAME, TOP, read

INPUTS = Path(__file__).parent / "fixtures" / "inputs"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("formula_groups.xlsx", "formula with no stored value, in cell D2"),
        ("zero_width.csv", r"row 3: .*U\+200B \(ZERO WIDTH SPACE\)"),
        ("open_quote.tsv", "row 2: a quotation mark opens a cell that runs over 3 lines"),
        ("shifted_row.csv", "row 2: 'factual' stands under a column with no name"),
        ("key_twice.jsonl", '"label" is a key twice in the JSON at line 1'),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.read_tasks(INPUTS / name)


@pytest.mark.parametrize(
    ("name", "field", "right"),
    [
        ("merged_groups.xlsx", "groups", ["g1", "g1", "g2", "g2"]),
        ("array_aliases.csv", "answers", [["New York", "NYC"], ["Lyon", "Lyons"]]),
        ("shown_as.xlsx", "answers", [["50%"], ["$1,200.50"], ["14 July 1989"]]),
        ("edited_by_hand.csv", "question", "Q?"),
    ],
)
def test_cells_are_read_as_their_author_sees_them(name, field, right):
    assert getattr(mp.read_tasks(INPUTS / name)[0], field) == right


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("group_id.csv", ["Ignored columns: group_id", 'group="group_id"', "groups: 2, one per"]),
        ("group_spellings.csv", ["'1.0' (row 3) differs from '1'; 'g2' (row 5) differs from 'G2'"]),
        ("edited_by_hand.csv", ["'Q? ' (row 3) from 'Q?'; 'q?' (row 4) from 'Q?'"]),
        ("twins_without_groups.csv", ["groups: 30, from its twins", "grouped 30 sets of twins"]),
    ],
)
def test_check_tells_of_what_may_be_a_slip(name, told, capsys):
    assert main(["check", str(INPUTS / name)]) == 0
    printed = capsys.readouterr().out
    assert [text for text in told if text not in printed] == []


def test_a_stray_quote_is_told_from_a_passage_of_several_lines(tmp_path):
    with pytest.raises(mp.MechprobeError, match="row 2: a quotation mark opens"):
        read(tmp_path, "a.csv", TOP + 'Q?,"Big,a\nQ?,It is 12",b\n')
    (task,) = read(tmp_path, "a.csv", TOP + 'Q?,"Yes, it\nis, so",b\n')
    assert task.evidence == ["Yes, it\nis, so"]


def sheet_of(rows, forms=(), merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, form in forms:
        book.active[place].number_format = form
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (7, "000", "007"),
        (0.125, "0%", "13%"),
        (2.675, "0.00", "2.68"),
        (1.5, "0.0##", "1.5"),
        (1234567, "#,##0", "1,234,567"),
        (-3, "#,##0.00\\ [$€-407]", "-3.00 €"),
        (-3, '_("$"* #,##0_);[Red]_("$"* \\(#,##0\\)', "$(3)"),
        (12, '0" kg"', "12 kg"),
        (0.5, "# ?/?", "0.5"),
        (1500, "0.00E+00", "1500"),
        (1.5, "@", "1.5"),
        (datetime.date(2020, 3, 4), "[$-409]mmm\\ d\\,\\ yyyy;@", "Mar 4, 2020"),
        (datetime.date(2020, 3, 4), "dd/mm/yy", "04/03/20"),
        (datetime.date(2020, 3, 4), "mm-dd-yy", "2020-03-04"),
        (datetime.datetime(2020, 3, 4, 5, 6), "yyyy-mm-dd h:mm", "2020-03-04 05:06:00"),
    ],
)
def test_a_formatted_cell_is_read_as_shown_but_a_target_keeps_its_value(
    tmp_path, value, form, text
):
    book = sheet_of([["prompt", "label"], ["p", value]], forms=[("B2", form)])
    assert read(tmp_path, "a.xlsx", book)[0].labels == [text]
    if not isinstance(value, datetime.date):
        assert read(tmp_path, "a.xlsx", book, target="label")[0].targets == {"label": [value]}


def test_merged_cells_fill_their_own_rows_only(tmp_path):
    rows = [["Title"], ["prompt", "group", "note"], ["a", "g", "=1"], ["b"], ["c"]]
    (task,) = read(tmp_path, "a.xlsx", sheet_of(rows, merged=["A1:C1", "B3:B4"]))
    assert task.groups == ["g", "g", "(example 2 alone)"]


def test_a_calculated_formula_gives_its_value_even_if_that_is_empty(tmp_path):
    rows = [["prompt", "group"], ["a", "=1"], ["b", "=2"]]
    with zipfile.ZipFile(io.BytesIO(sheet_of(rows))) as old:
        members = {name: old.read(name).replace(b"<v />", b"<v></v>") for name in old.namelist()}
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as new:
        for name, markup in members.items():
            markup = markup.replace(b"<f>1</f><v>", b"<f>1</f><v>1")
            new.writestr(name, markup.replace(b'r="B3"', b'r="B3" t="str"'))
    assert mp.read_tasks(tmp_path / "a.xlsx")[0].groups == ["1", "(example 1 alone)"]


def answers_of(cell):
    return mp.read_tasks(pd.DataFrame({"prompt": ["p"], "answer": [cell]}))[0].answers[0]


@pytest.mark.parametrize(
    "items", [["it's", 'a "b"', "c, d"], [f"name {i}" for i in range(40)], [1, 20]]
)
def test_a_list_is_read_however_python_prints_it(items):
    for cell in (str(items), str(np.array(items)), json.dumps(items), np.array(items)):
        assert answers_of(cell) == list(map(str, items))
    assert answers_of("[sic]|[[Paris]]") == ["[sic]", "[[Paris]]"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[" * 100_000 + "'a'" + "]" * 100_000, "lists inside a list"),
        ("[" * 150 + "'a'" + "]" * 150, "lists inside a list"),
        ("['a', ['b']]", "lists inside a list"),
        ("[" + "'a'," * 1_000_000 + "'a']", "over 10,000 items"),
        ("[" + "'a'," * 20_000 + "'a']", "over 10,000 items"),
        ("a|" * 20_000, "over 10,000 items"),
        (str(np.array(["a"] * 2000)), "cut short"),
    ],
    ids=range(7),
)
def test_a_long_or_nested_list_is_refused(cell, message):
    with pytest.raises(mp.MechprobeError, match=f'row 2: "answer" holds .*{message}'):
        answers_of(cell)


TYPED = pd.DataFrame(RECORDS).assign(answer=CLEAN.answers, score=[0.5, float("nan"), 1])


@pytest.mark.parametrize("name", ["plain.csv", "unicode-text.txt", "lines.jsonl", "book.xlsx"])
def test_a_gzipped_file_is_unpacked(tmp_path, name):
    plain = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    assert read(tmp_path, f"{name}.gz", gzip.compress(plain)) == [CLEAN]


def test_parquet_and_data_sets_give_the_clean_tasks(tmp_path):
    assert read(tmp_path, "a.parquet", TYPED.to_parquet()) == [CLEAN]
    assert read(tmp_path, "towns.csv.gz", gzip.compress(b"prompt\nOslo"))[0].name == "towns"
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_pandas(TYPED)
    assert mp.read_tasks(data) == mp.read_tasks(data.to_iterable_dataset()) == [CLEAN]
    assert mp.read_tasks(data.select([2, 0])) == [CLEAN.select([2, 0])]
    with pytest.raises(mp.MechprobeError, match="one split"):
        mp.read_tasks(datasets.DatasetDict(train=data))


def test_damaged_packed_files_are_named(tmp_path):
    for kind, packed in (
        ("gzip", gzip.compress(TOP.encode() * 9)),
        ("Parquet", TYPED.to_parquet()),
    ):
        with pytest.raises(mp.MechprobeError, match=f"a is a damaged {kind} file"):
            read(tmp_path, "a", packed[:-12])


def test_the_size_limit_applies_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "MAX_BYTES", 50_000)
    frame = pd.DataFrame({"prompt": ["word " * 200] * 1000})
    for packed in (gzip.compress(frame.to_csv().encode()), frame.to_parquet()):
        assert len(packed) < 10_000
        with pytest.raises(mp.MechprobeError, match="applies unpacked"):
            read(tmp_path, "a", packed)


@pytest.mark.parametrize("sides", [[True, False], [1, 0], ["Test", "train"], ["TRUE", "0"]])
def test_a_column_fixes_the_split(tmp_path, sides):
    frame = pd.DataFrame({"prompt": ["a", "b"], "is_test": sides})
    (task,) = mp.read_tasks(frame, split="is_test")
    assert task.is_test == [True, False] and task.select([1]).is_test == [False]
    (unsplit,) = mp.read_tasks(frame)
    assert unsplit.is_test is None and unsplit.digest() != task.digest()
    for path in (tmp_path / "a.csv", tmp_path / "a.jsonl"):
        for written in (task, unsplit):
            write_tasks(written, path)
            assert mp.read_tasks(path) == [written]


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        (["test", "train", "train"], 'rows 2, 3: the group "g" has both training and test rows'),
        (["test", "test", "dev"], "row 4: \"side\" is 'dev'"),
        (["test", "test", ""], 'row 4: "side" is empty'),
        ([0, 0, 0], "every row of this task a training row"),
    ],
)
def test_an_unusable_split_is_refused(sides, message):
    frame = pd.DataFrame({"prompt": list("abc"), "group": list("ggh"), "side": sides})
    with pytest.raises(mp.MechprobeError, match=message):
        mp.read_tasks(frame, split="side")
