import numpy as np
import pandas as pd
import pytest

import mechprobe as mp


def test_select_takes_numbers_a_slice_or_a_mask(task):
    expected = task.evidence[::3]
    for chosen in (np.arange(0, 36, 3), slice(0, 36, 3), np.array(task.labels) == "red"):
        assert task.select(chosen).evidence == expected
    for chosen in ([36], [True, False], [0.5]):
        with pytest.raises(mp.MechprobeError, match="has no example"):
            task.select(chosen)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
@pytest.mark.parametrize("field", ["labels", "groups"])
def test_a_missing_value_never_becomes_a_label_or_a_group(field, gap):
    columns = {"labels": ["a", "b"], field: ["a", gap]}
    with pytest.raises(mp.MechprobeError, match=rf"{field}\[1\] is missing"):
        mp.ProbeTask("Q?", ["x", "y"], **columns)


def test_answers_may_be_numbers_lists_or_missing():
    assert mp.ProbeTask("Q?", ["x", "y"], [0, 1], answers=np.arange(2)).answers == [["0"], ["1"]]
    mixed = mp.ProbeTask("Q?", ["x", "y"], [0, 1], answers=pd.Series([["a", "b"], None]))
    assert mixed.answers == [["a", "b"], []]


def of_ids():
    ids = [[0, 1], [0, 1], [2, 1]]
    return mp.tasks.TokenTask(ids, [2, 3, 2], [1, 2, 1], ["i", "j"], ["other"] * 2)


def test_ids_make_the_same_kind_of_task_as_text():
    task = of_ids().select([2, 0])
    assert type(task) is mp.ProbeTask
    assert (task.input_ids, task.answer_ids) == ([[2, 1], [0, 1]], [2, 2])
    assert (task.labels, task.tokens) == (["1", "1"], ["i", "j"])


@pytest.mark.parametrize("mixed", [{"input_ids": [[1]], "answer_ids": [2]}, {"tokens": ["a"]}])
def test_text_and_ids_are_not_mixed(mixed):
    with pytest.raises(mp.MechprobeError, match="either text or ids"):
        mp.ProbeTask(prompts=["Oslo is in"], **mixed)


def test_what_needs_text_refuses_ids(tmp_path):
    with pytest.raises(mp.MechprobeError, match="Give a task of text"):
        mp.tasks.with_newlines(of_ids())
    with pytest.raises(mp.MechprobeError, match="holds text"):
        mp.tasks.write_tasks(of_ids(), tmp_path / "ids.csv")


def test_hashes_are_those_that_stored_files_hold():
    spans = {"s": ["b", (0, 1)]}
    prompts = mp.ProbeTask(
        prompts=["a b", "c d"], targets={"x": [1, 2]}, spans=spans, is_test=[0, 1]
    )
    asked = mp.ProbeTask("Où?", [" à Paris\n", "à Lyon"], [1, 2])
    hashes = [(t.digest()[:16], t.example_digests()[0]) for t in (of_ids(), prompts, asked)]
    assert hashes == [
        ("7a3dc22826e14efc", "19211502410f8ae7"),
        ("178637aba78ded1a", "c1d433d0f69edaf9"),
        ("a6ba4504ee8facbe", "c52dd2fd84ab7c7b"),
    ]
