"""Swapping the answer that a passage names for another, and the control that is made so."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.tasks.matching import is_verdict, mentions, spans
from mechprobe.tasks.task import Task, check_is_task
from mechprobe.tasks.values import is_text

_ARTICLE = re.compile(r"\b([Aa])n?(\s+)\Z")
_TAKES_AN = re.compile(r"(?!uni|us[aeu]|eu|one\b)[aeiou]|hour|hon[eo]|heir", re.IGNORECASE)


def with_false_answer(task: Task, answer: str | Mapping[str, str]) -> Task:
    """The task with its true answer swapped for a second false one, wherever a passage names it.

    If its map reads as the task's own does, the probes tell which word was named, and not whether
    it is true. Labels and groups stay, so `compare` can pair the two maps.

    Args:
        task: One task, with answers and a truth.
        answer: The new false answer. Where the examples have several truths, one for each, under
            its first alias.

    Returns:
        A task of the same examples, in which none gives its true answer.

    Raises:
        MechprobeError: No passage names the truth, or the new answer is one of the task's own.

    Example:
        control = mp.tasks.with_false_answer(mp.read_tasks("facts")[0], "taxi driver")
    """
    check_is_task(task, text=True)
    passages, answers = list(task.passages), list(task.answers or ())
    truthful = [i for i, own in enumerate(answers) if own and mentions(own[0], task.truth_of(i))]
    if not truthful or is_verdict(answers[truthful[0]]):
        raise MechprobeError(
            f'Task "{task.name}" has no true answer to swap. It needs the columns answer and '
            "truth, with more than a yes or a no in them."
        )
    if task.spans:
        raise MechprobeError(
            f'The spans of "{task.name}" would move with the answer. Read it without spans, or '
            "write the false answers into a copy of the file."
        )
    taken = list({alias for own in answers for alias in own}) if task.shared_question else []
    for i in truthful:
        old, new = [*answers[i], *task.truth_of(i)], _new_answer(task, i, answer)
        if mentions(new, [*old, *taken]):
            raise MechprobeError(f'{new!r} is an answer of "{task.name}" already. Give another.')
        passages[i], answers[i] = _swapped(task, i, old, new), [new]
    name = f"{task.name}, both false"
    return task.with_passages(passages, name=name, answers=answers, rivals=None)


def _new_answer(task: Task, example: int, answer: str | Mapping[str, str]) -> str:
    truth = task.truth_of(example)[0]
    new = answer.get(truth) if isinstance(answer, Mapping) else answer
    if new is None or not is_text(new):
        raise MechprobeError(f"{task.where(example)}: give a false answer in place of {truth!r}.")
    return new.strip()


def _swapped(task: Task, example: int, old: Sequence[str], new: str) -> str:
    passage = task.passages[example]
    subject = [span for entity in task.entities_of(example) for span in spans(passage, entity)]
    slots = find_slots(passage, old, subject)
    if not slots or stands_elsewhere(passage, old, slots, subject):
        raise MechprobeError(
            f"{task.where(example)}: the true answer {old[0]!r} can't be found as it is spelt. Add "
            "the passage's spelling to its aliases, or leave the row out."
        )
    return fill_slots(passage, slots, old, [new] * len(old))


class Slot(NamedTuple):
    """Where an answer stands, and the number of its alias there."""

    start: int
    end: int
    alias: int


def find_slots(passage: str, aliases: Sequence[str], subject: list[tuple[int, int]]) -> list[Slot]:
    """Where aliases stand, the longest first, but not as a part of the subject's name."""
    found = [Slot(*span, i) for i, alias in enumerate(aliases) for span in spans(passage, alias)]
    slots: list[Slot] = []
    for slot in sorted(found, key=lambda slot: (slot.start, -slot.end)):
        in_subject = any(start <= slot.start and slot.end <= end for start, end in subject)
        if not in_subject and (not slots or slots[-1].end <= slot.start):
            slots.append(slot)
    return slots


def stands_elsewhere(
    passage: str, aliases: Sequence[str], slots: list[Slot], subject: list[tuple[int, int]]
) -> bool:
    """Whether the answer also has a spelling there that can be recognised but not located."""
    for start, end in [*subject, *(slot[:2] for slot in slots)]:
        passage = passage[:start] + "\0" * (end - start) + passage[end:]
    return mentions(passage, aliases)


def fill_slots(passage: str, slots: list[Slot], old: Sequence[str], answer: Sequence[str]) -> str:
    """Put the new answer in each slot, with the article and capitals that a writer would use."""
    parts, end = [], 0
    for slot in slots:
        before, found = passage[end : slot.start], passage[slot.start : slot.end]
        new = answer[slot.alias]
        if new.casefold() == found.casefold():
            new = found
        else:
            opens = re.search(r"(?:\A|[.!?]\s+|\n)\Z", passage[: slot.start])
            raised = found[0].isupper() and found not in old
            if found.isupper() and found not in old:
                new = new if any(map(str.isdigit, new)) else new.upper()
            elif (opens or raised) and new.islower() and not any(map(str.isdigit, new)):
                new = new[0].upper() + new[1:]
            if not answer[slot.alias].isupper() and new[0].isalpha():
                before = _ARTICLE.sub(r"\1n\2" if _TAKES_AN.match(new) else r"\1\2", before)
        parts += [before, new]
        end = slot.end
    return "".join(parts) + passage[end:]
