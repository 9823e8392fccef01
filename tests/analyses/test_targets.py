"""`probe` on numbers, on a user's own split, and on twins that came with no groups."""

import dataclasses

import numpy as np
import pytest
from sklearn.metrics import r2_score

import mechprobe as mp
from mechprobe.cli import main

CELLS = {"sites": "resid_post", "layers": [0, 2], "positions": "last"}


@pytest.fixture(scope="module")
def counts():
    """Model-written: how often each of two words occurs."""
    red, blue = np.random.default_rng(0).integers(1, 9, (2, 80)).tolist()
    prompts = [
        f"{i} {'red ' * r}{'blue ' * b}door" for i, (r, b) in enumerate(zip(red, blue, strict=True))
    ]
    return mp.ProbeTask(prompts=prompts, targets={"red": red, "blue": blue}, name="counts")


def test_numbers_get_r2_predictions_controls_and_files(llama, counts, tmp_path):
    result = mp.probe(llama, counts, controls=True, **CELLS)
    cell = result.isel(site=0, layer=0, position=0)
    assert cell.r2.dims == ("target",)
    expected = r2_score(cell.truth, cell.predicted, multioutput="raw_values")
    assert cell.r2.values == pytest.approx(expected, abs=0.02)
    assert cell.r2.min() > 0.3
    assert (result.baseline_r2.sel(baseline="bag_of_tokens") > 0.9).all()
    assert (result.control_p_value.sel(control="shuffled_labels") > 0.05).all()
    mp.save_result(result, tmp_path / "result.nc")
    assert mp.load_result(tmp_path).identical(result)
    mp.capture(llama, counts, **CELLS).save(tmp_path / "acts")
    assert mp.probe(mp.load_activations(tmp_path / "acts")).r2.equals(result.r2)


@pytest.mark.slow
def test_the_command_probes_numbers_and_compares_edits(llama_folder, counts, tmp_path, capsys):
    mp.tasks.write_tasks(counts, file := tmp_path / "counts.csv")
    options = ["--model", str(llama_folder), "--layers", "1", "--skip", "none", "attn_out:0-1"]
    assert main(["probe", str(file), *options, "--out", str(tmp_path / "runs")]) == 0
    assert "R²" in capsys.readouterr().out
    (difference,) = (tmp_path / "runs").glob("*/difference.nc")
    assert mp.load_result(difference).bits.sel(site="resid_post").item() < -0.2


def test_predicted_classes_give_the_accuracy(llama, task):
    result = mp.probe(llama, task, **CELLS)
    right = (
        result.classes.values[result.predicted.values] == result.label.values[:, None, None, None]
    )
    np.testing.assert_allclose(right.mean(0), result.accuracy)


def test_only_the_users_test_rows_are_scored(llama, counts):
    is_test = [i % 4 == 0 for i in range(80)]
    result = mp.probe(llama, dataclasses.replace(counts, is_test=is_test), controls=True, **CELLS)
    assert result.pointwise.notnull().values[:, 0, 0, 0].tolist() == is_test
    assert "incomplete" not in result.attrs


def test_twins_are_grouped_as_if_the_file_had_said_so(llama):
    (grouped,) = mp.read_tasks("passwords")
    bare = dataclasses.replace(grouped, groups=None)
    found, given = (mp.probe(llama, each, **CELLS) for each in (bare, grouped))
    np.testing.assert_allclose(found.pointwise, given.pointwise)
    assert "twins" in found.attrs["warnings"]
    assert found.attrs["task_digest"] == bare.digest()


def test_what_a_probe_cannot_predict_is_refused(llama, counts):
    years = dataclasses.replace(counts, targets={}, labels=[1900.5 + i for i in range(80)])
    for task, options, message in [
        (years, {}, "--target"),
        (counts, {"protocol": "paper"}, "numeric target needs"),
        (counts, {"usage": mp.Erase()}, "Erasure removes a label"),
        (dataclasses.replace(counts, targets={}), {}, "has no labels"),
    ]:
        with pytest.raises(mp.MechprobeError, match=message):
            mp.probe(llama, task, **options)
