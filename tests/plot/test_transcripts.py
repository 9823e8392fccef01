"""A monitor's transcripts in a browser."""

import dataclasses

from playwright.sync_api import expect

import mechprobe as mp

MARKUP = "</script><img src=x onerror=alert(1)>"


def test_tokens_are_coloured_offline_and_stay_text(llama, places, open_report, visit, tmp_path):
    probes = mp.fit_probes(llama, places, "resid_post", 1, "paint")
    task = dataclasses.replace(places, prompts=[f"{MARKUP} {text}" for text in places.prompts])
    scores = mp.monitor(probes, llama, task)
    scores.token_text[:, 1] = MARKUP
    mp.plot.transcripts(scores).save(tmp_path / "alone.html")
    for page in (open_report(scores), visit(tmp_path / "alone.html")):
        shown = page.locator("#transcripts .colored-tokens")
        expect(shown).to_have_count(8)
        expect(shown.first).to_contain_text(MARKUP)
        expect(page.locator("#transcripts img")).to_have_count(0)
        colours = shown.first.locator("span span").evaluate_all(
            "tokens => tokens.map((token) => token.style.backgroundColor)"
        )
        assert len(set(colours)) > 5
