"""`fit_probes`, and the file that keeps them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import mechprobe as mp
from mechprobe import as_activations, fit_probes, load_probes, transfer


def simulated(count, seed=0):
    y = np.arange(count) % 2
    x = np.random.default_rng(seed).normal(size=(count, 2, 1, 5))
    x[:, 1, 0, 0] += 2 * y
    return (x * [1, 30, 0.1, 1, 1] + 50).astype(np.float32), np.array(["no", "yes"])[y]


def test_weights_apply_to_raw_activations_and_agree_with_scikit_learn():
    (x, y), (fresh, _) = simulated(2000), simulated(500, seed=1)
    one = fit_probes(as_activations(x, y)).at("resid_post", 1, "last")
    x, fresh = x[:, 1, 0].astype(float), fresh[:, 1, 0].astype(float)
    plain = (torch.tensor(fresh) @ one.weight.double().T + one.bias).softmax(-1)
    np.testing.assert_allclose(one.predict_proba(fresh), plain, atol=1e-5)
    peer = LogisticRegression().fit((x - x.mean(0)) / x.std(0), y)
    expected = peer.predict_proba((fresh - x.mean(0)) / x.std(0))
    assert one.labels == ("no", "yes")
    assert np.abs(plain.numpy() - expected).mean() < 0.03
    means = x[y == "yes"].mean(0) - x[y == "no"].mean(0)
    np.testing.assert_allclose(one.mean_difference("no", "yes"), means, atol=1e-4)


def test_a_model_and_its_activations_give_the_same_probes(llama, places):
    cells = {"sites": ["mlp_out"], "layers": [1], "positions": ["paint:last", "last"]}
    probes = fit_probes(llama, places, **cells)
    again = fit_probes(mp.capture(llama, places, **cells))
    assert probes.at(position="paint:last").weight.any()
    assert torch.equal(probes.stacked.weight, again.stacked.weight)
    about = probes.attributes
    assert (about["model"], about["model_revision"]) == (llama.name, llama.revision)
    assert (about["dtype"], about["positions"]) == ("float32", "paint:last,last")
    for cell, message in [
        ({}, "Name the position"),
        ({"layer": 0, "position": "last"}, "Layer 0"),
        ({"site": "attn_out", "position": "last"}, "Choose from mlp_out"),
        ({"position": "last", "head": 0}, "Only head_out"),
    ]:
        with pytest.raises(mp.MechprobeError, match=message):
            probes.at(**cell)


@pytest.mark.parametrize(
    ("protocol", "remedy"), [("paper", 'protocol="calibrated"'), ("calibrated-1", "6a74e7c")]
)
def test_only_calibrated_probes_are_kept(protocol, remedy):
    with pytest.raises(mp.MechprobeError, match=remedy):
        fit_probes(as_activations(*simulated(40)), protocol=protocol)


def test_test_rows_are_never_fitted_on():
    x, y = simulated(80)
    split = fit_probes(as_activations(x, y, is_test=np.arange(80) >= 60))
    assert torch.equal(
        split.stacked.weight, fit_probes(as_activations(x[:60], y[:60])).stacked.weight
    )


@pytest.mark.parametrize("numeric", [False, True])
def test_reopened_probes_give_equal_predictions_and_results(tmp_path, numeric):
    x, y = simulated(60)
    acts = as_activations(x, x[:, 1, 0, :2] + x[:, 0, 0, :2] if numeric else y, numeric=numeric)
    probes = fit_probes(acts)
    probes.save(tmp_path / "p.safetensors")
    again = load_probes(tmp_path / "p.safetensors")
    again.save(tmp_path / "p.safetensors")
    assert again.attributes == probes.attributes
    np.testing.assert_array_equal(*(p.at(layer=1).predict(x[:, 1, 0]) for p in (probes, again)))
    assert transfer(again, acts).identical(transfer(probes, acts))


def test_a_single_cells_probe_is_saved(tmp_path):
    x, y = simulated(40)
    probes = fit_probes(as_activations(x[:, 1, 0], y))
    probes.save(tmp_path / "p.safetensors")
    np.testing.assert_array_equal(
        load_probes(tmp_path / "p.safetensors").at().weight, probes.at().weight
    )


def test_damaged_files_are_refused(tmp_path):
    acts, path = as_activations(*simulated(40)), tmp_path / "p.safetensors"
    fit_probes(acts).save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-9], "damaged"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "damaged: its weights"),
        (whole.replace(b"unnamed model", b"another model"), "damaged"),
        (whole.replace(b'\\"fpr\\": 0.01', b'\\"fpr\\": 0.09'), "damaged"),
        (whole.replace(b"yes", b"yep"), "damaged"),
        (whole.replace(b"fold1.bias", b"fold1.bios"), "damaged"),
        (whole.replace(b'\\"folds\\": [', b'\\"fords\\": ['), "damaged: it lacks"),
        (whole.replace(b'\\"layers\\": [0', b'\\"layers\\": [7'), "damaged"),
        (whole.replace(b'version\\": 2', b'version\\": 9'), "Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(mp.MechprobeError, match=message):
            load_probes(path)
    acts.save(path)
    with pytest.raises(mp.MechprobeError, match="holds no probes"):
        load_probes(path)


@pytest.mark.slow
def test_version_1_opens_without_the_model_libraries(stored):
    code = (
        "import sys; from mechprobe import load_probes\n"
        "one = load_probes(sys.argv[1]).at('resid_post', 1, 'last')\n"
        "print(*one.predict([[47, 50, 50, 50, 50], [55, 50, 50, 50, 50]]),"
        " {'transformers', 'transformer_lens'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, stored / "probes-v1.safetensors"]
    assert subprocess.check_output(command, text=True).strip() == "no yes set()"


def test_version_1_still_knows_its_examples(stored):
    result = transfer(load_probes(stored / "probes-v1.safetensors"), as_activations(*simulated(40)))
    assert result.out_of_fold.all()
    assert result.outcome.values.ravel().tolist() == ["nothing", "transfers"]
    assert "no thresholds" in result.attrs["notes"]


def test_version_2_has_thresholds(stored):
    probes = load_probes(stored / "probes-v2.safetensors")
    assert probes.labels == ("no", "yes")
    assert transfer(probes, as_activations(*simulated(40))).fixed_recall[0, 1, 0] > 0


def test_labels_are_sorted_whichever_comes_first():
    x, y = (values[::-1] for values in simulated(200))
    one = fit_probes(as_activations(x, (y == "yes").astype(int))).at(layer=1)
    assert one.labels == ("0", "1")
    assert roc_auc_score(y == "yes", one.predict_proba(x[:, 1, 0].copy())[:, 1]) > 0.85
