"""`Steer` and its dose-response curve, against plain hooks on Hugging Face's modules."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.analyses.behaviour.steering import dose_response
from mechprobe.edits.steer import Steer
from tests import oracle


@pytest.fixture(scope="module")
def vector(llama):
    return torch.randn(llama.cfg.d_model, generator=torch.Generator().manual_seed(0))


def adding(vector, tokens=slice(None)):
    def change(x):
        x[tokens] += vector
        return x

    return change


@pytest.mark.parametrize("site", ["resid_post", "mlp_out", "attn_out"])
def test_it_adds_the_vector_at_every_token(llama, reference, task, vector, site):
    acts = mp.capture(llama, task, edits=Steer(site, [0, 1], vector, strength=-0.5))
    changes = {(site, layer): adding(-0.5 * vector) for layer in (0, 1)}
    oracle.assert_matches(acts, reference, lambda example: changes)


def test_positions_confine_it(llama, reference, places, vector):
    steer = Steer("resid_post", layers=[0], vector=vector.numpy(), positions=["city", "last"])
    acts = mp.capture(llama, places, edits=steer)

    def changes(i):
        city = oracle.tokens_of(llama.tokenizer, places.prompts[i], places.spans["city"][i])
        return {("resid_post", 0): adding(vector, [*city, -1])}

    oracle.assert_matches(acts, reference, changes)


@pytest.mark.parametrize("positions", [None, "last"])
def test_it_acts_during_replies_unless_confined(llama, reference, places, vector, positions):
    few = places.select([0, 7, 20])
    steer = Steer("resid_post", 0, vector, positions=positions, strength=0.1)
    replies = mp.accuracy(llama, few, edits=steer, max_new_tokens=4).replies.reply
    for prompt, reply in zip(few.prompts, replies, strict=True):
        ids = llama.tokenizer(prompt).input_ids
        start = len(ids)
        change = adding(0.1 * vector, slice(None) if positions is None else start - 1)
        for _ in range(4):
            ids.append(int(oracle.run(reference, ids, {("resid_post", 0): change})[1][-1].argmax()))
        assert reply.strip() == llama.tokenizer.decode(ids[start:]).strip()


def test_it_is_a_frozen_value(vector):
    mine = vector.clone()
    steer = Steer("resid_post", 1, mine)
    mine += 1
    assert {steer, pickle.loads(pickle.dumps(steer))} == {Steer("resid_post", [1], vector.tolist())}
    others = [Steer("resid_post", 1, mine), Steer("resid_post", 1, vector, strength=2)]
    assert len({edit.describe()["name"] for edit in [steer, *others]}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a vector"),
        ({"vector": np.ones((2, 3))}, r"shape \(2, 3\)"),
        ({"vector": [1, np.nan]}, "not finite"),
        ({"vector": "up"}, "can't be a str"),
        ({"vector": [1.0, 2.0]}, "2 wide"),
        ({"vector": [1.0], "strength": np.inf}, "finite number"),
    ],
)
def test_bad_vectors_are_refused(llama, task, options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.capture(llama, task, edits=Steer("resid_post", 0, **options))


@pytest.mark.parametrize("layer", [0, 1])
def test_the_curve_is_that_of_a_plain_loop(llama, reference, places, vector, layer):
    steer = Steer("mlp_out", layer, vector, positions="last", strength=0.5)
    curve = dose_response(llama, places, steer, [2, 0, -1], answer=7, rival=9, unrelated=places)
    assert curve.strength.values.tolist() == [-1, 0, 2]
    for strength in (-1, 0, 2):
        changes, merged, whole = [], [], []
        for prompt in places.prompts:
            ids = llama.tokenizer(prompt).input_ids
            hooks = {("mlp_out", layer): adding(0.5 * strength * vector, -1)}
            p, q = (oracle.run(reference, ids, h)[1][-1].double().softmax(0) for h in ({}, hooks))
            changes.append(float((q[7] / q[9] * p[9] / p[7]).log()))
            whole.append(float((p * (p / q).log()).sum()))
            p, q = (torch.cat([r[:7], r[8:9], r[10:], r[7:8] + r[9:10]]) for r in (p, q))
            merged.append(float((p * (p / q).log()).sum()))
        at = curve.sel(strength=strength)
        np.testing.assert_allclose(at.pointwise, changes, atol=1e-4)
        np.testing.assert_allclose(
            [at.logit_diff, at.kl, at.unrelated_kl],
            [np.mean(changes), np.mean(merged), np.mean(whole)],
            rtol=1e-3,
            atol=1e-7,
        )
        assert at.low <= at.logit_diff <= at.high
    assert len(mp.plot.dose_response(curve).axes) == 3


def test_random_vectors_have_the_same_norm_and_follow_the_seed(llama, places, vector, monkeypatch):
    norms, bind = [], Steer.bind
    monkeypatch.setattr(
        Steer, "bind", lambda self, run: norms.append(self.vector.norm()) or bind(self, run)
    )
    steer = Steer("resid_post", 1, vector)
    a, b, c = (
        dose_response(llama, places, steer, [1], random=3, replies=0, seed=s) for s in (0, 0, 1)
    )
    np.testing.assert_allclose(norms, [vector.norm()] * 12, rtol=1e-5)
    assert a.random_logit_diff.equals(b.random_logit_diff)
    assert len({*a.random_kl.values.ravel(), *c.random_kl.values.ravel(), a.kl.item()}) == 7


def test_each_example_has_its_own_answers_by_default(llama, places, vector):
    steer = Steer("resid_post", 0, vector)
    curve = dose_response(llama, places, steer, [1], random=0)
    before, after = (mp.accuracy(llama, places, edits=e).replies.logit_diff for e in ((), steer))
    np.testing.assert_allclose(curve.pointwise[:, 0], after - before, atol=1e-4)
    assert "cancels" in curve.attrs["notes"]
    fixed = dose_response(llama, places, steer, [1], answer="red", rival="green", random=0)
    np.testing.assert_allclose(fixed.pointwise[:, 0], (after - before) * ([1, -1] * 12), atol=1e-4)
    assert len(mp.plot.dose_response(fixed).axes) == 2


def test_a_curve_needs_two_answers(llama, places, vector):
    steer = Steer("resid_post", 0, vector)
    with pytest.raises(mp.MechprobeError, match="has no rival"):
        dose_response(llama, dataclasses.replace(places, rivals=None), steer, metric="logit_diff")
    with pytest.raises(mp.MechprobeError, match="are the same"):
        dose_response(llama, places, steer, answer="red", rival="red")
    with pytest.raises(mp.MechprobeError, match="all zeros"):
        dose_response(llama, places, Steer("resid_post", 0, vector * 0))
