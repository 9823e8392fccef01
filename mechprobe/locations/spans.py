"""Spans: named stretches of a prompt."""

from typing import NamedTuple

EVIDENCE, QUESTION, ANSWER, RIVAL = "evidence", "question", "answer", "rival"
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
PROMPT, REPLY, THINKING = "prompt", "reply", "thinking"


class Span(NamedTuple):
    """From `start` up to, but not including, `stop`: characters of a text, or tokens."""

    start: int
    stop: int
