import csv
import io
import json
import os
import unicodedata
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.tasks import write_tasks
from mechprobe.tasks.tables import grid
from mechprobe.tasks.tables.grid import MAX_BYTES

HEADER = ["task", "question", "evidence", "label", "answer", "entities", "group"]
QUESTION = "Who’s at the door?"
ROWS = [
    ["door", QUESTION, 'She said "Zoë"; it cost €1,50.', "007", "Zoë|Zoe", "door", "a"],
    ["door", QUESTION, "Two lines:\nthe café owner.", "NA", "café", "door", "a"],
    ["door", QUESTION, "=1+1, said x, y.", "1e5", "x, y", "door", "b"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CLEAN = mp.ProbeTask(
    QUESTION,
    [row[2] for row in ROWS],
    ["007", "NA", "1e5"],
    name="door",
    answers=[["Zoë", "Zoe"], ["café"], ["x, y"]],
    entities=["door"],
    groups=["a", "a", "b"],
)


def delimited(rows=(HEADER, *ROWS), end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator=end, **dialect).writerows(rows)
    return text.getvalue()


def lines(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records)


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return mp.read_tasks(folder / name, **options)


SAME = {
    "plain.csv": delimited(),
    "tabs.tsv": delimited(delimiter="\t"),
    "tabs.csv": delimited(delimiter="\t"),
    "semicolons.csv": delimited(delimiter=";"),
    "pipes.txt": delimited(delimiter="|"),
    "declared.csv": "sep=;\r\n" + delimited(delimiter=";"),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited().replace("\n", "\r"),
    "bom.csv": delimited().encode("utf-8-sig"),
    "windows.csv": delimited().encode("cp1252"),
    "unicode-text.txt": delimited(delimiter="\t").encode("utf-16"),
    "no-bom.csv": delimited().encode("utf-16-le"),
    "header.csv": delimited([[f" {name.title()} " for name in HEADER], *ROWS]),
    "extra.csv": delimited([["", *HEADER, "note"], *([i, *r, "x"] for i, r in enumerate(ROWS))]),
    "gaps.csv": delimited([HEADER, [], ROWS[0], [""] * 7, *ROWS[1:], []]),
    "title.csv": delimited([["Doors, a study"], [], HEADER, *ROWS], delimiter=";"),
    "joined.csv": delimited([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "one-straight-quote.csv": "'".join(delimited().rsplit("’", 1)),
    "fenced.csv": f"```csv\n{delimited()}```\n",
    "lines.jsonl": lines(),
    "lines.json": lines(),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "fenced.json": f"```json\n{json.dumps(RECORDS)}\n```",
    "wrapped.json": json.dumps({"count": 3, "data": RECORDS}),
    "lists.jsonl": lines([r | {"answer": r["answer"].split("|")} for r in RECORDS]),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "pandas-split.json": pd.DataFrame(RECORDS).to_json(orient="split"),
    "pandas-lists.csv": pd.DataFrame(RECORDS).assign(answer=CLEAN.answers).to_csv(),
    "book.xlsx": workbook([HEADER, *ROWS]),
    "second-sheet.xlsx": workbook([["Notes"]], [["Doors"], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_tasks(tmp_path, name):
    assert read(tmp_path, name, SAME[name]) == [CLEAN]


def test_a_dataframe_gives_the_clean_tasks():
    assert mp.read_tasks(pd.DataFrame(RECORDS)) == [CLEAN]
    assert mp.read_tasks(pd.DataFrame(RECORDS).set_index("task")) == [CLEAN]


def test_rows_are_numbered_as_their_author_sees_them(tmp_path):
    numbers = {"plain.csv": [2, 3, 4], "title.csv": [4, 5, 6], "gaps.csv": [3, 5, 6]}
    numbers |= {"declared.csv": [2, 3, 4], "lines.json": [1, 2, 3], "second-sheet.xlsx": [4, 5, 6]}
    assert {name: read(tmp_path, name, SAME[name])[0].rows for name in numbers} == numbers


def test_json_numbers_keep_their_spelling(tmp_path):
    text = "".join(f'{{"question": "Q?", "evidence": "e", "label": {x}}}\n' for x in ("1e5", "1.0"))
    assert read(tmp_path, "a.jsonl", text)[0].labels == ["1e5", "1.0"]


def test_without_names_each_question_is_a_task_in_file_order(tmp_path):
    tasks = read(tmp_path, "a.csv", "question,evidence,label\nB?,1,x\nA?,2,x\nB?,3,y\n")
    assert [(task.name, task.evidence) for task in tasks] == [("B?", ["1", "3"]), ("A?", ["2"])]


def test_decomposed_accents_make_no_second_label_or_task(tmp_path):
    row = "Où?,e,café\n"
    text = "question,evidence,label\n" + row + unicodedata.normalize("NFD", row)
    assert [task.labels for task in read(tmp_path, "a.csv", text)] == [["café", "café"]]


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    text = "question,evidence,label\n首都はどこですか,日本の首都は東京です。,東京\n"
    with pytest.raises(mp.MechprobeError, match="--encoding"):
        read(tmp_path, "a.csv", text.encode("shift_jis"))
    assert mp.read_tasks(tmp_path / "a.csv", encoding="shift_jis")[0].labels == ["東京"]


def test_a_guess_at_an_old_encoding_is_shown(tmp_path, caplog):
    read(tmp_path, "a.csv", SAME["windows.csv"])
    assert "read as Windows-1252" in caplog.text and "Who’s" in caplog.text


def test_a_file_of_two_encodings_shows_its_garbled_text(tmp_path, caplog):
    read(tmp_path, "a.csv", TOP.encode() + "Où?,e,a\n".encode() + b"Q,caf\xe9,l\n")
    assert "read as Windows-1252" in caplog.text and "OÃ¹?" in caplog.text


def test_utf_8_is_never_taken_for_another_encoding(tmp_path):
    text = '{"question": "=", "evidence": "=", "label": "唑", "answer": ["=", "唑"]}'
    assert read(tmp_path, "a.jsonl", text)[0].labels == ["唑"]


TOP = "question,evidence,label\n"
BAD = {
    "empty.csv": ("", "is empty"),
    "header.csv": (TOP, "header but no rows"),
    "column.csv": ("question,text,label\nQ,e,l\n", "no \"evidence\" column; it has .*'text'"),
    "facts.csv": ("question,claim,label\nQ,c,l\n", "mechprobe generate"),
    "cell.csv": (TOP + "Q,e,l\nQ,,l\n", 'row 3: "evidence" is empty'),
    "comma.csv": (TOP + "Q,one, two,l\n", "row 2: it has 4 cells"),
    "quote.csv": (TOP + 'Q,e,l\nQ,"open,l\nQ,e,l\n', "row 3: a quotation mark"),
    "twice.csv": ("question,evidence,label,Label\nQ,e,a,b\n", 'two columns are named "label"'),
    "no-label.csv": ("question,evidence,lable\nQ,e,l\n", "no \"label\" column; it has .*'lable'"),
    "slip.csv": (TOP + "Who?,e,l\nwho,e,l\n", 'row 3: "who" differs from "Who\\?" in row 2'),
    "slip-in-name.csv": ("task," + TOP + "t,Q,e,l\nT.,Q,e,l\n", "only in case"),
    "newer.csv": ("format_version," + TOP + "4,Q,e,l\n", "format version is 4"),
    "broken.jsonl": (lines() + '{"task": \n', "line 5, column 1: this is not valid JSON"),
    "nested.json": ("[" * 100_000, "nested too deeply"),
    "cut.xlsx": (workbook([HEADER, *ROWS])[:300], "damaged"),
    "two.xlsx": (workbook([HEADER, *ROWS], [HEADER, *ROWS]), "each of the sheets"),
    "error.xlsx": (workbook([HEADER[1:4], ["Q", "e", "#NAME?"]]), "row 2.*spreadsheet error"),
    "picture.csv": (b"\x89PNG" + bytes(range(256)), "not text in a known encoding"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(50), "old or password-protected"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name):
    content, cause = BAD[name]
    with pytest.raises(mp.MechprobeError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


def test_a_missing_file_lists_the_bundled_names(tmp_path):
    with pytest.raises(mp.MechprobeError, match="passwords, binding, facts"):
        mp.read_tasks(tmp_path / "absent.csv")


def test_a_file_over_the_size_limit_is_refused_unread(tmp_path, monkeypatch):
    (path := tmp_path / "huge.csv").touch()
    os.truncate(path, MAX_BYTES + 1)
    monkeypatch.setattr(Path, "open", lambda *args: pytest.fail("the file was opened"))
    with pytest.raises(mp.MechprobeError, match="limit of 256 MiB"):
        mp.read_tasks(path)


@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl", "array.json", "book.xlsx"])
def test_too_many_rows_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(grid, "MAX_ROWS", 1)
    with pytest.raises(mp.MechprobeError, match="which is the limit"):
        read(tmp_path, name, SAME[name])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_reading_stops_at_the_row_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(grid, "MAX_ROWS", 10)
    text = TOP + "Q,e,l\n" * 200 if name == "a.csv" else lines() * 70
    with pytest.raises(mp.MechprobeError, match="which is the limit"):
        read(tmp_path, name, text + '"never reached')


def test_format_version_1_stays_readable():
    (task,) = mp.read_tasks(Path(__file__).parent / "fixtures" / "tasks-v1.csv")
    assert task == mp.ProbeTask(
        "What is the sum?",
        ["=1+1 is two.", " It is -3, or so."],
        ["007", "-3"],
        name="sum",
        answers=[["two", "2"], ["-3", "a|b"]],
        truth=["two", "2"],
        entities=["sum"],
        groups=["a", "b"],
    )


AWKWARD = st.sampled_from(["=", "'", '"', "|", "[", "]", ",", ";", "\t", "\r", "\n", " ", "-", "@"])
TEXT = st.lists(AWKWARD | st.characters(codec="utf-8"), min_size=1, max_size=8).map("".join)
TEXT = TEXT.filter(str.strip)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(texts=st.lists(TEXT, min_size=8, max_size=8))
def test_what_is_written_reads_back_unchanged(tmp_path_factory, suffix, texts):
    a, b, c, d, e, f, g, h = texts
    task = mp.ProbeTask(
        a, [b, c], [d, e], name=f, answers=[[g, h], [h]], truth=[g], entities=[h], groups=[g, d]
    )
    path = tmp_path_factory.getbasetemp() / f"round-trip.{suffix}"
    write_tasks(task, path)
    assert mp.read_tasks(path) == [task]


def test_no_written_cell_is_a_formula(tmp_path):
    write_tasks(mp.ProbeTask("=A1", ["+1", "@x"], ["-1", "\t=2"]), tmp_path / "a.csv", writer="=w")
    with (tmp_path / "a.csv").open(newline="") as file:
        assert [cell for row in csv.reader(file) for cell in row if cell[0] in "=+-@\t"] == []
