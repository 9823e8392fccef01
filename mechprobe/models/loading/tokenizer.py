"""A checkpoint's tokenizer, its chat template, and the tokens that end a reply."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from mechprobe.errors import MechprobeError
from mechprobe.models.loading.hub import Location

_REPLY = "{reply}"
_TURNS = [
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": "And?"},
]
Turn = Mapping[str, Any]

# The date that LLaMA 3.1's template prints, and that LLaMA 3.2's falls back on.
_TODAY = datetime(2024, 7, 26)
_CODES = [*"aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I"]
# Templates get the date from `strftime_now`. They can be passed no function, so a macro shadows it.
_CLOCK = (
    "{% macro strftime_now(format) %}{{ format | replace('%%', '\\0')"
    + "".join(f" | replace('%{code}', '{_TODAY.strftime('%' + code)}')" for code in _CODES)
    + " | replace('\\0', '%') }}{% endmacro %}\n"
)


def read_tokenizer(location: Location) -> Any:
    """Hugging Face's own, also where `mistral-common` is installed: that one gives no offsets."""
    tokenizer = location.read(AutoTokenizer, mistral_format=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise MechprobeError(
            f"{location.name} has no tokenizer. Save one there with save_pretrained."
        )
    return tokenizer


def stop_ids(tokenizer: Any, *configs: Any) -> frozenset[int]:
    """Every token that the tokenizer, its chat template or one of `configs` ends a reply with."""
    stops = [] if tokenizer is None else [tokenizer.eos_token_id, _end_of_turn(tokenizer)]
    for config in configs:
        ends = getattr(config, "eos_token_id", None)
        stops += ends if isinstance(ends, list) else [ends]
    return frozenset(stop for stop in stops if stop is not None)


def _end_of_turn(tokenizer: Any) -> int | None:
    """The token of markup that the chat template puts straight after the assistant's words."""
    if not tokenizer.chat_template:
        return None
    markup = {text: i for text, i in tokenizer.get_added_vocab().items() if text.strip()}
    # Some templates close a turn only when another follows, and some close the last differently.
    for turns in (_TURNS[:2], _TURNS):
        try:
            text = apply_chat_template(tokenizer, turns, tokenize=False)
        except (TemplateError, ValueError, TypeError):  # Reported if the template is ever used.
            return None
        if after := text.partition(_REPLY)[2].lstrip():
            fitting = [token for token in markup if after.startswith(token.strip())]
            return markup[max(fitting, key=len)] if fitting else None
    return None


def apply_chat_template(
    tokenizer: Any, turns: Sequence[Turn] | Sequence[Sequence[Turn]], **options: Any
) -> Any:
    """`tokenizer.apply_chat_template`, with the date fixed, so that a prompt never changes."""
    template = _CLOCK + tokenizer.get_chat_template()
    return tokenizer.apply_chat_template(turns, chat_template=template, **options)
