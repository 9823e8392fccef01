"""The pages in a real browser. `visit` also fails a test on any console error or request."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import mechprobe as mp
from mechprobe.results.schema import with_attention
from tests.plot.pages import cell, cells, choose, drawn, stars
from tests.plot.synthetic import (
    AWKWARD,
    add_attention,
    add_controls,
    add_patching,
    add_usage,
    awkward_result,
    like_the_demo,
    make_difference,
    make_lens,
    make_neurons,
    make_numeric,
    make_other,
    make_patched,
    make_result,
    make_steered,
    make_transfer,
    target,
)

pytestmark = pytest.mark.slow

DARKEST = """(view) => {
  const red = (token) => Number(getComputedStyle(token).backgroundColor.match(/\\d+/)[0]);
  const tokens = [...view.querySelectorAll("span > span")];
  return tokens.reduce((a, b) => (red(b) < red(a) ? b : a)).textContent.trim();
}"""


def expect_attention(page, layer, head, position):
    """The darkest token of each example is the one that this head was built to attend to."""
    for example in range(2):
        view = page.locator("#attention .colored-tokens").nth(example).element_handle()
        wanted = f"w{target(example, layer, head, position)}"
        page.wait_for_function(f"([view, w]) => ({DARKEST})(view) === w", arg=[view, wanted])


def test_the_page_opens_on_the_answer_with_attention_beside_the_best_cell(open_report):
    result = add_attention(make_result(warnings=["Row 7 repeats row 3."]))
    page = open_report(result)
    expect(page.locator("#cell")).to_contain_text('attn_out, layer 2, token "code"')
    expect(page.locator("#attention")).to_contain_text('"code" (position 4) attends in layer 2')
    expect(page.locator("#attention .pattern canvas")).to_be_visible()
    for text in (
        "Is it held? Yes",
        "more than the text? Not tested",
        "Is it used?",
        "Row 7 repeats",
    ):
        expect(page.get_by_text(text)).to_be_in_viewport()
    for text in (result.prompt, result.command, mp.hardest(result).excerpt.iloc[0], "xarray"):
        expect(page.locator("main")).to_contain_text(text, use_inner_text=True)
    maps, attention = (page.locator(name).bounding_box() for name in ("#heatmaps", "#attention"))
    assert maps["x"] + maps["width"] <= attention["x"]
    expect(stars(page)).to_have_count(2)
    expect(page.locator("#curves .mark-area path")).to_have_count(9)


def test_choosing_a_cell_by_mouse_or_keyboard_changes_the_attention(open_report):
    page = open_report(add_attention(make_result(layers=[3, 5, 8, 13])))
    page.get_by_role("button", name="1", exact=True).click()
    expect_attention(page, layer=2, head=1, position=4)
    cell(page, 0, 0, 9).click()
    expect_attention(page, layer=0, head=1, position=9)
    page.keyboard.press("ArrowRight")
    expect_attention(page, layer=1, head=1, position=9)
    page.keyboard.press("ArrowDown")
    expect_attention(page, layer=1, head=1, position=0)
    expect(page.locator("#cell")).to_contain_text('mlp_out, layer 5, token "What"')
    page.locator(".strip").first.click(position={"x": 50, "y": 13})
    expect_attention(page, layer=1, head=2, position=0)


def test_the_most_attended_tokens_are_named_with_or_without_the_prompts(open_report):
    result = add_attention(make_result())
    page = open_report(result)
    page.get_by_role("button", name="1", exact=True).click()
    page.get_by_label("Whole prompts").uncheck()
    key = target(0, 2, 1, 4)
    weight = (int(result.attention[0, 2, 1, 4, key]) / 255) ** 2
    expect(page.locator(".most span").first).to_have_text(f"w{key} {weight:.2f}")
    expect(page.locator(".colored-tokens").first).to_be_hidden()


def test_a_selection_of_a_result_keeps_each_token_in_its_place(open_report):
    result = add_attention(make_result()).sel(position=[1, 4, 5], example=range(1, 20))
    page = open_report(result)
    expect(page.locator(".colored-tokens")).to_have_count(1)
    expect(page.locator("#attention")).to_contain_text("Label blue row 3")
    expect(page.locator(".colored-tokens span > span").last).to_have_text("code")


def test_the_keyboard_reaches_every_cell_and_keeps_its_numbers_in_view(open_report):
    result = add_attention(make_result(tokens=["a"] * 30, roles=["other"] * 30))
    page = open_report(result)
    page.get_by_label("Show").focus()
    page.keyboard.press("Tab")
    for key in ["PageUp"] * 2 + ["ArrowUp"] * 4 + ["Home"] + ["PageDown"] * 2 + ["ArrowDown"] * 29:
        page.keyboard.press(key)
    expect(page.locator("#cell")).to_contain_text('attn_out, layer 0, token "a" (position 29)')
    for part in (page.locator("#cell"), cell(page, 2, 0, 29, positions=30)):
        expect(part).to_be_in_viewport(ratio=1)


def test_hovering_shows_a_cells_token_bits_interval_and_accuracy(open_report):
    result = make_result()
    result.accuracy[2, 3, 9] = 0.625  # A tie, which the summary rounds to even.
    page = open_report(result)
    cell(page, 2, 3, 9).hover()
    at = {name: float(result[name][2, 3, 9]) for name in ("bits", "low", "high", "accuracy")}
    for text in (
        "(position 9)",
        "{bits:.2f} (95% interval {low:.2f} to {high:.2f})",
        "{accuracy:.0%}",
    ):
        expect(page.locator("#vg-tooltip-element")).to_contain_text(text.format(**at))


def test_a_control_shows_its_own_map_and_curves_and_no_attention(open_report):
    page = open_report(add_usage(add_controls(add_attention(make_result()))))
    choose(page, "#map", label="Control: random weights")
    cell(page, 0, 0, 0).click()
    expect(page.locator("#cell")).to_contain_text("0.25 (95%")
    expect(page.locator("#readings dt")).to_have_text(["V-information (bits)", "Accuracy"])
    expect(stars(page)).to_have_count(1)
    expect(page.locator("#attention")).to_contain_text("not for a control")
    expect(page.locator(".colored-tokens").first).to_be_hidden()
    drawn_points = page.locator("#curves figure").last.locator(".mark-symbol.role-mark path")
    names = drawn_points.evaluate_all("marks => marks.map((mark) => mark.ariaLabel)")
    assert len(names) == 12
    assert all("value: 0;" in name for name in names)
    expect(page.locator("#sections svg")).to_have_count(2)


def test_layers_that_were_left_out_show_as_gaps(open_report):
    page = open_report(make_result(layers=[0, 1, 4, 9]))
    lefts = [cell(page, 0, layer, 0).bounding_box()["x"] for layer in range(4)]
    np.testing.assert_allclose(np.diff(lefts) / (lefts[1] - lefts[0]), [1, 3, 5], rtol=0.02)


def test_held_stands_beside_used_and_the_page_opens_where_it_is_used(open_report):
    page = open_report(add_patching(make_result()))
    expect(page.locator(".answer").first).to_contain_text("Is it used? Yes")
    for text in ("attn_out, layer 1", "46%", "used only"):
        expect(page.locator("#cell")).to_contain_text(text)
    held, used = page.locator("#heatmaps figure").all()
    left, right = (figure.locator('[class*="outline_"] path') for figure in (held, used))
    assert left.bounding_box()["y"] == pytest.approx(right.bounding_box()["y"], abs=1)
    assert (stars(held).count(), stars(used).count()) == (2, 3)


def test_a_used_head_opens_its_attention(open_report):
    patterns = np.full((4, 3, 3, 5), 0.05)
    patterns[1, 2, 2, 1] = patterns[1, 0, 2, 2] = 0.8
    result = with_attention(make_patched(heads=3), [0], [patterns], [list("abcde")], [[3, 4, 3]])
    page = open_report(result)
    expect(page.locator("#attention h3")).to_contain_text('"city" attends in layer 1, head 2')
    expect(page.locator(".most code").first).to_have_text("b")
    cell(page, 2, 1, 0, positions=3).click()
    expect(page.locator(".most code").first).to_have_text("c")


def test_a_panels_long_title_is_wrapped_and_not_cut(open_report):
    name = "the capital city that the second sentence of the passage speaks of, and nothing else"
    result = make_patched(heads=3)
    page = open_report(result.assign_coords(token=("position", [name, *result.token.values[1:]])))
    lines = page.locator(".maps .role-title-text tspan").all_text_contents()
    assert name in " ".join(lines)


def test_every_kind_of_result_is_drawn(open_report):
    kinds = {
        "Is it used? Yes": make_patched(),
        "What would the model say?": make_lens(),
        "Does it transfer?": make_transfer(),
        "volts": make_other(heads=3, unit="pair"),
        "for longitude": make_numeric(),
    }
    page = open_report(kinds.values())
    for index, (text, result) in enumerate(kinds.items()):
        choose(page, "#run", index=index)
        expect(page.locator(".answer:visible").first).to_contain_text(text)
        for view in range(page.locator("#map option").count() - 1, 0, -1):
            choose(page, "#map", index=view)
            expect(cells(page)).to_have_count(result.low.size)
    expect(page.locator("#sections .mark-symbol.role-mark path")).to_have_count(4 * 60)


def test_users_text_stays_text(open_report):
    page = open_report([awkward_result()] * 2)
    cell(page, 0, 0, 9).click()
    tokens = page.locator(".colored-tokens").first.locator("span > span")
    expect(tokens).to_have_count(22)
    shown = [token.strip() for token in tokens.all_text_contents()[:10]]
    assert shown == [token.replace("\n", "↵") for token in AWKWARD]
    for number, token in enumerate(AWKWARD):
        expect(page.locator("#heatmaps")).to_contain_text(
            f"{token} ({number})".replace("\n", "\\n")
        )
    cell(page, 0, 0, 0).hover()
    expect(page.locator("#vg-tooltip-element")).to_contain_text('"<s>"')
    for place in ("h1", "header .warnings", "pre", "#overview a"):
        expect(page.locator(place).first).to_contain_text(" ".join(AWKWARD))
    expect(page.locator("#attention")).to_contain_text("Label _</script>😀")
    expect(page.locator("s")).to_have_count(0)


def test_unlike_runs_can_be_switched(open_report):
    toy = make_result(task="toy", layers=[0], tokens=["i", "j"], sites=["mlp_out"])
    toy = with_attention(toy, [0], [np.array([[[[1, 0], [0.3, 0.7]]]])], [["3", "4"]], [[0, 1]])
    difference = make_difference(task="change")
    noise = make_result(task="noise", peak=0, layers=[0], tokens=[":"])
    page = open_report([add_attention(make_result()), toy, difference, *[noise] * 9])
    expect(page.locator("#overview tbody tr")).to_have_count(12)
    page.get_by_role("button", name="2", exact=True).click()
    page.get_by_role("link", name="toy").click()
    expect(cells(page)).to_have_count(2)
    expect(page.locator(".colored-tokens")).to_have_text(["34"])
    page.locator("#run").select_option(index=2)
    expect(page.locator("#heatmaps")).to_contain_text("Change in V-information")
    expect(page.locator(".colored-tokens")).to_be_hidden()
    page.locator("#run").select_option(index=11)
    expect(page.locator(".answer:visible").first).to_contain_text("No cell passes")
    expect(page.locator("#overview tbody tr").last).to_be_in_viewport()
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("change")


def test_a_tapped_cell_is_readable_on_a_phone_and_can_be_dismissed(open_report):
    result = add_attention(make_result(layers=range(80), sites=["mlp_out"]), heads=64)
    page = open_report(result, viewport={"width": 390, "height": 800}, has_touch=True)
    tapped = cell(page, 0, 60, 9, layers=80)
    tapped.tap()
    expect(page.locator("#readings")).to_contain_text("layer 60")
    expect(page.locator("#readings")).to_be_in_viewport(ratio=1)
    expect(page.locator("#vg-tooltip-element.visible")).to_have_count(0)
    assert drawn(page).evaluate("document.documentElement.scrollWidth") <= 390
    assert tapped.bounding_box()["y"] < page.locator("#aside").bounding_box()["y"]
    page.reload()
    expect(drawn(page).locator("#readings")).to_be_in_viewport(ratio=1)
    expect(page.locator("#aside")).to_have_css("position", "fixed")
    page.get_by_role("button", name="Close").tap()
    expect(page.locator("#aside")).to_have_css("position", "static")


@pytest.mark.parametrize("forced", ["none", "active"])
def test_a_dark_theme_has_light_text_and_keeps_the_maps_colours(open_report, forced):
    def colour(node, name):
        value = node.evaluate(f"node => getComputedStyle(node).{name}")
        return np.array(re.findall(r"\d+", value)[:3], int)

    page = open_report(make_result(), color_scheme="dark", forced_colors=forced)
    assert colour(page.locator("html"), "backgroundColor").max() < 60
    assert colour(page.locator("#heatmaps text", has_text="What").first, "fill").min() > 200
    best, noise = (colour(cell(page, 2, layer, 4), "fill") for layer in (2, 0))
    assert best.mean() < 100 < 200 < noise.mean()


@pytest.mark.parametrize(("room", "note"), [(2_300_000, "largest weights"), (0, "too large")])
def test_the_page_says_when_attention_was_cut_down(open_report, monkeypatch, room, note):
    monkeypatch.setattr("mechprobe.reports.build._ROOM_PER_RUN", room)
    page = open_report(add_attention(make_result(), before=300))
    expect(page.locator("#attention")).to_contain_text(note)


def test_two_attention_views_live_in_one_notebook_page(visit, tmp_path):
    result = add_attention(make_result(layers=[3, 5, 8, 13]))
    views = [
        mp.plot.attention(result, layer=5, position=":", head=2),
        mp.plot.attention(awkward_result()),
    ]
    notebook = tmp_path / "notebook.html"
    outputs = "".join(view._repr_html_() for view in views)
    notebook.write_text(f'<meta charset="utf-8">{outputs}<p>The next cell</p>', encoding="utf-8")
    page = visit(notebook)
    first, second = page.main_frame.child_frames
    expect_attention(first, layer=1, head=2, position=9)
    first.locator("#layer").select_option(label="13")
    expect_attention(first, layer=3, head=2, position=9)
    expect(second.locator(".colored-tokens").first).to_contain_text("<s></script>$x$")
    expect(page.get_by_text("The next cell")).to_be_visible()


def test_a_saved_attention_view_opens_alone(visit, tmp_path):
    mp.plot.attention(add_attention(make_result()), head=0).save(tmp_path / "view.html")
    expect_attention(visit(tmp_path / "view.html"), layer=2, head=0, position=4)


def test_each_kind_of_result_is_told_in_its_own_terms(open_report):
    skipped = make_result(peak=-0.9, edits=[{"name": "skipped"}])
    change = mp.compare(skipped, make_result())
    page = open_report([like_the_demo(), make_transfer(peak=0), change, make_steered()])
    for text in ("Not tested: the evidence", "In 108 of 120 cells"):
        expect(page.get_by_text(text).first).to_be_in_viewport(ratio=1)
    choose(page, "#run", index=1)
    expect(page.locator("#readings")).to_contain_text("reverses; passes, p = 0.003")
    expect(page.locator("#readings")).not_to_contain_text("doesn't pass")
    choose(page, "#run", index=2)
    points = 100 * float(change.accuracy[2, 2, 4])
    expect(page.locator("#readings")).to_contain_text(f"(percentage points){points:.0f}")
    choose(page, "#run", index=3)
    expect(page.locator("#cell h2")).to_have_text("The chosen strength")
    expect(page.locator("#attention")).to_be_hidden()
    charts, row = (page.locator(name).bounding_box()["y"] for name in ("#sections", "#heatmaps"))
    assert charts < row


def test_the_heads_can_be_chosen_beside_a_cell_at_the_foot_of_the_map(open_report):
    page = open_report(add_attention(make_result(tokens=["a"] * 18, roles=["other"] * 18), 9, 300))
    last = cell(page, 2, 3, 17, positions=18)
    last.evaluate("cell => scrollBy(0, cell.getBoundingClientRect().top - 120)")
    last.click()
    button = drawn(page).get_by_role("button", name="8", exact=True)
    assert button.evaluate("""button => {
      const { x, y } = button.getBoundingClientRect();
      return document.elementFromPoint(x + 5, y + 5) === button;
    }""")
    for part in (last, page.locator("#readings")):
        expect(part).to_be_in_viewport(ratio=1)


def test_a_map_of_neurons_holds_only_those_that_it_draws(open_report):
    page = open_report(make_neurons())
    expect(cells(page)).to_have_count(20 * 6)
    assert page.evaluate("document.querySelector('[id^=numbers-]').text.length") < 50_000
    cell(page, 0, 2, 0, layers=6).click()
    for text in ("layer 2, neuron 207", "+15%"):
        expect(page.locator("#readings")).to_contain_text(text)
    page.evaluate("location.hash = location.hash.replace('207', '208')")
    expect(page.locator("#notice")).to_contain_text("doesn't have that cell")
