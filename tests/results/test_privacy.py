"""What a result that is sent to others may tell."""

import dataclasses
import shutil

import pytest
import xarray as xr

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.results.schema import attribute
from mechprobe.tasks.write import write_tasks


def words_in(result):
    texts = (v.values.tolist() for v in result.variables.values() if v.dtype.kind in "OUST")
    return repr([result.attrs, *texts])


@pytest.fixture(scope="module")
def private(doors):
    prompts = [f"Zq {prompt} Zq" for prompt in doors.prompts]
    groups = [f"Zq{group}" for group in doors.groups]
    return dataclasses.replace(doors, prompts=prompts, groups=groups, entities=["Zqx"])


ANALYSES = {
    "probe": lambda m, t: mp.probe(m, t, "resid_post", 1, [-2, -1]),
    "heads": lambda m, t: mp.patch(m, t, "head_out", 1, "last", max_pairs=4),
    "accuracy": lambda m, t: mp.accuracy(m, t, max_new_tokens=2).result,
    "difference": lambda m, t: mp.compare(*[mp.lens(m, t, "resid_post", 1, "last")] * 2),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_a_result_and_its_report_can_leave_out_the_text(llama, private, tmp_path, name):
    result = ANALYSES[name](llama, private)
    mp.save_result(result, tmp_path / "result.nc", without_text=True)
    bare = mp.load_result(tmp_path)
    assert "Zq" in words_in(result) and "Zq" not in words_in(bare)
    assert "'Z'" not in words_in(bare) and "attention" not in bare
    xr.testing.assert_equal(bare.pointwise.variable, result.pointwise.variable)
    assert len(set(bare.group.values)) == len(set(result.group.values))
    page = mp.report(result, tmp_path / "page.html", without_text=True).read_text()
    assert "Zq The" not in page and "Zqx" not in page and "Zqnote" not in page


def test_no_file_of_a_run_holds_a_path(llama_folder, private, tmp_path, capsys):
    home = tmp_path / "client-acme"
    model, out = shutil.copytree(llama_folder, home / "tuned"), home / "runs"
    prompts = ["The door is", *private.prompts[1:]]
    write_tasks(dataclasses.replace(private, prompts=prompts), home / "doors.csv")
    options = ["--model", str(model), "--out", str(out), "--layers", "1", "--positions", "answer"]
    assert main(["lens", str(home / "doors.csv"), *options, "--drop-unmatched"]) == 0
    assert main(["report", str(out), "--without-text"]) == 0
    result = mp.load_result(next(out.glob("*/result.nc")))
    assert (result.model, result.task_source) == ("tuned", "doors.csv")
    assert "(doors.csv, row 2)" in result.warnings
    assert "lens doors.csv" in result.command and "acme" not in words_in(result)
    assert [f for f in out.rglob("*.*") if b"client-acme" in f.read_bytes()] == []
    assert "Zq The" in (out / "report.html").read_text()
    assert "Zq The" not in (out / "report-without-text.html").read_text()


@pytest.mark.slow
def test_a_run_prints_its_own_warnings_and_no_others(llama_folder, tmp_path, capsys):
    colours = ["red", "green", "blue"] * 2
    prompts = [f"{'The note says that ' * n}the door is" for n in range(6)]
    task = mp.ProbeTask(prompts=prompts, labels=colours, answers=colours, name="few")
    write_tasks(task, file := tmp_path / "few.csv")
    assert any("tiny classes" in warning for warning in mp.tasks.audit(task))
    options = ["--model", str(llama_folder), "--out", str(tmp_path), "--positions", "last"]
    assert main(["patch", str(file), *options]) == 0
    printed = [x for x in capsys.readouterr().err.splitlines() if x.startswith("Warning: ")]
    stored = attribute(mp.load_result(next(tmp_path.glob("*/result.nc"))), "warnings")
    assert sorted(printed) == sorted(f"Warning: {warning}" for warning in stored)
    assert any("pair" in x for x in printed) and not any("probe" in x for x in printed)
