"""Writing one example out as the model reads it: in its frame or chat markup, with its reply."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import ASSISTANT, SYSTEM, Span
from mechprobe.prompts.chat import Chat, Placed, trimmed
from mechprobe.prompts.frame import CLOSED_BOOK_TEMPLATE, Frame, template_frame
from mechprobe.prompts.tokens import (
    Token,
    covering,
    retokenize_end,
    spell,
    tokenize,
    tokenize_framed,
)
from mechprobe.tasks.conversations import Turn
from mechprobe.tasks.matching import UNSPACED
from mechprobe.tasks.task import Task

# What a spreadsheet or a cut in the middle of a character may change in a reply.
_INCIDENTAL = re.compile(r"[\s\0-\x1f\ufffd]")
# Enough of a prompt's end to tell how an answer is tokenised after it.
_ENDING_LENGTH = 32


class Ending(NamedTuple):
    """The end of a prompt's text, and whether a space joins an answer to it, if that is settled."""

    text: str
    space: bool | None


class Written(NamedTuple):
    """An example's text and tokens, and where its own words stand in that text."""

    text: str
    tokens: list[Token]
    placed: list[Placed]
    cue: str = ""
    # The tokens of a reply whose ids were kept.
    generated: Span | None = None

    def tokens_of(self, characters: Span) -> Span | None:
        """The tokens of a stretch of the task's `text_of` this example."""
        start, stop = characters
        ends = [
            end
            for own, (first, last) in self.placed
            if own.start < stop and start < own.stop
            for end in (first + max(start - own.start, 0), last - max(own.stop - stop, 0))
        ]
        return covering(self.tokens, Span(min(ends), max(ends))) if ends else None

    def token_at(self, character: int) -> int:
        return next(i for i, token in enumerate(self.tokens) if token.stop > character)


class Writer:
    """Writes a task's examples for one tokenizer.

    `template` frames a question and its evidence. With `next_token`, a chat's reasoning is turned
    off where its template can do that.
    """

    def __init__(self, task: Task, tokenizer: Any, cfg: Any, template: str, next_token: bool):
        self.task, self.tokenizer, self.cfg, self.template = task, tokenizer, cfg, template
        if (task.chat or task.system or task.chat_options) and not tokenizer.chat_template:
            raise MechprobeError(
                f"{cfg.model_name} has no chat template. Choose a chat model, or give plain "
                "prompts, with no messages, chat, system or chat_options."
            )
        self.chat = Chat(tokenizer, task.chat_options)
        if next_token and task.chat and not task.replies:
            self.chat = self.chat.without_thinking()
        self._respelt: list[int] = []
        # Examples that share a prompt, as a sentence's words do, stand together.
        self._tokenize = lru_cache(maxsize=64)(self._tokenize_anew)
        self._frame = lru_cache(maxsize=64)(self._frame_anew)

    def write(self, example: int, spans: Iterable[Span]) -> Written:
        """One example. `spans` are the stretches that `tokens_of` will be asked for."""
        task, ids = self.task, self._generated_ids(example)
        if task.chat:
            text, placed, cue = *self._conversation(example, spans), ""
        else:
            text, placed, cue = self._framed(example)
        # A reply that the model didn't write is a turn of its chat, which the template closes.
        if task.replies and ids is None and (task.reply_ids or not task.chat):
            reply = task.replies[example]
            text += self._joint(text, reply) + reply
            placed.append(
                Placed(task.reply_place(example), Span(len(text) - len(reply), len(text)))
            )
            cue = ""
        users = [trimmed(text, written) for _, written in placed]
        users += self.chat.quoted_tokens(self._turns(example)) if task.messages else []
        tokens = self._tokenize(text, tuple(users) if task.chat or self.template else ())
        written = Written(text, tokens, placed, cue)
        return written if ids is None else self._with_generated(written, example, ids)

    def before_answer(self, example: int, written: Written) -> tuple[Written, Ending]:
        """The prompt as it is when its answer follows, which may take its trailing space."""
        task, (text, tokens) = self.task, written[:2]
        if text[-1].isspace() and not written.generated:
            aliases = [a for own in (task.answers, task.rivals) if own for a in own[example]]
            each = (retokenize_end(self.tokenizer, text, tokens, a.strip()) for a in aliases)
            kept = min(each, key=lambda own: own[-1].stop, default=tokens)
            taken = text[-1] == " " and kept != tokens and kept[-1].stop < len(text)
            ending = text[-_ENDING_LENGTH : len(text) - taken]
            return written._replace(tokens=kept), Ending(ending, taken)
        space = True if task.space is None and written.cue else task.space
        if space is None and task.chat and task.turns_of(example)[-1].message["role"] != ASSISTANT:
            space = self.chat.spaces_reply
        return written, Ending(written.cue or text[-_ENDING_LENGTH:], space)

    def notes(self) -> list[str]:
        """What a result should say of the examples that were written."""
        task, notes = self.task, []
        for name in self.chat.options.keys() - task.chat_options.keys():
            notes.append(
                f"Thinking was turned off ({name}=False), since this analysis reads the next "
                f"token. To keep it on, give --chat-options '{{\"{name}\": true}}'."
            )
        if task.chat_options and (unused := self.chat.unused_options()):
            notes.append(f"The model's chat template ignores the chat_options {', '.join(unused)}.")
        if self._respelt:
            notes.append(
                f"{task.where_all(self._respelt)}: the reply's ids don't spell its text, so the "
                "text was tokenised. It was edited, or written with another tokenizer."
            )
        return notes

    def _conversation(self, example: int, spans: Iterable[Span]) -> tuple[str, list[Placed]]:
        task = self.task
        if not task.messages and self.chat.is_formatted(task.passages[example]):
            raise MechprobeError(
                f"{task.where(example)}: the prompt is a formatted conversation already, and chat "
                "would wrap it in another. Leave chat out, or give its turns with --messages."
            )
        turns, cuts = self._turns(example), (edge for span in spans for edge in span)
        return self.chat.write(turns, task.text_of(example), cuts, task.where(example))

    def _turns(self, example: int) -> list[Turn]:
        """Those that go through the template. A reply with its ids follows as it was written."""
        return self.task.turns_of(example)[: -1 if self.task.reply_ids else None]

    def _framed(self, example: int) -> tuple[str, list[Placed], str]:
        task, places = self.task, self.task.places_of(example)
        if not self.template:
            return task.passages[example], [Placed(places[0], places[0])], ""
        frame = self._frame(task.system_of(example))
        evidence = task.evidence[example] if self.template is not CLOSED_BOOK_TEMPLATE else ""
        text, written = frame.fill([evidence, task.question_of(example)])
        return text, list(map(Placed, places, written)), frame.cue

    def _frame_anew(self, system: str) -> Frame:
        opening = [{"role": SYSTEM, "content": system}] if system else []
        frame = template_frame(self.template, self.chat, opening)
        # After a written BOS, LLaMA 2's `[INST]` would lose the space that it was trained with.
        wanted = self._opening[:1] == [self.tokenizer.bos_token_id]
        return frame.without_prefix(self.tokenizer.bos_token if wanted else "")

    def _joint(self, prompt: str, reply: str) -> str:
        """What stands between a prompt and a reply that is given as text."""
        if self.task.space is not None and not self.task.chat:
            return " " * (self.task.space and not reply[:1].isspace())
        edges = prompt[-1] + reply[:1]
        joined = self.task.reply_ids or re.search(r"\s", edges) or UNSPACED.search(edges)
        return "" if joined or not reply else " "

    @cached_property
    def _opening(self) -> list[int]:
        """The ids that go before the text. A chat template writes its own."""
        tokenizer, task = self.tokenizer, self.task
        encoded = tokenizer("a", return_special_tokens_mask=True)
        added = encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]
        # A TransformerLens model may be set to leave out the BOS that its tokenizer adds.
        if task.chat or (added == [tokenizer.bos_token_id] and not self.cfg.default_prepend_bos):
            added = []
        # TransformerLens takes the end token for a tokenizer that has no BOS.
        bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if task.bos and bos is None:
            raise MechprobeError(f"{self.cfg.model_name} has no BOS token. Leave bos out.")
        return [bos, *added] if task.bos and added[:1] != [bos] else added

    def _tokenize_anew(self, text: str, users: Sequence[Span]) -> list[Token]:
        """An end token that the tokenizer would append is left out: nothing is predicted there."""
        tokenizer, opening = self.tokenizer, self._opening
        tokens = tokenize_framed(tokenizer, text, users) if users else tokenize(tokenizer, text)
        if [token.id for token in tokens[: len(opening)]] == opening:
            return tokens
        return [*(Token(token, 0, 0) for token in opening), *tokens]

    def _generated_ids(self, example: int) -> Sequence[int] | None:
        """The ids of the example's reply, if they were kept and still spell it."""
        if not self.task.reply_ids:
            return None
        ids, reply = self.task.reply_ids[example], _INCIDENTAL.sub("", self.task.replies[example])
        if all(0 <= token < self.cfg.d_vocab for token in ids):
            texts = (self.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
            if any(_INCIDENTAL.sub("", text) == reply for text in texts):
                return ids
        self._respelt.append(example)
        return None

    def _with_generated(self, prompt: Written, example: int, ids: Sequence[int]) -> Written:
        spelt, tokens = spell(self.tokenizer, ids, len(prompt.text))
        own = trimmed(text := self.task.text_of(example), self.task.reply_place(example))
        words = text[slice(*own)]
        start, length = (spelt.index(words), len(words)) if words in spelt else (0, len(spelt))
        start += len(prompt.text)
        return Written(
            prompt.text + spelt,
            prompt.tokens + tokens,
            [*prompt.placed, Placed(own, Span(start, start + length))],
            generated=Span(len(prompt.tokens), len(prompt.tokens) + len(tokens)) if ids else None,
        )
