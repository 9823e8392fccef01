import dataclasses

import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser

import mechprobe as mp
from tests import oracle


def label_gap(values, task, examples):
    """How far apart the labels' means are, as a share of the spread, at each cell."""
    x, labels = values[examples], np.array(task.labels)[examples]
    means = torch.stack([x[labels == label].mean(0) for label in sorted(set(labels))])
    return means.std(0).norm(dim=-1) / x.std(0).norm(dim=-1)


def leace(x, task, examples):
    codes = torch.tensor([sorted(set(task.labels)).index(task.labels[i]) for i in examples])
    z = torch.eye(3, dtype=torch.float64)[codes]
    return LeaceEraser.fit(x.double(), z, constrain_cov_trace=False, svd_tol=1e-6)


@pytest.mark.parametrize("site", ["resid_post", "mlp_out", "attn_out"])
def test_one_cell_equals_leace_on_the_training_rows(llama, task, reference, site):
    erase = mp.Erase(site, 1, positions="last")
    train = sorted(erase.fitted_on(task))
    eraser = leace(mp.capture(llama, task, site, 1, "last").values[train, 0, 0, 0], task, train)

    def change(x):
        return torch.cat([x[:-1], eraser(x[-1:].double()).float()])

    acts = mp.capture(llama, task, edits=[erase])
    oracle.assert_matches(acts, reference, lambda example: {(site, 1): change}, tolerance=1e-3)


def test_every_token_is_erased_by_default_and_the_evidence_shares_one_eraser(
    llama, task, reference
):
    erase = mp.Erase(layers=0)
    train, acts = sorted(erase.fitted_on(task)), mp.capture(llama, task, edits=[erase])
    width, streams = (
        len(acts.tokens),
        [oracle.run(reference, ids)[0][0, 0] for ids in acts.input_ids],
    )
    owners = [i for i in train for _ in streams[i][:-width]]
    pooled = leace(torch.cat([streams[i][:-width] for i in train]), task, owners)
    each = [
        leace(torch.stack([streams[i][p] for i in train]), task, train) for p in range(-width, 0)
    ]

    def change(x):
        tail = [eraser(row) for eraser, row in zip(each, x[-width:].double(), strict=True)]
        return torch.cat([pooled(x[:-width].double()), torch.stack(tail)]).float()

    oracle.assert_matches(acts, reference, lambda i: {("resid_post", 0): change}, tolerance=1e-3)


@pytest.mark.parametrize("positions", [None, "question"])
def test_later_layers_read_the_label_again_unless_erased_onward(llama, task, positions):
    gaps = {}
    for onward in (False, True):
        erase = mp.Erase(layers=1, positions=positions, onward=onward)
        values = mp.capture(llama, task, "resid_post", edits=[mp.Skip("mlp_out", 0), erase]).values
        gaps[onward] = label_gap(values, task, sorted(erase.fitted_on(task)))[0]
    assert gaps[False][1].max() < 1e-3 < 0.03 < gaps[False][2].median()
    assert gaps[False][2].min() > 0.01
    assert gaps[True][1:].max() < 1e-3 < 0.03 < gaps[True][0].min()


def test_held_out_passages_never_reach_the_eraser(llama, task):
    erase = mp.Erase(layers=1, onward=True)
    changed = erase.held_out(task)[0]
    evidence = ["The laptop is blue." if i == changed else e for i, e in enumerate(task.evidence)]
    other = dataclasses.replace(task, evidence=evidence)
    first, second = (mp.capture(llama, t, edits=[erase]).values for t in (task, other))
    rest = [example for example in range(len(task)) if example != changed]
    torch.testing.assert_close(first[rest], second[rest], atol=1e-4, rtol=1e-4)


def test_only_held_out_examples_are_scored(llama, task):
    grouped = dataclasses.replace(task, groups=[i // 3 for i in range(36)])
    erase = mp.Erase(layers=1, positions="question")
    held = erase.held_out(grouped)
    assert len(held) == 18 == 3 * len({grouped.groups[example] for example in held})
    result = mp.probe(llama, grouped, edits=[erase], sites="resid_post", layers=1)
    assert np.flatnonzero(result.pointwise.notnull()[:, 0, 0, 0]).tolist() == held
    replies = mp.accuracy(llama, grouped, [erase], max_new_tokens=2).replies
    assert replies["example"].tolist() == held
    intact = mp.probe(llama, grouped.select(held), sites="resid_post", layers=1)
    assert mp.compare(result, intact).bits.mean() < -0.2


def test_a_constant_is_left_alone(llama, task):
    edits = [mp.Skip("mlp_out", 1, replace="mean"), mp.Erase("mlp_out", 1, positions="question")]
    erased, plain = (mp.capture(llama, task, edits=edits[:n]).values for n in (2, 1))
    torch.testing.assert_close(erased, plain)


def test_too_few_examples_to_halve_is_an_error(llama, task):
    with pytest.raises(mp.MechprobeError, match="one half"):
        mp.probe(llama, task.select(range(12)), edits=[mp.Erase()])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_half_precision_a_label_smaller_than_a_rounding_step_is_erased(llama_folder, dtype):
    """Each of many features leans to the label by a fraction of a step, which rounding restores."""
    model, count = mp.load_model(llama_folder, dtype=dtype), 400
    task = mp.ProbeTask(prompts=[f"note {n}" for n in range(count)], labels=["a", "b"] * 200)
    step, signs = torch.finfo(model.cfg.dtype).eps, torch.tensor([-1.0, 1.0] * 200)
    noise = torch.randn(count, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    planted = (1.5 + step * (2 * noise + 0.3 * signs[:, None])).to(model.cfg.dtype)

    def plant(x, hook, batch):
        x[:, -1] = planted[batch.examples]
        return x

    erase = mp.Erase(layers=0, positions="last")
    edits, cell = [mp.Hook("blocks.0.hook_resid_post", plant), erase], ("resid_post", 0, "last")
    values = mp.capture(model, task, *cell, edits).values
    train = sorted(erase.fitted_on(task))
    left = (values[train, 0, 0, 0].double() - 1.5) * signs[train, None] / step
    assert abs(left.mean()) < 0.03
    assert values.equal(mp.capture(model, task, *cell, edits, batch_size=7).values)
