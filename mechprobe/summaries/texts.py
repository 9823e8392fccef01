"""Texts as data: what a report shows of a model's words, beside its figures."""

from collections.abc import Sequence
from typing import TypedDict


class TextTable(TypedDict):
    """Texts, under a title and the `prompt` that they answer. A row's first cell names it."""

    title: str
    prompt: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Transcript(TypedDict):
    """An example's tokens, each with a value that colours it."""

    title: str
    about: str
    tokens: Sequence[str]
    values: Sequence[float]


class Transcripts(TypedDict):
    """Coloured examples, with the `note` that explains them. `reach` either way is full colour."""

    title: str
    note: str
    reach: float
    examples: Sequence[Transcript]
