import json

import numpy as np
import pytest

import mechprobe as mp
from mechprobe.plot.layout import panels_of
from mechprobe.reports.content import run_text
from mechprobe.results.cells import ranked
from mechprobe.results.table import Setting, combine
from tests.plot.synthetic import (
    add_controls,
    add_patching,
    add_usage,
    findings,
    like_the_demo,
    make_difference,
    make_lens,
    make_neurons,
    make_numeric,
    make_patched,
    make_result,
    make_steered,
    make_transfer,
)


def said(result):
    return " ".join(findings(result))


def verdicts(result):
    return [answer.verdict for answer in mp.summary_of(result).answers]


def test_best_cells_are_the_planted_ones_in_order():
    first, second, third = ranked(make_result(layers=[3, 5, 8, 13]), 3)
    assert first.where == {"site": "attn_out", "layer": 8, "position": 4}
    assert str(first) == 'attn_out, layer 8, token "code" (position 4)'
    assert first.value == pytest.approx(0.9, abs=0.04)
    assert (second.where["layer"], second.words["position"]) == (13, 'token ":" (position 9)')
    assert (second.passes, third.passes) == (True, False)


def test_a_cell_that_passes_outranks_a_higher_one_that_does_not():
    result = make_result()
    result.p_value[-1, 2, 4] = np.nan
    assert ranked(result, 1)[0].where["position"] == 9


def test_a_difference_is_ranked_by_size_and_names_its_sides():
    result = make_difference("skipped minus intact")
    (best,) = ranked(result, 1)
    assert best.value < -0.8
    assert f"{best.value:.2f} bits" in findings(result)[0]
    assert "skipped minus intact" in said(result)
    assert "0 above zero and 2 below" in said(result)


def test_the_first_finding_says_where_and_how_much():
    result = make_result()
    first = findings(result)[0]
    assert 'attn_out, layer 2, token "code"' in first
    assert f"{float(result.bits.max()):.2f} of 1.00 possible bits" in first
    assert "2 of 120 cells pass" in said(result)


def test_a_plateau_is_not_reported_as_one_place():
    result = make_result(layers=[3, 5, 8, 13])
    assert "No other cell ties" in said(result)
    result.bits[0, 1:, -1], result.p_value[0, 1:, -1] = [0.85, 0.86, 0.87], 0.001
    result.low[0, 1:, -1] = 0.7
    result.bits[1, 0, -1] = 0.88  # As high, but it doesn't pass.
    assert "4 cells tie, in layers 5, 8, 13 of resid_post and attn_out" in findings(result)[0]
    assert "layer 8," not in findings(result)[0]
    assert "0.87 bits, at resid_post, layer 13; layer 5 is the first to tie" in said(result)


@pytest.mark.parametrize("make", [make_result, make_difference])
def test_noise_is_not_called_a_finding(make):
    result = make(peak=0)
    assert verdicts(result)[0] == "Not shown"
    assert "could be chance" in said(result)


def test_what_was_not_tested_is_said():
    held, more, used = mp.summary_of(make_result()).lines()[:3]
    assert held.startswith("Is it held? Yes.")
    assert more.startswith("Is it more than the text? Not tested.")
    assert used.startswith("Is it used? Not tested.")
    assert "--controls" in more
    assert "--patch" in used
    assert "depend on the size" in said(make_result(protocol="paper"))


@pytest.mark.parametrize("add", [add_controls, add_usage])
def test_bits_from_another_probe_than_the_maps_are_said_to_be(add):
    assert "always use the calibrated probe" in said(add(make_result(protocol="paper")))
    assert "calibrated probe" not in said(add(make_result())) + said(make_result(protocol="paper"))


def test_controls_are_reported_whichever_way_they_fall():
    good = said(add_controls(make_result()))
    assert "a bag of tokens gives 0.30 bits" in good
    assert "the best adds 0.40 bits" in good
    assert "With shuffled labels, no cell passes" in good
    bad = said(add_controls(make_result(), bag=0.95, beyond=0.1, shuffled=0.3))
    assert "No cell is shown to add anything" in bad
    assert "distrust this map" in bad


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({}, "Yes"),
        ({"bag": 0.95, "beyond": 0.1}, "Not shown"),
        ({"bag": 0.95}, "Unclear"),
        ({"beyond": 0.1}, "Unclear"),
    ],
)
def test_more_than_the_text_needs_both_a_lead_and_added_bits(options, verdict):
    result = add_controls(make_result(), **options)
    assert verdicts(result)[1] == verdict
    assert f"more than the text? {verdict}." in mp.summary_of(result).line()


def test_random_weights_that_read_as_much_leave_it_unclear():
    result = add_controls(make_result())
    result.control_bits[1, 0, 0, 0] = 0.9
    assert verdicts(result)[1] == "Unclear"
    assert "random weights gives 0.90" in findings(result)[1]


def test_a_users_baseline_can_be_the_one_that_explains_the_map():
    result = add_controls(make_result()).assign_coords(baseline=["bag_of_tokens", "distinct"])
    result.baseline_bits[1] = 0.9
    assert '"distinct" gives 0.90 bits' in findings(result)[1]
    assert verdicts(result)[1] != "Yes"


def test_any_subset_of_the_controls_is_told():
    result = add_controls(make_result())
    assert verdicts(result.drop_dims("control"))[1] == "Yes"
    assert verdicts(result.drop_dims("baseline"))[1] == "Unclear"
    untrained = result.drop_dims("baseline").sel(control=["random_weights"])
    assert verdicts(untrained)[1] == "Not tested"
    assert "With random weights, 1 of 120" in said(untrained)


def test_terms_are_defined_where_they_appear():
    plain, patched = (" ".join(mp.summary_of(r).lines()) for r in (make_result(), make_patched()))
    assert "bits: V-information" in plain
    assert "share: " not in plain
    assert "share: what patching" in patched


def test_patching_tells_the_streams_larger_share_before_the_components_that_lead():
    result = add_patching(make_result())
    first = findings(result)[0]
    assert first.startswith("Is it used? Yes. The answer depends on 3 of 120 cells, at the last")
    assert "resid_post is used at the last token in layer 3 (a share of up to 100%)" in first
    assert first.endswith(
        "Of the parts that write to the stream, patching moves it most at "
        "attn_out 1 (a share of 46%) and mlp_out 2 (-23%)."
    )
    assert "3 used only, 2 held only" in said(result)
    assert "held-only cells have a share of 3%" in said(result)


def test_the_stream_alone_is_told_by_position_and_layers():
    result = make_patched().sel(site=["mlp_out"]).assign_coords(site=["resid_post"])
    assert 'resid_post is used at the span "city" in layer 1' in findings(result)[0]


def test_a_larger_share_that_does_not_pass_is_named_too():
    result = make_patched(heads=3)
    assert "is larger" not in findings(result)[0]
    where = {"layer": 0, "head": 0, "position": result.position[0]}
    result.share.loc[where], result.p_value.loc[where] = 0.45, 0.07
    result.logit_diff.loc[where] = 9
    assert "-30%). The share is larger at head_out, layer 0, head 0," in findings(result)[0]
    assert findings(result)[0].endswith("(45%), which doesn't pass the test.")


def test_a_share_too_small_to_matter_is_not_use():
    result = make_patched(heads=3)
    assert "head 1.2 (a share of -30%)" in findings(result)[0]
    assert verdicts(result.assign(share=result.share / 10))[0] == "Not shown"


@pytest.mark.parametrize("result", [make_patched(), add_patching(make_result())])
def test_no_use_is_claimed_of_a_model_that_cannot_tell_the_pairs_apart(result):
    result = result.assign_attrs(distinguishes=0)
    assert verdicts(result)[0] == "Unclear"
    assert "doesn't tell the pairs apart" in findings(result)[0]
    assert "attn_out 1" not in said(result)


def test_the_lens_tells_the_course_of_the_answer():
    first = findings(make_lens())[0]
    assert "peaks at +9.50 nats in layer 2, and is +3.60 nats at layer 3" in first
    assert "The answer leads its rival in layers 2-3" in first
    assert "The rival leads the answer in layer 0" in first


def test_a_transfer_tells_its_outcomes_apart():
    mixed, reversed_only = make_transfer(), make_transfer(peak=0)
    assert "transfers at 2 of 120 cells (layers 2-3) and reverses at 1" in findings(mixed)[0]
    assert "AUROC of 0.04" in said(mixed)
    assert verdicts(reversed_only) == ["No, it reverses"]
    assert verdicts(reversed_only.sel(site=["mlp_out"])) == ["Nothing found"]


def test_numbers_are_told_with_r2_and_no_maximum():
    result = make_numeric()
    first = findings(result)[0]
    assert f"R² of {float(result.r2[0, 2, 0, 0]):.2f} for latitude" in first
    assert "possible" not in first


@pytest.mark.parametrize(("positions", "leader"), [([*range(10)], "layer 3"), ([9], "layer 2")])
def test_a_difference_is_led_by_what_changed_downstream_with_both_values(positions, leader):
    skip = {"name": "skip", "site": "attn_out", "layers": [2]}
    sides = [{"edits": json.dumps([skip]), "edited": json.dumps([positions])}, {"edits": "[]"}]
    result = make_difference("skip minus intact", sides=sides)
    first = findings(result.assign(a=result.bits + 1, b=result.bits * 0 + 1))[0]
    assert first.startswith(
        "Did it change downstream? Yes. Apart from the cells that the edit writes to, "
        f"the maps differ most at attn_out, {leader}"
    )
    assert "from 1.00 (intact) to 0." in first


def test_erasure_does_not_headline_the_last_layer():
    def erased(*used, onward=False):
        return add_usage(make_result(), used=used, n_layers=3, onward=onward)

    assert "at layer 1 lowers" in findings(erased(0, 1, 5))[2]
    for result in (erased(0, 0, 5), erased(5, 5, 5, onward=True)):
        assert verdicts(result)[2] == "Unclear"
        assert "where harm is certain" in findings(result)[2]


def test_erasure_says_when_its_measure_sat_at_the_ceiling():
    unmoved = (-0.2, -0.19, 0.1)
    stuck = findings(add_usage(make_result(), used=unmoved, intact=-0.001))[2]
    assert "sat at its ceiling at layers 0-1: the right answer's probability, 99.9%" in stuck
    assert "ceiling" not in said(add_usage(make_result(), used=unmoved, intact=-0.5))


def test_use_is_claimed_only_where_its_interval_is_above_zero():
    used = said(add_usage(make_result()))
    assert "from layer 1 onward lowers the right answer's log2-probability by 1.50 more" in used
    assert "2 of 3 layers" in used
    assert "in up to 8% of runs" in used
    assert "layer 2, a new probe reads 0.20 bits at the last token, against 0.80 before" in used
    assert "Even intact" not in used
    assert "isn't shown to harm" in said(add_usage(make_result(), used=(0.2, -1.0)))


def test_erasure_on_a_model_that_only_guesses_is_qualified():
    said_of_guess = said(add_usage(make_result(), intact=-1.04))
    assert "-1.04, no better than a guess from the labels' shares (-1.00)" in said_of_guess


def test_hardest_lists_the_lowest_held_out_examples_at_the_best_cell():
    result = make_result()
    result.pointwise[:10] = np.nan
    own = result.pointwise.values[:, -1, 2, 4]
    expected = sorted(range(10, 20), key=lambda example: own[example])
    table = mp.hardest(result, 15)
    assert table.index.tolist() == expected
    assert table.row.tolist() == [example + 2 for example in expected]
    assert table.bits.tolist() == own[expected].tolist()
    assert table.excerpt.iloc[0].startswith(f"Passage {expected[0]} ")


@pytest.mark.parametrize("position", [8, -2, "Answer", np.int64(8)])
def test_hardest_takes_any_cell(position):
    result = make_result()
    table = mp.hardest(result, 1, site="mlp_out", layer=1, position=position)
    assert table.index.tolist() == [result.pointwise.values[:, 1, 1, 8].argmin()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "mlp"}, "Choose from resid_post"),
        ({"layer": 9}, "Choose from 0-3"),
        ({"position": 2}, "wasn't probed"),
        ({"position": "a"}, "several positions"),
        ({"count": 0}, "1 or more"),
    ],
)
def test_a_bad_choice_names_the_remedy(options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.hardest(make_result(tokens=[" a", " a"]), **options)


def test_only_whole_results_are_taken():
    with pytest.raises(mp.MechprobeError, match="not a result"):
        findings("result.nc")
    with pytest.raises(mp.MechprobeError, match="Select with a list"):
        findings(make_result().sel(layer=1))


def test_the_brief_has_the_answers_what_was_not_tested_and_what_is_an_estimate():
    *answers, untested, estimates = mp.summary_of(like_the_demo()).brief()
    assert [line.split("?")[0] for line in answers] == [
        "Is it used",
        "Is it held",
        "Is it more than the text",
    ]
    for text in ("Not tested: the evidence", "shuffled labels, random weights", "--controls"):
        assert text in untested
    assert "108 of 120 cells" in estimates
    assert "estimate" in estimates
    assert mp.summary_of(add_controls(make_result(positions="all"))).limits == []
    last = make_result(positions="last").isel(position=[-1])
    assert "any position but the last token" in mp.summary_of(last).limits[0]


@pytest.mark.parametrize("role", ["other", "entity"])
def test_a_mean_over_tokens_leaves_out_the_last(role):
    result = make_result(roles=[role] * 10)
    result.bits[:, -1] = [0] * 9 + [8.4]
    last, rest = mp.summary_of(result).curves().panels[0].series
    assert (last.mean[-1], rest.name, rest.mean[-1]) == (8.4, f"{role} tokens (mean)", 0)
    table = combine([(Setting("tiny", "", ""), result)])
    assert table[(table.tokens == role) & (table.layer == 3)].bits.tolist() == [0, 0, 0]


@pytest.mark.parametrize("outcome", ["reverses", "nothing"])
def test_a_transfers_lowest_scores_are_not_the_zeros_of_layer_0(outcome):
    result = make_transfer(peak=0).isel(site=[0], position=[-1])
    result = result.assign(outcome=result.outcome.where(result.outcome == outcome, "nothing"))
    for name in ("bits", "low", "high", "pointwise"):
        result[name] = (result[name] - 1).where(result.layer > 0, 0)
    lowest, table = run_text(mp.summary_of(result))["lowest"], mp.hardest(result)
    assert lowest["cell"] == table.attrs["cell"]
    assert "layer 0" not in lowest["cell"]
    assert (table.bits < 0).all()
    assert run_text(mp.summary_of(result.isel(layer=[0])))["lowest"]["rows"] == []


def test_a_differences_lowest_scores_are_not_at_the_cell_that_was_edited():
    skip = {"name": "skip", "site": "attn_out", "layers": [2]}
    side = {"edits": json.dumps([skip]), "edited": json.dumps([[*range(10)]]), "versions": "{}"}
    result = make_difference(sides=[side, {"versions": "{}"}])
    assert run_text(mp.summary_of(result))["lowest"]["cell"].startswith("attn_out, layer 3")
    assert mp.hardest(result).attrs["cell"].startswith("attn_out, layer 3")


def test_a_difference_names_its_sides_and_its_changes():
    summary = mp.summary_of(mp.compare(make_result(edits=[{"name": "skipped"}]), make_result()))
    assert [
        column.measure.label for column in summary.columns.values() if not column.inference
    ] == [
        "Change in V-information (bits)",
        "Change in accuracy (percentage points)",
        "V-information: skipped (bits)",
        "V-information: intact (bits)",
    ]
    assert summary.about("b")[0][1] == "intact · probe · calibrated protocol"
    patched = mp.summary_of(mp.compare(make_patched(model="other"), make_patched()))
    assert patched.columns["a"].measure.two_sided


@pytest.mark.parametrize(
    ("result", "cell"),
    [
        (make_result(), "one site, in one layer, at one position of the prompt"),
        (make_patched(heads=3), "one head, in one layer, at one position of the prompt"),
        (make_steered(), None),
    ],
)
def test_a_cell_is_defined_by_the_results_own_axes(result, cell):
    assert run_text(mp.summary_of(result))["terms"].get("cell") == cell


def test_a_map_of_neurons_has_each_layers_strongest_and_a_chart_that_names_them():
    result = make_neurons()
    (panel,), _ = panels_of(result)
    assert panel.cells.shape == (20, 6)
    assert panel.cells[0].tolist() == [3100 * layer + 7 for layer in range(6)]
    assert (np.diff(abs(result.logit_diff.values.ravel()[panel.cells]), axis=0) <= 0).all()
    (chart,) = mp.summary_of(result).figures()["neurons"].panels
    assert chart.names[:3] == ["5.507", "4.407", "3.307"]
    np.testing.assert_allclose(chart.series[0].mean[:3], [6, 5, 4], atol=0.02)
