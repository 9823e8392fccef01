"""Sparse signals among many features, and outliers."""

import numpy as np
import pytest

import mechprobe as mp
from benchmarks.designs import design
from mechprobe.probes.linear import fit_linear_probes


def test_a_feature_per_label_among_many_gives_most_of_the_true_bits():
    case = design([100] * 4, d=576)
    bits = mp.v_information(case.draw(np.random.default_rng(0), 3, 2), case.labels).bits
    assert 0.8 < bits.mean() / case.true_bits(2) < 1.1


@pytest.mark.parametrize("numeric", [False, True])
def test_one_telling_feature_among_thousands_is_read(numeric):
    x, y = np.random.default_rng(0).standard_normal((200, 4096)), np.arange(200) % 2
    x[:, 77] += 10 * y
    estimate = mp.v_information(x, y, numeric=numeric)
    assert estimate.bits > 0.9 and estimate.p_value < 0.01


def test_the_best_of_many_noisy_features_gives_nothing():
    x = np.random.default_rng(0).standard_normal((60, 10, 4096))
    estimate = mp.v_information(x, np.arange(60) % 2)
    assert estimate.bits.mean() < 0.01 and estimate.p_value.min() > 0.05


@pytest.mark.parametrize("d", [2, 16, 300])
@pytest.mark.parametrize("numeric", [False, True])
def test_one_huge_row_costs_little_and_a_kept_probe_scores_it_alike(d, numeric):
    random = np.random.default_rng(0)
    y = random.standard_normal(200) if numeric else np.arange(200) % 2
    x = random.standard_normal((200, 4, d)) + random.standard_normal((4, d))
    x += (2 if numeric else 15) * y[:, None, None] / d**0.5
    clean = mp.v_information(x, y, numeric=numeric).bits
    x[3] *= 1000
    estimate = mp.v_information(x, y, numeric=numeric)
    assert clean.min() > 0.1 and (clean - estimate.bits).mean() < 0.05
    assert (mp.v_information(x / 1e6, y, numeric=numeric).bits - estimate.bits).abs().max() < 1e-6
    fitted = fit_linear_probes(x, y, numeric=numeric, by_fold=True)
    probe = fitted.by_fold[fitted.folds[3]]
    np.testing.assert_allclose(probe.bits(x, y)[3], estimate.pointwise[3], atol=1e-3)


@pytest.mark.parametrize("d", [1, 40])
def test_a_rare_label_whose_rows_are_all_outliers_is_still_read(d):
    y = np.arange(200) < 20
    x = np.random.default_rng(0).standard_normal((200, d)) + 1000 * y[:, None]
    assert mp.v_information(x, y).bits.item() == pytest.approx(0.469, abs=0.03)


def test_features_that_follow_a_heavy_tailed_target_are_not_clipped():
    random = np.random.default_rng(0)
    y = random.standard_cauchy(300)
    assert (
        mp.v_information(random.standard_normal((300, 8)) + y[:, None], y, numeric=True).r2 > 0.95
    )
