import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import mechprobe as mp
from mechprobe.probes.splits import assign_folds, shuffle_labels


def linear(examples, d, noise, seed=0):
    """Each target has an independent signal of unit variance. `noise` is a covariance."""
    random = np.random.default_rng(seed)
    x, noise = random.standard_normal((examples, d)), np.atleast_2d(noise)
    directions = np.linalg.qr(random.standard_normal((d, len(noise))))[0]
    return x, x @ directions + random.multivariate_normal(np.zeros(len(noise)), noise, examples)


@pytest.mark.parametrize("noise", [[[3]], [[0.01]], [[1, 0.4], [0.4, 0.25]]], ids=str)
def test_bits_and_r2_match_the_gaussian_closed_form(noise):
    x, y = linear(20000, 6, noise)
    estimate = mp.v_information(x, y, numeric=True)
    total = np.eye(len(noise)) + noise
    truth = np.log2(np.linalg.det(total) / np.linalg.det(noise)) / 2
    assert estimate.bits.item() == pytest.approx(truth, abs=0.04)
    assert estimate.r2.numpy() == pytest.approx(1 / np.diag(total), abs=0.025)
    assert estimate.low < estimate.bits < estimate.high and estimate.p_value < 0.001


@pytest.mark.parametrize("d", [20, 200], ids=["tall", "wide"])
def test_r2_is_scikit_learns_and_near_its_ridges(d):
    x, y = linear(250, d, np.diag([0.1, 1]))
    estimate = mp.v_information(x, y, numeric=True)
    own = r2_score(y, estimate.predicted, multioutput="raw_values")
    np.testing.assert_allclose(estimate.r2, own, atol=1e-5)
    folds = PredefinedSplit(assign_folds(np.zeros(250, dtype=int), np.arange(250), 0))
    ridge = cross_val_predict(
        RidgeCV(np.logspace(-2, 4, 13), alpha_per_target=True), x, y, cv=folds
    )
    assert (own > r2_score(y, ridge, multioutput="raw_values") - 0.05).all()


def test_units_of_targets_and_features_change_nothing():
    x, y = linear(80, 60, np.diag([0.1, 0.2]))
    plain = mp.v_information(x, y, numeric=True)
    scaled = mp.v_information(1e6 * x, y * [1e-9, -1e9] + [0, 1e12], numeric=True)
    assert plain.bits > 0.2
    np.testing.assert_allclose(scaled.pointwise, plain.pointwise, atol=1e-4)
    np.testing.assert_allclose(scaled.r2, plain.r2, atol=1e-6)


def test_one_target_is_a_column_and_a_table_names_its_targets():
    x, y = linear(40, 3, 0.1)
    cells = np.stack([x, 0 * x], 1)
    flat = mp.v_information(cells, torch.from_numpy(y[:, 0]), numeric=True)
    table = mp.v_information(cells, pd.DataFrame({"year": y[:, 0]}), numeric=True)
    assert flat.r2.shape == (2, 1) and flat.predicted.shape == (40, 2, 1)
    assert torch.equal(flat.pointwise, table.pointwise) and table.labels == ("year",)
    assert (flat.bits[1], flat.p_value[1]) == (0, 1)


@pytest.mark.parametrize("tails", [1, 2])
@pytest.mark.slow
def test_heavy_tails_invent_nothing_and_hide_no_signal(tails):
    alarms = 0
    for seed in range(15):
        random = np.random.default_rng(seed)
        x, y = random.standard_normal((200, 10, 4)), random.standard_t(tails, 200)
        estimate = mp.v_information(x, y, numeric=True)
        assert estimate.bits.abs().max() < 0.1
        alarms += bool(estimate.p_value.min() <= 0.05)
    assert alarms <= 1
    assert mp.v_information(x[:, 0], 30 * x[:, 0, 0] + y, numeric=True).p_value < 0.01


def test_a_cell_adds_to_a_baseline_what_the_closed_form_says():
    random = np.random.default_rng(0)
    known, lacking, noise = random.standard_normal((3, 3000, 1))
    x = np.stack([known + lacking, 3 * known], 1)
    estimate = mp.v_information(x, known + lacking + noise, numeric=True, baseline=known)
    assert estimate.bits.numpy() == pytest.approx([0.5, 0], abs=0.04)
    assert (estimate.p_value <= 0.05).tolist() == [True, False]


def test_pointwise_bits_are_gaussian_with_both_spreads_from_the_training_rows():
    x, y = linear(3000, 3, np.diag([0.5, 1]))
    test = np.arange(3000) < 40
    estimate = mp.v_information(x, y, numeric=True, test=test)
    ridge = RidgeCV().fit(x[~test], y[~test])
    errors = y - ridge.predict(x)
    probe = multivariate_normal(cov=np.cov(errors[~test].T)).logpdf(errors[test])
    null = multivariate_normal(y[~test].mean(0), np.cov(y[~test].T)).logpdf(y[test])
    np.testing.assert_allclose(estimate.pointwise[test], (probe - null) / np.log(2), atol=0.05)


def test_shuffling_keeps_targets_together_and_groups_of_one_value():
    x, y = (np.repeat(values, 3, 0) for values in linear(40, 3, np.diag([0.1, 0.1])))
    groups = np.arange(120) // 3
    shuffled = np.array(shuffle_labels(y, groups, numeric=True))
    assert sorted(shuffled.tolist()) == sorted(y.tolist())
    assert (shuffled[::3] == shuffled[2::3]).all()
    assert mp.v_information(x, shuffled, groups=groups, numeric=True).p_value > 0.05


X, Y = linear(30, 3, np.eye(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [*Y[:-1, 0], None]}, r"y\[29\] is None"),
        ({"y": [*Y[:-1].tolist(), [1, ""]]}, r"y\[29, 1\] is ''"),
        ({"y": [np.inf, *Y[1:, 0]]}, r"y\[0\] is inf"),
        ({"y": Y[..., None]}, "must be shaped"),
        ({"y": [*Y[:-1].tolist(), [1]]}, "must be shaped"),
        ({"y": Y * [1, 0]}, "target 1 is -?0 in every example"),
        ({"y": Y @ [[1, 0, 1], [0, 1, 1]]}, "linear function of the others"),
        ({"y": np.tile(Y, 4)}, "at least 40"),
        ({"groups": np.arange(30) % 2}, "Too few groups"),
        ({"protocol": "paper"}, "numeric target needs"),
    ],
)
def test_bad_targets_are_an_error_that_names_the_cause(options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.v_information(**{"x": X, "y": Y, "numeric": True, **options})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(25))
def test_any_accepted_numbers_give_finite_bits(seed):
    """Few groups, targets that are mostly one value, exact fits, and repeated features."""
    random = np.random.default_rng(seed)
    count, d = random.integers(12, 40), random.choice([1, 3, 50])
    y = random.standard_t(1, (count, random.integers(1, 3)))
    y[2:] *= random.random((count - 2, 1)) < random.choice([0, 0.2, 1])
    x = np.stack([random.normal(size=(count, d)), np.resize(y.T, (d, count)).T], 1)
    groups = np.arange(count) % random.choice([3, 4, count])
    test = np.arange(count) >= count - 2 if seed % 3 == 0 else None
    estimate = mp.v_information(x, y, groups=groups, numeric=True, test=test)
    for values in (estimate.bits, estimate.low, estimate.high, estimate.p_value):
        assert values.isfinite().all()
