import dataclasses

import numpy as np
import pytest
import xarray as xr
from scipy.stats import ttest_rel

import mechprobe as mp
from benchmarks.comparing import differing, simulate
from benchmarks.designs import design, mixed, numbers
from mechprobe.results.schema import build_result, map_axes, unit_axis
from tests.checkpoints import save_checkpoint


@pytest.fixture(scope="module")
def intact(llama, task):
    return mp.probe(llama, task)


def test_an_ablation_shows_where_it_acts_and_nowhere_before(llama, task, intact, tmp_path):
    ablated = mp.probe(llama, task, edits=[mp.Skip("attn_out", 1)])
    change = mp.compare(ablated, intact)
    np.testing.assert_allclose(change.bits, ablated.bits - intact.bits, atol=1e-6)
    assert (change.bits.sel(layer=0) == 0).all()
    assert (change.p_value.sel(layer=0) == 1).all()
    assert (change.p_value.sel(layer=1, site="attn_out") <= 0.05).any()
    assert change.attrs["comparison"] == "skip attn_out 1 minus intact"
    xr.testing.assert_allclose(mp.compare(intact, ablated).p_value, change.p_value)
    mp.save_result(change, tmp_path / "change.nc")
    assert mp.load_result(tmp_path / "change.nc").identical(change)
    page = mp.report(change, tmp_path / "change.html").read_text()
    assert "Did it change downstream?" in page and "The edit itself writes to 17 cells" in page


@pytest.mark.parametrize("protocol", ["paper", "calibrated"])
def test_the_interval_is_a_paired_t_interval_widened_for_training(llama, task, protocol):
    cell = {"protocol": protocol, "sites": "resid_post", "layers": 2, "positions": "last"}
    a, b = (mp.probe(llama, task, edits=e, **cell) for e in ([], [mp.Skip("mlp_out")]))
    values = [r.pointwise.dropna("example").values.ravel() for r in (a, b)]
    low, high = ttest_rel(*values).confidence_interval()
    change, margin = mp.compare(a, b), (high - low) / 2
    if protocol == "calibrated":
        margin = np.hypot(2**0.5 * margin, 1.96 * np.log2(72) / 36)
    assert (change.high - change.bits).item() == pytest.approx(margin, rel=1e-4)


@pytest.mark.parametrize("signal", [0, 4])
@pytest.mark.parametrize("case", [design([10] * 2), mixed(12, 10, 1)], ids=["few", "mixed"])
@pytest.mark.slow
def test_small_maps_with_the_same_information_seldom_differ(case, signal):
    assert differing([case] * 8, 60, signal, signal) <= 1 / 8


def test_numeric_maps_differ_in_bits_and_r2():
    random, case = np.random.default_rng(0), numbers(200)
    a, b = (simulate(case, 2, signal, random) for signal in (6, 1))
    change = mp.compare(a, b)
    assert (change.p_value < 0.05).all() and "max_bits" not in change.attrs
    np.testing.assert_allclose(change.r2, a.r2 - b.r2)
    np.testing.assert_allclose(change.a - change.b, change.bits, atol=1e-6)
    with pytest.raises(mp.MechprobeError, match="targets differ at example 0"):
        mp.compare(a, b.assign_coords(truth=b.truth + 1))


def test_versions_of_the_estimator_are_never_mixed(stored):
    old = mp.load_result(stored / "result-v1.nc")  # It names no estimator, so it has the first.
    new, pinned = (
        old.assign_attrs(estimator="calibrated-2"),
        old.assign_attrs(protocol="calibrated-1"),
    )
    for other in (old, pinned):
        with pytest.raises(mp.MechprobeError, match="estimators differ"):
            mp.compare(new, other)
    assert mp.compare(old, pinned).attrs["estimator"] == "calibrated-1"


def test_any_metric_pairs_by_named_position_and_head():
    def result(values, names):
        roles = ["last" if name == "last" else "span" for name in names]
        return build_result(
            mp.Measure("effect", "nats", "Effect"),
            dict.fromkeys(("effect", "low", "high", "p_value"), values.mean(0)),
            values,
            unit_axis([], None, None, [""] * 20, "pair"),
            map_axes(["head_out"], [0], [0, 1], names, roles, 3),
            {"task": "t", "model": "m", "analysis": "effect", "last_position": names.index("last")},
        )

    first, second = np.random.default_rng(0).standard_normal((2, 20, 1, 1, 2, 3))
    first[..., 0, 0] = np.nan
    a, b = result(first, ["last", "city"]), result(second[:, :, :, ::-1], ["city", "last"])
    change = mp.compare(a, b)
    np.testing.assert_allclose(
        change.high, ttest_rel(first, second).confidence_interval().high, atol=1e-5
    )
    assert change.p_value.isnull().sum() == 1 and change.attrs["last_position"] == 0
    with pytest.raises(mp.MechprobeError, match="metrics differ"):
        mp.compare(a, simulate(design([10] * 2), 2, 0, np.random.default_rng(0)))


def test_base_and_chat_pair_without_the_markup(tmp_path, task):
    template = "{evidence}\nQuestion: {question}\n Answer:"
    chat, base = (save_checkpoint(tmp_path / str(chat), chat=chat) for chat in (True, False))
    a, b = mp.probe(chat, task, layers=0), mp.probe(base, task, layers=0, template=template)
    assert a.sizes["position"] != b.sizes["position"]
    change = mp.compare(a, b)
    assert "".join(change.token.values) == " What is the colour of the door? Answer:"
    np.testing.assert_allclose(change.bits[..., -1], a.bits[..., -1] - b.bits[..., -1], atol=1e-6)


def test_added_evidence_pairs_and_other_passages_are_flagged(llama, task, intact):
    for form, flagged in (("{} The laptop is old.", False), ("The laptop is old. {}", True)):
        longer = dataclasses.replace(task, evidence=[form.format(e) for e in task.evidence])
        warnings = mp.compare(mp.probe(llama, longer), intact).attrs["warnings"]
        assert ("paired by their order" in warnings) == flagged


def test_results_that_cannot_be_paired_are_refused_with_the_reason(llama, task, intact):
    def other(task=task, **options):
        return mp.probe(llama, task, **options)

    for result, reason in [
        (other(seed=1), "seeds differ"),
        (other(protocol="paper"), "protocols differ"),
        (intact.sel(layer=[0, 1]), r"layers differ \(0-1 against 0-2\)"),
        (intact.sel(site=["mlp_out"]), "sites differ"),
        (other(dataclasses.replace(task, question="What colour?")), "tokens differ"),
        (other(task.select(range(30))), "30 and 36 examples"),
        (other(task.select([*range(1, 36), 0])), "labels differ at example 0"),
        (other(task.select([*range(3, 36), 0, 1, 2])), "another order"),
        (other(dataclasses.replace(task, groups=[i // 3 for i in range(36)])), "grouped"),
        (mp.compare(intact, intact), "already a difference"),
    ]:
        with pytest.raises(mp.MechprobeError, match=reason):
            mp.compare(result, intact)


def test_erasures_that_held_out_other_examples_are_refused(llama, task):
    by_label = task.select(np.argsort(task.labels, kind="stable"))
    erasures = (mp.Erase(layers=0, positions="last", seed=seed) for seed in (0, 1))
    with pytest.raises(mp.MechprobeError, match="different examples"):
        mp.compare(*(mp.probe(llama, by_label, edits=[e], positions="last") for e in erasures))
