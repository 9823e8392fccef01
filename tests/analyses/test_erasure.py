import dataclasses
import math

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.analyses.erasure.erasure import _paired, _turned
from mechprobe.edits.edit import apply_edits
from mechprobe.edits.leace import fit_erasers
from mechprobe.engine.batches import make_batch
from mechprobe.engine.runtime import Runtime
from mechprobe.models.cache import Cache
from mechprobe.prompts.encode import encode
from tests.checkpoints import attention_only

ANSWERS = ["red door", "red laptop", "blue"]
OPTIONS = {"sites": "resid_post", "positions": "last"}


def edited(model, task, edits=()):
    return apply_edits(model, encode(task, model.tokenizer, model.cfg), edits, Runtime())


@torch.no_grad()
def plain_score(model, task, edits, examples):
    """The right answer's mean log2-probability: whole prompts, one at a time, with no cache."""
    under, scores = edited(model, task, edits), []
    for example in examples:
        totals = []
        for answer in ANSWERS:
            reply = model.tokenizer(answer, add_special_tokens=False)["input_ids"]
            batch = make_batch(under.prompts, [example], appended={example: reply[:-1]})
            batch = dataclasses.replace(batch, opening=0)  # These answers don't all begin alike.
            logits = model.hooked.run_with_hooks(batch.tokens, fwd_hooks=under.hooks(batch))[0]
            totals.append(logits[-len(reply) :].log_softmax(-1)[range(len(reply)), reply].sum())
        scores.append(torch.stack(totals).log_softmax(0)[example % 3] / math.log(2))
    return float(torch.stack(scores).mean())


@pytest.mark.parametrize(
    "options",
    [{"positions": "question", "onward": True}, {}, {"site": "attn_out", "positions": "last"}],
    ids=str,
)
def test_the_effect_equals_a_plain_loop_over_whole_answers(llama, task, options):
    task, skip = dataclasses.replace(task, answers=ANSWERS * 12), mp.Skip("mlp_out", 0)
    usage = mp.Erase(layers=[0, 1], **options)
    result, held = mp.probe(llama, task, edits=[skip], usage=usage, **OPTIONS), usage.held_out(task)
    intact = plain_score(llama, task, [skip], held)
    for layer in (0, 1):
        edits, found = [skip, mp.Erase(layers=layer, **options)], result.sel(erased_layer=layer)
        effect = intact - plain_score(llama, task, edits, held)
        assert found.effect.item() == pytest.approx(effect, abs=1e-4)
        cell = {"sites": usage.site, "layers": layer, "positions": "last"}
        left = mp.probe(llama, task, edits=edits, **cell)
        encoded = mp.probe(llama, task.select(held), edits=[skip], **cell)
        assert found.bits_left.item() == pytest.approx(left.bits.item(), abs=1e-2)
        assert found.encoded.item() == pytest.approx(encoded.bits.item(), abs=1e-2)
    np.testing.assert_allclose(result.used, result.effect - result.placebo_effect, atol=1e-9)


def test_a_hook_that_works_in_place_is_applied_once(llama, task):
    usage, point = mp.Erase(layers=1, positions="last"), "blocks.1.hook_resid_pre"
    first, second = (
        mp.probe(llama, task, edits=[mp.Hook(point, fn)], usage=usage, **OPTIONS).used
        for fn in (lambda x, hook: x.add_(1), lambda x, hook: x + 1)
    )
    assert first.item() == second.item() != 0


@torch.no_grad()
def test_the_placebo_has_the_erasures_rank_and_norm_in_other_directions(llama, task):
    under = edited(llama, task)
    (erasers,) = fit_erasers(under, "resid_post", [[0, 1, 2]], "question", range(18))
    placebos = {layer: _turned(eraser, 0, layer) for layer, eraser in erasers.items()}
    bindings = _paired("resid_post", erasers, placebos, torch.tensor([1.0, -1.0] * 18))
    batch, changes = make_batch(under.prompts, range(18, 36), left=True), []
    for binding in bindings:
        seen = []

        def watch(batch, seen=seen):
            return [("blocks.2.hook_resid_post", lambda x, hook: seen.append(x[:, -1].clone()))]

        under.under(watch).under(binding).under(watch).run(batch, cache=Cache.empty(18))
        changes.append(seen[1] - seen[0])
    real, placebo = changes
    torch.testing.assert_close(placebo.norm(dim=1), real.norm(dim=1), atol=1e-4, rtol=1e-3)
    ranks = [torch.linalg.matrix_rank(x, rtol=1e-3) for x in (real, placebo, torch.cat(changes))]
    assert ranks == [2, 2, 4]


@pytest.mark.parametrize("read", [True, False])
def test_it_tells_a_label_that_is_used_from_one_that_is_only_encoded(read):
    """A model built by hand, whose embedding holds the label, and whose head may ignore it."""
    hooked = attention_only(d_model=64, d_vocab=200, normalization_type=None)
    labels = torch.arange(200) % 2
    for weight in hooked.parameters():
        weight.data.zero_()
    hooked.W_E.data[:] = 0.1 * torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    hooked.W_E.data[:, 0] += 2 * labels - 1
    hooked.W_U.data[0 if read else 1, :2] = torch.tensor([-2.0, 2.0])
    task = mp.tasks.TokenTask([[i] for i in range(200)], labels, labels, ["i"], ["other"])
    for seed in range(4):
        result = mp.probe(hooked, task, usage=mp.Erase(), seed=seed).isel(erased_layer=0)
        assert result.encoded > 0.9
        assert (result.used_low > 0) == read
        assert result.effect.item() == pytest.approx(1 if read else 0, abs=0.15)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (None, "has no answer"),
        (["red"] * 36, "same answer"),
        (["red", "red door", "a"] * 12, "'red' is the start of 'red door'"),
        (["a", "b"] * 18, "another answer"),
    ],
)
def test_answers_that_cannot_be_weighed_are_refused(llama, task, answers, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.probe(llama, dataclasses.replace(task, answers=answers), usage=mp.Erase())
