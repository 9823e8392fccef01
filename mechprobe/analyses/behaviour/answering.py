"""A reply's text, and the short answer that `accuracy` takes from it, after any reasoning."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mechprobe.engine.decode import decode
from mechprobe.engine.executor import Executor

DEFAULT_THINKING_TOKENS = 1024

_OPEN, _CLOSE = "<think>", "</think>"
# A base model goes on to invent more questions and evidence, so an answer is one line. A line that
# ends in a colon only introduces the next.
_FIRST_LINE = re.compile(r".*?[^\s:](?=[^\S\n]*\n)", re.DOTALL)


class Said(NamedTuple):
    """A reply's answer and its reasoning. It is `cut_off` if the reasoning never closed."""

    answer: str
    thinking: str = ""
    cut_off: bool = False


def reply_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """A reply without markup. The tags around reasoning stay, also where they are special."""
    plain, marked = (tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
    return marked if any(tag in marked and tag not in plain for tag in (_OPEN, _CLOSE)) else plain


def take_apart(reply: str, prompt: Sequence[str]) -> Said:
    """Some templates open the reasoning themselves, at the end of the `prompt`'s tokens."""
    opened = "".join(prompt[-2 * len(_OPEN) :]).rstrip().endswith(_OPEN)
    if not (opened or reply.lstrip().startswith(_OPEN)):
        return Said(reply)
    thinking, closed, answer = reply.lstrip().removeprefix(_OPEN).partition(_CLOSE)
    return Said(answer, thinking.strip(), not closed)


def short_answers(
    executor: Executor, examples: Sequence[int], most: int, most_thinking: int, opening: int
) -> dict[int, Said]:
    """Greedy answers of one line and up to `most` tokens. Reasoning has tokens of its own."""
    tokenizer, pieces = executor.model.tokenizer, executor.prompts.pieces
    reasoned: dict[int, int] = {}

    def said(example: int, ids: Sequence[int]) -> Said:
        return take_apart(reply_text(tokenizer, ids), pieces[example])

    def is_whole(example: int, ids: list[int]) -> bool:
        if (so_far := said(example, ids)).cut_off:
            reasoned[example] = len(ids) + 1  # The next token may close it.
            return len(ids) >= most_thinking
        return len(ids) - reasoned.get(example, 0) >= most or bool(_FIRST_LINE.match(so_far.answer))

    replies = decode(executor, examples, most, opening, is_whole=is_whole)
    whole = {example: said(example, ids) for example, ids in replies.items()}
    return {i: each._replace(answer=_first_line(each.answer)) for i, each in whole.items()}


def _first_line(text: str) -> str:
    line = _FIRST_LINE.match(text)
    return (line[0] if line else text).strip()
