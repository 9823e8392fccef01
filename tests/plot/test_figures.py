import io
from dataclasses import fields, replace
from itertools import pairwise
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy.stats import ttest_1samp
from sklearn.decomposition import PCA

import mechprobe as mp
from mechprobe.plot.canvas import drawable
from mechprobe.results.activations import Activations
from tests.plot.synthetic import (
    AWKWARD,
    add_controls,
    add_patching,
    add_usage,
    awkward_result,
    make_difference,
    make_numeric,
    make_patched,
    make_result,
    make_transfer,
)

# A missing glyph and a collapsed layout are both warnings.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def activations(labels=("red", "blue"), tokens=("a", "b")):
    values = torch.randn(40, 2, 3, 2, 6, generator=torch.Generator().manual_seed(0))
    values[::2, 1, 2, 0, 0] += 8
    needed = {
        "values": values,
        "input_ids": [[1, 2]] * 40,
        "sites": ("resid_post", "mlp_out"),
        "layers": (0, 4, 7),
        "tokens": tokens,
        "positions": (7, 8),
        "held_out": range(40),
        "labels": list(labels) * 20,
        "roles": ("other", "other"),
        "attributes": {"last_position": 8},
    }
    return Activations(**dict.fromkeys(field.name for field in fields(Activations)) | needed)


def lines(panel):
    return {line.get_label(): line.get_ydata() for line in panel.lines}


def test_heatmap_draws_each_site_on_one_scale_and_marks_what_passes():
    result = make_result()
    panels = mp.plot.heatmap(result).axes[:3]
    for site, panel in enumerate(panels):
        np.testing.assert_array_equal(panel.images[0].get_array(), result.bits[site].T)
        assert panel.images[0].get_clim() == (result.bits.min(), 1)
        marked = panel.collections[0].get_offsets().tolist()
        assert marked == np.argwhere(result.p_value[site].values <= 0.05).tolist()


def test_a_colour_means_the_same_bits_however_low_a_map_falls():
    plain, fallen = make_result(), make_result(peak=-6)
    images = [mp.plot.heatmap(result).axes[0].images[0] for result in (plain, fallen)]
    bits = np.array([0, 0.5, 1])
    np.testing.assert_allclose(images[0].to_rgba(bits), images[1].to_rgba(bits), atol=0.03)
    assert "lowest cell is -6.0" in images[1].figure.get_supxlabel()


def test_a_difference_is_centred_on_zero():
    result = make_difference()
    figure = mp.plot.heatmap(result)
    assert figure.axes[0].images[0].get_clim() == (result.bits.min(), -result.bits.min())
    assert "a minus b" in figure.get_suptitle()


def test_edits_that_share_a_name_are_counted():
    result = make_result(edits=[{"name": "steer"}] * 10 + [{"name": "skip"}])
    assert "tiny · steer ×10 · skip" in mp.plot.heatmap(result).get_suptitle()


def test_heatmap_draws_a_control_with_its_own_marks():
    result = add_controls(make_result())
    figure = mp.plot.heatmap(result, control="beyond_tokens")
    assert figure.axes[0].images[0].get_array()[0, 0] == 0.4
    assert [len(panel.collections[0].get_offsets()) for panel in figure.axes[:3]] == [1, 0, 0]
    assert "beyond the bag of tokens" in figure.get_suptitle()


@pytest.mark.parametrize("layers", [1, 80])
@pytest.mark.slow
def test_layer_names_do_not_overlap(layers):
    result = make_result(layers=range(layers))
    for figure in (mp.plot.heatmap(result), mp.plot.curves(result)):
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
        assert boxes
        assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_curves_leave_out_the_cue_and_chat_markup():
    result = make_result()
    drawn = lines(mp.plot.curves(result).axes[2])
    bits = result.bits.values[2]
    np.testing.assert_allclose(drawn["last token"], bits[:, -1])
    np.testing.assert_allclose(drawn["entity tokens (mean)"], bits[:, 3:5].mean(1), atol=1e-6)
    other = bits[:, [0, 1, 2, 5]].mean(1)
    np.testing.assert_allclose(drawn["other tokens (mean)"], other, atol=1e-6)


def test_the_band_of_a_mean_is_the_mean_of_its_cells_intervals():
    result = make_result()
    result.low[0, 1, 3:5], result.high[0, 1, 3:5] = [-0.1, -0.3], [0.2, 0.6]
    band = mp.plot.curves(result).axes[0].collections[1].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 1, 1]), [-0.2, 0.4])


def test_a_figure_names_the_protocol_that_its_own_bits_come_from():
    result = add_usage(add_controls(make_result(protocol="paper")))
    assert "paper protocol" in mp.plot.heatmap(result, control="random_weights").get_suptitle()
    for figure in (mp.plot.heatmap(result, control="beyond_tokens"), mp.plot.usage(result)):
        assert "calibrated protocol" in figure.get_suptitle()


def test_layers_that_were_left_out_show_as_gaps():
    result = make_result(layers=[9, 0, 1, 4])
    panel = mp.plot.heatmap(result).axes[2]
    image = panel.images[0].get_array().filled(np.nan)
    np.testing.assert_array_equal(image[:, [9, 0, 1, 4]], result.bits[2].T)
    assert np.isnan(image[:, [2, 3, 5, 6, 7, 8]]).all()
    assert set(panel.get_xticks()) <= {0, 1, 4, 9}
    assert [1, 4] in panel.collections[0].get_offsets().tolist()
    assert mp.plot.curves(result).axes[0].lines[0].get_linestyle() == ":"


def test_the_heatmap_carries_the_main_caveat():
    assert "text? Not tested" in mp.plot.heatmap(make_result()).get_supxlabel()
    wordy = mp.plot.heatmap(add_controls(make_result(), bag=0.95, beyond=0))
    assert "a bag of tokens gives 0.95 bits" in wordy.get_supxlabel().replace("\n", " ")


def test_heads_are_drawn_by_layer_and_head_on_a_diverging_scale():
    result = make_patched(heads=3)
    panel = mp.plot.heatmap(result, measure="share").axes[2]
    np.testing.assert_array_equal(panel.images[0].get_array(), result.share[0, :, 2].T)
    assert panel.images[0].get_clim() == (result.share.min(), -result.share.min())
    assert (panel.get_ylabel(), panel.collections[0].get_offsets().tolist()) == ("", [[1, 2]])
    assert panel.figure.axes[0].get_ylabel() == "Head"


def test_held_and_used_draws_bits_shares_and_verdicts():
    result = add_patching(make_result())
    held, used, verdict = mp.plot.held_and_used(result).axes[2:9:3]
    np.testing.assert_array_equal(held.images[0].get_array(), result.bits[2].T)
    np.testing.assert_array_equal(used.images[0].get_array(), result.patch_share[2].T)
    names = np.array([label.get_text() for label in held.figure.axes[-1].get_yticklabels()])
    drawn = names[verdict.images[0].get_array().astype(int)]
    np.testing.assert_array_equal(np.char.replace(drawn, " ", "_"), result.verdict[2].T)


def test_a_model_that_cannot_tell_the_pairs_apart_gets_no_shares_or_verdicts_drawn():
    figure = mp.plot.held_and_used(add_patching(make_result(), distinguishes=0))
    assert [axes.get_ylabel().split()[0] for axes in figure.axes[6:]] == ["V-information", "Change"]


def test_a_transfers_outcomes_are_named():
    figure = mp.plot.heatmap(make_transfer(), measure="outcome")
    code = int(figure.axes[0].images[0].get_array()[-1, 1])
    assert figure.axes[-1].get_yticklabels()[code].get_text() == "reverses"


def test_predictions_are_drawn_against_the_truth_and_as_a_map():
    result = make_numeric()
    result.predicted[:5] = np.nan
    latitude, _, true, predicted = (
        axes.collections[0].get_offsets() for axes in mp.plot.predictions(result, layer=1).axes
    )
    expected = result.predicted.values[5:, 0, 1, 0]
    np.testing.assert_array_equal(latitude, np.c_[result.truth[5:, 0], expected[:, 0]])
    np.testing.assert_array_equal(true, result.truth[5:, ::-1])
    np.testing.assert_array_equal(predicted, expected[:, ::-1])


def test_usage_sets_encoded_beside_used():
    result = add_usage(make_result())
    encoded, used = map(lines, mp.plot.usage(result).axes)
    np.testing.assert_array_equal(encoded["intact"], result.encoded)
    np.testing.assert_array_equal(used["beyond the placebo"], result.used)


def test_pca_agrees_with_scikit_learn_and_gives_the_cells_bits():
    acts = activations()
    figure = mp.plot.pca(acts, site="mlp_out", layer=[0, 7], position="a")
    cell = acts.values[:, 1, 2, 0]
    expected = PCA(2).fit_transform(cell.double().numpy())
    for first, points in enumerate(figure.axes[1].collections):
        np.testing.assert_allclose(points.get_offsets(), expected[first::2], atol=1e-8)
    bits = float(mp.v_information(cell, acts.labels).bits)
    assert figure.axes[1].get_title() == f"Layer 7: {bits:.2f} bits, 100% accuracy"


def test_pca_leaves_out_the_examples_that_an_erasure_was_fitted_on():
    acts = activations()
    acts = replace(acts, held_out=range(16, 40))
    panel = mp.plot.pca(acts, layer=0, position=7).axes[0]
    expected = PCA(2).fit_transform(acts.values[16:, 0, 0, 0].double().numpy())
    np.testing.assert_allclose(panel.collections[0].get_offsets(), expected[::2], atol=1e-8)


def test_pca_survives_a_constant_cell():
    acts = activations()
    acts = replace(acts, values=torch.ones_like(acts.values))
    panel = mp.plot.pca(acts, layer=0).axes[0]
    assert panel.get_xlabel() == "PC 1 (0% of variance)"
    assert not panel.collections[0].get_offsets().any()


@pytest.mark.parametrize(
    ("draw", "kind"), [("heatmap", "png"), ("heatmap", "pdf"), ("curves", "png"), ("usage", "pdf")]
)
@pytest.mark.slow
def test_figures_with_awkward_text_save_and_leave_pyplot_alone(draw, kind):
    settings, open_figures, saved = dict(plt.rcParams), plt.get_fignums(), io.BytesIO()
    getattr(mp.plot, draw)(awkward_result()).savefig(saved, format=kind)
    assert saved.getvalue()[1:4] == kind.upper().encode()
    assert (dict(plt.rcParams), plt.get_fignums()) == (settings, open_figures)


def test_tokens_and_labels_are_drawn_as_text():
    pca = mp.plot.pca(activations(labels=["_$x$", "<s>"], tokens=AWKWARD[2:4]), layer=0)
    for figure, texts in (
        (
            mp.plot.heatmap(awkward_result()),
            ["$x$ (2)", "&lt;/script&gt; (1)", "a\\nb (6)", "😀 (4)"],
        ),
        (pca, ["_$x$", "&lt;s&gt;"]),
    ):
        saved = io.StringIO()
        with plt.rc_context({"svg.fonttype": "none"}):
            figure.savefig(saved, format="svg")
        assert all(f">{text}</text>" in saved.getvalue() for text in texts)


def test_a_character_finds_a_fallback_font_or_is_spelt_out():
    only_in_stix, in_no_font = "\N{MATHEMATICAL FRAKTUR CAPITAL A}", "\U0010fffd"
    assert drawable([only_in_stix, in_no_font, "  "]) == [only_in_stix, "[U+10FFFD]", "␣␣"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: mp.plot.heatmap(result, control="random_weights"), "--controls"),
        (lambda result: mp.plot.heatmap(add_controls(result), control="x"), "shuffled_labels"),
        (mp.plot.usage, "no erasure test"),
        (mp.plot.held_and_used, "--patch"),
        (mp.plot.predictions, "--target"),
        (lambda result: mp.plot.heatmap(result, measure="x"), "bits, accuracy"),
        (mp.plot.attention, "no attention"),
        (mp.plot.pca, "what capture returns"),
        (lambda result: mp.plot.pca(activations(), layer=1), "Choose from 0,4,7"),
    ],
)
def test_what_is_missing_is_named(call, message):
    with pytest.raises(mp.MechprobeError, match=message):
        call(make_result())


def test_curves_name_several_results_by_what_sets_them_apart():
    last = {"sites": ["mlp_out"], "tokens": [":"], "roles": ["cue"]}
    results = {
        "tiny, revision ab": make_result(model_revision="sha256:ab", **last),
        "tiny, revision ac": make_result(model_revision="sha256:ac", peak=0.5, **last),
        "deep, revision 1": make_result(model="deep", model_revision="1", layers=range(6), **last),
    }
    figure = mp.plot.curves(list(results.values()))
    assert figure.get_suptitle() == "vault\ncalibrated protocol"
    for name, result in results.items():
        np.testing.assert_array_equal(lines(figure.axes[0])[name], result.bits[0, :, 0])


def test_a_sweeps_curves_average_its_tasks_but_never_two_runs_of_one():
    last = {"sites": ["mlp_out"], "tokens": [":"], "roles": ["cue"]}
    results = [
        make_result(task=t, peak=peak, **last) for t, peak in zip("abc", (0, 1, 3), strict=True)
    ]
    sweep = SimpleNamespace(runs=[], results=lambda: results)
    panel, bits = mp.plot.curves(sweep).axes[0], np.array([r.bits[0, :, 0] for r in results])
    np.testing.assert_allclose(panel.lines[0].get_ydata(), bits.mean(0))
    band = panel.collections[0].get_paths()[0].vertices
    expected = ttest_1samp(bits[:, 2], 0).confidence_interval()
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 2, 1]), expected)
    results[1:] = [make_result(task="a", **last)]
    assert {"result 1", "result 2"} <= set(lines(mp.plot.curves(sweep).axes[0]))


def test_a_small_matrix_has_each_cells_number_beside_its_outcome():
    x = np.random.default_rng(0).normal(size=(40, 3, 4))
    matrix = mp.transfer_by_layer(mp.as_activations(x, np.where(x[:, 0, 0] > 0, "a", "b").tolist()))
    outcomes, numbers = mp.plot.transfer_matrix(matrix).axes[:2]
    assert outcomes.get_title() == "Outcome"
    assert [t.get_text() for t in numbers.texts] == [f"{v:.2f}" for v in matrix.auroc.values.flat]
