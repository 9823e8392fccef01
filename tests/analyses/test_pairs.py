import dataclasses
import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import mechprobe as mp
from mechprobe.analyses.patching.patch import patch


def one_cell(model, task, **options):
    return patch(model, task, "resid_post", 1, "last", **options)


def pairs_of(result):
    return list(zip(result.donor.values.tolist(), result.recipient.values.tolist(), strict=True))


def test_a_group_is_paired_in_both_directions_and_twins_stand_in_for_groups(llama, doors):
    expected = {p for g in range(0, 24, 3) for p in itertools.permutations(range(g, g + 3), 2)}
    for task in (doors, dataclasses.replace(doors, groups=None, labels=[])):
        result = one_cell(llama, task)
        assert sorted(pairs_of(result)) == sorted(expected)
        assert len(set(result.group.values)) == 8
    assert "twins were found" in result.notes


def test_the_interval_is_students_over_the_groups(llama, doors):
    result = one_cell(llama, doors).squeeze()
    means = result.pointwise.groupby("group").mean().values
    ends = stats.ttest_1samp(means, 0).confidence_interval()
    np.testing.assert_allclose([result.low, result.high], ends, atol=1e-6)
    assert result.share_low < result.share < result.share_high


def test_pairs_that_share_an_example_or_a_group_are_one_unit(llama, doors):
    result = one_cell(llama, doors, pairs=[(0, 4), (5, 6), (9, 10), (12, 13)])
    assert pairs_of(result) == [(0, 4), (5, 6), (9, 10), (12, 13)]
    assert list(Counter(result.group.values).values()) == [2, 1, 1]
    star = one_cell(llama, dataclasses.replace(doors, groups=None), pairs=[(0, 1), (0, 4), (0, 7)])
    assert star.low.isnull().all() and "1 independent group," in star.warnings


def test_unrelated_prompts_are_paired_across_answers_with_a_warning(llama):
    answers = ["red", "green"] * 7
    task = mp.ProbeTask(prompts=[f"Door {i} is" for i in range(14)], answers=answers)
    for groups, units in ((None, 7), ([f"{a}{i // 4}" for i, a in enumerate(answers)], 4)):
        result = one_cell(llama, dataclasses.replace(task, groups=groups))
        assert "differ in more than the answer" in result.warnings
        assert all(answers[d] != answers[r] for d, r in pairs_of(result))
        assert len(set(result.group.values)) == units


def test_a_large_group_gives_pairs_in_proportion_to_its_size(llama, doors):
    answers = ["red"] * 18 + ["green"] * 6
    task = dataclasses.replace(doors, answers=answers, groups=["all"] * 24)
    pairs = pairs_of(one_cell(llama, task))
    assert len(pairs) <= 48 and {d for d, _ in pairs} == set(range(24))
    assert all(answers[d] != answers[r] and (r, d) in pairs for d, r in pairs)


def test_one_wording_with_many_answers_is_paired_one_to_one(llama):
    names = [first + second for first in "ABCD" for second in "xyz"]
    task = mp.ProbeTask(prompts=[f"It is {name}, so it is" for name in names], answers=names)
    result = one_cell(llama, task)
    assert sorted(result.recipient.values) == list(range(12)) and len(set(result.group.values)) == 6


def test_fewer_pairs_are_spread_over_the_groups(llama, doors):
    result = one_cell(llama, doors, max_pairs=16)
    assert set(Counter(result.group.values).values()) == {2} and "16 of 48 pairs" in result.notes
    assert one_cell(llama, doors, max_pairs=1).sizes["pair"] == 1


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"answers": None}, {}, "rows 2, 3, 4, 5, 6, 7: the example has no answer"),
        ({}, {"pairs": [(0, 1), (0, 3)]}, "rows 2, 5: .* are the same, 'red'"),
        (
            {"answers": ["red", "red door", *"abcd"]},
            {},
            "rows 2, 3: .*'red' is the start of 'red d",
        ),
        ({"answers": ["red"] * 6}, {}, "every example has the same answer"),
        ({}, {"pairs": [(0, 6)]}, "examples 0 to 5"),
        ({}, {"pairs": [0, 1]}, "pairs takes a list"),
        ({}, {"pairs": [(0, 1)], "drop_unmatched": True}, "would change the numbers"),
        ({}, {"method": "fast"}, "exact, screened"),
        ({}, {"max_pairs": 0}, "1 or more"),
    ],
)
def test_bad_input_is_refused_with_its_rows(llama, twins, changes, options, message):
    task = dataclasses.replace(twins, rows=range(2, 8), **changes)
    with pytest.raises(mp.MechprobeError, match=message):
        one_cell(llama, task, **options)
