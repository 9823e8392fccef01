"""From a task to token ids. Spans are found by their tokens' offsets in the prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Role
from mechprobe.locations.spans import PROMPT, REPLY, Span
from mechprobe.prompts.frame import CLOSED_BOOK_TEMPLATE, DEFAULT_TEMPLATE
from mechprobe.prompts.tokens import token_texts
from mechprobe.prompts.writer import Ending, Writer, Written
from mechprobe.tasks.task import Task, check_is_task


@dataclass(frozen=True)
class Prompts:
    """A task as a model sees it.

    `pieces` are the tokens' texts. Numbered positions count from a prompt's `origin`: its
    question's first token, or its own first where it has no question. Where all prompts are the
    same from there on, `question` and `roles` name those tokens; otherwise they are empty. `spans`
    holds each span's tokens, or None where an example lacks it. An answer is tokenised after its
    prompt's `ending`. Results keep the `notes` as warnings.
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
    notes: list[str] = field(default_factory=list)

    @property
    def lengths(self) -> list[int]:
        """Each prompt's count of tokens."""
        return [len(ids) for ids in self.input_ids]

    @property
    def has_questions(self) -> bool:
        """Whether every prompt ends in a question, be it a shared one or its own."""
        return not self.task.prompts


def encode(
    task: Task, tokenizer: Any, cfg: Any, template: str | None = None, *, next_token: bool = False
) -> Prompts:
    """Tokenise every example for the model with this tokenizer and TransformerLens config.

    `next_token` is for an analysis that reads the token after each prompt. It turns a chat's
    reasoning off where the template can, since that token would else be `<think>`.
    """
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
        found = {name: task.find(name) for name in task.span_names}
        prompts = _encode_text(task, found, tokenizer, cfg, template, next_token)
        _check_embeddings(prompts, cfg.d_vocab)
    _check_ids(task, cfg.d_vocab)
    check_context(prompts, cfg.n_ctx)
    return prompts


def encode_closed_book(task: Task, tokenizer: Any, cfg: Any) -> Prompts:
    """Each example's question, with no evidence."""
    return _encode_text(task, {}, tokenizer, cfg, CLOSED_BOOK_TEMPLATE)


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
        endings=[Ending("", None)] * len(task),
        template="",
    )


def _encode_text(
    task: Task,
    found: Mapping[str, list[Span | None]],
    tokenizer: Any,
    cfg: Any,
    template: str,
    next_token: bool = False,
) -> Prompts:
    """Tokenise each example, and turn the spans `found` in characters into tokens."""
    if tokenizer is None or not getattr(tokenizer, "is_fast", False):
        raise MechprobeError(
            f"{cfg.model_name} has no tokenizer that gives offsets, so it can't read text. "
            "Give it a fast tokenizer, or use a task of token ids."
        )
    spans: dict[str, list[Span | None]] = {name: [] for name in found}
    prompts = Prompts(task, [], [], [], [], [], spans, [], template)
    writer = Writer(task, tokenizer, cfg, template, next_token)
    shares_ending = task.shared_question and not task.replies
    for example in range(len(task)):
        places = {name: place for name in found if (place := found[name][example])}
        written, ending = writer.before_answer(example, writer.write(example, places.values()))
        ids = [token.id for token in written.tokens]
        origin = written.token_at(written.placed[1].written.start) if template else 0
        prompts.input_ids.append(ids)
        prompts.pieces.append(token_texts(tokenizer, written.text, written.tokens))
        prompts.origins.append(origin)
        prompts.endings.append(ending)
        covered = _span_tokens(written, places, task)
        for name in found:
            spans[name].append(covered.get(name))
        if shares_ending and example == 0:
            prompts.question.extend(prompts.pieces[0][origin:])
            prompts.roles.extend(_roles(written, task)[origin:])
        elif shares_ending and ids[origin:] != prompts.input_ids[0][prompts.origins[0] :]:
            raise MechprobeError(
                f"{task.where(example)}: the end of the evidence changes how the question is "
                "tokenised. Put a label such as 'Question: ' before {question} in the template."
            )
    prompts.notes.extend(writer.notes())
    return prompts


def _span_tokens(written: Written, places: dict[str, Span], task: Task) -> dict[str, Span | None]:
    """A reply has every token that was generated, and its prompt all before, markup included."""
    covered = {name: written.tokens_of(place) for name, place in places.items()}
    if task.replies and REPLY not in task.spans:
        reply = covered[REPLY] = written.generated or covered.get(REPLY)
        if PROMPT not in task.spans:
            covered[PROMPT] = Span(0, reply.start if reply else len(written.tokens))
    return covered


def _roles(written: Written, task: Task) -> list[Role]:
    """Each token's role, in a prompt that ends in the shared question."""
    question = written.placed[1].written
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
