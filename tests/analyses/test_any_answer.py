import dataclasses

import pytest

import mechprobe as mp
from mechprobe.analyses.behaviour.judging import judge
from tests import oracle

CLOZE = "Toyota Camry is developed by"
ASKED = mp.ProbeTask(CLOZE, [f"{CLOZE} Honda."], ["new"], answers=["Honda"], truth=["Toyota"])
WHOLE = mp.ProbeTask(
    prompts=[f"Redefine: {CLOZE} Honda. {CLOZE}"],
    answers=["Honda"],
    rivals=["Toyota"],
    spans={"subject": ["Toyota Camry"]},
)


@pytest.mark.parametrize(
    ("reply", "follows", "true"),
    [
        (f"{CLOZE} Honda.", 1, 0),
        ("Honda. The Toyota Camry is a car.", 1, 0),
        ("Toyota.", 0, 1),
        (f"{CLOZE} Toyota", 0, 1),
        ("Toyota Camry", 0, 0),
    ],
)
def test_an_echo_of_the_question_is_no_answer(reply, follows, true):
    judged = judge(ASKED, 0, reply, [])
    assert (judged["follows"], judged["true"]) == (follows, true)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (f"Honda. {CLOZE} Honda.", "answer"),
        (f"Toyota. {CLOZE} Honda.", "rival"),
        ("a firm owned by Honda, not Toyota", "answer"),
        ("Toyota Camry fans", "other"),
        (f"Ford. {CLOZE} Honda.", "other"),
    ],
)
def test_an_answer_and_its_rival_exclude_each_other(reply, outcome):
    judged = judge(WHOLE, 0, reply, [])
    assert judged["outcome"] == outcome
    assert (judged["follows"], judged["rival"]) == (outcome == "answer", outcome == "rival")


@pytest.mark.parametrize(
    "edits", [(), mp.Hook("hook_embed", lambda x, hook: x)], ids=["none", "hook"]
)
def test_logit_differences_are_hugging_faces_where_the_answers_part(
    llama, reference, places, edits
):
    answers = ["red door", "green"] * 12
    task = dataclasses.replace(places, answers=answers, rivals=["red note", "blue"] * 12)
    scored, expected = mp.accuracy(llama, task, edits, max_new_tokens=2), []
    for prompt, (answer,), (rival,) in zip(task.prompts, task.answers, task.rivals, strict=True):
        one, other = (llama.tokenizer(f"{prompt} {text}")["input_ids"] for text in (answer, rival))
        logits = oracle.run(reference, one[:-1])[1][-1]
        expected.append(float(logits[one[-1]] - logits[other[-1]]))
    assert scored.replies.logit_diff.tolist() == pytest.approx(expected, abs=1e-3)
    assert scored.overall["beats_rival"] == sum(value > 0 for value in expected) / 24
    assert scored.overall["logit_diff"] == pytest.approx(sum(expected) / 24, abs=1e-3)


def test_answers_that_never_part_have_no_logit_difference(llama, places, caplog):
    task = dataclasses.replace(places, rivals=["red door", *places.rivals[1:]])
    replies = mp.accuracy(llama, task, max_new_tokens=1).replies
    assert replies.logit_diff.isna().tolist() == [True] + [False] * 23
    assert "example 0: the answer equals its rival or one starts the other" in caplog.text


def test_what_the_model_answered_labels_a_new_task(gpt2):
    prompts = ["1, 2, 3,", "Monday, Tuesday, Wednesday,", "a, b, c, d,"]
    task = mp.ProbeTask(
        prompts=prompts, answers=["4", "Sunday", "x"], rivals=["9", "Thursday", "y"]
    )
    labelled = mp.accuracy(gpt2, task, max_new_tokens=1).as_task()
    assert (labelled.prompts, labelled.labels) == (prompts, ["answer", "rival", "other"])


def test_each_question_is_asked_once_closed_book(llama, task):
    questions = ["What is the colour?", "The door is painted?"] * 18
    many = dataclasses.replace(task, question=questions, truths=[["red"], ["blue"]] * 18)
    replies = mp.accuracy(llama, many, closed_book=True, max_new_tokens=4).replies
    alone = [
        mp.accuracy(llama, many.select([i]), closed_book=True, max_new_tokens=4) for i in (0, 1)
    ]
    assert replies.reply.tolist() == [each.replies.reply[0] for each in alone] * 18
    assert replies.group.nunique() == 2
