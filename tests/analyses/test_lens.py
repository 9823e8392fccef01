import dataclasses

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe import lens
from mechprobe.tasks.task import TokenTask
from tests import oracle
from tests.analyses.patch_oracle import answer_tokens, run
from tests.checkpoints import attention_only, bridge_only, save_checkpoint


@pytest.fixture(scope="module")
def contested(twins):
    return dataclasses.replace(twins, rivals=[twins.answers[i ^ 1] for i in range(6)])


def passes(reference, tokenizer, task):
    for prompt, answer, rival in zip(task.prompts, task.answers, task.rivals, strict=True):
        shared, *tokens = answer_tokens(tokenizer, answer[0], rival[0])
        yield *run(reference, tokenizer(prompt)["input_ids"] + shared), tokens


@torch.no_grad()
@pytest.mark.parametrize(
    "design", ["llama", "gpt2", "gpt_neox", pytest.param("gemma2", marks=bridge_only)]
)
def test_contributions_embeddings_and_biases_sum_to_the_logit_difference(
    tmp_path, contested, design
):
    uncapped = {"head_dim": 8, "final_logit_softcapping": None} if design == "gemma2" else {}
    folder = save_checkpoint(tmp_path, design, **uncapped)
    model = mp.load_model(folder, device="cpu")
    found = passes(oracle.load(folder), model.tokenizer, contested)
    own = [float(logits[a] - logits[b]) for logits, _, (a, b) in found]
    read = lens(model, contested, ["attn_out", "mlp_out", "resid_post"]).squeeze("position")
    parts = read.pointwise.sel(site=["attn_out", "mlp_out"]).sum(["site", "layer"])
    last = read.pointwise.sel(site="resid_post", layer=2)
    for total in (parts + read.embedding + read.bias, read.total, last):
        np.testing.assert_allclose(total, own, atol=1e-4)
    assert "In 2 of 6 examples" in read.notes
    if design != "gemma2":  # The model is refused unless its heads add up to attn_out.
        assert lens(model, contested, "head_out").pointwise.notnull().all()


@torch.no_grad()
def test_each_layer_and_head_equals_its_formula_under_grouped_queries(llama, reference, contested):
    streams, heads = (lens(llama, contested, s).pointwise for s in ("resid_post", "head_out"))
    norm, unembed = reference.model.norm, reference.lm_head.weight
    for i, (_, seen, (a, b)) in enumerate(passes(reference, llama.tokenizer, contested)):
        scale = seen["resid_post", 2][-1].square().mean().add(norm.variance_epsilon).sqrt()
        for n, block in enumerate(reference.model.layers):
            lensed = norm(seen["resid_post", n][-1]) @ (unembed[a] - unembed[b])
            assert streams[i, 0, n, 0] == pytest.approx(float(lensed), abs=1e-4)
            written = block.self_attn.o_proj(torch.block_diag(*seen["head_out", n][-1]))
            expected = written / scale * norm.weight @ (unembed[a] - unembed[b])
            np.testing.assert_allclose(heads[i, 0, n, 0], expected, atol=1e-4)


@bridge_only
def test_the_lens_keeps_a_cap_and_refuses_heads_behind_a_norm(tmp_path, contested):
    folder = save_checkpoint(tmp_path, "gemma2", head_dim=8, final_logit_softcapping=1.0)
    model = mp.load_model(folder, device="cpu")
    found = passes(oracle.load(folder), model.tokenizer, contested)
    read = lens(model, contested, ["resid_post", "mlp_out"])
    own = [float(logits[a] - logits[b]) for logits, _, (a, b) in found]
    np.testing.assert_allclose(read.pointwise[:, 0, -1, 0], own, atol=1e-4)
    assert "caps its logits" in read.notes
    with pytest.raises(mp.MechprobeError, match="don't add up to attn_out"):
        lens(model, contested, "head_out")


def test_sums_hold_at_spans_and_under_edits(llama, contested):
    edits = [mp.Skip("attn_out", [1]), mp.Hook("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]
    read = lens(llama, contested, ["attn_out", "mlp_out"], positions=["city", "last"], edits=edits)
    parts = read.pointwise.sum(["site", "layer"]) + read.embedding + read.bias
    np.testing.assert_allclose(parts, read.total, atol=1e-4)
    heads = lens(llama, contested, "head_out", edits=edits).logit_diff
    assert heads.isnull().all("head").values.ravel().tolist() == [False, True, False]


def test_with_no_rival_it_gives_the_log_probability_and_rank(llama, reference, twins):
    read = lens(llama, twins)
    assert read.p_value.isnull().all() and read.log_prob.shape == (1, 3, 1)
    parts = lens(llama, twins, ["attn_out", "mlp_out"])
    centred = parts.pointwise.sum(["site", "layer"]) + parts.embedding + parts.bias
    for i, (prompt, (answer,)) in enumerate(zip(twins.prompts, twins.answers, strict=True)):
        start, whole = (llama.tokenizer(t)["input_ids"] for t in (prompt, f"{prompt} {answer}"))
        steps = [(run(reference, whole[:n])[0], whole[n]) for n in range(len(start), len(whole))]
        log_prob = sum(float(logits.log_softmax(0)[a]) for logits, a in steps)
        assert read.pointwise[i, 0, 2, 0] == pytest.approx(log_prob, abs=1e-4)
        ranks = [logits.argsort(descending=True).tolist().index(a) + 1 for logits, a in steps]
        assert read.pointwise_rank[i, 0, 2, 0] == max(ranks)
        logit = sum(float(logits[a] - logits.mean()) for logits, a in steps)
        assert centred[i, 0] == pytest.approx(logit, abs=1e-4)
    np.testing.assert_array_equal(read["rank"], read.pointwise_rank.median("example"))


def test_a_toy_is_read_by_its_token_ids():
    model, ids = mp.load_model(attention_only()), [[0, 4], [1, 4]]
    task = TokenTask(ids, [2, 3], list("ab"), ["subject", "is"], ["entity", "other"])
    logits = model.hooked(torch.tensor(ids))[:, -1].detach()
    expected = logits.log_softmax(1)[[0, 1], [2, 3]]
    np.testing.assert_allclose(lens(model, task).pointwise.squeeze(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": None}, "has no answer"),
        ({"rivals": None}, "has no rivals"),
        ({"rivals": ["x", [], *"abcd"]}, "example 1: the example has no rival"),
        ({"rivals": ["red", *"abcde"]}, "example 0: .* the same, 'red'"),
        ({"rivals": ["red door", *"abcde"]}, "example 0: the answer 'red' is the start"),
    ],
)
def test_bad_input_is_refused_with_its_rows(llama, contested, changes, message):
    with pytest.raises(mp.MechprobeError, match=message):
        lens(llama, dataclasses.replace(contested, **changes), ["resid_post", "mlp_out"])
