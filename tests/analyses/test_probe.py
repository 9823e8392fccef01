import csv
import dataclasses
import json
import math

import numpy as np
import pytest
import xarray as xr
from sklearn.feature_extraction.text import CountVectorizer

import mechprobe as mp
from mechprobe.analyses.probing import probe as probing
from mechprobe.analyses.probing.controls import bag_of_tokens
from mechprobe.results.store import cell_table
from mechprobe.storage.files import write_table

MEASURES = ["bits", "low", "high", "accuracy", "p_value"]


@pytest.fixture(scope="module")
def result(llama, task):
    return mp.probe(llama, task, controls=True, usage=mp.Erase(positions="last"))


@pytest.mark.parametrize("protocol", ["calibrated", "paper", "paper-code"])
def test_each_cell_is_the_estimate_of_that_cells_activations(llama, task, protocol):
    acts = mp.capture(llama, task, ["attn_out", "mlp_out"], [2, 0])
    result = mp.probe(llama, task, sites=acts.sites, layers=[2, 0], protocol=protocol, seed=3)
    alone = mp.v_information(acts.values[:, 1, 0, 5], task.labels, protocol, seed=3)
    cell = result.sel(site="mlp_out", layer=2, position=5)
    assert cell.bits.item() == pytest.approx(alone.bits.item(), abs=1e-4)
    assert result.identical(mp.probe(acts, protocol=protocol, seed=3))


def test_the_result_has_the_promised_shape_and_provenance(result, llama, task):
    assert all(result[name].dims == ("site", "layer", "position") for name in MEASURES)
    assert result.site.values.tolist() == ["resid_post", "mlp_out", "attn_out"]
    assert set(result.role.values) == {"entity", "other", "cue", "template"}
    assert result.attrs["max_bits"] == pytest.approx(math.log2(3))
    assert (result.attrs["model_revision"], result.attrs["task_digest"]) == (
        llama.revision,
        task.digest(),
    )
    assert result.attrs["prompt"].startswith("<s>[INST] Answer the question")


def test_edits_are_recorded(llama, task):
    result = mp.probe(llama, task, edits=[mp.Skip("mlp_out", [0, 1])], positions="last")
    (edit,) = json.loads(result.attrs["edits"])
    assert (edit["site"], edit["layers"]) == ("mlp_out", [0, 1])
    assert (result.bits.sel(site="mlp_out", layer=[0, 1]) == 0).all()


def test_controls_tell_the_text_from_the_model(result):
    assert result.baseline_bits.sel(baseline="bag_of_tokens") > 1.3
    assert result.baseline_bits.sel(baseline="prompt_length") < 0.1
    passes = (result.control_p_value <= 0.05).sum(("site", "layer", "position"))
    assert passes.sel(control="shuffled_labels") == 0
    assert passes.sel(control="random_weights") > 0
    assert result.control_bits.sel(control="beyond_tokens").max() < 0.2 < 1 < result.bits.max()


def test_length_alone_is_caught(llama, task):
    evidence = [e + " that" * 20 * (i % 3) for i, e in enumerate(task.evidence)]
    acts = mp.capture(llama, dataclasses.replace(task, evidence=evidence), "mlp_out", 0, "last")
    result = mp.probe(acts, controls=True)
    assert result.baseline_bits.sel(baseline="prompt_length") > 0.5
    assert result.control.values.tolist() == ["shuffled_labels", "beyond_tokens"]


def test_the_bag_of_tokens_is_scikit_learns():
    ids = np.random.default_rng(0).integers(0, 60, (8, 12)).tolist()
    expected = CountVectorizer(analyzer=list, min_df=2).fit_transform(ids).toarray()
    np.testing.assert_array_equal(bag_of_tokens(ids), expected)
    again = bag_of_tokens(ids * 2, list("abcdefgh") * 2)
    np.testing.assert_array_equal(again, np.tile(expected, (2, 1)))


def test_mistakes_are_refused_before_the_model_runs(llama, task, monkeypatch):
    acts = mp.capture(llama, task, layers=0)
    monkeypatch.setattr(probing, "activations_of", None)
    for call, message in [
        (lambda: mp.probe(llama, task.select(range(0, 36, 3))), 'Task "door".*two labels'),
        (lambda: mp.probe(llama, task.select(range(6))), "Too few examples"),
        (lambda: mp.probe(llama, task, protocol="ridge"), "Choose from calibrated"),
        (lambda: mp.probe(llama, task, usage=True), "Give an Erase"),
        (lambda: mp.probe(llama, [task]), "read_tasks returns a list"),
        (lambda: mp.probe(llama), "needs a task"),
        (lambda: mp.probe(acts, edits=[mp.Skip("mlp_out")]), "as they were captured"),
    ]:
        with pytest.raises(mp.MechprobeError, match=message):
            call()


def test_a_stored_result_opens_whole_with_plain_xarray(result, tmp_path):
    mp.save_result(result, tmp_path / "result.nc")
    assert mp.load_result(tmp_path).identical(result)
    with xr.open_dataset(tmp_path / "result.nc") as plain:
        assert plain.identical(result)


def test_cells_csv_has_every_cell_under_its_own_name(result, tmp_path, stored):
    write_table(tmp_path / "cells.csv", cell_table(result), 1)
    with (tmp_path / "cells.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == result.bits.size
    first = (stored / "cells-v1.csv").read_text().splitlines()[0]
    assert ",".join(name for name in rows[0] if not name.startswith(("auroc", "recall"))) == first
    for row in rows[::7]:
        cell = result.sel(site=row["site"], layer=int(row["layer"]), position=int(row["position"]))
        assert (float(row["bits"]), row["token"]) == (cell.bits.item(), cell.token.item())


def test_version_1_still_opens(stored, tmp_path):
    opened = mp.load_result(stored / "result-v1.nc")
    with (stored / "cells-v1.csv").open(newline="") as file:
        assert [float(row["bits"]) for row in csv.DictReader(file)] == list(opened.bits.values.flat)
    assert {"attention", "control_bits", "baseline_bits", "used", "pointwise"} <= set(opened)
    assert "What is the colour of the door?" in mp.report(opened, tmp_path / "r.html").read_text()


def test_damaged_and_newer_results_are_refused(result, tmp_path):
    result.assign_attrs(format_version=99).to_netcdf(tmp_path / "newer.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "newer.nc").read_bytes()[:5000])
    for name, message in {"newer.nc": "Upgrade", "cut.nc": "damaged", "no.nc": "exist"}.items():
        with pytest.raises(mp.MechprobeError, match=f"{name} .*{message}"):
            mp.load_result(tmp_path / name)


def test_what_could_mislead_is_in_the_warnings(llama_folder, task):
    model = mp.load_model(llama_folder, dtype="bfloat16")
    assert mp.probe(model, task, positions="last").attrs["warnings"] == "[]"
    model.hooked.add_hook("hook_embed", lambda x, hook: x)
    late = mp.Hook("ln_final.hook_normalized", lambda x, hook: x, name="late")
    usage = mp.Erase(layers=0, positions="last")
    result = mp.probe(model, task, edits=[late], usage=usage, positions="last")
    left, idle = json.loads(result.attrs["warnings"])
    assert "left on the model, the first at hook_embed" in left
    assert "changes no cell" in idle


def test_a_tilde_is_the_home_folder(result, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mp.save_result(result, "~/result.nc")
    assert mp.load_result("~").identical(mp.load_result(tmp_path))
