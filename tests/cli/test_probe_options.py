"""The options of `probe` that add runs of their own."""

import dataclasses

import numpy as np
import pytest

import mechprobe as mp
from mechprobe.cli import main


def results(out):
    return {(r.task, r.analysis): r for r in map(mp.load_result, out.glob("*/result.nc"))}


@pytest.mark.slow
def test_probes_are_tested_on_another_file_and_the_command_resumes(
    llama, llama_folder, places, tmp_path, capsys
):
    swapped = dataclasses.replace(places, name="swapped", labels=places.labels[::-1])
    mp.tasks.write_tasks(places, own := tmp_path / "own.csv")
    mp.tasks.write_tasks(swapped, other := tmp_path / "other.csv")
    cells = ["--sites", "resid_post", "--positions", "paint:last", "--model", llama_folder]
    command = list(map(str, ["probe", own, "--test", other, *cells, "--out", tmp_path / "out"]))
    assert main(command) == 0
    moved = results(tmp_path / "out")["swapped", "transfer"]
    probes = mp.fit_probes(llama, places, sites="resid_post", positions="paint:last")
    np.testing.assert_allclose(moved.bits, mp.transfer(probes, llama, swapped).bits, atol=1e-3)
    assert moved.accuracy.isel(layer=0) < 0.1
    assert main(command) == 0 and "2 already done" in capsys.readouterr().out
    assert main([*command, "--protocol", "paper"]) == 2
    assert "--test needs --protocol calibrated" in capsys.readouterr().err
    assert main([*command, "--protocol", "calibrated-1"]) == 2
    assert "6a74e7c" in capsys.readouterr().err


@pytest.mark.slow
def test_a_false_answer_adds_a_run_that_pairs_with_the_tasks_own(llama_folder, tmp_path, capsys):
    options = ["--false-answer", "Nice", "--positions", "last", "--model", str(llama_folder)]
    command = ["probe", "facts", "--out", str(tmp_path), *options]
    assert main(command) == 2 and "got 1 for 50" in capsys.readouterr().err
    assert main([*command, "--task", "france-capital"]) == 0
    found = results(tmp_path)
    own, control = found["france-capital", "probe"], found["france-capital, both false", "probe"]
    assert any("Nice" in text for text in control.excerpt.values)
    assert not any("Paris" in text for text in control.excerpt.values)
    np.testing.assert_allclose(mp.compare(own, control).bits, own.bits - control.bits, atol=1e-6)
