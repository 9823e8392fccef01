import base64
import dataclasses
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
import zlib

import numpy as np
import pytest

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.pages.packing import fit_attention, pack_attention
from mechprobe.reports.build import report_folder
from tests.plot.synthetic import (
    add_attention,
    add_controls,
    add_usage,
    make_difference,
    make_result,
)


def unpacked(attention):
    blocks = [zlib.decompress(base64.b64decode(block)) for block in attention["blocks"]]
    return np.stack([np.frombuffer(b, np.uint8).reshape(attention["shape"]) for b in blocks], 1)


def test_packed_attention_is_the_stored_bytes_behind_the_mean_of_the_heads():
    result = add_attention(make_result())
    packed = unpacked(json.loads(fit_attention(pack_attention(result), 1e9)))
    np.testing.assert_array_equal(packed[:, :, 1:], result.attention)
    mean = ((result.attention.values / 255) ** 2).mean(2)
    np.testing.assert_allclose((packed[:, :, 0] / 255) ** 2, mean, atol=0.004)


def test_thinned_attention_fits_and_keeps_the_largest_weights():
    result = add_attention(make_result(), before=200)
    text = fit_attention(pack_attention(result), 20_000)
    assert len(text) <= 20_000
    kept, thinned = json.loads(text)["kept"]["head"], unpacked(json.loads(text))[:, :, 1:]
    stored = result.attention.values
    assert ((thinned > 0).sum(-1) == kept).all()
    assert ((thinned == 0) | (thinned == stored)).all()
    np.testing.assert_array_equal(np.sort(thinned)[..., -kept:], np.sort(stored)[..., -kept:])


@pytest.mark.slow
def test_a_full_grid_of_the_default_models_size_stays_under_8_mb_with_every_weight(tmp_path):
    grid = {"layers": range(30), "tokens": ["a"] * 16, "roles": ["other"] * 16, "labels": "abcd"}
    result = add_attention(make_result(**grid), heads=9, before=200)
    page = mp.report(result, tmp_path / "report.html")
    assert page.stat().st_size < 8e6
    assert '"kept":null' in page.read_text()


def test_runs_share_the_room_and_small_ones_stay_whole(tmp_path, monkeypatch):
    large, small = add_attention(make_result(), before=300), add_attention(make_result())
    room = mp.report([large] * 5 + [small], tmp_path / "whole.html").stat().st_size - 100_000
    monkeypatch.setattr("mechprobe.reports.build._ROOM_FOR_50", room)
    page = mp.report([large] * 5 + [small], tmp_path / "report.html")
    assert page.stat().st_size <= room
    assert re.findall(r'"kept":(null|\{)', page.read_text()) == ["{"] * 5 + ["null"]


@pytest.mark.slow
def test_results_are_let_go_one_at_a_time(tmp_path):
    seen = []

    def results():
        for _ in range(4):
            gc.collect()
            assert sum(reference() is not None for reference in seen) <= 1
            result = add_attention(make_result())
            seen.append(weakref.ref(result.attention.values))
            yield result

    assert "4 runs" in mp.report(results(), tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("results", "message"),
    [([], "no results"), ("runs", "not a result"), ([make_result(), None], "not a result")],
)
def test_a_refused_report_leaves_the_old_one(tmp_path, results, message):
    page = tmp_path / "report.html"
    page.write_text("old")
    with pytest.raises(mp.MechprobeError, match=message):
        mp.report(results, page)
    assert (list(tmp_path.iterdir()), page.read_text()) == ([page], "old")


def test_a_difference_says_how_to_make_each_side(tmp_path):
    skipped = make_result(edits=[{"name": "skip it"}], command="mechprobe probe --skip mlp_out")
    difference = mp.compare(skipped, make_result(command="", peak=0))
    page = mp.report(difference, tmp_path / "report.html").read_text()
    assert "skip it minus intact" in page
    assert page.index("mechprobe probe --skip mlp_out") < page.index("Made in Python")


def test_a_passage_that_states_its_answer_is_shown_before_a_shorter_one(llama, task):
    evidence = ["I can't say.", *task.evidence[1:]]
    result = mp.probe(llama, dataclasses.replace(task, evidence=evidence), layers=0)
    red = pack_attention(result)["examples"][0]
    assert "painted red" in "".join(red["tokens"])


def test_the_menu_tells_apart_runs_of_one_task_and_model(tmp_path):
    plain = make_result()
    runs = [plain, make_result(seed=1), add_controls(plain), add_usage(plain), plain.sel(layer=[0])]
    page = mp.report(runs, tmp_path / "report.html").read_text()
    assert len(set(re.findall(r"<option>\d\. (.*)</option>", page))) == 5


def test_a_folder_is_refused_as_the_page(tmp_path):
    with pytest.raises(mp.MechprobeError, match="is a folder"):
        mp.report(make_result(), tmp_path)


def test_the_command_passes_over_a_damaged_result_and_says_so(tmp_path, capsys, caplog):
    for name in ("first", "second", "third"):
        mp.save_result(
            add_attention(make_result(task=f"{name} task")), tmp_path / name / "result.nc"
        )
    damaged = tmp_path / "second" / "result.nc"
    damaged.write_bytes(damaged.read_bytes()[:5000])
    assert main(["report", str(tmp_path)]) == 0
    printed, page = capsys.readouterr(), tmp_path / "report.html"
    assert printed.out.strip() == str(page)
    assert str(damaged) in printed.err + caplog.text
    assert re.findall("<h1>(.*)</h1>", page.read_text()) == ["first task", "third task"]
    assert "second/result.nc" in page.read_text()
    assert main(["report", str(damaged.parent)]) == 2
    assert not (damaged.parent / "report.html").exists()


@pytest.fixture
def opened(monkeypatch):
    """The names of the runs whose results a report reads."""
    names = []

    def load(file):
        names.append(file.parent.name)
        return mp.load_result(file)

    monkeypatch.setattr("mechprobe.reports.build.load_result", load)
    return names


def store(folder, **attributes):
    result = add_attention(make_result(**{"task": folder.name} | attributes), before=300)
    mp.save_result(result, folder / "result.nc")


@pytest.mark.slow
def test_a_rebuild_reads_only_what_is_new_changed_or_damaged_in_the_old_page(tmp_path, opened):
    for name in "abc":
        store(tmp_path / name)
    report_folder(tmp_path)
    store(tmp_path / "d")
    store(tmp_path / "b", task="changed")
    shutil.rmtree(tmp_path / "c")
    page = report_folder(tmp_path).read_text()
    assert opened == ["a", "b", "c", "b", "d"]
    assert re.findall("<h1>(.*)</h1>", page) == ["a", "changed", "d"]
    (tmp_path / "report.html").write_text(page.replace('"title":"d"', '"title":"x"'))
    assert report_folder(tmp_path).read_text() == page
    assert opened[5:] == ["d"]
    assert {file.name for file in tmp_path.iterdir()} == {*"abd", "report.html"}


@pytest.mark.slow
def test_attention_is_thinned_as_runs_come_and_restored_as_they_go(tmp_path, opened, monkeypatch):
    store(tmp_path / "a")
    room = report_folder(tmp_path).stat().st_size + 10_000
    monkeypatch.setattr("mechprobe.reports.build._ROOM_FOR_50", room)
    for name in "bc":
        store(tmp_path / name)
        assert report_folder(tmp_path).stat().st_size <= room
    assert opened == ["a", "b", "c"]
    for name in "bc":
        shutil.rmtree(tmp_path / name)
    assert '"kept":null' in report_folder(tmp_path).read_text()


@pytest.mark.slow
def test_a_runs_difference_is_listed_after_it(tmp_path):
    for name in "ab":
        store(tmp_path / name)
    change = make_difference("skip minus intact", task="a")
    mp.save_result(change, tmp_path / "a" / "difference.nc")
    listed = re.findall(r"<option>\d. (.*?) · (\w+)", report_folder(tmp_path).read_text())
    assert listed == [("a", "tiny"), ("a", "skip"), ("b", "tiny")]


@pytest.mark.slow
def test_a_run_of_an_edited_task_is_marked_until_it_is_asked_for_again(tmp_path):
    def listed(**options):
        return re.findall(r"<option>\d. (.*?) ·", report_folder(tmp_path, **options).read_text())

    def first_digest():
        return re.search("task digest</dt><dd>(.*?)<", (tmp_path / "report.html").read_text())[1]

    for age, name in enumerate(["new", "old"]):
        store(tmp_path / name, task="vault", task_source="vault.csv", task_digest=name)
        os.utime(tmp_path / name / "result.nc", (1000 - age, 1000 - age))
    assert (listed(), first_digest()) == (["vault", "vault (superseded)"], "new")
    assert (listed(current=[tmp_path / "old"])[0], first_digest()) == ("vault", "old")
    assert (listed()[1], first_digest()) == ("vault (superseded)", "old")


@pytest.mark.parametrize("name", [".", "missing"])
def test_the_command_refuses_a_folder_with_no_results(tmp_path, capsys, name):
    assert main(["report", str(tmp_path / name)]) == 2
    assert "holds no result.nc" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_one_runs_folder_is_reported_with_no_model_library(tmp_path):
    mp.save_result(make_result(task="../../outside"), tmp_path / "result.nc")
    script = (
        "import sys; from mechprobe.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'transformer_lens', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "report", tmp_path], check=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["report.html", "result.nc"]
