import pytest

import mechprobe as mp
from mechprobe.cli import main


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "evidence").mkdir()
    (folder / "fact_0.txt").write_text(
        "0------17------Peru------capital------Lima.\tIt is ------ large.\n"
        "1------4------Chile------capital------Santiago.\n"
    )
    (folder / "fact_1.txt").write_text("0------17------Peru------capital------Cusco.\n")
    return folder


def test_each_fact_is_a_task_and_each_file_a_label(folder):
    peru, chile = mp.read_tasks(folder, questions=["Capital of Peru?", "Capital of Chile?"])
    assert (peru.evidence, peru.labels) == (["Lima.\nIt is ------ large.", "Cusco."], ["0", "1"])
    assert (chile.question, chile.entities) == ("Capital of Chile?", ["Chile", "capital"])


def test_a_mapping_picks_facts(folder):
    (task,) = mp.read_tasks(folder, questions={0: "Capital?"}, answers=["Lima", "Cusco|Cuzco"])
    assert task.answers == [["Lima"], ["Cusco", "Cuzco"]]


def test_the_questions_are_asked_for(folder):
    with pytest.raises(mp.MechprobeError, match="0 were given for its 2 facts"):
        mp.read_tasks(folder)


def test_a_stray_line_is_named(folder):
    (folder / "fact_1.txt").write_text("0------a\nstray\n")
    with pytest.raises(mp.MechprobeError, match=r"fact_1\.txt, line 2"):
        mp.read_tasks(folder, questions=["a", "b"])


def test_convert_writes_the_folder_as_a_task_file_and_replaces_nothing(folder, tmp_path, capsys):
    (questions := tmp_path / "questions.txt").write_text("Peru?\n\nChile?\n")
    out = tmp_path / "tasks.csv"
    command = ["convert", str(folder), "--questions-file", str(questions), "--out", str(out)]
    assert main(command) == 0
    assert mp.read_tasks(out) == mp.read_tasks(folder, questions=["Peru?", "Chile?"])
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err


def test_the_real_folders(shared_data):
    (table,) = mp.read_tasks(shared_data / "passwords.csv")
    folders = shared_data / "probing_llama"
    (task,) = mp.read_tasks(folders / "password_evidence", questions=table.question)
    assert task.evidence == table.evidence
    facts = mp.read_tasks(folders / "commonsense_evidence", questions=list(map(str, range(50))))
    assert [len(fact) for fact in facts] == [50] * 50
