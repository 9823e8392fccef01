"""A conversation as the model's chat template writes it, and where each turn's words then stand.

A template may trim, rewrite or drop text, and one turn may quote another, so searching for a
turn would not do. The conversation is written a second time with marks around its words.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import ASSISTANT, USER, Span
from mechprobe.models.loading.tokenizer import apply_chat_template
from mechprobe.tasks.conversations import Message, Turn, split_reasoning
from mechprobe.tasks.matching import counterpart
from mechprobe.text import common_start

# The variables by which templates turn reasoning off: Qwen's and SmolLM3's, and DeepSeek's.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Marks are characters of a private-use plane, which no template trims or looks for.
_FIRST_MARK = 0xF0000
_MARK = re.compile("([\U000f0000-\U000ffffd])")
_COMMON_MARKUP = re.compile(r"<[|｜][^<>\s]+[|｜]>|\[/?INST\]|<(?:start|end)_of_turn>")
_ANY_TURN = [{"role": USER, "content": "{turn}"}]


class Placed(NamedTuple):
    """A stretch of an example's own text, and the characters that it became in the prompt."""

    own: Span
    written: Span


@dataclass(frozen=True)
class Chat:
    """A tokenizer's chat template, with the options that go to it."""

    tokenizer: Any
    options: Mapping[str, Any]

    def render(self, messages: Sequence[Message], where: str = "") -> str:
        """The text. Unless the assistant spoke last, it ends with the assistant's opening."""
        opens = messages[-1]["role"] != ASSISTANT
        try:
            return apply_chat_template(
                self.tokenizer,
                messages,
                tokenize=False,
                add_generation_prompt=opens,
                **self.options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise MechprobeError(
                f"{where and f'{where}: '}The model's chat template fails on the turns {roles}: "
                f"{error}. Change the turns or chat_options, or mend the template."
            ) from error

    def without_thinking(self) -> "Chat":
        """The same with reasoning off, if the template can and the user hasn't chosen."""
        if not any(name in self.options for name in _THINKING_SWITCHES):
            for name in _THINKING_SWITCHES:
                other = Chat(self.tokenizer, {**self.options, name: False})
                if name in self._template and other._around_a_turn != self._around_a_turn:
                    return other
        return self

    def unused_options(self) -> list[str]:
        """Those that the template never names."""
        return [name for name in self.options if not re.search(rf"\b{name}\b", self._template)]

    def is_formatted(self, prompt: str) -> bool:
        """Whether a prompt opens and closes a turn, in this model's markup or in a common one."""
        before, after, prompt = (
            text.strip().removeprefix(self.tokenizer.bos_token or "").lstrip()
            for text in (*self._around_a_turn, prompt)
        )
        if _COMMON_MARKUP.match(prompt.removeprefix("<s>").lstrip()):
            return len(_COMMON_MARKUP.findall(prompt)) > 1
        return bool(before and after) and prompt.startswith(before) and after in prompt

    def write(
        self, turns: Sequence[Turn], own: str, cuts: Iterable[int], where: str
    ) -> tuple[str, list[Placed]]:
        """The conversation's text, and the place in it of each stretch of `own` between `cuts`."""
        text, cuts = self.render([turn.message for turn in turns], where), sorted(set(cuts))
        stretches = [_stretches(turn, own, cuts) for turn in turns]
        # Marks outside white space would keep a template from trimming it, which then shows.
        for marked in (stretches, [[trimmed(own, s) for s in each] for each in stretches]):
            shown, placed = self._marked(turns, own, marked, where)
            if shown == text:
                break
        else:  # The marks changed what the template did, so the two texts are aligned by words.
            moved = ((part, counterpart(shown, text, written)) for part, written in placed)
            placed = [Placed(part, written) for part, written in moved if written]
        if not placed:
            raise MechprobeError(f"{where}: the model's chat template shows no turn. Mend it.")
        return text, placed

    def quoted_tokens(self, turns: Sequence[Turn]) -> list[Span]:
        """Where the text has a special token's name from a further key, such as `tool_calls`."""

        def marked(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {marked(key): marked(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return list(map(marked, value))
            for name in self._special_names if isinstance(value, str) else ():
                value = value.replace(name, name + chr(_FIRST_MARK))
            return value

        messages = [turn.message for turn in turns]
        others = [{k: marked(v) if k != "content" else v for k, v in m.items()} for m in messages]
        pieces = self.render(others).split(chr(_FIRST_MARK)) if others != messages else []
        return [Span(end - 1, end) for end in itertools.accumulate(map(len, pieces[:-1]))]

    @cached_property
    def spaces_reply(self) -> bool:
        """Whether the template puts a space before the assistant's words, as LLaMA 2's does."""
        return " {reply}" in self.render([*_ANY_TURN, {"role": ASSISTANT, "content": "{reply}"}])

    @cached_property
    def _special_names(self) -> list[str]:
        return [own.content for own in self.tokenizer.added_tokens_decoder.values() if own.special]

    @cached_property
    def _template(self) -> str:
        return self.tokenizer.get_chat_template()

    @cached_property
    def _around_a_turn(self) -> tuple[str, str]:
        return self.render(_ANY_TURN).partition(_ANY_TURN[0]["content"])[::2]

    def _marked(
        self, turns: Sequence[Turn], own: str, stretches: list[list[Span]], where: str
    ) -> tuple[str, list[Placed]]:
        """Render with a mark at both ends of each stretch, and take the marks out again."""
        marks = map(chr, itertools.count(_FIRST_MARK))
        messages, ends = [], dict[Span, tuple[str, str]]()
        for (message, place), each in zip(turns, stretches, strict=True):
            content, end = "", place.start
            for stretch in (stretch for stretch in each if stretch.start < stretch.stop):
                opening, closing = ends[stretch] = next(marks), next(marks)
                content += own[end : stretch.start] + opening + own[slice(*stretch)] + closing
                end = stretch.stop
            messages.append({**message, "content": content + own[end : place.stop]})
        pieces = _MARK.split(self.render(messages, where))
        at = dict(zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False))
        shown = "".join(pieces[::2])
        found = (_between(own, part, shown, *map(at.get, pair)) for part, pair in ends.items())
        return shown, list(filter(None, found))


def trimmed(text: str, span: Span) -> Span:
    """A stretch without the white space at its ends."""
    stop = span.start + len(text[slice(*span)].rstrip())
    return Span(stop - len(text[span.start : stop].lstrip()), stop)


def _stretches(turn: Turn, own: str, cuts: Sequence[int]) -> list[Span]:
    """A turn's words, in pieces. Tags around reasoning are left out: they are markup."""
    speaks = turn.message["role"] == ASSISTANT
    wholes = filter(None, split_reasoning(own, turn.place) if speaks else [turn.place])
    edges = ([start, *(c for c in cuts if start < c < stop), stop] for start, stop in wholes)
    return [Span(*pair) for each in edges for pair in itertools.pairwise(each)]


def _between(
    own: str, part: Span, shown: str, start: int | None, stop: int | None
) -> Placed | None:
    """What a stretch became. Where the template cut a mark off, that is what it left of it."""
    words = own[slice(*part)]
    if start is not None and stop is not None:
        return Placed(part, Span(start, stop))
    if start is not None:
        kept = common_start(words, shown[start:])
        return Placed(Span(part.start, part.start + kept), Span(start, start + kept))
    if stop is not None:
        kept = common_start(words[::-1], shown[:stop][::-1])
        return Placed(Span(part.stop - kept, part.stop), Span(stop - kept, stop))
    return None
