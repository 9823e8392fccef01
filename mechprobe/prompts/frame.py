"""The text that stands around every passage and question."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from mechprobe.errors import MechprobeError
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
    """A prompt is `opening + evidence + middle + question + closing + cue`."""

    opening: str
    middle: str
    closing: str
    cue: str


def check_template(template: str) -> None:
    """Refuse a template under which the question could not read the evidence."""
    if re.findall(r"\{(evidence|question)\}", template) != ["evidence", "question"]:
        raise MechprobeError(
            f"The template {template!r} must hold {{evidence}} once and, after it, {{question}} "
            "once. A token can only hold evidence that comes before it."
        )


def build_frame(template: str, tokenizer: Any) -> Frame:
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
        text = _chat(request, tokenizer)
    else:
        text = f"{body}{{question}}{ending}" if cue else f"{request}\n"
    opening, rest = text.split("{evidence}")
    middle, closing = rest.split("{question}")
    return Frame(opening, middle, closing, cue or _CUE)


def chat_frame(tokenizer: Any, model_name: str) -> Frame:
    """The frame of a prompt that is the user's whole turn. It stands where evidence would."""
    if not tokenizer.chat_template:
        raise MechprobeError(
            f"{model_name} has no chat template. Leave chat out, or choose a chat model."
        )
    text = _render([{"role": "user", "content": "{evidence}{question}"}], tokenizer)
    opening, closing = text.split("{evidence}{question}")
    return Frame(opening, "", closing, "")


def _chat(request: str, tokenizer: Any) -> str:
    """The conversation up to the assistant's first word, spaced as the model saw it in training."""
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": _CUE_MARK}]
    text, found, _ = _render(turns, tokenizer).rpartition(_CUE_MARK)
    return text if found else _render(turns[:1], tokenizer)


def _render(turns: list[dict[str, str]], tokenizer: Any) -> str:
    try:
        text = apply_chat_template(
            tokenizer, turns, tokenize=False, add_generation_prompt=len(turns) == 1
        )
    except (TemplateError, ValueError) as error:
        raise MechprobeError(
            f"The model's chat template fails on one user turn: {error}. Mend or remove it."
        ) from error
    if text.count("{evidence}") != 1 or text.count("{question}") != 1:
        raise MechprobeError(
            "The model's chat template doesn't show the user's turn once. Mend or remove it."
        )
    return text
