"""A model wired by hand, so that what each cell holds and what the answer uses are known."""

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.analyses.patching.verdicts import why_not_unused, with_verdicts
from mechprobe.analyses.probing.probe import Probe
from mechprobe.analyses.study import Study
from mechprobe.engine.runtime import Runtime
from mechprobe.tasks.task import TokenTask
from tests.checkpoints import attention_only

FRAMES, WIDTH = 30, 25


@torch.no_grad()
def wired(relay=0.0, reads=10.0):
    """Token 1 is ±1 in feature 0. Layer 0 spreads its mean over the later tokens, as feature 1.

    Layer 1 gathers feature 0, and `relay` times feature 1, into feature 2, which gives the answer.
    """
    shape = {"n_layers": 2, "n_ctx": WIDTH, "d_head": 8, "d_vocab": 3 + FRAMES}
    model = mp.load_model(attention_only(normalization_type=None, **shape))
    w = model.weights()
    for weight in w.values():
        weight.zero_()
    w["embed.W_E"][:2, 0] = torch.tensor([1.0, -1.0])
    w["embed.W_E"][3:, 3] = torch.linspace(-1, 1, FRAMES)
    w["blocks.0.attn.W_V"][0, 0, 0] = w["blocks.0.attn.W_O"][0, 0, 1] = 1
    w["blocks.1.attn.W_V"][0, :2, 0] = torch.tensor([1.0, relay])
    w["blocks.1.attn.W_O"][0, 0, 2] = WIDTH
    w["unembed.W_U"][2, :2] = torch.tensor([reads, -reads])
    return model


def verdicts(model, method="exact", frames=FRAMES, label=lambda frame, answer: str(answer)):
    rows = [(frame, answer) for frame in range(frames) for answer in (0, 1)]
    task = TokenTask(
        [[3 + frame, answer, *[2] * (WIDTH - 2)] for frame, answer in rows],
        [answer for _, answer in rows],
        [label(frame, answer) for frame, answer in rows],
        list(map(str, range(WIDTH))),
        ["other"] * WIDTH,
        groups=[str(frame) for frame, _ in rows],
    )
    analysis = Probe("attn_out", None, [0, *range(10, WIDTH)])
    study = Study(model, task, (), analysis, Runtime())
    return with_verdicts(analysis.run(study), study, 0, method).squeeze("site")


@pytest.mark.parametrize("method", ["exact", "screened"])
def test_only_the_cell_that_feeds_the_answer_is_used(method):
    both = verdicts(wired(), method)
    expected = np.full((2, 16), "held_only", dtype=object)
    expected[:, 0], expected[1, -1] = "neither", "held_and_used"
    np.testing.assert_array_equal(both.verdict, expected)
    assert both.patch_share[1, -1] == pytest.approx(1) and both.patch_total == pytest.approx(40)
    assert both.held_only_share == pytest.approx(0, abs=1e-6)
    assert both.label_share[1, -1] == pytest.approx(1) and both.label_share.count() == 1


def test_small_effects_that_pass_the_test_are_not_use_but_add_up():
    both = verdicts(wired(relay=1.0))
    small = both.isel(layer=0, position=slice(1, None))
    assert (small.patch_p_value <= 0.05).all() and (small.verdict == "held_only").all()
    paths = 1 / np.arange(1, WIDTH + 1)
    assert both.held_only_share == pytest.approx(paths[10:].sum() / paths.sum(), abs=1e-4)


def test_a_cell_that_works_against_the_answer_is_used():
    against = verdicts(wired(relay=-0.25)).sel(layer=0, position=10)
    assert against.patch_share < -0.05 and against.verdict == "held_and_used"


def test_a_cell_can_be_used_without_holding_the_label():
    def label(frame, answer):  # No line tells these apart.
        return str((frame + answer) % 2)

    both = verdicts(wired(), label=label)
    assert both.verdict[1, -1] == "used_only"


def test_where_no_pair_differs_in_its_label_there_are_no_verdicts():
    both = verdicts(wired(), label=lambda frame, answer: str(frame % 2))
    assert (both.verdict == "").all() and both.patch_share[1, -1] == pytest.approx(1)


def test_too_few_groups_show_no_cell_to_be_unused():
    both = verdicts(wired(), frames=12)
    assert both.verdict[1, -1] == "held_and_used" and (both.verdict[0] == "unclear").all()
    assert (both.why_unclear[0] == "few_groups").all()


def test_effects_that_cancel_or_are_rare_are_not_called_small():
    groups, random = list(map(str, range(100))), np.random.default_rng(0)
    small = random.normal(0, 0.01, 100)
    cells = [small, small + np.tile([0.3, -0.3], 50), small + (np.arange(100) == 7), small + 0.06]
    found = why_not_unused(torch.tensor(np.array(cells).T).float(), torch.ones(100), groups, 0)
    assert found.tolist() == ["", "cancel", "rare", "uncertain"]


@pytest.mark.parametrize("groups", [6, 12, 30])
def test_a_cell_that_carries_one_group_in_ten_is_seldom_called_unused(groups):
    carries = torch.rand(groups, 2000, generator=torch.Generator().manual_seed(0)) < 0.1
    found = why_not_unused(carries.float(), torch.ones(groups), list(map(str, range(groups))), 0)
    assert (found == "").mean() <= 0.05


@torch.no_grad()
def two_facts(days):
    """The last token's stream holds a colour, which gives the answer, and faintly a weekday."""
    shape = {"n_layers": 1, "n_ctx": 4, "d_head": 8, "d_vocab": 3 + days + FRAMES}
    model = mp.load_model(attention_only(normalization_type=None, **shape))
    w = model.weights()
    for weight in w.values():
        weight.zero_()
    w["embed.W_E"][:2, 0] = torch.tensor([1.0, -1.0])
    w["embed.W_E"][3 : 3 + days, 1 : 1 + days] = 0.05 * torch.eye(days)
    w["blocks.0.attn.W_V"][0, :8] = w["blocks.0.attn.W_O"][0, :, :8] = torch.eye(8)
    w["unembed.W_U"][0, :2] = torch.tensor([10.0, -10.0])
    return model


@pytest.mark.parametrize("design", ["crossed", "random", "confounded"])
def test_a_label_that_lies_beside_the_answer_is_never_used(design):
    random, rows = np.random.default_rng(0), [(f, c) for f in range(FRAMES) for c in (0, 1, 0, 1)]
    days = {
        "crossed": [0, 0, 1, 1] * FRAMES,
        "random": random.integers(0, 3, len(rows)).tolist(),
        "confounded": [colour ^ int(random.random() < 0.15) for _, colour in rows],
    }[design]
    task = TokenTask(
        [[6 + frame, 3 + day, colour, 2] for (frame, colour), day in zip(rows, days, strict=True)],
        [colour for _, colour in rows],
        list(map(str, days)),
        list("abcd"),
        ["other"] * 4,
        groups=[str(frame) for frame, _ in rows],
    )
    both = mp.probe(two_facts(3), task, "resid_post", positions="last", patch=True)
    assert both.p_value.item() <= 0.05 and both.patch_share.item() == pytest.approx(1)
    assert both.verdict.item() == ("unclear" if design == "confounded" else "held_only")
    assert mp.summary_of(both).answers[0].verdict == "Not shown"


def test_a_large_share_in_too_few_groups_is_unclear():
    assert verdicts(wired(), frames=5).verdict[1, -1] == "unclear"


@pytest.mark.parametrize("reads", [0.0, 0.01, -10.0])
def test_a_model_that_does_not_tell_the_pairs_apart_gets_no_verdicts(reads):
    both = verdicts(wired(reads=reads))
    assert not both.distinguishes and (both.verdict == "").all()
