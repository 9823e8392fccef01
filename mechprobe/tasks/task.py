"""The one form of every task: examples for a model to read, with their spans, answers and labels.

An example is given as token ids, or as *parts* of text, around which `prompts/` puts a frame:

    a prompt                 [prompt]              no frame
    a chat                   [each turn's text]    the model's chat template, by `turns_of`
    question and evidence    [evidence, question]  a template

Any reply and `system` prompt are further parts after these, so that they move no span's offsets.
"""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Role
from mechprobe.locations.spans import (
    ANSWER,
    ASSISTANT,
    RIVAL,
    SYSTEM,
    USER,
    Span,
)
from mechprobe.tasks.conversations import Message, Turn
from mechprobe.tasks.fields import COLUMNS, settle
from mechprobe.tasks.matching import counterpart, mentions, place_of
from mechprobe.tasks.places import find_span, span_names
from mechprobe.tasks.values import (
    as_column,
    as_list,
    as_texts,
)
from mechprobe.text import listed

Spans = Mapping[str, Sequence[str | tuple[int, int]]]
"""By name, each example's span: its text, or its start and stop in characters."""

# Stored files know tasks by their digests. These fields are hashed even where they are empty, and
# the others only where they are given, so that a new field changes no digest.
_HASHED_OF_TEXT = ("question", "evidence", "labels", "answers", "truth", "entities", "groups")
_HASHED_OF_IDS = ("labels", "groups")


@dataclass(frozen=True, repr=False)
class Task:
    """Examples for a model to read: questions after evidence, whole prompts, or token ids.

    Args:
        question: The one question, or one per example.
        evidence: Each example's passage.
        labels: Each example's class, which a probe predicts.
        name: What results call the task.
        answers: Per example, the aliases of what the model should say.
        truth: The aliases of the real-world answer. Where it differs by example, give `truths`.
        entities: The subject and relation, as they stand in the question. Where they differ by
            example, give `own_entities`.
        groups: Examples of one group never straddle a train/test split.
        source: With `rows`, where the examples were read, for messages.
        prompts: In place of `question` and `evidence`: the whole text of each prompt.
        chat: Put each of the `prompts` through the model's chat template, as the user's turn.
        spans: By name, a stretch of each example: `(start, stop)` in characters, or its text, of
            which the last place is taken. Spans of one text take its last places, in their order.
        rivals: Per example, the aliases of the answer that its own competes with.
        targets: In place of `labels`: by name, a number per example.
        notes: What was done to the examples as they were read. Results keep these as warnings.
        is_test: A split of your own: whether each example is held out.
        other_columns: Per example, its row's unread cells by name, as a metric of yours may need.
        input_ids: In place of text. With `tokens` and `roles`, see `TokenTask`.
        answer_ids: In place of `answers`: per example a token id, or a list of ids as aliases.
        rival_ids: The same, in place of `rivals`.
        corrupted: Per example, the prompt that patching pairs with its own.
        bos: Put the tokenizer's BOS first, also where it adds none by itself.
        space: Whether a space stands between a prompt and its answer. None leaves it to the model.
        messages: In place of `prompts`: per example a conversation, as a list of messages.
        system: A system prompt that opens every conversation, or one per example.
        chat_options: Variables for the chat template, such as `{"enable_thinking": False}`.
        replies: Per example, a text that follows its prompt. It is the span `reply`.
        reply_ids: The tokens of those replies, where a model wrote them.

    Raises:
        MechprobeError: The columns differ in length, a span is not in its example, or a group
            straddles the split.

    Example:
        mp.ProbeTask("What colour is the door?", ["It is red.", "It is blue."], ["red", "blue"])
        mp.ProbeTask(prompts=["Oslo is in", "Lima is in"], answers=["Norway", "Peru"])
    """

    question: str | Sequence[str] = ""
    evidence: Sequence[str] = ()
    labels: Sequence[str] = ()
    _: KW_ONLY
    name: str = ""
    answers: Sequence[Sequence[str]] | None = None
    truth: Sequence[str] = ()
    entities: Sequence[str] = ()
    groups: Sequence[str] | None = None
    source: str = field(default="", compare=False)
    rows: Sequence[int] | None = field(default=None, compare=False)
    prompts: Sequence[str] | None = None
    chat: bool = False
    spans: Spans = field(default_factory=dict)
    rivals: Sequence[Sequence[str]] | None = None
    truths: Sequence[Sequence[str]] | None = None
    targets: Mapping[str, Sequence[float]] = field(default_factory=dict)
    notes: Sequence[str] = field(default=(), compare=False)
    own_entities: Sequence[Sequence[str]] | None = None
    is_test: Sequence[bool] | None = None
    other_columns: Sequence[Mapping[str, Any]] | None = field(default=None, compare=False)
    input_ids: Sequence[Sequence[int]] = ()
    answer_ids: Sequence[Any] = ()
    tokens: Sequence[str] = ()
    roles: Sequence[Role] = ()
    rival_ids: Sequence[Any] = ()
    corrupted: Sequence[str] = ()
    bos: bool = False
    space: bool | None = None
    messages: Sequence[Sequence[Message]] = ()
    system: str | Sequence[str] = ""
    chat_options: Mapping[str, Any] = field(default_factory=dict)
    replies: Sequence[str] = ()
    reply_ids: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        settle(self)

    def __len__(self) -> int:
        return len(self.labels or self.prompts or self.evidence or self.input_ids)

    def __repr__(self) -> str:
        predicted = ", ".join(self.targets) or f"{len(set(self.labels))} labels"
        return f"Task({self.name!r}, {len(self)} examples, {predicted})"

    @property
    def passages(self) -> Sequence[str]:
        """What sets each example apart: its evidence, its whole prompt, or its ids written out."""
        return self.prompts or self.evidence or list(map(self.text_of, range(len(self))))

    @property
    def shared_question(self) -> str:
        """The question that all examples have in common, if any. Of ids, it is their `tokens`."""
        return " ".join(self.tokens) or (self.question if isinstance(self.question, str) else "")

    @property
    def has_text(self) -> bool:
        """Whether the examples are text, and not only ids."""
        return bool(self.prompts or self.evidence)

    @property
    def passage_noun(self) -> str:
        """What messages call one of the `passages`."""
        return "passage" if self.evidence else "prompt"

    @property
    def span_names(self) -> list[str]:
        """The spans that positions may name."""
        return span_names(self)

    def question_of(self, example: int) -> str:
        """An example's question. It is empty in a task of prompts or ids."""
        return self.question if isinstance(self.question, str) else self.question[example]

    def system_of(self, example: int) -> str:
        """An example's `system` prompt, or an empty text."""
        return self.system if isinstance(self.system, str) else self.system[example]

    def truth_of(self, example: int) -> Sequence[str]:
        """The aliases of an example's real-world answer."""
        return self.truths[example] if self.truths else self.truth

    def entities_of(self, example: int) -> Sequence[str]:
        """The subject and relation of an example's question."""
        return self.own_entities[example] if self.own_entities else self.entities

    def answer_of(self, example: int) -> Sequence[str]:
        """The aliases of an example's answer. An id is written out."""
        return self.answers[example] if self.answers else as_texts(self.answer_ids_of(example))

    def answer_ids_of(self, example: int) -> list[int]:
        """The tokens, any one of which is an example's answer. Empty where answers are text."""
        return as_list(self.answer_ids[example]) if self.answer_ids else []

    def rival_ids_of(self, example: int) -> list[int]:
        """As `answer_ids_of`, for the rival."""
        return as_list(self.rival_ids[example]) if self.rival_ids else []

    def column(self, name: str) -> list[Any]:
        """Each example's cell in a column of its table: its label, a target, or an unread one.

        Cells of CSV and JSON files are text. An empty one is None.

        Example:
            years = torch.tensor([int(year) for year in task.column("year")])
        """
        rows = self.other_columns or ()
        if any(name in cells for cells in rows):
            return [cells.get(name) for cells in rows]
        own = {"label": self.labels, "group": self.groups, **self.targets}
        if not own.get(name):
            known = [*filter(own.get, own), *(key for cells in rows for key in cells)]
            raise MechprobeError(
                f'Task "{self.name}" has no column {name!r}. Choose from '
                f"{list(dict.fromkeys(known))}. Those that an option named are its fields."
            )
        return list(own[name] or ())

    def parts_of(self, example: int) -> list[str]:
        """An example's own texts: those of its prompt, and then any reply and `system` prompt."""
        if self.input_ids:
            return ["".join(f" {token}" for token in self.input_ids[example])]
        if self.messages:
            parts = [message["content"] for message in self.messages[example]]
        elif self.prompts:
            parts = [self.prompts[example]]
        else:
            parts = [self.evidence[example], self.question_of(example)]
        parts += [self.replies[example]] if self.replies else []
        return [*parts, system] if (system := self.system_of(example)) else parts

    def places_of(self, example: int) -> list[Span]:
        """Where each part lies in `text_of`."""
        edges = itertools.accumulate((len(part) + 1 for part in self.parts_of(example)), initial=0)
        return [Span(start, stop - 1) for start, stop in itertools.pairwise(edges)]

    def reply_place(self, example: int) -> Span:
        """Where an example's reply lies in `text_of`."""
        return self.places_of(example)[-2 if self.system_of(example) else -1]

    def turns_of(self, example: int) -> list[Turn]:
        """Where an example is a chat, its messages in order, with any `system` prompt and reply."""
        if not self.chat:
            return []
        asked = [{"role": USER, "content": self.passages[example]}]
        messages = list(self.messages[example] if self.messages else asked)
        messages += [{"role": ASSISTANT, "content": self.replies[example]}] if self.replies else []
        turns = list(map(Turn, messages, places := self.places_of(example)))
        system = {"role": SYSTEM, "content": self.system_of(example)}
        return [Turn(system, places[-1]), *turns] if system["content"] else turns

    def prompt_of(self, example: int) -> str:
        """The start of `text_of` an example: all but its reply and `system` prompt."""
        passage = self.passages[example] if self.has_text else self.text_of(example)
        return f"{passage}\n{self.question_of(example)}" if self.evidence else passage

    def text_of(self, example: int) -> str:
        """The text that spans lie in: the example's parts, with a newline between them."""
        return "\n".join(self.parts_of(example))

    def states_answer(self, example: int) -> bool:
        """Whether an example's passage names its answer, or its label in a task of no answers."""
        label = [self.labels[example]] if self.labels else []
        aliases = self.answers[example] if self.answers else label
        return self.has_text and mentions(self.passages[example], aliases)

    def find(self, span: str) -> list[Span | None]:
        """Where a span lies in `text_of` each example, or None where it doesn't."""
        if span not in self.span_names:
            names = ", ".join(self.span_names)
            remedy = f"Choose from {names}, or name" if names else "Name"
            raise MechprobeError(
                f'Task "{self.name}" has no span {span!r}. {remedy} the column that holds '
                f"its text: {'--answer' if span == ANSWER else '--spans'} on the command line."
            )
        return [find_span(self, span, example) for example in range(len(self))]

    def locate(self, span: str) -> list[Span]:
        """As `find`, but every example must have the span."""
        found = self.find(span)
        if lacking := [example for example, place in enumerate(found) if place is None]:
            given: Any = {ANSWER: self.answers, RIVAL: self.rivals, **self.spans}.get(span)
            within = "prompt" if self.prompts or span in self.spans else "evidence"
            cause = "is missing or empty. Leave"
            if given:
                first = repr(given[lacking[0]]) if given[lacking[0]] else "empty"
                cause = (
                    f"is not in the {within}; the first is {first}. Spell it as it stands there, "
                    "in whole words, or leave"
                )
            raise MechprobeError(
                f'{self.where_all(lacking)}: the span "{span}" {cause} out '
                f"{'that row' if len(lacking) == 1 else f'those {len(lacking)} rows'} with "
                "--drop-unmatched (drop_unmatched=True)."
            )
        return list(filter(None, found))

    def where(self, example: int) -> str:
        """Name an example as its author would look for it."""
        return self.where_all([example])

    def where_all(self, examples: Iterable[int]) -> str:
        """As in "a.csv, rows 4, 9"."""
        origin = f'Task "{self.name}"' if self.rows is None else self.source or self.name
        return f"{origin}, {self.numbered(examples)}"

    def numbered(self, examples: Iterable[int]) -> str:
        """As in "rows 4, 9", or "examples 2, 7" in a task that was read from no table."""
        numbers = dict.fromkeys(self.rows[i] if self.rows else i for i in examples)
        return listed("row" if self.rows else "example", list(numbers))

    def select(self, examples: Iterable[int] | Iterable[bool] | slice) -> Self:
        """The same task with only some examples: numbers from 0, a slice, or a mask."""
        everything = range(len(self))
        kept = list(everything[examples]) if isinstance(examples, slice) else as_list(examples)
        if len(kept) == len(self) and all(isinstance(example, bool) for example in kept):
            kept = list(itertools.compress(everything, kept))
        if not kept:
            raise MechprobeError(f'Task "{self.name}" has no examples. Give it some.')
        for example in kept:
            if type(example) is not int or not -len(self) <= example < len(self):
                raise MechprobeError(
                    f'Task "{self.name}" has no example {example!r}. Give numbers from 0 to '
                    f"{len(self) - 1}, or a mask of {len(self)} booleans."
                )

        def taken(column: Any) -> Any:
            if isinstance(column, Mapping):
                return {name: taken(values) for name, values in column.items()}
            return [column[i] for i in kept] if column and isinstance(column, list) else column

        return dataclasses.replace(self, **{name: taken(getattr(self, name)) for name in COLUMNS})

    def without_unmatched(self, spans: Iterable[str]) -> Self:
        """The task less the examples that lack any of these spans, with a note that says which."""
        task = self
        for span in dict.fromkeys(spans) if self.has_text else ():
            task = task._kept(span, [place is not None for place in task.find(span)])
        return task

    def with_spans(self, spans: Spans, *, drop_unmatched: bool = False) -> Self:
        """The task with these spans. An example that lacks one is an error, or is dropped."""
        task = self
        for name in spans if drop_unmatched else ():
            found = [bool(place_of(task.text_of(i), own)) for i, own in enumerate(spans[name])]
            task = task._kept(name, found)
            spans = {other: list(itertools.compress(own, found)) for other, own in spans.items()}
        return dataclasses.replace(task, spans=spans) if spans else task

    def with_passages(self, passages: Sequence[str], **changes: Any) -> Self:
        """The task with other prompts or evidence, and any other fields changed."""
        if self.messages:
            raise MechprobeError(f'Task "{self.name}" has conversations. Give a task of prompts.')
        changes["prompts" if self.prompts else "evidence"] = passages
        return dataclasses.replace(self, **changes)

    def with_replies(
        self, replies: Sequence[str], ids: Sequence[Sequence[int]] = (), **changes: Any
    ) -> Self:
        """The task with a reply after each prompt, and any other fields changed.

        It gains the spans `prompt` and `reply`, and `thinking` where a reply opens with reasoning.
        For several replies to one prompt, `select` that example as often first. They share a group.

        Args:
            replies: Each example's whole reply.
            ids: The tokens that the model wrote. It then reads just these after the prompt. Without
                them, a chat's reply is the assistant's turn, which the template closes.

        Example:
            replied = task.select([0, 0]).with_replies(["Red.", "It is red."])
        """
        check_is_task(self, text=True)
        return dataclasses.replace(self, replies=replies, reply_ids=ids, **changes)

    def with_corrupted_examples(self) -> Self:
        """The clean prompts, and then the corrupted ones as examples that are otherwise the same.

        A span of a corrupted prompt is the words that stand in the place of the clean one's.
        """
        if not self.corrupted:
            raise MechprobeError(f'Task "{self.name}" has no corrupted prompts. Give --corrupted.')
        clean, spans, notes = list(self.prompts or ()), {}, list(self.notes)
        for name in self.spans:
            places = self.locate(name)
            moved = list(map(counterpart, clean, self.corrupted, places))
            if lacking := [example for example, place in enumerate(moved) if place is None]:
                where = self.where_all(lacking)
                notes.append(f'left out the span "{name}", as corrupted prompts lack it ({where}).')
            else:
                spans[name] = [*places, *filter(None, moved)]
        twice = self.select([*range(len(self))] * 2)
        prompts = [*clean, *self.corrupted]
        return dataclasses.replace(twice, prompts=prompts, corrupted=(), spans=spans, notes=notes)

    def digest(self) -> str:
        """A hash of the content, whichever file and rows it came from."""
        always: Sequence[str] = _HASHED_OF_IDS if self.input_ids else _HASHED_OF_TEXT
        always = (*always, "space") if self.space is not None else always
        given = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.compare}
        return _hash({name: value for name, value in given.items() if value or name in always})

    def example_digests(self) -> list[str]:
        """A hash of what each example shows the model, to know it again in another task."""
        questions = map(self.question_of, range(len(self)))
        shown = (self.input_ids, self.answer_ids) if self.input_ids else (questions, self.passages)
        replies = [self.replies] if self.replies else []
        return [_hash(parts)[:16] for parts in zip(*shown, *replies, strict=True)]

    def _kept(self, span: str, found: list[bool]) -> Self:
        if all(found):
            return self
        lacking = self.where_all(example for example, has in enumerate(found) if not has)
        if not any(found):
            raise MechprobeError(
                f'{lacking}: no example of "{self.name}" has the span "{span}", so none would be '
                "left. Name a column whose text stands in the prompts."
            )
        note = f'dropped {found.count(False)} of {len(self)} examples that lack the span "{span}"'
        return dataclasses.replace(self.select(found), notes=[*self.notes, f"{note} ({lacking})."])


ProbeTask = Task  # Its public name.


def TokenTask(
    input_ids: Sequence[Sequence[int]],
    answer_ids: Sequence[int],
    labels: Sequence[str] | Sequence[int],
    tokens: Sequence[str],
    roles: Sequence[Role],
    *,
    name: str = "tokens",
    groups: Sequence[str] | None = None,
) -> Task:
    """A task for a model with no tokenizer: prompts of equal length, each with one answer token.

    Every position counts as the question. `tokens` and `roles` name the positions in figures.

    Returns:
        A task like any other, whose examples are ids.

    Raises:
        MechprobeError: The examples, tokens and roles differ in length.

    Example:
        mp.tasks.TokenTask([[0, 1], [0, 2]], [3, 4], ["a", "b"], ["x", "y"], ["other", "entity"])
    """
    if not len(input_ids):
        raise MechprobeError(f'Task "{name}" has no examples. Give it some.')
    return Task(
        labels=as_column("labels", labels),
        name=name,
        groups=groups,
        input_ids=input_ids,
        answer_ids=answer_ids,
        tokens=tokens,
        roles=roles,
    )


def check_is_task(task: object, *, text: bool = False) -> None:
    """Refuse anything but one task, and with `text`, a task of token ids too."""
    if not isinstance(task, Task):
        raise MechprobeError(
            f"Expected one task, not a {type(task).__name__}. read_tasks returns a list: "
            "take one from it, or give them all to sweep."
        )
    if text and not task.has_text:
        raise MechprobeError(f'Task "{task.name}" has token ids. Give a task of text.')


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
