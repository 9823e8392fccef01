import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.stats import norm

import mechprobe as mp
from benchmarks.designs import design
from benchmarks.estimators import nested_logistic
from mechprobe.probes.splits import assign_folds


def bits_on_a_line(means, shares):
    """H(X) - H(X | Y), for unit Gaussians about these means."""

    def surprise(x):
        density = norm.pdf(x, means) @ shares
        return -density * np.log2(density)

    return quad(surprise, min(means) - 9, max(means) + 9)[0] - norm.entropy() / np.log(2)


@pytest.fixture(params=[8, 96], ids=["tall", "wide"])
def data(request):
    case = design([20] * 3, d=request.param)
    x = case.draw(np.random.default_rng(0), 3, signal=5)
    return x, case.labels, mp.v_information(x, case.labels)


@pytest.mark.parametrize(
    ("means", "shares"),
    [
        ([0, 0.6], [0.5, 0.5]),
        ([0, 2], [0.5, 0.5]),
        ([0, 2], [0.9, 0.1]),
        ([0, 12], [0.5, 0.5]),
        # Least squares alone would mask the label in the middle.
        ([0, 2, 4], [0.3, 0.4, 0.3]),
    ],
)
def test_bits_match_the_known_information_of_gaussians(means, shares):
    random = np.random.default_rng(0)
    y = np.repeat(np.arange(len(means)), (6000 * np.array(shares)).astype(int))
    x = random.standard_normal((len(y), 3, 6))
    x[..., 0] += np.array(means)[y, None]
    estimate = mp.v_information(x @ random.standard_normal((6, 6)), y)
    assert estimate.bits.numpy() == pytest.approx(bits_on_a_line(means, shares), abs=0.05)


def test_accuracy_is_near_the_bayes_rate():
    case = design([2000] * 2, d=4)
    estimate = mp.v_information(case.draw(np.random.default_rng(0), 1, 2), case.labels)
    assert estimate.accuracy.item() == pytest.approx(norm.cdf(2**0.5), abs=0.015)


def test_the_benchmarks_truth_agrees_with_the_closed_form():
    assert design([9, 1]).true_bits(2) == pytest.approx(
        bits_on_a_line([0, 8**0.5], [0.9, 0.1]), abs=1e-3
    )


def test_bits_are_a_lower_bound_when_features_outnumber_examples():
    case = design([50] * 2, d=200)
    bits = mp.v_information(case.draw(np.random.default_rng(0), 8, 2.5), case.labels).bits
    assert 0.05 < bits.mean() < case.true_bits(2.5)


@pytest.mark.slow
def test_bits_are_no_fewer_than_scikit_learns():
    case = design([60] * 2, d=24)
    x = case.draw(np.random.default_rng(0), 2, 1.5).astype(float)
    theirs = [nested_logistic(x[:, cell], case.labels, case.groups) for cell in range(2)]
    assert mp.v_information(x, case.labels).bits.mean() > np.mean(theirs) - 0.03 > 0.2


@pytest.mark.parametrize("counts", [[50] * 4, [180, 20], [170, 25, 5]], ids=str)
@pytest.mark.parametrize("d", [16, 160])
def test_shuffled_labels_give_no_bits(counts, d):
    random, case = np.random.default_rng(0), design(counts, d=d)
    maps = [
        mp.v_information(case.draw(random, 12, 3), random.permutation(case.labels))
        for _ in range(3)
    ]
    assert all(abs(estimate.bits.mean()) < 0.04 for estimate in maps)
    assert sum(estimate.p_value.min() <= 0.05 for estimate in maps) <= 1


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1e3, 1e20, "each its own"])
def test_bits_do_not_depend_on_feature_scale(data, scale):
    x, y, plain = data
    if isinstance(scale, str):
        scale = np.logspace(-6, 6, x.shape[-1], dtype=np.float32)
    assert plain.bits.min() > 0.5
    assert (mp.v_information(x * scale, y).pointwise - plain.pointwise).abs().max() < 1e-3


def test_bits_do_not_depend_on_an_offset(data):
    x, y, plain = data
    assert (mp.v_information(x + 1000, y).bits - plain.bits).abs().max() < 1e-3


def test_constant_features_change_little(data):
    x, y, plain = data
    padded = np.concatenate([x, np.zeros_like(x[..., :2]), np.full_like(x[..., :2], 0.1)], -1)
    assert (mp.v_information(padded, y).bits - plain.bits).abs().max() < 0.01


@pytest.mark.parametrize("d", [4, 64])
@pytest.mark.parametrize("value", [0.0, 0.1, 700.0])
def test_a_constant_cell_has_no_bits_and_an_interval_about_zero(d, value):
    estimate = mp.v_information(np.full((40, d), value), [0] * 30 + [1] * 10)
    assert (estimate.bits, estimate.accuracy, estimate.p_value) == (0, 0.75, 1)
    assert estimate.low < 0 < estimate.high


def test_rounding_errors_that_follow_the_label_are_not_information():
    y = np.arange(40) % 2
    row = np.random.default_rng(0).standard_normal(32, dtype=np.float32)
    x = np.where(y[:, None] == 1, row + np.float32(1e-6), row)
    assert (x[0] != x[1]).all()
    assert mp.v_information(x, y).bits == 0


def test_a_separable_cell_nears_the_entropy_and_no_bound_passes_it():
    case = design([25] * 4)
    estimate = mp.v_information(case.draw(np.random.default_rng(0), 1, 50), case.labels)
    assert estimate.low < 1.95 < estimate.bits <= estimate.high <= 2 + 1e-12


@pytest.mark.parametrize("d", [30, 128])
def test_near_duplicates_leak_labels_unless_they_are_grouped(d):
    case = design([48] * 2, [4], d)
    random = np.random.default_rng(0)
    x = random.standard_normal((24, 8, d))[case.groups] + 0.01 * random.standard_normal((96, 8, d))
    assert mp.v_information(x, case.labels).bits.mean() > 0.8
    # An ungrouped inner split would tune a sure probe, which loses many bits on new groups.
    assert -0.2 < mp.v_information(x, case.labels, groups=case.groups).bits.mean() < 0.04


def test_grouped_copies_give_about_the_bits_of_the_originals():
    case = design([30] * 2, d=128)
    x = case.draw(np.random.default_rng(0), 4, 4)
    rows = np.repeat(np.arange(60), 3)
    copied = mp.v_information(x[rows], case.labels[rows], groups=rows)
    assert copied.bits.mean() > 0.4
    assert abs((copied.bits - mp.v_information(x, case.labels).bits).mean()) < 0.05


def test_an_examples_bits_owe_nothing_to_the_rest_of_its_fold(data):
    x, y, plain = data
    first, *rest = np.flatnonzero(assign_folds(y, np.arange(len(y)), 0) == 0)
    # Trading rows within the fold makes their labels wrong, and keeps each feature's scale.
    traded = x.copy()
    traded[rest] = x[rest[::-1]]
    pointwise = mp.v_information(traded, y).pointwise
    assert pointwise[rest].mean() < 0
    torch.testing.assert_close(pointwise[first], plain.pointwise[first])


@pytest.mark.parametrize(
    ("d", "conditional", "released"),
    [
        (6, False, [1.5453134891, 1.5152136379]),
        (6, True, [0.74151443, 0.7367502438]),
        (70, False, [1.5398351317, 1.5267901477]),
        (70, True, [0.6580591594, 0.6054340803]),
    ],
)
def test_the_estimator_gives_the_bits_of_release_6a74e7c(d, conditional, released):
    """Other bits need a new `estimator` name, so that stored results are never mixed with them."""
    x, y = np.random.default_rng(0).standard_normal((60, 2, d)), np.arange(60) % 3
    x[np.arange(60), :, y] += 4
    x[0, 1] *= 30
    baseline = x[:, 0, :1] if conditional else None
    estimate = mp.v_information(x, y, groups=np.arange(60) // 2, baseline=baseline)
    assert estimate.bits.tolist() == pytest.approx(released, abs=1e-7)
    assert estimate.estimator == "calibrated-2"
