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
