"""What leaves the page: its address, its exports and its print."""

import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import vl_convert
from PIL import Image
from playwright.sync_api import expect

import mechprobe as mp
from tests.plot.pages import cell, choose, drawn
from tests.plot.synthetic import (
    add_attention,
    add_controls,
    add_patching,
    add_usage,
    awkward_result,
    make_numeric,
    make_result,
)

pytestmark = pytest.mark.slow


def runs():
    return [add_controls(add_attention(make_result(task=t), heads=4)) for t in ("one", "two")]


def address(page):
    return page.evaluate("location.hash")


def expect_view(page, title, shown, place):
    expect(page.get_by_role("heading", level=1)).to_have_text(title)
    expect(page.locator("#map option:checked")).to_have_text(shown)
    expect(page.locator("#readings")).to_contain_text(place)


def test_a_view_survives_reload_back_and_a_rebuild_with_another_run(open_report):
    page = open_report(runs())
    choose(page, "#run", index=1)
    cell(page, 1, 3, 7).click()
    page.get_by_role("button", name="3", exact=True).click()
    choose(page, "#map", label="Control: random weights")
    view = ("two", "Control: random weights", 'mlp_out, layer 3, token "\\n" (position 7)')
    link = address(page)
    page.reload()
    expect_view(page, *view)
    choose(drawn(page), "#run", index=0)
    page.go_back()
    expect_view(page, *view)

    elsewhere = open_report([make_result(task="new"), *runs()], link)
    expect_view(elsewhere, *view)
    choose(elsewhere, "#map", index=0)
    expect(elsewhere.locator("#attention h3")).to_contain_text("layer 3, head 3")
    expect(elsewhere.locator("#notice")).to_be_hidden()


@pytest.mark.parametrize(
    ("link", "title", "notice"),
    [
        ("#run-2", "two", "counts runs"),
        ("#run=gone", "one", "isn't in"),
        ("#run-9", "one", "isn't in"),
    ],
)
def test_an_address_that_may_mislead_gets_a_notice(open_report, link, title, notice):
    page = open_report(runs(), link)
    expect(page.locator("#notice")).to_contain_text(notice)
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def test_switching_run_follows_the_cell_or_says_that_it_cannot(open_report):
    shorter = make_result(task="short", tokens=["Who", "?", ":"], layers=[1, 3])
    page = open_report([make_result(), shorter, make_result(task="other", layers=[0])])
    cell(page, 1, 3, 9).click()
    page.get_by_role("link", name="short").click()
    expect_view(page, "short", "V-information (bits)", 'mlp_out, layer 3, token ":" (position 2)')
    choose(page, "#run", index=2)
    expect(page.locator("#notice")).to_contain_text("doesn't have that cell")


def saved(figure, kind):
    with figure.page.expect_download() as download:
        figure.get_by_role("button", name=f"as {kind}").click()
    assert download.value.suggested_filename.endswith(f".{kind.lower()}")
    return io.BytesIO(download.value.path().read_bytes())


def test_every_figure_is_saved_as_svg_png_and_csv(open_report):
    page = open_report(add_usage(make_numeric().assign_attrs(max_bits=8.0)))
    figures = page.locator("figure").all()
    assert len(figures) == 1 + 1 + 4 + 2
    for figure in figures:
        assert "places" in "".join(ElementTree.parse(saved(figure, "SVG")).getroot().itertext())
        image = Image.open(saved(figure, "PNG")).convert("RGB")
        assert image.width > 600
        assert len(image.getcolors(2**24)) > 20
        assert len(pd.read_csv(saved(figure, "CSV"))) >= 3


def test_a_saved_map_has_its_scale_its_caveat_and_its_own_numbers(open_report):
    result = add_controls(make_result(), bag=0.95, beyond=0)
    page = open_report(result, color_scheme="dark")
    figure = page.locator("#heatmaps figure")
    words = " ".join(ElementTree.parse(saved(figure, "SVG")).getroot().itertext())
    for text in ("V-information (bits)", "passes the whole-map test", "gives 0.95 bits", "tiny"):
        assert text in words
    table = pd.read_csv(saved(figure, "CSV"))
    np.testing.assert_allclose(table.bits, result.bits.values.ravel(), rtol=1e-5)
    assert table.iloc[-1][["site", "layer", "position", "token"]].tolist() == [
        "attn_out",
        3,
        9,
        ":",
    ]
    curve = pd.read_csv(saved(page.locator("#curves figure").last, "CSV"))
    np.testing.assert_allclose(curve[curve.curve == "last token"].value, result.bits[2, :, 9], 1e-5)
    choose(page, "#map", label="Control: random weights")
    assert pd.read_csv(saved(figure, "CSV")).bits.tolist() == [0.25] + [0] * 119


def pixels(png):
    return np.array(Image.open(io.BytesIO(png)).convert("RGB"), int)


def test_a_saved_map_draws_the_name_of_every_row(open_report):
    figure = open_report(make_result(sites=["mlp_out"])).locator("#heatmaps figure")
    svg = saved(figure, "SVG").read().decode()
    whole = pixels(vl_convert.svg_to_png(svg))
    for row in ("What (0)", "vault (3)", "Answer (8)"):
        assert (pixels(vl_convert.svg_to_png(svg.replace(f">{row}<", "><"))) != whole).any()
    # Only the labels of the entity's two rows are orange.
    assert (pixels(saved(figure, "PNG").read()) == (184, 74, 0)).all(-1).sum() > 100


def test_each_saved_figure_has_a_name_of_its_own_and_says_how_to_read_it(open_report):
    skipped = make_result(edits=[{"name": "skipped"}])
    change = mp.compare(skipped, make_result(peak=0))
    page = open_report([add_controls(make_result(), bag=0.95), skipped, change, make_numeric()])
    names = []

    def words(figure):
        with page.expect_download() as download:
            page.locator(figure).first.get_by_role("button", name="as SVG").click()
        names.append(download.value.suggested_filename)
        return " ".join(ElementTree.parse(download.value.path()).getroot().itertext())

    curve = words("#curves figure")
    for text in ("tiny", "95% intervals", "gives 0.95 bits", "V-information (bits)"):
        assert text in curve
    choose(page, "#map", label="Control: random weights")
    for figure in ("#heatmaps figure", "#curves figure"):
        assert "random weights, and not the model's own map" in words(figure)
    choose(page, "#run", index=1)
    assert "skipped" in words("#curves figure")
    choose(page, "#run", index=2)
    choose(page, "#map", label="V-information: intact (bits)")
    assert "minus" not in words("#heatmaps figure")
    choose(page, "#run", index=3)
    assert "At resid_post, layer 2" in words("#sections figure")
    assert len(set(names)) == len(names) == 6


def test_saved_text_stays_text(open_report):
    result = awkward_result()
    tokens = ["=1+1", 'a,"b"', *result.token.values[2:]]
    figure = open_report(result.assign_coords(token=("position", tokens))).locator("figure").first
    assert pd.read_csv(saved(figure, "CSV")).token[:10].tolist() == ["'=1+1", *tokens[1:]]
    assert "<s> </script>" in "".join(ElementTree.parse(saved(figure, "SVG")).getroot().itertext())


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler-utils")
def test_a4_holds_every_map_with_its_title_and_scale_and_nothing_is_cut(open_report, tmp_path):
    result = add_patching(add_usage(add_controls(add_attention(make_result(), before=400))))
    others = [make_result(task=f"task{n}", layers=[0]) for n in range(12)]
    page = open_report([result, *others], color_scheme="dark")
    pdf = tmp_path / "report.pdf"
    page.pdf(path=pdf, format="A4")
    text = subprocess.run(["pdftotext", pdf, "-"], capture_output=True, text=True).stdout
    sheets = [" ".join(sheet.split()) for sheet in text.split("\f")]
    for whole in ("task11", "w400", "Among the probed tokens", "Passage 13"):
        assert any(whole in sheet for sheet in sheets)
    for title, scale in {
        "Held beside used": "Share of the whole swap",
        "Control: random weights": "V-information (bits)",
        "By layer": "last token",
        "The erasure test": "beyond the placebo",
    }.items():
        (sheet,) = (sheet for sheet in sheets if title in sheet)
        assert scale in sheet
    number = 1 + next(n for n, sheet in enumerate(sheets) if "Control: random weights" in sheet)
    command = ["pdftoppm", "-f", str(number), "-l", str(number), "-r", "50", "-png", pdf]
    sheet = pixels(subprocess.run(command, capture_output=True).stdout)
    assert sheet[2, 2].min() == 255
    # No cell of this control is dark blue, so only its scale can be.
    assert ((sheet[..., 0] < 40) & (sheet[..., 2] > 100)).any()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler-utils")
def test_a_page_printed_at_once_is_whole_and_its_ticks_can_be_read(visit, tmp_path):
    result = make_result(
        layers=range(30), sites=["mlp_out"], tokens=["a"] * 150, roles=["other"] * 150
    )
    result = add_attention(result.drop_vars("accuracy"), heads=1, before=30)
    pdf = tmp_path / "report.pdf"
    visit(mp.report(result, tmp_path / "report.html")).pdf(path=pdf, format="A4")
    boxes = subprocess.run(["pdftotext", "-bbox", pdf, "-"], capture_output=True, text=True).stdout
    words = re.findall(r'yMin="([\d.]+)".*yMax="([\d.]+)">(.*)</word>', boxes)
    assert {"w28", "(0)", "(149)"} <= {word for *_, word in words}
    assert min(float(low) - float(top) for top, low, word in words if word.isdigit()) > 7
