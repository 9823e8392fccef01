import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import mechprobe as mp
from mechprobe.probes.linear import LinearProbe, fit_linear_probes

GROUPS = np.arange(90) // 2


@pytest.fixture(params=[(6, False), (80, False), (6, True), (80, True)], ids=str)
def data(request):
    """Cells with a dense signal, a sparse one and none, off the origin and unevenly scaled."""
    d, numeric = request.param
    random = np.random.default_rng(0)
    codes = np.arange(90) % 3
    y = random.standard_normal((90, 2)) if numeric else np.eye(3)[codes]
    x = random.standard_normal((90, 3, d))
    x[:, 0] += y @ random.standard_normal((y.shape[1], d))
    x[:, 1, : y.shape[1]] += 4 * y
    x = (x + 5) * random.uniform(0.1, 10, d)
    return x, y * [1, 50] + 7 if numeric else np.array(["z", "a", "m"])[codes], numeric


def test_each_folds_probe_scores_its_fold_as_the_map_does(data):
    x, y, numeric = data
    estimate = mp.v_information(x, y, groups=GROUPS, numeric=numeric)
    fitted = fit_linear_probes(x, y, GROUPS, numeric=numeric, by_fold=True)
    assert estimate.bits[:2].min() > 0.3
    for fold, probe in enumerate(fitted.by_fold):
        rows = fitted.folds.numpy() == fold
        assert not set(GROUPS[rows]) & set(GROUPS[~rows])
        np.testing.assert_allclose(
            probe.bits(x[rows], y[rows]), estimate.pointwise[rows], atol=1e-3
        )
        if numeric:
            np.testing.assert_allclose(probe.predict(x[rows]), estimate.predicted[rows], atol=1e-3)
    alone = fit_linear_probes(x, y, GROUPS, numeric=numeric).probe
    torch.testing.assert_close(alone.weight, fitted.probe.weight)


def test_test_rows_are_scored_by_a_probe_of_the_training_rows_alone(data):
    x, y, numeric = data
    test = GROUPS % 4 == 1
    estimate = mp.v_information(x, y, groups=GROUPS, numeric=numeric, test=test)
    probe = fit_linear_probes(x[~test], y[~test], GROUPS[~test], numeric=numeric).probe
    np.testing.assert_allclose(probe.bits(x[test], y[test]), estimate.pointwise[test], atol=1e-3)
    assert estimate.pointwise[~test].isnan().all()
    assert (estimate.p_value <= 0.05)[[0, 2]].tolist() == [True, False]
    added = mp.v_information(x[:, 0], y, numeric=numeric, test=test, baseline=x[:, 0, :6])
    assert added.bits < estimate.bits[0] - 0.2


def test_one_cells_probe_is_its_weight_and_bias_on_raw_activations(data):
    x, y, numeric = data
    probes = fit_linear_probes(x, y, numeric=numeric).probe
    one, cell = probes[1], torch.from_numpy(x[:, 1]).float()
    outputs = cell @ one.weight.T + one.bias
    if numeric:
        np.testing.assert_allclose(one.predict(cell), outputs, atol=1e-2)
        np.testing.assert_allclose(one.constant_covariance, np.cov(y.T), rtol=1e-4)
    else:
        assert one.labels == ("a", "m", "z") and (one.predict(cell) == y).mean() > 0.9
        np.testing.assert_allclose(one.predict_proba(cell), outputs.softmax(1), atol=1e-4)
        np.testing.assert_allclose(one.means[0], cell[y == "a"].mean(0), rtol=1e-5)
    rebuilt = LinearProbe(probes.labels, **probes.tensors())
    np.testing.assert_allclose(rebuilt.bits(x[::-1], y[::-1])[:, 1].flip(0), one.bits(x[:, 1], y))


def test_with_many_examples_the_probe_is_logistic_regressions():
    random = np.random.default_rng(0)
    y = (random.random(5000) < 0.3).astype(int)
    x = (random.standard_normal((5000, 4)) + 0.8 * y[:, None]) @ random.standard_normal((4, 4)) + 3
    probe = fit_linear_probes(x, y).probe
    theirs = LogisticRegression(C=1e4).fit(x, y).predict_proba(x)[:, list(probe.labels)]
    assert np.abs(probe.predict_proba(x).numpy() - theirs).max() < 0.04


def test_a_constant_cells_probe_gives_the_shares_and_bad_input_is_named():
    probe = fit_linear_probes(np.ones((20, 3)), ["a"] * 15 + ["b"] * 5).probe
    assert probe.predict_proba([1, 2, 3]).tolist() == pytest.approx([0.75, 0.25])
    with pytest.raises(mp.MechprobeError, match=r"ends in \(3,\)"):
        probe.predict(np.ones((2, 4)))
    with pytest.raises(mp.MechprobeError, match="know the label 'c'"):
        probe.bits(np.ones((2, 3)), ["a", "c"])


def test_a_direction_follows_the_discriminant_and_a_mean_difference_the_means():
    random, y = np.random.default_rng(0), np.arange(4000) % 2
    x = random.standard_normal((4000, 2)) * [1, 2] + 2 * y[:, None]
    probe = fit_linear_probes(x, y.astype(str)).probe
    np.testing.assert_allclose(probe.direction(0, 1), np.array([4, 1]) / 17**0.5, atol=0.03)
    np.testing.assert_allclose(probe.mean_difference("1", "0"), [-2, -2], atol=0.15)
    with pytest.raises(mp.MechprobeError, match="Both labels"):
        probe.direction(0, "0")
    with pytest.raises(mp.MechprobeError, match="no direction"):
        fit_linear_probes(0 * x, y).probe.direction(0, 1)
