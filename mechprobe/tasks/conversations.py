"""Conversations: their messages in one spelling, and the reasoning that a turn may open with."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.locations.spans import ASSISTANT, SYSTEM, USER, Span
from mechprobe.tasks.values import as_list, is_missing

Message = Mapping[str, Any]
"""A `role` and its `content`, with any other keys that a chat template reads, as `tool_calls`."""

# OpenAI's roles, and ShareGPT's names for them.
_ROLES = {role: role for role in (SYSTEM, USER, ASSISTANT, "tool", "developer", "ipython")}
_ROLES |= {"human": USER, "function_response": "tool", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), ASSISTANT)
_RENAMED = {"from": "role", "value": "content"}
# Some templates write the opening tag themselves, and a reply may be cut before the closing one.
_REASONING = re.compile(r"(?:\s*<think>|(?=.*</think>))\s*(.*?)\s*(?:</think>\s*|\Z)", re.DOTALL)


class Turn(NamedTuple):
    """A message, and where its content lies in the task's `text_of` its example."""

    message: Message
    place: Span


def is_conversation(value: Any) -> bool:
    """Whether a value is a list that opens with a message."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= set(first))


def as_messages(given: Any, where: str) -> list[dict[str, Any]]:
    """A conversation in OpenAI's spelling, with text as each content."""
    if not is_conversation(messages := as_list(given)):
        raise MechprobeError(
            f"{where}: {str(given)[:40]!r} is no conversation. Give a list such as "
            '[{"role": "user", "content": "Hi"}], or read plain text with --prompt and --chat.'
        )
    return [_message(each, f"{where}, message {n}") for n, each in enumerate(messages, start=1)]


def _message(given: Any, where: str) -> dict[str, Any]:
    # A table of structs gives every message all keys, and templates test whether a key is there.
    items = given.items() if isinstance(given, Mapping) else ()
    message = {str(_RENAMED.get(key, key)): value for key, value in items if value is not None}
    if not (role := _ROLES.get(str(message.get("role")).strip().casefold())):
        raise MechprobeError(
            f"{where}: its role is {message.get('role')!r}. Give system, user, assistant or tool."
        )
    if "content" not in message and "tool_calls" not in message:
        raise MechprobeError(f'{where}: it has no "content". Give it text, or delete it.')
    parts = (
        as_list(content) if not isinstance(content := message.get("content"), dict) else [content]
    )
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if content is not None and any(map(is_missing, texts)):
        raise MechprobeError(f"{where}: its content is not all text. Give text alone.")
    text = "" if content is None else "".join(map(str, texts))
    if re.search("[\ud800-\udfff]", text):
        raise MechprobeError(f"{where}: it holds half of a Unicode character. Retype it.")
    return message | {"role": role, "content": text}


def split_reasoning(text: str, place: Span) -> tuple[Span | None, Span | None]:
    """Of the turn or reply at `place`: its reasoning, without the tags, and what it then says."""
    found = _REASONING.match(text, *place)
    thought, said = Span(*found.span(1)) if found else None, found.end() if found else place.start
    return (
        thought if thought and thought.start < thought.stop else None,
        Span(said, place.stop) if text[said : place.stop].strip() else None,
    )
