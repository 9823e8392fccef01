"""The position at which twins differ."""

import dataclasses

import numpy as np
import pytest

import mechprobe as mp
from mechprobe.summaries.figures import score_charts
from tests.analyses import patch_oracle

COLOURS = ["red", "green", "blue"] * 12


@pytest.fixture(scope="module")
def notes(task):
    evidence = [f"The note {i // 3} says {colour}." for i, colour in enumerate(COLOURS)]
    return dataclasses.replace(task, evidence=evidence)


def test_it_comes_first_and_the_other_positions_keep_their_numbers(llama, notes):
    usual, both = (mp.probe(llama, notes, "resid_pre", 0, patch=patch) for patch in (False, True))
    assert both.token[0] == "twins_differ" and both.position[0] == usual.position.max() + 1
    np.testing.assert_array_equal(both.position[1:], usual.position)
    assert both.last_position == usual.last_position == both.position[-1]
    assert both.patch_share[0, 0, 0] == pytest.approx(1, abs=1e-3)
    assert both.verdict[0, 0, 0] == "held_and_used"


def test_twins_of_unequal_length_are_patched_there_as_plain_hooks_do(llama, reference):
    words = ["New York and Oslo", "Lima"]
    prompts = [f"The note says {own} so the door is" for own in words]
    task = mp.ProbeTask(prompts=prompts, answers=["red", "green"], groups=["a", "a"])
    result = mp.patch(llama, task, "resid_post", [0])
    assert result.token.values.tolist() == ["twins_differ", "last"]
    ids = [llama.tokenizer(prompt)["input_ids"] for prompt in prompts]
    start = int(np.argmax([a != b for a, b in zip(*ids, strict=False)]))
    stops = [len(llama.tokenizer(f"The note says {own}")["input_ids"]) for own in words]
    assert stops[0] != stops[1]
    for pair, (d, r) in enumerate(zip(result.donor.values, result.recipient.values, strict=True)):
        _, wanted, own = patch_oracle.answer_tokens(
            llama.tokenizer, task.answers[d][0], task.answers[r][0]
        )
        sources = np.linspace(0, stops[d] - start - 1, stops[r] - start).round().astype(int)
        value = patch_oracle.run(reference, ids[d])[1]["resid_post", 0][start + sources]

        def swap(x, stop=stops[r], value=value):
            x[start:stop] = value

        before, after = (
            patch_oracle.run(reference, ids[r], changes)[0]
            for changes in ([], [(("resid_post", 0), swap)])
        )
        change = (after - before)[wanted] - (after - before)[own]
        assert result.pointwise[pair, 0, 0, 0] == pytest.approx(float(change), abs=1e-3)


def test_a_corrupted_prompt_is_a_twin(llama):
    task = mp.ProbeTask(
        prompts=["The note says red so the door is", "In that blue the door is"],
        corrupted=["The note says green so the door is", "In that red the door is"],
        answers=["red", "blue"],
        rivals=["green", "red"],
    )
    result = mp.patch(llama, task, "resid_pre", 0)
    np.testing.assert_allclose(result.pointwise[:, 0, 0, 0], result.total, atol=1e-4)


def test_it_is_refused_where_nothing_is_patched(llama, notes):
    with pytest.raises(mp.MechprobeError, match="needs twins"):
        mp.capture(llama, notes, positions="twins_differ")


def test_the_mean_of_the_other_tokens_leaves_out_the_last(llama, doors):
    result = mp.patch(llama, doors, "resid_post", [llama.cfg.n_layers - 1], "all", max_pairs=2)
    curves = {series.name: series.mean[0] for series in score_charts(result, "")[0].series}
    assert curves["other tokens (mean)"] == 0 != curves["last token"]
