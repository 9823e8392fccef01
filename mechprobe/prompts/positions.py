"""The one resolver: from positions, as users name them, to each example's tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import (
    ALL,
    LAST,
    TWINS_DIFFER,
    Position,
    Positions,
    Role,
    each_position,
    split_span,
)
from mechprobe.locations.spans import ANSWER, EVIDENCE, PROMPT, QUESTION, REPLY, Span
from mechprobe.prompts.encode import Prompts
from mechprobe.tasks.task import Task

# Where a reply that isn't written yet ends.
_ENDLESS = 2**30


@dataclass(frozen=True, eq=False)
class Located:
    """Positions in a task's prompts.

    Each covers the tokens from `ranges[..., 0]` up to, but not including, `ranges[..., 1]`.
    `numbers`, `tokens` and `roles` are a result's `position` axis.
    """

    numbers: list[int]
    tokens: list[str]
    roles: list[Role]
    ranges: Int[Tensor, "example position 2"]
    # The number of the position that is every prompt's last token, or -1.
    last: int

    @property
    def first_tokens(self) -> list[int]:
        """Per example, the earliest token that any position covers."""
        return self.ranges[..., 0].amin(1).tolist()


class _Column(NamedTuple):
    """One position. Only one that stands for a single token of every prompt has a `number`."""

    number: int | None
    token: str
    role: Role
    spans: list[Span]


def default_positions(prompts: Prompts) -> Positions:
    """The shared question; or else the last token of each span, and of the prompt."""
    task = prompts.task
    if prompts.question:
        return QUESTION
    names = [*task.spans, *([EVIDENCE, ANSWER] if prompts.has_questions else [])]
    whole = (name for name in dict.fromkeys(names) if all(prompts.spans.get(name, [None])))
    return (*(f"{name}:{LAST}" for name in whole), LAST)


def locate(prompts: Prompts, positions: Positions, *, editing: bool = False) -> Located:
    """Find the tokens. For `editing`, prompts need not line up token by token."""
    asked = each_position(default_positions(prompts) if positions is None else positions)
    if asked == (LAST,) and prompts.question:
        asked = (-1,)  # It is a token of the question, and keeps that token's number and text.
    # With "all", numbers count from the prompt's first token.
    shift = prompts.origins[0] if ALL in asked else 0
    columns: dict[int | str, _Column] = {}
    for position in asked:
        for column in _columns(prompts, position, editing):
            columns.setdefault(column.token if column.number is None else column.number, column)
    # Named positions are numbered after the tokens, so that a token has the same number in any map.
    free = max((key + shift + 1 for key in columns if isinstance(key, int)), default=0)
    named = sorted((key for key in columns if isinstance(key, str)), key=TWINS_DIFFER.__eq__)
    numbers = [key + shift if isinstance(key, int) else free + named.index(key) for key in columns]
    ends = [Span(length - 1, length) for length in prompts.lengths]
    # Of several positions at the last token, the one that is named "last" is preferred.
    at_end = [
        (c.role == LAST, n)
        for n, c in zip(numbers, columns.values(), strict=True)
        if c.spans == ends
    ]
    return Located(
        numbers,
        [column.token for column in columns.values()],
        [column.role for column in columns.values()],
        torch.tensor([column.spans for column in columns.values()]).transpose(0, 1),
        last=max(at_end, default=(False, -1))[1],
    )


def is_implied(task: Task, span: str) -> bool:
    """In a task with no replies, an edit's `prompt` is all of it, and its `reply` is to come."""
    return span in (PROMPT, REPLY) and not task.replies and span not in task.spans


def span_tokens(prompts: Prompts, name: str, option: str = "positions") -> list[Span]:
    """A span's tokens in every example, or an error that names those that lack it."""
    task = prompts.task
    if not task.has_text and name not in prompts.spans:
        raise MechprobeError(
            f"{option} can't be {name!r}: a task of token ids has no spans. "
            "Choose from question, last, all, or the tokens' numbers."
        )
    if name not in prompts.spans:
        known = [LAST, *([QUESTION] if prompts.has_questions else []), ALL, *prompts.spans]
        raise MechprobeError(
            f'{option} can\'t be {name!r}: task "{task.name}" has no such span. Choose from '
            f"{', '.join(dict.fromkeys(known))}; a span takes :first or :last. To make a span of "
            f"a column, give it to {'--answer' if name == ANSWER else '--spans'}."
        )
    if lacking := [example for example, span in enumerate(prompts.spans[name]) if span is None]:
        task.locate(name)
        raise MechprobeError(
            f'{task.where_all(lacking)}: the span "{name}" covers no token. Give it some text.'
        )
    return list(filter(None, prompts.spans[name]))


def _columns(prompts: Prompts, position: Position, editing: bool) -> Iterator[_Column]:
    lengths = prompts.lengths
    if isinstance(position, int):
        yield _numbered(prompts, position)
    elif position == LAST:
        yield _Column(None, LAST, "last", [Span(length - 1, length) for length in lengths])
    elif position == ALL:
        _check_equally_long(prompts)
        origin = prompts.origins[0]
        for index in range(lengths[0]):
            yield _token(prompts, index - origin, [index] * len(lengths))
    elif position == QUESTION and prompts.question:
        yield from (_numbered(prompts, n) for n in range(len(prompts.question)))
    elif position == QUESTION and prompts.has_questions and editing:
        yield _Column(None, QUESTION, "span", list(map(Span, prompts.origins, lengths)))
    else:
        name, end = split_span(position)
        if editing and is_implied(prompts.task, name) and (name, end) != (REPLY, LAST):
            spans = [Span(0, n) if name == PROMPT else Span(n, _ENDLESS) for n in lengths]
        else:
            spans = span_tokens(prompts, name)
        if end:
            spans = [Span(s - 1, s) if end == LAST else Span(f, f + 1) for f, s in spans]
        yield _Column(None, position, "span", spans)


def _numbered(prompts: Prompts, number: int) -> _Column:
    """The token that stands so far from the origin, or back from the end."""
    widths = [
        length - origin for length, origin in zip(prompts.lengths, prompts.origins, strict=True)
    ]
    if not -min(widths) <= number < min(widths):
        first = "question's" if prompts.has_questions else "prompt's"
        last = "prompt's" if len(set(widths)) == 1 else "shortest prompt's"
        raise MechprobeError(
            f"The prompt has no position {number}. Positions count from 0 at the {first} "
            f"first token to {min(widths) - 1} at the {last} last, or back from -1."
        )
    indices = [o + number % width for o, width in zip(prompts.origins, widths, strict=True)]
    if number < 0 and len(set(widths)) > 1:
        return _Column(None, str(number), "span", [Span(i, i + 1) for i in indices])
    return _token(prompts, number % widths[0], indices)


def _token(prompts: Prompts, number: int, indices: Sequence[int]) -> _Column:
    """One token of each prompt. Where the prompts differ there, the first's stands in brackets."""
    texts = [pieces[index] for pieces, index in zip(prompts.pieces, indices, strict=True)]
    spans = [Span(index, index + 1) for index in indices]
    if prompts.question and number >= 0:
        return _Column(number, prompts.question[number], prompts.roles[number], spans)
    if len(set(texts)) == 1:
        return _Column(number, texts[0], "other", spans)
    return _Column(number, f"[{texts[0].strip()}]", "entity", spans)


def _check_equally_long(prompts: Prompts) -> None:
    task, lengths = prompts.task, prompts.lengths
    ((usual, _),) = Counter(lengths).most_common(1)
    if odd := [example for example, length in enumerate(lengths) if length != usual]:
        raise MechprobeError(
            f'{task.where_all(odd)}: positions="all" needs prompts of equal length, and these '
            f"don't have the usual {usual} tokens (the first has {lengths[odd[0]]}). Leave them "
            "out, or name positions that every prompt has, such as last or a span."
        )
