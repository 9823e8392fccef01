import dataclasses
import random

import pandas as pd
import pytest

import mechprobe as mp
from mechprobe.tasks import TokenTask, audit
from mechprobe.tasks.audit.labels import check_classes
from mechprobe.tasks.twins import effective_groups
from tests.tasks.test_files import INPUTS


def partition(groups):
    return [list(groups).index(group) for group in groups]


@pytest.mark.parametrize("answers", [True, False])
def test_twins_are_found_with_or_without_an_answer_column(answers):
    (task,) = mp.read_tasks(INPUTS / "twins_without_groups.csv", answer=None if answers else "")
    digest = task.digest()
    groups, (note,) = effective_groups(task)
    assert partition(groups) == [i - i % 2 for i in range(60)]
    assert "30 sets of twins" in note and audit(task) == [f'Task "{task.name}": {note}']
    assert task.groups is None and task.digest() == digest


@pytest.mark.parametrize("name", ["passwords", "binding", "facts"])
def test_the_groups_that_are_found_are_those_that_the_data_was_built_with(name):
    for task in mp.read_tasks(name):
        assert effective_groups(task) == (task.groups, [])
        found, _ = effective_groups(dataclasses.replace(task, groups=None))
        assert partition(found) == partition(task.groups), task.name


def test_variants_keep_the_twins_of_their_original_together():
    (task,) = mp.read_tasks(INPUTS / "twins_without_groups.csv")
    groups, _ = effective_groups(task)
    assert effective_groups(mp.tasks.with_irrelevant(task, 2))[0] == groups
    assert effective_groups(mp.tasks.with_newlines(task, [0, 1]))[0][::2] == groups


def jobs(frames, **fields):
    answers = ["actor", "graphic designer"] * frames
    prompts = [f"Guest {i // 2} is {'a' if i % 2 else 'an'} {a}." for i, a in enumerate(answers)]
    return mp.ProbeTask(prompts=prompts, labels=[0, 1] * frames, answers=answers, **fields)


def test_prompts_are_twins_too_but_examples_with_other_questions_are_not():
    assert partition(effective_groups(jobs(4))[0]) == [0, 0, 2, 2, 4, 4, 6, 6]
    asked = mp.ProbeTask(["Who?", "What?"], ["It is Ada.", "It is tin."], answers=["Ada", "tin"])
    assert effective_groups(asked) == (None, [])


def test_twins_are_left_ungrouped_with_a_warning_where_no_split_would_be_left():
    task = jobs(2).select([0, 1, 2, 3] * 5)
    groups, (note,) = effective_groups(task)
    assert groups is None and "too few groups" in note


def test_twins_in_different_groups_or_across_a_split_are_told():
    (warning,) = audit(jobs(10, groups=range(20)))[:1]
    assert "10 prompts with a twin in another group" in warning
    groups, notes = effective_groups(jobs(4, is_test=[False] * 5 + [True] * 3))
    assert partition(groups) == [0, 0, 2, 2, 4, 5, 6, 6]
    assert "a twin or repeat of 1 test prompt (example 5)" in notes[1]


def tokens(inputs, answers):
    return TokenTask(inputs, answers, answers, ["a", "b"], ["other"] * 2)


def test_token_tasks_have_twins_only_where_the_answer_is_copied():
    copying = tokens([[key, value] for key in (5, 6, 7) for value in (0, 1)], [0, 1] * 3)
    assert partition(effective_groups(copying)[0]) == [0, 0, 2, 2, 4, 4]
    sums = [[a, b] for a in range(5) for b in range(5)]
    adding = tokens(sums, [sum(pair) % 5 for pair in sums])
    assert effective_groups(adding) == (None, []) and audit(adding) == []
    repeated = adding.select([*range(25), 3])
    assert partition(effective_groups(repeated)[0]) == [*range(25), 3]
    assert "exact repeats" in audit(repeated)[0]


def test_an_answer_that_stands_in_the_question_or_subject_is_told():
    asked = mp.ProbeTask("Who makes the Fiat 500?", ["Fiat.", "Kia does."], answers=["Fiat", "Kia"])
    assert "the answer stands in the question in 1 example (example 0)" in audit(asked)[0]
    frame = pd.DataFrame({"car": ["Fiat 500", "Golf"], "answer": "Kia", "rival": ["Fiat", "VW"]})
    (warning,) = audit(mp.read_tasks(frame, prompt="{answer} makes the {car}. It is made by")[0])
    assert 'the rival stands in the span "car" in 1 example (row 2)' in warning
    assert "answer stands" not in warning


def test_a_span_that_recurs_across_groups_is_told_unless_the_groups_follow_another():
    rows = [(f"c{i // 2:02}", f"k{i % 13:02}", i % 2, i) for i in range(60)]
    frame = pd.DataFrame(rows, columns=["city", "land", "label", "id"])
    for group in (None, "id"):
        (warning,) = audit(mp.read_tasks(frame, prompt="{city} is in {land}", group=group)[0])
        assert 'the span "city" has the same text in different groups in 60 examples' in warning
    assert audit(mp.read_tasks(frame, prompt="{city} is in {land}", group="city")[0]) == []


def labelled(labels):
    return mp.ProbeTask(prompts=[f"p{i:04}" for i in range(len(labels))], labels=labels)


@pytest.mark.parametrize(
    "labels",
    [
        [random.Random(i).random() for i in range(40)],
        [random.Random(i).randrange(1500, 2000) for i in range(400)],
        list(range(1950, 2000)) * 4,
        [f"{i},5" for i in range(30)],
    ],
)
def test_labels_that_are_a_quantity_are_sent_to_target(labels):
    with pytest.raises(mp.MechprobeError, match="--target"):
        check_classes(labelled(labels))
    (warning,) = audit(labelled(labels))
    assert "--target" in warning


@pytest.mark.parametrize(
    "labels",
    [[0, 1] * 3, list(range(15)) * 3, list(range(1, 101)) * 4, [0.5, 1.5] * 9, [*"abcdefghijklm"]],
)
def test_numbered_classes_stay_classes(labels):
    check_classes(labelled(labels))
    assert not any("--target" in warning for warning in audit(labelled(labels)))


def test_well_filled_classes_of_years_get_a_warning_and_still_run():
    check_classes(task := labelled(list(range(1950, 2000)) * 10))
    assert "--target" in audit(task)[0]


def test_the_real_prompts_that_redefine_facts_have_both_faults(shared_data):
    path = shared_data / "comp_mech" / "redefine.json"
    (task,) = mp.read_tasks(path, answer="target_new", rival="target_true", spans=["subject"])
    told = "\n".join(audit(task))
    assert 'the rival stands in the span "subject"' in told and 'group="subject"' in told
