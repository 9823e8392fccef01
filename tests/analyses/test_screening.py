import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.analyses.patching.patch import patch
from tests.analyses.patch_oracle import answer_tokens, run

SITES = ["resid_pre", "attn_out", "mlp_out", "resid_post"]


@pytest.fixture(scope="module")
def long():
    """Twins with so many tokens after their difference that most cells hardly matter."""
    ending = "The president painted the door in that colour and the note is the evidence. " * 2
    prompts = [f"The note says {colour} {ending}The door is" for colour in ("red", "blue")]
    return mp.ProbeTask(prompts=prompts, answers=["red", "blue"], groups=["a", "a"])


@pytest.mark.parametrize("sites", [SITES, "head_out"])
@pytest.mark.parametrize("hooked", [False, True])
def test_screening_measures_every_large_cell_and_where_the_prompts_differ(
    llama, long, sites, hooked
):
    edits = [mp.Hook("blocks.0.hook_mlp_out", lambda x, hook: 0.9 * x)] * hooked
    exact, screened = (
        patch(llama, long, sites, positions="all", method=method, edits=edits)
        for method in ("exact", "screened")
    )
    measured = screened.measured
    assert exact.measured.all() and measured.mean() < 0.6
    assert measured.sel(position=4).all() and measured.values[abs(exact.share) >= 0.05].all()
    np.testing.assert_allclose(
        screened.pointwise.where(measured), exact.pointwise.where(measured), atol=1e-5
    )
    assert (screened.pointwise.isel(position=slice(4)) == 0).all()
    assert 0 < screened.screening_error < 0.02 and "off by at most" in screened.notes
    assert float(abs(screened.share - exact.share).max()) < 0.02
    assert all(weight.grad is None for weight in llama.hooked.parameters())


def test_an_estimate_is_the_slope_towards_the_donors_activation(llama, reference, long):
    with torch.inference_mode():
        result = patch(llama, long, "attn_out", 1, "all", [(0, 1)], "screened").squeeze()
    position = int(abs(result.logit_diff).where(~result.measured).argmax("position"))
    donor, recipient = (llama.tokenizer(prompt)["input_ids"] for prompt in long.prompts)
    _, wanted, own = answer_tokens(llama.tokenizer, "red", "blue")
    donated = run(reference, donor)[1]["attn_out", 1][position]

    def moved(step):
        change = ("attn_out", 1), lambda x: x[position].lerp_(donated, step)
        logits = run(reference, recipient, [change])[0]
        return float(logits[wanted] - logits[own])

    slope = moved(0.5) - moved(-0.5)
    assert result.logit_diff[position] == pytest.approx(slope, rel=0.02, abs=2e-6)


def test_cells_behind_a_hook_that_cuts_the_gradient_are_measured(llama, long):
    cut = mp.Hook("blocks.1.hook_resid_post", lambda x, hook: x.detach())
    result = patch(llama, long, "mlp_out", [0], [5, 6, -1], method="screened", edits=cut)
    assert result.measured.all() and result.logit_diff.notnull().all()
    outside = mp.Hook("blocks.1.hook_resid_post", lambda x, hook: x.new_tensor(x.numpy()))
    with pytest.raises(mp.MechprobeError, match="Screening needs gradients"):
        patch(llama, long, "mlp_out", [0], [5, 6, -1], method="screened", edits=outside)


def test_a_position_that_no_pair_can_patch_has_no_score(llama, twins):
    result = patch(llama, twins, positions=["city", "last"], pairs=[(2, 3)], method="screened")
    assert result.logit_diff.isnull().all(["site", "layer"]).values.tolist() == [True, False]


def test_when_the_sample_shows_large_errors_every_cell_is_measured(llama, long):
    flat = mp.Hook("blocks.2.hook_resid_post", lambda x, hook: x.lerp(x.detach(), 0.999))
    result = patch(llama, long, "attn_out", [0, 1], "all", method="screened", edits=flat)
    assert result.screening_error > 0.02 and "every score is exact" in result.notes
