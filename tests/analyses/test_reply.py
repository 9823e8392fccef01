"""`reply`, and answers after reasoning, against Hugging Face."""

import dataclasses

import pandas as pd
import pytest
import torch
from scipy.stats import chisquare

import mechprobe as mp
from mechprobe.analyses.behaviour import reply as replying
from mechprobe.prompts.encode import encode
from mechprobe.tasks.twins import effective_groups
from tests import oracle
from tests.checkpoints import INST_TEMPLATE, save_checkpoint, save_reciter

VECTOR = torch.linspace(-3, 3, 32)


def ids_of(model, task):
    return encode(task, model.tokenizer, model.cfg).input_ids


@pytest.mark.parametrize("design", ["llama", "gpt2", "gpt_neox"])
def test_greedy_replies_equal_generate(tmp_path, places, design):
    folder, task = save_checkpoint(tmp_path, design), places.select(slice(None, None, 3))
    model, reference = mp.load_model(folder), oracle.load(folder)
    # A common token ends a reply too, so that rows leave their batch at different steps.
    stop = mp.reply(model, task, 4).reply_ids[0][-1]
    model = dataclasses.replace(model, stop_ids=frozenset([2, stop]))
    replied = mp.reply(model, task, 10)
    assert len(set(map(len, replied.reply_ids))) > 1
    for example, ids in enumerate(ids_of(model, task)):
        options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": [2, stop]}
        new = reference.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()
        new = new[:-1] if new[-1] in (2, stop) else new
        assert replied.reply_ids[example] == new
        assert replied.replies[example] == model.tokenizer.decode(new, skip_special_tokens=True)
        assert ids_of(model, replied)[example] == ids + new
        assert replied.column("cut_off")[example] == str(int(len(new) == 10))


def removed(x):
    return x - (x @ VECTOR)[:, None] * VECTOR / VECTOR.square().sum()


@pytest.mark.parametrize(("positions", "back"), [("reply", 0), ("last,reply", 1), (None, 999)])
@pytest.mark.parametrize(("kind", "change"), [(mp.Steer, VECTOR.add), (mp.Project, removed)])
def test_an_edit_acts_on_the_same_tokens_as_they_are_written_and_read(
    llama, reference, places, kind, change, positions, back
):
    task, edit = places.select([0, 7, 20]), kind("resid_post", 1, VECTOR, positions=positions)
    replied = mp.reply(llama, task, 5, edits=edit, drop_unmatched=True)
    read = mp.capture(llama, replied, "resid_post", 2, "reply", edits=edit).values
    for example, ids in enumerate(ids_of(llama, task)):
        new, first = replied.reply_ids[example], max(len(ids) - back, 0)
        changes = {("resid_post", 1): lambda x, n=first: torch.cat([x[:n], change(x[n:])])}
        acts, logits = oracle.run(reference, ids + new, changes)
        assert logits[len(ids) - 1 : -1].argmax(-1).tolist() == new
        expected = acts[0, 2, len(ids) :].mean(0)
        torch.testing.assert_close(read[example].flatten(), expected, atol=1e-4, rtol=1e-4)


def test_samples_follow_the_softmax_and_depend_on_the_seed_alone(llama, reference, places):
    task = places.select([0, 19])
    replied = mp.reply(llama, task.select([0]), 1, temperature=0.5, samples=600)
    chances = (oracle.run(reference, ids_of(llama, task)[0])[1][-1].double() / 0.5).softmax(0)
    counts = torch.tensor([(ids or [2])[0] for ids in replied.reply_ids]).bincount(
        minlength=len(chances)
    )
    bins = (chances > 0.015).cumsum(0) * (chances > 0.015)
    seen, expected = (bins.bincount(each.double()) for each in (counts, 600 * chances))
    assert len(seen) > 3 and chisquare(seen, expected).pvalue > 0.01

    def sampled(task, **options):
        return mp.reply(llama, task, 5, temperature=1, samples=2, **options).reply_ids

    both = sampled(task)
    assert len(set(map(tuple, both))) == 4
    assert sampled(task, batch_size=1) == both != sampled(task, seed=1)
    assert sampled(task.select([1])) == both[2:]
    assert sampled(task.select([0, 0]))[2:] != both[:2]
    groups = effective_groups(mp.reply(llama, task, 2, temperature=1, samples=2))[0]
    assert groups[0] == groups[1] and groups[2] == groups[3]


def test_a_run_resumes_and_its_file_can_be_labelled(llama, places, tmp_path, monkeypatch):
    task, out, decode, asked = places.select(range(6)), tmp_path / "said.csv", replying.decode, []

    def interrupted(executor, rows, *more, **options):
        asked.append(len(rows))
        if len(asked) > 1:
            return decode(executor, rows, *more, **options)
        decode(executor, rows[:4], *more, **options)
        raise KeyboardInterrupt

    whole = mp.reply(llama, task, 4, temperature=1)
    monkeypatch.setattr(replying, "decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mp.reply(llama, task, 4, temperature=1, out=out)
    assert mp.reply(llama, task, 4, temperature=1, out=out) == whole == mp.read_tasks(out)[0]
    mp.reply(llama, task, 4, temperature=1, out=out)
    mp.reply(llama, task, 4, temperature=1, out=out, edits=mp.Skip("mlp_out", 0))
    assert asked == [6, 2, 6]

    table = pd.read_csv(out, dtype=str, keep_default_na=False)
    table.assign(tone=["kind", "rude"] * 3).to_csv(out, index=False)
    assert mp.read_tasks(out, label="tone")[0].labels == ["kind", "rude"] * 3
    with pytest.raises(mp.MechprobeError, match="already exists"):
        mp.reply(llama, task, 4, out=out)


def test_the_model_answers_in_the_place_of_a_last_turn_and_after_a_last_space(llama):
    asked = [{"role": "user", "content": "What?"}]
    answered = mp.ProbeTask(messages=[[*asked, {"role": "assistant", "content": "red"}]])
    expected = mp.reply(llama, mp.ProbeTask(messages=[asked]), 3)
    assert mp.reply(llama, answered, 3) == expected == mp.reply(llama, expected, 3)
    spaced = mp.ProbeTask(prompts=["The door is "])
    with_answer = mp.reply(llama, dataclasses.replace(spaced, answers=["red"]), 3)
    assert with_answer.reply_ids == mp.reply(llama, spaced, 3).reply_ids


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: mp.reply(m, t, 0), "max_new_tokens can't be 0"),
        (lambda m, t: mp.reply(m, t, 2000), "its reply needs 2000"),
        (lambda m, t: mp.reply(m, t, samples=2), "Give a temperature"),
        (lambda m, t: mp.reply(m, t, temperature=-1), "temperature can't be"),
        (lambda m, t: mp.generate(m, t), "mp.reply"),
        (lambda m, t: mp.Project("resid_post", 0, 0 * VECTOR), "all zeros"),
        (
            lambda m, t: mp.lens(m, t, edits=mp.Steer("resid_post", 0, VECTOR, positions="reply")),
            "would do nothing",
        ),
        (
            lambda m, t: mp.reply(
                m, t, edits=mp.Skip("mlp_out", positions="reply", replace="mean")
            ),
            "no replies yet",
        ),
    ],
)
def test_refusals(llama, places, call, message):
    with pytest.raises(mp.MechprobeError, match=message):
        call(llama, places)


THOUGHT = ["<think>", "▁green", "<0x0A>", "▁note", "</think>", "▁red", "</s>"]
OFF = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize("opening", ["", "<think>", OFF])
def test_an_answer_is_scored_after_the_reasoning(tmp_path, opening):
    model = mp.load_model(save_reciter(tmp_path, THOUGHT, INST_TEMPLATE + opening))
    task = mp.ProbeTask(prompts=["What?"], answers=["red"], rivals=["green"], chat=True)
    scored = mp.accuracy(model, task, max_new_tokens=1)
    row, warnings = scored.replies.iloc[0], scored.result.attrs["warnings"]
    assert (row.reply, row.thinking, row.follows, row.rival) == ("red", "green\n note", 1, 0)
    assert (row.logit_diff > 0) == (opening == OFF) == ("Thinking was turned off" in warnings)
    assert (opening != OFF) == ("before its reasoning" in warnings)
    short = mp.accuracy(model, task, max_thinking_tokens=2)
    assert float(short) == 0 and "never ended" in short.result.attrs["warnings"]
    replied = mp.reply(model, task)
    spans = [replied.text_of(0)[slice(*replied.locate(n)[0])] for n in ("thinking", "assistant")]
    assert (spans, replied.column("follows")) == (["green\n note", "red"], ["1"])


def test_the_report_shows_replies_by_strength_beside_a_random_vectors(llama, tmp_path):
    task = mp.ProbeTask(prompts=["The <b>note</b> says", "In that door"])
    steer = mp.Steer("resid_post", 1, VECTOR, positions="last,reply")
    curve = mp.dose_response(llama, task, steer, [0, 2], random=1, max_new_tokens=4)
    for strength in (0, 2):
        dose = mp.Steer("resid_post", 1, VECTOR, positions="last,reply", strength=strength)
        expected = mp.reply(llama, task, 4, edits=dose).replies
        assert curve.replies_steered.sel(strength=strength).values.tolist() == expected
        assert (curve.replies_random.sel(strength=strength) == expected).all() == (not strength)
    page = mp.report(curve, tmp_path / "a.html").read_text()
    assert "Replies by strength" in page and "The &lt;b&gt;note" in page and "<b>note" not in page
    bare = mp.report(curve, tmp_path / "b.html", without_text=True).read_text()
    assert "Replies by strength" not in bare
