"""Answers and metrics, against whole passes through Hugging Face's model."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.prompts.answers import contrast
from tests import oracle
from tests.analyses.patch_oracle import run

# Model-written. Row 0 has one token a side, row 1 answers that begin alike, and in row 2 the
# aliases go different ways: one must be followed further than another to part from a rival.
CLEAN = ["The note says red and the door is", "The laptop says 7 and the password is"]
CLEAN += ["The note in that says 12 and the door is"]
ANSWERS = [["red", "blue"], ["7", "8"], ["12", "red"]]
RIVALS = [["green"], ["9"], ["13", "green"]]
CORRUPTED = ["The note says green and the door is", "The laptop says 9 and the password is"]
CORRUPTED += ["The note in that says 13 and the door is"]
SHARED = [0, 1, 0]


@pytest.fixture(scope="module")
def rows():
    return mp.ProbeTask(
        prompts=CLEAN, corrupted=CORRUPTED, answers=ANSWERS, rivals=RIVALS, name="rows"
    )


def ids(tokenizer, text):
    return tokenizer(text)["input_ids"]


def log_p(reference, tokenizer, prompt, aliases, change=None):
    """Of any of the aliases, each in a pass of its own. `change` takes the tokens appended."""
    start, found = len(ids(tokenizer, prompt)), []
    for alias in aliases:
        whole = ids(tokenizer, f"{prompt} {alias}")
        each = (
            run(reference, whole[:n], change(whole[start:n]) if change else ())[0]
            .log_softmax(-1)[whole[n]]
            .item()
            for n in range(start, len(whole))
        )
        found.append(list(each))
    return found


def expected(name, reference, tokenizer, prompt, row, change=None):
    answer, rival = (
        torch.tensor([sum(steps[SHARED[row] * (name != "log_prob") :]) for steps in found])
        .logsumexp(0)
        .item()
        for found in (
            log_p(reference, tokenizer, prompt, s[row], change) for s in (ANSWERS, RIVALS)
        )
    )
    differences = {"logit_diff": answer - rival, "prob_diff": math.exp(answer) - math.exp(rival)}
    return differences.get(name, answer)


@pytest.mark.parametrize("mode", ["denoising", "noising"])
@pytest.mark.parametrize("name", ["logit_diff", "prob_diff", "log_prob"])
def test_patching_moves_each_metric_as_plain_hooks_do(name, mode, llama, reference, rows):
    result = mp.patch(llama, rows, "resid_post", [0, 2], "last", metric=name, mode=mode)
    tokenizer, found = llama.tokenizer, []
    for row, both in enumerate(zip(CLEAN, CORRUPTED, strict=True)):
        donor, own = both if mode == "denoising" else both[::-1]

        def swap(more, donor=donor):
            given = run(reference, ids(tokenizer, donor) + more)[1]["resid_post", 0]
            covered = slice(-1 - len(more), None)
            return [(("resid_post", 0), lambda x: x[covered].copy_(given[covered]))]

        before, total, after = (
            expected(name, reference, tokenizer, prompt, row, change)
            for prompt, change in ((own, None), (donor, None), (own, swap))
        )
        found.append((after - before, total - before))
    scores, totals = np.array(found).T
    np.testing.assert_allclose(result.total, totals, rtol=2e-3, atol=1e-7)
    np.testing.assert_allclose(result.pointwise[:, 0, 0, 0], scores, rtol=2e-3, atol=1e-7)
    assert result.share.sel(layer=2).item() == pytest.approx(1, abs=1e-3)
    assert name in result and result.attrs["join"] == "space"


def test_kl_and_a_users_function_read_the_scored_token(llama, reference, rows):
    def spread(logits, examples):
        assert logits.dtype == torch.float32
        return logits.std(1) * (1 + examples)

    space = ids(llama.tokenizer, "7")[1:2]
    clean, corrupted = (
        torch.stack(
            [
                run(reference, ids(llama.tokenizer, prompt) + space * count)[0]
                for prompt, count in zip(prompts, SHARED, strict=True)
            ]
        )
        for prompts in (CLEAN, CORRUPTED)
    )
    kl = (clean.softmax(1) * (clean.log_softmax(1) - corrupted.log_softmax(1))).sum(1)
    own = spread(clean, torch.arange(3)) - spread(corrupted, torch.arange(3))
    for name, metric, total in (("kl", "kl", kl), ("spread", spread, own)):
        result = mp.patch(llama, rows, "resid_post", 2, "last", metric=metric)
        np.testing.assert_allclose(result.pointwise.squeeze(), total, atol=1e-4)
        assert result[name].item() == pytest.approx(total.mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    "metric", ["logit_diff", "prob_diff", "log_prob", "kl", lambda x, _: x[:, 9]]
)
def test_screening_takes_every_metric(metric, llama, rows):
    exact, screened = (
        mp.patch(llama, rows, "neuron", 1, "last", None, method, metric=metric)
        for method in ("exact", "screened")
    )
    assert (
        np.corrcoef(exact.pointwise.values.ravel(), screened.pointwise.values.ravel())[0, 1] > 0.99
    )
    np.testing.assert_allclose(
        *(r.share.where(screened.measured) for r in (exact, screened)), atol=1e-3
    )


def test_the_lens_and_steering_and_accuracy_score_the_same(llama, reference, rows):
    def each(name, change=None):
        return np.array(
            [expected(name, reference, llama.tokenizer, p, i, change) for i, p in enumerate(CLEAN)]
        )

    read = mp.lens(llama, rows, ["resid_post", "attn_out", "mlp_out"], positions=[-2, "last"])
    last, logit_diff = read.isel(position=1), each("logit_diff")
    np.testing.assert_allclose(last.pointwise[:, 0, -1], logit_diff, atol=1e-4)
    parts = read.pointwise[:, 1:].sum(["site", "layer"]) + read.embedding + read.bias
    np.testing.assert_allclose(parts, read.total, atol=1e-4)
    alone = mp.lens(llama, dataclasses.replace(rows, rivals=None), layers=2)
    np.testing.assert_allclose(alone.pointwise.squeeze(), each("log_prob"), atol=1e-4)
    replies = mp.accuracy(llama, rows, max_new_tokens=1).replies
    np.testing.assert_allclose(replies.logit_diff, logit_diff, atol=1e-4)

    vector = torch.linspace(-1, 1, 32)
    steer = mp.Steer("resid_post", [2], vector, positions="last")
    for name in ("logit_diff", "log_prob"):
        curve = mp.dose_response(llama, rows, steer, [1], metric=name, random=0)
        steered = each(name, lambda _: [(("resid_post", 2), lambda x: x.add_(vector))])
        np.testing.assert_allclose(curve.pointwise.squeeze(), steered - each(name), atol=1e-4)
    curve = mp.dose_response(llama, rows, steer, [0, 1], metric="kl", random=1)
    assert curve.kl[0] == 0 > curve.kl[1]


def test_aliases_are_cut_where_they_part():
    found = contrast(((1, 2, 3, 4), (1, 5, 6), (1, 7)), ((1, 2, 8), (1, 7)))
    assert found == ((1,), ((2, 3), (5,)), ((2, 8),))
    assert contrast(((1, 2),), ((1, 2, 3),)) is None


@pytest.mark.parametrize("answer", ["red", "7"])
def test_a_trailing_space_is_tokenised_with_the_answer(answer, llama, reference):
    task = mp.ProbeTask(prompts=["The door is "], answers=[answer])
    steps = log_p(reference, llama.tokenizer, "The door is", [answer])[0]
    assert mp.lens(llama, task).total.item() == pytest.approx(steps[-1], abs=1e-4)


def test_a_chat_template_settles_the_join(llama, reference):
    task = mp.ProbeTask(prompts=["What is the colour"], answers=["red"], chat=True)
    turns = [{"role": "user", "content": task.prompts[0]}, {"role": "assistant", "content": "red"}]
    whole = llama.tokenizer.apply_chat_template(turns, return_dict=False)
    at = whole.index(llama.tokenizer.convert_tokens_to_ids("▁red"))
    wanted = run(reference, whole[:at])[0].log_softmax(-1)[whole[at]]
    assert mp.lens(llama, task).total.item() == pytest.approx(wanted.item(), abs=1e-4)


@pytest.mark.slow
def test_gpt2_chooses_each_join(gpt2):
    cases = [
        ('The word for a baby dog is "', "puppy", "puppy"),
        ('He shouted "I am the king of the world" and then he said "Look at me"', "and", " and"),
        ("The war lasted from the year 1732 to the year 17", "34", "34"),
        ("1 2 3 4 5 6", "7", " 7"),
        ("The capital of France is ", "Paris", "Paris"),
        ("The capital of Burkina Faso is", "Ouagadougou", " Ouagadougou"),
    ]
    task = mp.ProbeTask(prompts=[c[0] for c in cases], answers=[c[1] for c in cases])
    result, model, wanted = mp.lens(gpt2, task, layers=11), oracle.load("gpt2"), []
    for prompt, _, written in cases:
        whole, start = (
            ids(gpt2.tokenizer, prompt + written),
            len(ids(gpt2.tokenizer, prompt.strip())),
        )
        steps = model(torch.tensor([whole])).logits[0].log_softmax(-1)
        wanted.append(sum(steps[n - 1, whole[n]].item() for n in range(start, len(whole))))
    np.testing.assert_allclose(result.total.squeeze(), wanted, atol=1e-3)
    assert result.attrs["join"] == "mixed" and "2 of 6" in result.attrs["notes"]
    spaced = mp.lens(gpt2, dataclasses.replace(task, space=True), layers=11)
    assert spaced.total[2] < result.total[2] - 5


def test_accidental_twins_leave_no_row_out_and_the_rest_pair_by_likeness(llama):
    endings = ["is painted", "was in that"]
    nouns = [
        "note",
        "laptop a",
        "president",
        "password to a",
        "evidence",
        "question in",
        "door",
        "a",
    ]
    prompts = [f"The {noun} {endings[n // 4]}" for n, noun in enumerate(nouns)]
    prompts += [f"The note says {colour} and is" for colour in ("red", "blue")]
    result = mp.patch(llama, mp.ProbeTask(prompts=prompts, answers=["red", "blue"] * 5), layers=2)
    assert sorted(result.recipient.values) == list(range(10))
    assert (result.donor // 4 == result.recipient // 4).all()
    assert "Only 2 of the 10 examples are twins" in result.attrs["warnings"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "loss"}, "metric can't be 'loss'"),
        ({"mode": "noise"}, "mode can't be 'noise'"),
        ({"metric": lambda x, _: x.mean()}, r"example 0.*shape \[\].*one number for each row"),
        ({"metric": lambda x, rows: x[:, 0] / (rows != 1)}, "example 1.*not finite"),
        ({"metric": lambda x, _: x[:, 0].detach(), "method": "screened"}, "no gradient"),
    ],
)
def test_a_bad_metric_is_refused_with_the_remedy(options, message, llama, rows):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.patch(llama, rows, "mlp_out", 1, "last", **options)
