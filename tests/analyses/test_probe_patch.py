import dataclasses

import numpy as np
import pytest

import mechprobe as mp
from mechprobe.cli import main

CELLS = {"sites": "resid_post", "positions": ["answer:last", "last"]}


@pytest.fixture(scope="module")
def twins(task):
    evidence = [f"The note {i // 3} says {label}." for i, label in enumerate(task.labels)]
    return dataclasses.replace(task, evidence=evidence)


def test_a_probe_with_patching_holds_both_maps(llama, twins):
    both = mp.probe(llama, twins, patch="exact", max_pairs=72, **CELLS)
    np.testing.assert_allclose(both.bits, mp.probe(llama, twins, **CELLS).bits)
    np.testing.assert_allclose(
        both.patch_logit_diff, mp.patch(llama, twins, **CELLS).logit_diff, atol=1e-5
    )
    assert both.verdict.dims == both.bits.dims


@pytest.mark.slow
def test_the_flag_is_checked_before_any_work_and_changes_the_key(
    llama_folder, twins, tmp_path, capsys
):
    def run(task, *flags):
        mp.tasks.write_tasks(task, file := tmp_path / "tasks.csv")
        options = ["--model", str(llama_folder), "--layers", "2", "--positions", "last"]
        return main(["probe", str(file), *options, "--out", str(tmp_path / "runs"), *flags])

    assert run(dataclasses.replace(twins, answers=None), "--patch", "--dry-run") == 2
    assert "no answer" in capsys.readouterr().out
    assert run(twins) == run(twins, "--patch") == 0
    results = map(mp.load_result, (tmp_path / "runs").glob("*/result.nc"))
    assert sorted("patch_share" in result for result in results) == [False, True]
