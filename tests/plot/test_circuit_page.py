"""A circuit from the command line to the page."""

import pytest
from playwright.sync_api import expect

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.storage.files import write_csv
from tests.plot.pages import choose, drawn

EDGES = ["input->a0.h1<v>", "input->m0", "m0->a2.h3<q>", "a0.h1->a2.h3<k>", "a2.h3->logits"]


@pytest.fixture
def command(tmp_path, llama_folder):
    rows = [(f"The note {n} says red and", f"The note {n} says blue and") for n in range(8)]
    write_csv(tmp_path / "rows.csv", ["clean", "other"], rows)
    words = [tmp_path / "rows.csv", "--prompt", "clean", "--corrupted", "other", "--metric", "kl"]
    return ["circuit", *map(str, [*words, "--model", llama_folder, "--out", tmp_path / "out"])]


def test_a_dry_run_counts_the_tests_of_edges(command, capsys):
    def tokens(*more):
        assert main([*command, "--dry-run", "--sizes", "20", "200", *more]) == 0
        return int(capsys.readouterr().out.split("Tokens: ")[1].split()[0].replace(",", ""))

    assert tokens() > tokens("--test-edges", "False") > tokens("--test-edges=False", "--method=eap")
    assert main([*command, "--dry-run", "--edges", "m1->m0"]) == 2
    assert "m0 reads the stream before m1" in capsys.readouterr().err


def test_choosing_a_head_opens_its_attention(command, tmp_path, visit):
    assert main([*command, "--edges", *EDGES]) == 0
    page = drawn(visit(tmp_path / "out" / "report.html"))
    expect(page.locator('#diagram [aria-roledescription="rect mark"]')).to_have_count(5)
    page.locator("#diagram text", has_text="a0.h1").click()
    title = page.locator("#attention h3")
    expect(title).to_have_text("Where the last token attends in layer 0, head 1")
    choose(page, "#token", index=0)
    choose(page, "#node", index=1)
    page.reload()
    expect(title).to_have_text('Where the last token of "difference" attends in layer 2, head 3')
    expect(page.locator("#attention .tokens").first).to_contain_text("red")
    (folder,) = (tmp_path / "out").glob("*/")
    assert mp.load_result(folder).kept.sum() == len(EDGES)
