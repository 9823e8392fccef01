"""From a task to token ids. Spans are found by their tokens' offsets in the prompt."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Role
from mechprobe.locations.spans import Span
from mechprobe.prompts.frame import (
    CLOSED_BOOK_TEMPLATE,
    DEFAULT_TEMPLATE,
    Frame,
    chat_frame,
    template_frame,
)
from mechprobe.prompts.tokens import (
    Token,
    before_answer,
    covering,
    token_texts,
    tokenize,
    tokenize_framed,
)
from mechprobe.tasks.task import Task, check_is_task

# Enough of a prompt's end to tell how an answer is tokenised after it.
_ENDING_LENGTH = 32


class Ending(NamedTuple):
    """The end of a prompt's text. `space` is true where its last space was left to the answer."""

    text: str
    space: bool | None = None


@dataclass(frozen=True)
class Prompts:
    """A task as a model sees it.

    `pieces` are the tokens' texts. Numbered positions count from a prompt's `origin`: its
    question's first token, or its own first where it has no question. Where all prompts are the
    same from there on, `question` and `roles` name those tokens; otherwise they are empty. `spans`
    holds each span's tokens, or None where an example lacks it. An answer is tokenised after its
    prompt's `ending`.
    """

    task: Task
    input_ids: list[list[int]]
    pieces: list[list[str]]
    origins: list[int]
    question: list[str]
    roles: list[Role]
    spans: Mapping[str, list[Span | None]]
    endings: list[Ending]
    template: str

    @property
    def lengths(self) -> list[int]:
        """Each prompt's count of tokens."""
        return [len(ids) for ids in self.input_ids]

    @property
    def has_questions(self) -> bool:
        """Whether every prompt ends in a question, be it a shared one or its own."""
        return not self.task.prompts


class _Written(NamedTuple):
    """A prompt's text and tokens, and the characters of each of the example's parts in it."""

    text: str
    tokens: list[Token]
    parts: list[Span]
    cue: str = ""

    def tokens_of(self, characters: Span) -> Span | None:
        """The tokens of a stretch of the task's `text_of` this example."""
        return covering(self.tokens, Span(*map(self._in_prompt, characters)))

    def token_at(self, character: int) -> int:
        return next(i for i, token in enumerate(self.tokens) if token.stop > character)

    def _in_prompt(self, offset: int) -> int:
        for start, stop in self.parts[:-1]:
            if offset <= stop - start:
                return start + offset
            offset -= stop - start + 1  # In `text_of`, a newline follows each part.
        return self.parts[-1].start + offset


def encode(task: Task, tokenizer: Any, cfg: Any, template: str | None = None) -> Prompts:
    """Tokenise every example for the model with this tokenizer and TransformerLens config."""
    check_is_task(task)
    if task.prompts and template is not None:
        raise MechprobeError(
            f'Task "{task.name}" has whole prompts, so it takes no template. '
            "Put that text in the prompt's pattern instead."
        )
    if task.input_ids:
        prompts = _encode_ids(task)
    else:
        template = (template or DEFAULT_TEMPLATE) if task.evidence else ""
        parts = list(map(task.parts_of, range(len(task))))
        found = {name: task.find(name) for name in task.span_names}
        prompts = _encode_text(task, parts, found, tokenizer, cfg, template)
        _check_embeddings(prompts, cfg.d_vocab)
    _check_ids(task, cfg.d_vocab)
    check_context(prompts, cfg.n_ctx)
    return prompts


def encode_closed_book(task: Task, tokenizer: Any, cfg: Any) -> Prompts:
    """Each example's question, with no evidence."""
    parts = [["", task.question_of(example)] for example in range(len(task))]
    return _encode_text(task, parts, {}, tokenizer, cfg, CLOSED_BOOK_TEMPLATE)


def check_context(prompts: Prompts, context: int, reply: int = 0) -> None:
    """Refuse a prompt that doesn't fit, with room for `reply` more tokens, rather than cut it."""
    too_long = [i for i, length in enumerate(prompts.lengths) if length + reply > context]
    if too_long:
        room = f" and its reply needs {reply}" if reply else ""
        others = f" ({len(too_long) - 1} more examples are too long)" if too_long[1:] else ""
        raise MechprobeError(
            f"{prompts.task.where(too_long[0])}: the prompt has "
            f"{len(prompts.input_ids[too_long[0]])} tokens{room}, but the model's context is "
            f"{context}{others}. Shorten the {'evidence' if prompts.has_questions else 'prompt'}, "
            "or use a model with a longer context."
        )


def _check_embeddings(prompts: Prompts, d_vocab: int) -> None:
    for example, ids in enumerate(prompts.input_ids):
        if max(ids) >= d_vocab:
            token = prompts.pieces[example][ids.index(max(ids))]
            raise MechprobeError(
                f"{prompts.task.where(example)}: the token {token!r} has the id {max(ids)}, and "
                f"the model has embeddings for {d_vocab}. Use the tokenizer that it was trained "
                "with, or save it after resize_token_embeddings."
            )


def _check_ids(task: Task, d_vocab: int) -> None:
    for example in range(len(task)):
        ids = task.answer_ids_of(example) + task.rival_ids_of(example)
        ids += task.input_ids[example] if task.input_ids else ()
        if not all(0 <= token < d_vocab for token in ids):
            raise MechprobeError(
                f"{task.where(example)} has a token id that the model lacks. "
                f"Use ids from 0 to {d_vocab - 1}, or the model that the task was made for."
            )


def _encode_ids(task: Task) -> Prompts:
    return Prompts(
        task,
        input_ids=[list(ids) for ids in task.input_ids],
        pieces=[[f" {token}" for token in ids] for ids in task.input_ids],
        origins=[0] * len(task),
        question=list(task.tokens),
        roles=list(task.roles),
        spans={},
        endings=[Ending("")] * len(task),
        template="",
    )


def _encode_text(
    task: Task,
    parts: Sequence[list[str]],
    found: Mapping[str, list[Span | None]],
    tokenizer: Any,
    cfg: Any,
    template: str,
) -> Prompts:
    """Tokenise each example's parts, and turn the spans `found` in characters into tokens."""
    if tokenizer is None or not getattr(tokenizer, "is_fast", False):
        raise MechprobeError(
            f"{cfg.model_name} has no tokenizer that gives offsets, so it can't read text. "
            "Give it a fast tokenizer, or use a task of token ids."
        )
    spans: dict[str, list[Span | None]] = {name: [] for name in found}
    prompts = Prompts(task, [], [], [], [], [], spans, [], template)
    for example, written in enumerate(_write(task, parts, template, tokenizer, cfg)):
        written, ending = _as_answered(written, task, example, tokenizer)
        ids = [token.id for token in written.tokens]
        origin = written.token_at(written.parts[-1].start) if template else 0
        prompts.input_ids.append(ids)
        prompts.pieces.append(token_texts(tokenizer, written.text, written.tokens))
        prompts.origins.append(origin)
        prompts.endings.append(ending)
        for name, places in found.items():
            spans[name].append((place := places[example]) and written.tokens_of(place))
        if task.shared_question and example == 0:
            prompts.question.extend(prompts.pieces[0][origin:])
            prompts.roles.extend(_roles(written, task)[origin:])
        elif task.shared_question and ids[origin:] != prompts.input_ids[0][prompts.origins[0] :]:
            raise MechprobeError(
                f"{task.where(example)}: the end of the evidence changes how the question is "
                "tokenised. Put a label such as 'Question: ' before {question} in the template."
            )
    return prompts


def _as_answered(
    written: _Written, task: Task, example: int, tokenizer: Any
) -> tuple[_Written, Ending]:
    """White space at a prompt's end is tokenised together with the answer."""
    text, tokens = written.text, written.tokens
    if text[-1].isspace():
        aliases = [a for own in (task.answers, task.rivals) if own for a in own[example]]
        each = (before_answer(tokenizer, text, tokens, alias.strip()) for alias in aliases)
        tokens = min(each, key=lambda kept: kept[-1].stop, default=tokens)
    if text[-1] == " " and tokens != written.tokens and tokens[-1].stop < len(text):
        return written._replace(tokens=tokens), Ending(text[-_ENDING_LENGTH:-1], space=True)
    return written._replace(tokens=tokens), Ending(written.cue or text[-_ENDING_LENGTH:])


def _write(
    task: Task, parts: Sequence[list[str]], template: str, tokenizer: Any, cfg: Any
) -> Iterator[_Written]:
    """Each prompt, in its frame where it has one, with exactly one BOS where the model has any."""
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    # A TransformerLens model may be set to leave out the BOS that its tokenizer adds.
    wants_bos = task.bos or (adds_bos and cfg.default_prepend_bos)

    @cache
    def frame_for(speakers: tuple[str, ...]) -> Frame:
        if speakers:
            frame = chat_frame(speakers, tokenizer, cfg.model_name)
        else:
            frame = template_frame(template, tokenizer)
        # After a written BOS, LLaMA 2's `[INST]` would lose the space that it was trained with.
        opening = frame.texts[0].removeprefix(tokenizer.bos_token if wants_bos else "")
        return Frame((opening, *frame.texts[1:]), frame.cue)

    for example, own in enumerate(parts):
        if template or task.speakers_of(example):
            frame = frame_for(task.speakers_of(example))
            text, places = frame.fill(own)
            tokens = tokenize_framed(tokenizer, text, places)
            if wants_bos and tokens[0].id != tokenizer.bos_token_id:
                tokens.insert(0, Token(tokenizer.bos_token_id, 0, 0))
            yield _Written(text, tokens, places, frame.cue)
        else:
            (text,) = own
            tokens = tokenize(tokenizer, text, specials=True)
            kept = tokens[1:] if adds_bos and not wants_bos else tokens
            if wants_bos and kept[0].id != tokenizer.bos_token_id:
                kept.insert(0, Token(tokenizer.bos_token_id, 0, 0))
            yield _Written(text, kept, [Span(0, len(text))])


def _roles(written: _Written, task: Task) -> list[Role]:
    """Each token's role, in a prompt that ends in the shared question."""
    question = written.parts[-1]
    start, end = question.start, len(written.text)
    places: dict[Role, list[Span]] = {
        "entity": [
            Span(start + found.start(), start + found.end())
            for entity in task.entities
            for found in _occurrences(entity, task.shared_question)
        ],
        "other": [question],
        "cue": [Span(end - len(written.cue), end)],
    }
    return [next((r for r in places if t.overlaps(*places[r])), "template") for t in written.tokens]


def _occurrences(entity: str, question: str) -> list[re.Match[str]]:
    """Whole words where there are any, so that `art` doesn't claim part of `Mozart`."""
    if not (pattern := re.escape(entity.strip())):
        return []
    whole = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", question, re.IGNORECASE))
    return whole or list(re.finditer(pattern, question, re.IGNORECASE))
