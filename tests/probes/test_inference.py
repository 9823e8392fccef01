from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import mechprobe as mp
from benchmarks.calibration import control_alarms, coverage, estimate, noise, planted_found
from benchmarks.designs import DESIGNS, HARD_DESIGNS, design, mixed, numbers, random_design


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("2 labels of 10", "calibrated"),
        ("Skewed, 110 and 10", "calibrated"),
        ("30 groups of 4", "calibrated"),
        ("2 labels of 10", "paper"),
    ],
)
@pytest.mark.slow
def test_maps_of_noise_raise_few_false_alarms(name, protocol):
    alarms, _ = noise([DESIGNS[name]] * 40, protocol, cells=8)
    assert 40 * alarms <= stats.binom.ppf(0.95, 40, 0.05)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("2 labels of 10, 32 features", "calibrated"),
        ("12 groups of 10, each with one odd label", "calibrated"),
        ("12 groups of 2 labels with 5 paraphrases each", "calibrated"),
        ("A label in 3 groups of 20, among 100 lone examples", "calibrated"),
        ("Numbers in 10 groups of 8, 4 features", "calibrated"),
    ],
)
@pytest.mark.slow
def test_large_maps_of_few_independent_examples_raise_few_false_alarms(name, protocol):
    alarms, _ = noise([HARD_DESIGNS[name]] * 15, protocol, cells=100)
    assert 15 * alarms <= stats.binom.ppf(0.95, 15, 0.05)


@pytest.mark.slow
def test_random_designs_and_their_controls_raise_few_false_alarms():
    random = np.random.default_rng(0)
    cases = [random_design(random, numeric=n % 3 == 0) for n in range(12)]
    for alarms in (noise(cases, "calibrated")[0], *control_alarms(cases)):
        assert 12 * alarms <= 1


@pytest.mark.parametrize(
    ("case", "signal"),
    [(design([10] * 2, d=4), 10), (replace(mixed(14, 40, 20), kinship=0), 0.7)],
    ids=["few", "faint"],
)
def test_a_signal_in_few_examples_or_few_groups_passes_in_a_large_map(case, signal):
    random = np.random.default_rng(0)
    x = np.concatenate([case.draw(random, 3, signal), case.draw(random, 100)], 1)
    assert (estimate(case, x).p_value <= 0.05).nonzero().flatten().tolist() == [0, 1, 2]


def test_repeated_rows_in_different_groups_get_a_warning(recwarn):
    random, rows = np.random.default_rng(0), np.arange(40) % 20
    x, y = random.standard_normal((20, 2, 30))[rows], rows % 2
    assert not mp.v_information(x, y, groups=rows).warnings
    assert not mp.v_information(x.round()[..., :1], y).warnings
    assert not mp.v_information(np.stack([x[:, 0], random.normal(size=(40, 30))], 1), y).warnings
    (warning,) = mp.v_information(x, y).warnings
    assert (
        "40 examples have repeated features in different groups, such as examples 0 and 20"
        in warning
    )
    assert str(recwarn.pop().message) == warning


@pytest.mark.parametrize(
    "name",
    [
        "2 labels of 10",
        "Skewed, 110 and 10",
        "30 groups of 4",
        "12 groups of 10, each with one odd label",
        "Numbers in 20 groups of 5",
    ],
)
@pytest.mark.slow
def test_a_planted_cell_is_found(name):
    assert planted_found(DESIGNS[name], maps=10, signal=5) >= 0.8


@pytest.mark.parametrize(
    ("case", "protocol"),
    [
        (design([10] * 2, d=4), "calibrated"),
        (design([40, 10], d=4), "calibrated"),
        (design([24] * 2, [8, 4, 4, 2, 2, 2, 1, 1], d=4), "calibrated"),
        (numbers(60, 3, d=4), "calibrated"),
        (design([30] * 2, d=4), "paper"),
    ],
    ids=["few", "skewed", "unequal-groups", "numbers", "paper"],
)
@pytest.mark.slow
def test_intervals_cover_the_probes_score_on_fresh_data(case, protocol):
    assert coverage(case, protocol, signal=1.5, trials=60, batch=30) >= 0.9


@pytest.mark.slow
def test_intervals_cover_where_each_label_of_a_balanced_group_fails_as_one():
    assert coverage(mixed(10, 20, 10), "calibrated", signal=2, trials=100) >= 0.93
