"""A metric that the package has never seen gets its files, its words and its figures."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import mechprobe as mp
from mechprobe.pages.packing import pack_attention
from mechprobe.plot.files import figure_files
from mechprobe.results.cells import ranked
from mechprobe.results.reading import score_of
from mechprobe.results.schema import with_attention
from mechprobe.results.table import Setting, combine
from tests.plot.synthetic import SHIFT, findings, make_other

SETTING = Setting("tiny", "", "")


@pytest.fixture(params=[{}, {"heads": 3, "unit": "pair"}], ids=["plain", "heads and pairs"])
def result(request):
    return make_other(extra={"share": lambda s: s / 6, "big": lambda s: s < -1}, **request.param)


def said(result):
    return " ".join(mp.summary_of(result).lines())


def test_a_two_sided_metric_is_led_by_its_largest_cell_in_its_own_words(result):
    first = findings(result)[0]
    assert f"{float(result['shift'].min()):.2f} volts" in first
    assert "Shift in pitch" in first
    assert 'the span "city"' in first
    assert ("head 2" in first) == ("head" in result.dims)
    assert "bits" not in said(result)


def test_a_one_sided_metric_is_led_by_its_highest_cell():
    result = make_other(mp.Measure("gain", "", "Gain"), tested=False)
    assert ranked(result, 1)[0].value == result.gain.max()
    assert "not tested" in said(result)
    assert "could be chance" not in said(result)


def test_a_small_metric_keeps_its_digits():
    result = make_other(peak=0.0004)
    assert f"{float(result['shift'].max()):+.5f} volts" in said(result)


def test_an_analysis_can_bring_its_own_sentences(tmp_path):
    result = make_other(headline="It hums.", notes=["Two pairs were left out."])
    mp.save_result(result, tmp_path / "result.nc")
    lines = findings(mp.load_result(tmp_path))
    assert "It hums." in lines[0]
    assert lines[-1] == "Two pairs were left out."


def test_the_files_hold_every_measure(result, tmp_path):
    mp.save_result(result, tmp_path / "result.nc")
    opened = mp.load_result(tmp_path)
    assert opened.identical(result)
    assert score_of(opened) == replace(SHIFT, interval="")
    assert "max_bits" not in opened.attrs
    table = mp.summary_of(opened).tables()["cells"][0]
    assert len(table) == result["shift"].size
    for row in table.to_dict("records"):
        cell = result.sel({axis: row[axis] for axis in result.low.dims})
        for name in ("token", "shift", "share", "big"):
            assert row[name] == pytest.approx(cell[name].item())


def test_the_sweep_table_has_a_row_per_name(result):
    table = combine([(SETTING, result)])
    assert set(table.tokens) == {"last", "city", "city:last"}
    assert not {"bits", "max_bits"} & set(table)
    by_name = result.swap_dims(position="token").rename(token="tokens")["shift"]
    assert len(table) == by_name.size
    for row in table.to_dict("records"):
        assert row["shift"] == by_name.sel({axis: row[axis] for axis in by_name.dims})


def test_last_means_the_prompts_last_token_wherever_it_lies(result):
    assert "the last token" in mp.hardest(result, position="last").attrs["cell"]
    with pytest.raises(mp.MechprobeError, match="'last' wasn't probed"):
        mp.hardest(result.sel(position=[1, 2]), position="last")
    assert "last" not in set(combine([(SETTING, result.sel(position=[1, 2]))]).tokens)


def test_curves_draw_each_named_position():
    result = make_other()
    drawn = {line.get_label(): line.get_ydata() for line in mp.plot.curves(result).axes[1].lines}
    for name, number in {"last token": 0, "city": 1, "city:last": 2}.items():
        np.testing.assert_array_equal(drawn[name], result["shift"].sel(position=number)[1])


def test_figures_and_the_report_are_made(result, tmp_path):
    for name, draw in figure_files(mp.summary_of(result)).items():
        draw().savefig(tmp_path / name)
    assert mp.plot.curves(result).axes[0].get_ylabel() == "Shift in pitch (volts)"
    assert "volts" in mp.report(result, tmp_path / "report.html").read_text()


def test_a_pair_shows_its_recipients_attention_from_each_positions_token():
    result = make_other(unit="pair").assign_coords(recipient=("pair", np.arange(12) + 20))
    pattern = np.full((4, 2, 3, 5), 0.2)
    result = with_attention(result, [23], [pattern], [list("abcde")], [[1, 4, 2]])
    (example,) = pack_attention(result)["examples"]
    assert (example["where"], example["queries"]) == ("example 23", [1, 4, 2])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("opener", [mp.load_result, xr.load_dataset])
def test_each_version_works_however_it_is_opened(stored, tmp_path, version, opener):
    result = opener(stored / f"result-v{version}.nc")
    assert mp.summary_of(result).lines()
    assert len(mp.hardest(result, 3, position="last")) == 3
    assert "last" in set(combine([(SETTING, result)]).tokens)
    assert len(mp.summary_of(result).tables()["cells"][0]) == result.low.size
    for draw in (mp.plot.heatmap, mp.plot.curves, mp.plot.attention):
        draw(result)
    assert result.task in mp.report(result, tmp_path / "report.html").read_text()
