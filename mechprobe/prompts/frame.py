"""The text that stands around an example's parts: a template, or the markup of a chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import Span
from mechprobe.models.loading.tokenizer import apply_chat_template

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


def template_frame(template: str, tokenizer: Any) -> Frame:
    """Put the template through the tokenizer's chat template, where it has one.

    A last line that ends in a colon is the template's own cue. Otherwise the cue is `Answer:`.
    """
    check_template(template)
    body, ending = template.split("{question}")
    ending = ending.rstrip()
    cue = ending.splitlines()[-1].strip() if ending.endswith(":") else ""
    ending = ending.removesuffix(cue)
    request = f"{body}{{question}}{ending.rstrip()}"
    if tokenizer.chat_template:
        text = _up_to_reply(request, tokenizer)
    else:
        text = f"{body}{{question}}{ending}" if cue else f"{request}\n"
    return Frame(_around(text, ["{evidence}", "{question}"]), cue or _CUE)


def chat_frame(speakers: Sequence[str], tokenizer: Any, model_name: str) -> Frame:
    """The markup around a conversation in which these roles speak, one message each."""
    if not tokenizer.chat_template:
        raise MechprobeError(
            f"{model_name} has no chat template. Leave chat out, or choose a chat model."
        )
    marks = [f"{{message{number}}}" for number in range(len(speakers))]
    return Frame(_around(_render(speakers, marks, tokenizer), marks))


def reply_opening(tokenizer: Any) -> tuple[str, bool]:
    """The markup that follows a user's turn, and whether a space stands between it and a reply."""
    try:
        asked = _render(["user"], ["{question}"], tokenizer) if tokenizer.chat_template else ""
        space = bool(asked) and _up_to_reply("{question}", tokenizer).endswith(" ")
    except MechprobeError:  # Plain prompts need no template, so a broken one is no fault here.
        return "", False
    return asked.partition("{question}")[2], space


def _up_to_reply(request: str, tokenizer: Any) -> str:
    """The conversation up to the assistant's first word, spaced as the model saw it in training."""
    whole = _render(["user", "assistant"], [request, _CUE_MARK], tokenizer)
    text, found, _ = whole.rpartition(_CUE_MARK)
    return text if found else _render(["user"], [request], tokenizer)


def _render(speakers: Sequence[str], contents: Sequence[str], tokenizer: Any) -> str:
    messages = [{"role": r, "content": c} for r, c in zip(speakers, contents, strict=True)]
    try:
        return apply_chat_template(
            tokenizer, messages, tokenize=False, add_generation_prompt=speakers[-1] != "assistant"
        )
    except (TemplateError, ValueError) as error:
        raise MechprobeError(
            f"The model's chat template fails on one user turn: {error}. Mend or remove it."
        ) from error


def _around(text: str, marks: list[str]) -> tuple[str, ...]:
    """The text before, between and after the marks."""
    pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
    if pieces[1::2] != marks:
        raise MechprobeError(
            "The model's chat template doesn't show the user's turn once. Mend or remove it."
        )
    return tuple(pieces[::2])
