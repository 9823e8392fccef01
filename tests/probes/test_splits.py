import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.probes.splits import assign_folds, check_labels, holdout, shuffle_labels
from mechprobe.stats.groups import encode


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.integers(12, 50), st.integers(2, 3), st.integers(3, 30))
def test_any_accepted_task_splits_by_whole_groups_and_gives_finite_values(seed, n, kinds, count):
    random = np.random.default_rng(seed)
    y, _ = encode("y", random.integers(0, kinds, n))
    groups, _ = encode("groups", random.integers(0, count, n))
    try:
        check_labels(y, groups)
    except mp.MechprobeError:
        assume(False)
    folds = assign_folds(y, groups, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    train, test = (rows.numpy() for rows in holdout(y, groups, seed))
    assert sorted([*train, *test]) == list(range(n))
    assert not set(groups[train]) & set(groups[test])
    assert set(y[train]) == set(y)
    estimate = mp.v_information(random.standard_normal((n, 2, 12)), y, groups=groups, seed=seed)
    assert all(np.isfinite(values).all() for values in estimate.measures().values())


def test_splits_keep_the_labels_shares():
    y = np.repeat([0, 1, 2], [70, 25, 5])
    folds = assign_folds(y, np.arange(100), 0)
    assert [np.bincount(y[folds == fold]).tolist() for fold in range(5)] == [[14, 5, 1]] * 5
    assert np.bincount(y[holdout(y)[1]]).tolist() == [14, 5, 1]


def test_shuffled_labels_say_nothing_of_a_groups_size():
    short, long = ["name", "name", "stop"], ["verb"] * 7 + ["stop"]
    y, sizes = (short + long) * 300, [3, 8] * 300
    shuffled = np.array(shuffle_labels(y, np.repeat(np.arange(600), sizes)))
    in_short = np.repeat(sizes, sizes) == 3
    assert (shuffled[in_short] == "name").mean() == pytest.approx(2 / 11, abs=0.05)


def test_shuffling_keeps_the_counts_and_how_labels_sit_in_groups():
    y, groups = np.repeat(["a", "b"], [24, 12]), np.arange(36) // 3
    shuffled = np.array(shuffle_labels(y, groups))
    assert sorted(shuffled) == sorted(y) and (shuffled != y).any()
    assert (shuffled.reshape(12, 3) == shuffled[::3, None]).all()
    twins = np.array(shuffle_labels([0, 1] * 20, np.arange(40) // 2)).reshape(20, 2)
    assert (twins.sum(1) == 1).all() and 0 < twins[:, 0].sum() < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fraction": 1}, "between 0 and 1"), ({"groups": [0, 0, 1, 1]}, "nothing to train on")],
)
def test_an_impossible_holdout_is_an_error(options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        holdout([0, 0, 1, 1], **options)
