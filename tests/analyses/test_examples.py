"""Which examples a probe uses and how they are grouped, and its rates as a detector."""

import numpy as np
import pytest
from sklearn import metrics

import mechprobe as mp
from mechprobe.stats.shared_values import value_keys
from mechprobe.tasks.twins import effective_groups


def simulated(count):
    y = np.arange(count) % 4 == 0
    return np.random.default_rng(0).normal(size=(count, 6)) + 2 * np.eye(6)[0] * y[:, None], y * 1


@pytest.mark.parametrize("protocol", ["calibrated", "paper"])
def test_a_probes_rates_are_those_of_its_held_out_scores(protocol):
    x, y = simulated(400)
    acts = mp.as_activations(x, y, is_test=np.arange(400) >= 200)
    result = mp.probe(acts, protocol=protocol, fpr=0.1).squeeze()
    # Within a label, an example's bits rise with the probability that it gives the truth.
    bits, y = result.pointwise.values[200:], y[200:]
    if protocol == "calibrated":
        truth = 2.0**bits * np.where(y, 0.25, 0.75)
        scores = np.where(y, truth, 1 - truth)
        wrong, caught, _ = metrics.roc_curve(y, scores, drop_intermediate=False)
        assert result.auroc == pytest.approx(metrics.roc_auc_score(y, scores), abs=1e-3)
        assert result.recall == pytest.approx(caught[wrong <= 0.1].max())
    assert 0 < result.auroc_low < result.auroc < result.auroc_high < 1
    assert (result.attrs["positive"], result.attrs["negatives"]) == ("1", 150)


def test_too_few_negatives_are_said_and_bad_options_refused():
    acts = mp.as_activations(*simulated(80))
    assert "Too few negatives" in " ".join(mp.summary_of(mp.probe(acts)).lines())
    told = " ".join(mp.summary_of(mp.probe(acts, fpr=0.1, positive=0)).lines())
    assert 'Recall of "0" at 10% false positives' in told
    assert "Too few" not in told
    for options in ({"fpr": 1}, {"fpr": "1%"}, {"positive": "yes"}):
        with pytest.raises(mp.MechprobeError, match=f"{next(iter(options))} can't be"):
            mp.probe(acts, **options)


def test_a_rare_label_is_left_out_with_a_count():
    x, y = simulated(80)
    labels, groups = ["x", "x", "x", "y", *map(str, y[4:])], [0, 0, 1, *range(3, 80)]
    result = mp.probe(mp.as_activations(x, labels, groups), controls=True)
    rest = mp.probe(mp.as_activations(x[4:], y[4:], groups[4:]))
    np.testing.assert_array_equal(result.pointwise[4:], rest.pointwise)
    assert result.pointwise[:4].isnull().all()
    assert result.attrs["max_bits"] == rest.attrs["max_bits"]
    assert "Left out 4 examples of 2 labels" in " ".join(mp.summary_of(result).lines())
    with pytest.raises(mp.MechprobeError, match="Too few examples of the label"):
        mp.probe(mp.as_activations(x, [*"ab" * 5, *(f"id{n}" for n in range(70))]))


def test_wordings_of_one_target_invent_no_bits():
    random, thing = np.random.default_rng(0), np.arange(150) % 30
    x = random.normal(size=(30, 64))[thing] + random.normal(size=(150, 64)) / 10
    y = random.normal(size=30)[thing]
    assert mp.v_information(x, y, groups=range(150), numeric=True).r2 > 0.9
    assert mp.v_information(x, y, numeric=True).p_value > 0.05
    assert len(set(mp.probe(mp.as_activations(x, y, numeric=True)).group.values)) == 30
    task = mp.ProbeTask(prompts=[f"Wording {n}" for n in range(150)], targets={"y": y.tolist()})
    assert effective_groups(task)[0] == [f"like-{n}" for n in thing]


def test_a_scale_and_a_floor_group_nothing_and_twins_stay_together():
    assert value_keys([n % 7] for n in range(70)) == list(range(70))
    floored = [[0.0]] * 20 + [[n / 7] for n in range(1, 21)] * 2
    assert value_keys(floored) == [*range(40), *range(20, 40)]
    assert value_keys(floored, [*range(59), 20])[39::20] == [20, 20]


def test_drift_is_named_and_a_sorted_file_is_not_taken_for_it():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(150, 16)), random.normal(size=150)
    with pytest.warns(UserWarning, match="drift with their order"):
        mp.v_information(x.cumsum(0), y.cumsum(), numeric=True)
    assert not mp.v_information(x + np.sort(y)[:, None], np.sort(y), numeric=True).warnings


def test_balanced_twins_in_a_regular_order_do_not_drift():
    y = np.tile([0, 1, 1, 0], 25)  # Each group begins with the label that the last one ended on.
    x = np.random.default_rng(0).normal(size=(100, 4)) + np.linspace(0, 20, 100)[:, None]
    assert not mp.v_information(x, y, groups=np.arange(100) // 2).warnings
