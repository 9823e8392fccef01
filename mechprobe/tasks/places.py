"""Which spans a task has, and where each lies in an example's text."""

from typing import TYPE_CHECKING

from mechprobe.locations.spans import (
    ANSWER,
    ASSISTANT,
    EVIDENCE,
    PROMPT,
    QUESTION,
    REPLY,
    RIVAL,
    SYSTEM,
    THINKING,
    USER,
    Span,
)
from mechprobe.tasks.conversations import split_reasoning
from mechprobe.tasks.matching import is_verdict, occurrences, place_of, spans

if TYPE_CHECKING:
    from mechprobe.tasks.task import Task


def span_names(task: "Task") -> list[str]:
    """The user's spans, and then those that the task has by its form."""
    own = [EVIDENCE, QUESTION] if task.evidence else []
    own += [USER] if task.chat else []
    roles = {message["role"] for messages in task.messages for message in messages}
    own += [SYSTEM] if task.chat and (task.system or SYSTEM in roles) else []
    own += [ASSISTANT] if task.chat and (task.replies or ASSISTANT in roles) else []
    own += [PROMPT, REPLY] if task.replies else []
    if (task.replies or ASSISTANT in roles) and any(
        find_span(task, THINKING, example) for example in range(len(task))
    ):
        own.append(THINKING)
    stated = [name for name, given in ((ANSWER, task.answers), (RIVAL, task.rivals)) if given]
    return list(dict.fromkeys([*task.spans, *own, *stated]))


def find_span(task: "Task", span: str, example: int) -> Span | None:
    """Where one of the `span_names` lies in the task's `text_of` an example."""
    if span in task.spans:
        return _own_place(task, span, example)
    if span in (EVIDENCE, QUESTION):
        return task.places_of(example)[span == QUESTION]
    if span == PROMPT:
        return Span(0, len(task.prompt_of(example)))
    if span in (ANSWER, RIVAL):
        return _stated(task, span, example)
    last = {turn.message["role"]: turn.place for turn in task.turns_of(example)}
    if task.replies:
        last[ASSISTANT] = last[REPLY] = task.reply_place(example)
    text, place = task.text_of(example), last.get(ASSISTANT if span == THINKING else span)
    if place and span in (THINKING, ASSISTANT):
        return split_reasoning(text, place)[span == ASSISTANT]
    return place if place and text[slice(*place)].strip() else None


def _own_place(task: "Task", span: str, example: int) -> Span | None:
    """Spans of one text take its last places in their order, but none that offsets have taken."""
    given = {name: column[example] for name, column in task.spans.items()}
    places = candidates(task, span, example)
    if isinstance(wanted := given[span], str):
        folded = wanted.strip().casefold()
        same = [n for n, g in given.items() if str(g).strip().casefold() == folded]
        places = [place for place in places if place not in given.values()] or places
        places = places[-len(same) :][: same.index(span) + 1]
    return places[-1] if places else None


def _stated(task: "Task", span: str, example: int) -> Span | None:
    passage = task.passages[example]
    aliases = ((task.answers if span == ANSWER else task.rivals) or [])[example]
    if is_verdict(aliases):  # A "no" in a passage is not where it states the answer No.
        return None
    stated = [Span(*place) for alias in aliases for place in spans(passage, alias)]
    return max(stated, key=lambda place: (place.stop, -place.start), default=None)


def candidates(task: "Task", span: str, example: int) -> list[Span]:
    """Every place that a span of the user's could mean. The prompt's win over a reply's."""
    text, given = task.text_of(example), task.spans[span][example]
    if isinstance(given, str):
        return occurrences(task.prompt_of(example), given) or occurrences(text, given)
    return [place] if (place := place_of(text, given)) else []
