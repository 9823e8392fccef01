import numpy as np
import pytest
import torch
from scipy.stats import zscore

import mechprobe as mp
from mechprobe.probes.calibrated.inference import fit_by_labelling, permute

CPU = torch.device("cpu")


def test_one_features_fit_is_the_variance_between_labels_of_its_group_means():
    labels, groups = np.repeat([0, 1, 2], [10, 8, 6]), np.arange(24) // 2
    x = np.random.default_rng(0).standard_normal(24)
    permutations = permute(labels, groups, 0, CPU)
    means = x.reshape(12, 2).mean(1) - x.mean()
    # The sum of squares between labels, less each unit's product with itself.
    expected = []
    for alike in permutations.alike.T.numpy():
        weights = np.zeros((12, 12))
        weights[np.triu_indices(12, 1)] = alike
        expected.append(means @ weights @ means)
    parts = np.split(means, [5, 9])
    assert 2 * expected[0] == pytest.approx(sum((p.sum() ** 2 - p @ p) / len(p) for p in parts))
    fits = fit_by_labelling(permutations, torch.from_numpy(x)[None, :, None])
    np.testing.assert_allclose(fits[0], zscore(expected, ddof=1), atol=1e-4)


def test_twins_keep_different_labels_under_every_permutation():
    units = np.arange(20)
    permutations = permute(units % 2, units // 2, 0, CPU)
    first, second = permutations.pairs
    twins = first // 2 == second // 2
    assert not permutations.alike[twins].any()
    assert (permutations.alike[~twins] > 0).double().mean(1).numpy() == pytest.approx(0.5, abs=0.08)


def test_a_signal_in_a_faint_direction_passes():
    random = np.random.default_rng(0)
    y = np.arange(60) % 2
    x = 30 * random.standard_normal((60, 12, 1)) + random.standard_normal((60, 12, 3))
    x[:, 0, 0] += 5 * y
    x[:, 1] = 0
    assert (mp.v_information(x, y).p_value <= 0.05).nonzero().tolist() == [[0]]
