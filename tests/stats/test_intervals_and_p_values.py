import numpy as np
import pytest
import torch
from scipy import stats

from mechprobe.stats.intervals import interval, ratio_interval
from mechprobe.stats.student import mean_interval
from mechprobe.stats.whole_map import flipped_p, summarize_scores, whole_map_interval, whole_map_p


def test_plain_samples_get_students_interval():
    expected = stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert mean_interval([1, np.nan, 2, 6]) == pytest.approx((3, *expected))
    assert mean_interval([2, 2]) == (2, 2, 2)
    np.testing.assert_array_equal(mean_interval([2]), [2, np.nan, np.nan])


def test_without_groups_the_interval_is_students():
    values = np.random.default_rng(0).standard_normal((15, 2, 3))
    mean, low, high = interval(values)
    np.testing.assert_allclose(mean, values.mean(0))
    np.testing.assert_allclose((low, high), stats.ttest_1samp(values, 0).confidence_interval())


def test_with_equal_groups_the_interval_is_students_on_their_means():
    values = np.random.default_rng(0).standard_normal((8, 3))
    _, low, high = interval(values.flatten(), np.repeat(list("abcdefgh"), 3))
    np.testing.assert_allclose(
        (low, high), stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    )


def test_intervals_cover_with_very_unequal_groups():
    groups = np.repeat(np.arange(8), [30, 10, 3, 2, 2, 1, 1, 1])
    _, low, high = interval(np.random.default_rng(0).standard_normal((8, 2000))[groups], groups)
    assert ((low < 0) & (high > 0)).double().mean() > 0.9


def test_unscored_examples_are_left_out():
    values = np.random.default_rng(0).standard_normal(12)
    padded = np.concatenate([values, np.full(5, np.nan)])
    np.testing.assert_allclose(interval(padded), interval(values))
    assert whole_map_p(padded) == whole_map_p(values)
    assert interval(padded[11:])[1].isnan()


@pytest.mark.parametrize("two_sided", [False, True])
def test_p_values_match_an_exact_max_t_test_on_the_groups(two_sided):
    values = np.random.default_rng(0).standard_normal((9, 2, 4)) + np.array([0, 0.4, 1, -1])
    flips = 2 * np.indices([2] * 9).reshape(9, -1).T - 1
    t = stats.ttest_1samp(flips[..., None] * values.sum(1), 0, axis=1).statistic
    t = np.abs(t) if two_sided else t
    exact = (t.max(1, keepdims=True) >= t[-1]).mean(0)
    p = flipped_p(values.reshape(18, 4), np.arange(18) // 2, two_sided=two_sided)
    assert p.numpy() == pytest.approx(exact)


def test_copies_of_a_cell_cost_nothing_and_other_cells_do():
    random = np.random.default_rng(0)
    # More groups than are flipped one by one, and more cells than are read at once.
    cell = torch.from_numpy(stats.zscore(random.standard_normal((600, 1))) + 2.5 / 600**0.5)
    alone = whole_map_p(cell)
    assert alone < 0.02
    assert (whole_map_p(cell.expand(600, 1500)) == alone).all()
    others = torch.from_numpy(random.standard_normal((600, 1500)))
    assert whole_map_p(torch.cat([cell, others], 1))[0] > 0.5


def test_few_groups_bound_the_p_value_and_an_unscored_cell_has_none():
    values = np.stack([-np.arange(1.0, 13), np.zeros(12), np.full(12, np.nan)], 1)
    summary = summarize_scores(values, np.arange(12) // 3, two_sided=True)
    np.testing.assert_array_equal(summary.mean, [-6.5, 0, np.nan])
    np.testing.assert_array_equal(summary.p_value, [2 / 16, 1, np.nan])


@pytest.mark.parametrize("count", [2, 3, 12, 40])
@pytest.mark.parametrize("shared", [0, 3])
def test_whole_map_intervals_cover_every_cell_together(count, shared):
    random, groups, covered = np.random.default_rng(0), np.arange(2 * count) // 2, 0
    for seed in range(150):
        values = (
            random.normal(size=(2 * count, 30)) + shared * random.normal(size=(count, 1))[groups]
        )
        low, high = whole_map_interval(values + np.arange(30), groups, seed)
        covered += bool(((low.numpy() < np.arange(30)) & (np.arange(30) < high.numpy())).all())
    assert covered >= stats.binom.ppf(0.01, 150, 0.95)


def test_copies_and_constant_cells_do_not_widen_a_whole_map_interval():
    cell = np.random.default_rng(0).standard_normal((20, 1))
    _, high = whole_map_interval(np.concatenate([np.tile(cell, 500), np.zeros((20, 500))], 1))
    assert high[0].item() == pytest.approx(interval(cell)[2].item(), abs=0.03)
    assert high[-1] == 0


@pytest.mark.parametrize(
    "shape", [stats.expon(), stats.lognorm(1)], ids=["exponential", "lognormal"]
)
def test_skewed_scores_raise_few_false_alarms_and_an_effect_is_found(shape):
    random, alarms, found = np.random.default_rng(0), 0, 0
    for seed in range(60):
        values = shape.rvs((30, 50), random) - shape.mean()
        alarms += bool(whole_map_p(values, seed=seed, two_sided=True).min() <= 0.05)
        values[:, 0] += (-1) ** seed * 1.5 * shape.std()
        found += bool(whole_map_p(values, seed=seed, two_sided=True)[0] <= 0.05)
    assert alarms <= 3
    assert found >= 56


def test_a_large_effect_passes_beside_small_skewed_cells_in_any_unit():
    random = np.random.default_rng(0)
    values = np.c_[random.normal(5, 1, 8), 1e-3 * random.lognormal(0, 2, (8, 200))]
    p = whole_map_p(values, two_sided=True)
    assert p[0] <= 0.05
    for unit in (1e-25, 1e25):
        np.testing.assert_allclose(whole_map_p(unit * values, two_sided=True), p, atol=2e-3)


def test_a_ratios_ends_are_where_students_test_of_it_starts_to_reject():
    random = np.random.default_rng(0)
    total = np.tile(random.normal(2, 1, 6), 2)
    noise = random.normal(size=6)
    scores = 0.4 * total + np.r_[noise, -noise]  # Its residuals are symmetric.
    ratio, *ends = map(float, ratio_interval(torch.tensor(scores), torch.tensor(total)))
    assert ratio == pytest.approx(0.4)
    for end in ends:
        assert stats.ttest_1samp(scores - end * total, 0).pvalue == pytest.approx(0.05)


@pytest.mark.parametrize("mean", [0.2, 0.5, 3])
def test_a_ratios_interval_covers_where_the_total_is_uncertain(mean):
    random, covered, groups = np.random.default_rng(0), [], np.arange(24) // 2
    for _ in range(100):
        total = torch.tensor(random.normal(mean, 1, 12)[groups])
        scores = 0.4 * total[:, None] + torch.tensor(random.normal(0, 0.3, (12, 20))[groups])
        scores[:2, 0] = torch.nan
        _, low, high = ratio_interval(scores, total, groups)
        covered.append((low < 0.4) & (high > 0.4))
        _, least, most = interval(total, groups)
        assert low[1].isinf() == (least < 0 < most)
    assert torch.stack(covered).double().mean() > 0.93
