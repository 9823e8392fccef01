"""The text that stands around a question and its evidence: a template, and any chat markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import ASSISTANT, USER, Span
from mechprobe.prompts.chat import Chat
from mechprobe.tasks.conversations import Message

DEFAULT_TEMPLATE = (
    "Answer the question using only the evidence below.\n\n"
    "Evidence: {evidence}\n\n"
    "Question: {question}"
)
CLOSED_BOOK_TEMPLATE = "Answer the question.\n\nQuestion: {evidence}{question}"
_CUE = "Answer:"
_CUE_MARK = "{cue}"


@dataclass(frozen=True)
class Frame:
    """`texts` stand before, between and after the parts. The `cue` comes last."""

    texts: tuple[str, ...]
    cue: str = ""

    def without_prefix(self, prefix: str) -> Self:
        """The frame less a text that it may open with."""
        return replace(self, texts=(self.texts[0].removeprefix(prefix), *self.texts[1:]))

    def fill(self, parts: Sequence[str]) -> tuple[str, list[Span]]:
        """The prompt, and the characters of each part in it."""
        prompt, places = self.texts[0], []
        for part, after in zip(parts, self.texts[1:], strict=True):
            places.append(Span(len(prompt), len(prompt) + len(part)))
            prompt += part + after
        return prompt + self.cue, places


def check_template(template: str) -> None:
    """Refuse a template under which the question could not read the evidence."""
    if re.findall(r"\{(evidence|question)\}", template) != ["evidence", "question"]:
        raise MechprobeError(
            f"The template {template!r} must hold {{evidence}} once and, after it, {{question}} "
            "once. A token can only hold evidence that comes before it."
        )


def template_frame(template: str, chat: Chat, opening: Sequence[Message]) -> Frame:
    """Put the template through the tokenizer's chat template, if any, after the `opening` turns.

    A last line that ends in a colon is the template's own cue. Otherwise the cue is `Answer:`.
    """
    check_template(template)
    body, ending = template.split("{question}")
    ending = ending.rstrip()
    cue = ending.splitlines()[-1].strip() if ending.endswith(":") else ""
    ending = ending.removesuffix(cue)
    request = f"{body}{{question}}{ending.rstrip()}"
    if chat.tokenizer.chat_template:
        text = _up_to_reply([*opening, {"role": USER, "content": request}], chat)
    else:
        text = f"{body}{{question}}{ending}" if cue else f"{request}\n"
    return Frame(_around(text, ["{evidence}", "{question}"]), cue or _CUE)


def _up_to_reply(messages: list[Message], chat: Chat) -> str:
    """The conversation up to the assistant's first word, spaced as the model saw it in training."""
    whole = chat.render([*messages, {"role": ASSISTANT, "content": _CUE_MARK}])
    text, found, _ = whole.rpartition(_CUE_MARK)
    return text if found else chat.render(messages)


def _around(text: str, marks: list[str]) -> tuple[str, ...]:
    """The text before, between and after the marks."""
    pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
    if pieces[1::2] != marks:
        raise MechprobeError(
            "The model's chat template doesn't show the user's turn once. Mend or remove it."
        )
    return tuple(pieces[::2])
