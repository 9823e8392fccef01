"""Putting the fields of a new task in one form, and refusing those that don't fit together."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import ANSWER, RIVAL
from mechprobe.tasks.conversations import as_messages
from mechprobe.tasks.values import (
    as_aliases,
    as_chat_options,
    as_column,
    as_ids,
    as_list,
    as_named,
    as_span,
    as_texts,
    is_missing,
    is_text,
)

if TYPE_CHECKING:
    from mechprobe.tasks.task import Task

# The fields that may hold a list, or lists by name, with an entry per example.
COLUMNS = (
    *("question", "evidence", "prompts", "corrupted", "input_ids", "spans", "labels", "targets"),
    *("answers", "answer_ids", "rivals", "rival_ids", "truths", "own_entities"),
    *("groups", "is_test", "rows", "other_columns", "messages", "system", "replies", "reply_ids"),
)
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("truth", "entities", "notes", "tokens", "roles"), as_texts),
    **dict.fromkeys(("answers", "rivals", "truths", "own_entities"), as_aliases),
    **dict.fromkeys(("prompts", "corrupted", "is_test"), as_list),
    "groups": lambda groups: as_column("groups", groups),
    "rows": lambda rows: list(map(int, rows)),
    "other_columns": list,
    "replies": lambda replies: as_column("replies", replies),
    "reply_ids": lambda column: list(map(as_list, as_ids("reply_ids", column))),
    "chat_options": as_chat_options,
}


def settle(task: "Task") -> None:
    """Convert and check each field. The task is frozen, so they are set through `vars`."""
    _read_messages(task)
    _normalise(task)
    _check_lengths(task)
    _share(task, "truth", "truths")
    _share(task, "entities", "own_entities")
    _check_texts(task, "prompt", task.prompts or ())
    _check_texts(task, "evidence", task.evidence)
    _check_texts(task, "corrupted prompt", task.corrupted)
    if task.labels and task.targets:
        raise MechprobeError(f'Give the task "{task.name}" labels or targets, not both.')
    vars(task).update(targets={name: _numbers(task, name) for name in task.targets})
    for name in task.spans:
        task.locate(name)
    if task.is_test is not None:
        vars(task).update(is_test=_sides(task, task.is_test))


def _read_messages(task: "Task") -> None:
    """A conversation's prompt is the text of its turns, which makes it like any other."""
    numbers = task.rows if task.rows is not None else ()
    messages = [
        as_messages(given, task.where(example) if len(numbers) else f"messages[{example}]")
        for example, given in enumerate(as_list(task.messages))
    ]
    if messages:
        prompts = ["\n".join(message["content"] for message in each) for each in messages]
        if len(task.corrupted) or (task.prompts is not None and list(task.prompts) != prompts):
            raise MechprobeError("A task of messages takes no prompts, clean or corrupted.")
        vars(task).update(prompts=prompts)
    systems = ["" if is_missing(text) else str(text) for text in as_list(task.system)]
    vars(task).update(
        messages=messages, system=systems if len(set(systems)) > 1 else "".join(systems[:1])
    )
    if task.prompts is not None and (messages or task.system or task.chat_options):
        vars(task).update(chat=True)


def _normalise(task: "Task") -> None:
    """Store every field as plain lists, whatever was passed."""
    questions, evidence = as_list(task.question), as_list(task.evidence)
    ids = [[int(token) for token in example] for example in task.input_ids]
    asks = task.prompts is None and not ids
    if not asks and (evidence or any(questions)):
        raise MechprobeError("Give a task either prompts, or a question and evidence.")
    of_text = any(own is not None for own in (task.prompts, task.answers, task.rivals))
    of_ids = any(map(len, (task.tokens, task.roles)))
    if (ids and (of_text or len(task.spans))) or (of_ids and not ids):
        raise MechprobeError("Give a task either text or ids. For ids, use mp.tasks.TokenTask.")
    if asks and not (questions and all(map(is_text, questions))):
        raise MechprobeError("A task's question is empty. Give the text to ask the model.")
    for role in (ANSWER, RIVAL):
        if len(getattr(task, f"{role}_ids")) and getattr(task, f"{role}s") is not None:
            raise MechprobeError(f"Give a task's {role}s as text or as ids, not both.")
    if len(task.corrupted) and task.prompts is None:
        raise MechprobeError("corrupted is for a task of prompts. Name theirs with --prompt.")
    if task.chat and task.prompts is None:
        raise MechprobeError(
            "chat is for a task of prompts. Leave it out: a question and its evidence always "
            "go through the model's chat template."
        )
    shared = len(set(questions)) == 1 and len(questions) in (1, len(evidence))
    vars(task).update(
        question=questions[0] if shared else questions,
        name=task.name or (questions[0] if shared else "questions") or "prompts",
        evidence=evidence,
        labels=as_column("labels", task.labels),
        chat=bool(task.chat),
        spans={name: list(map(as_span, own)) for name, own in as_named("spans", task.spans)},
        targets=dict(as_named("targets", task.targets)),
        input_ids=ids,
        answer_ids=as_ids("answer_ids", task.answer_ids),
        rival_ids=as_ids("rival_ids", task.rival_ids),
        bos=bool(task.bos),
        space=None if task.space is None else bool(task.space),
    )
    for name, convert in _CONVERTERS.items():
        if (given := getattr(task, name)) is not None:
            vars(task).update(**{name: convert(given)})


def _check_lengths(task: "Task") -> None:
    if not len(task):
        raise MechprobeError(f'Task "{task.name}" has no examples. Give it some.')
    optional = ["labels", "evidence"] if task.prompts or task.input_ids else ["labels"]
    optional += ["corrupted", "rival_ids", "messages", "reply_ids"]
    optional += [] if task.reply_ids else ["replies"]
    optional += [] if task.input_ids else ["input_ids", "answer_ids"]
    for name in COLUMNS:
        value = getattr(task, name)
        for title, column in (value if isinstance(value, dict) else {name: value}).items():
            given = isinstance(column, list) and (column or name not in optional)
            if given and len(column) != len(task):
                raise MechprobeError(
                    f'Task "{task.name}" has {len(task)} '
                    f"{'labels' if task.labels else 'examples'} but {len(column)} entries in "
                    f"{title}. Give one of each per example."
                )
    if {len(task.roles), *map(len, task.input_ids)} != {len(task.tokens)}:
        raise MechprobeError(
            f'Task "{task.name}" names {len(task.tokens)} tokens. '
            "Give as many roles, and as many ids in every example."
        )


def _check_texts(task: "Task", noun: str, texts: Sequence[Any]) -> None:
    for example, text in enumerate(texts):
        if not is_text(text):
            raise MechprobeError(
                f"{task.where(example)}: the {noun} is {text!r}. "
                "Give it text, or leave the example out."
            )


def _share(task: "Task", shared: str, own: str) -> None:
    """Hold a list once where all examples have the same, and else per example."""
    if lists := [aliases or getattr(task, shared) for aliases in getattr(task, own) or ()]:
        same = lists.count(lists[0]) == len(lists)
        vars(task).update(**{shared: lists[0] if same else [], own: None if same else lists})


def _sides(task: "Task", given: Sequence[Any]) -> list[bool]:
    for example, side in enumerate(given):
        if is_missing(side) or side not in (True, False):
            raise MechprobeError(f"{task.where(example)}: is_test is {side!r}. Give a boolean.")
    groups = task.groups or ()
    tested = set(itertools.compress(groups, given))
    trained = (group for group, side in zip(groups, given, strict=False) if not side)
    if both := [group for group in trained if group in tested]:
        rows = [example for example, group in enumerate(groups) if group == both[0]]
        more = f", as do {len(set(both)) - 1} more" if len(set(both)) > 1 else ""
        raise MechprobeError(
            f'{task.where_all(rows)}: the group "{both[0]}" has both training and test rows'
            f"{more}. Put each group on one side of the split, or leave out --split or --group."
        )
    return list(map(bool, given))


def _numbers(task: "Task", target: str) -> list[float]:
    numbers = []
    for example, value in enumerate(task.targets[target]):
        try:
            numbers.append(float(value))
        except (TypeError, ValueError):
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            raise MechprobeError(
                f'{task.where(example)}: the target "{target}" is {value!r}. '
                "Give it a number, or leave the example out."
            )
    return numbers
