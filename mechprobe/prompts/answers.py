"""The tokens of answers, as a model would write them after their prompts."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.prompts.encode import Prompts, check_context
from mechprobe.prompts.tokens import tokenize
from mechprobe.tasks.matching import UNSPACED

# The marks of Chinese and Japanese, which no space follows either.
_WIDE_MARK = re.compile("[\u3000-\u303f\uff00-\uff65]")


class Contrast(NamedTuple):
    """Two answers, at the first token where they differ. `shared` are the tokens before it."""

    shared: tuple[int, ...]
    first: int
    second: int


def contrast(first: Sequence[int], second: Sequence[int]) -> Contrast | None:
    """Where two answers part. They never do if they are equal, or if one starts the other."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return Contrast(tuple(first[:index]), one, other)
    return None


def answer_ids(prompts: Prompts, tokenizer: Any, cfg: Any) -> list[list[int]]:
    """Per example, the tokens of its answer's first alias. Every example must have one."""
    task = prompts.task
    if task.answer_ids:
        return [[answer] for answer in task.answer_ids]
    ids = alias_ids(prompts, task.answers, tokenizer, cfg)
    if lacking := [example for example, answer in enumerate(ids) if not answer]:
        raise MechprobeError(
            f"{task.where_all(lacking)}: the example has no answer. Give every example one, in "
            "the answer column: what the model should say after its prompt."
        )
    return ids


def alias_ids(
    prompts: Prompts, column: Sequence[Sequence[str]] | None, tokenizer: Any, cfg: Any
) -> list[list[int]]:
    """Per example, the tokens of the first alias in a column, or none where it has no alias."""
    after = cache(lambda ending, answer: encode_answer(ending, answer, tokenizer))
    pairs = zip(prompts.endings, column or [()] * len(prompts.endings), strict=True)
    ids = [after(ending, aliases[0]) if aliases else [] for ending, aliases in pairs]
    check_context(prompts, cfg.n_ctx, max(1, *map(len, ids)) - 1)
    return ids


def encode_answer(ending: str, answer: str, tokenizer: Any) -> list[int]:
    """The ids of `answer` after a prompt that ends in `ending`.

    It follows after one space, unless the prompt ends in white space or its script uses none.
    """
    if not (answer := answer.strip()):
        return []
    joined = ending[-1].isspace() or UNSPACED.match(ending[-1]) or _WIDE_MARK.match(ending[-1])
    answer = answer if joined else f" {answer}"

    def ids(text: str) -> list[int]:
        return [token.id for token in tokenize(tokenizer, text, as_text=True)]

    before, whole = ids(ending), ids(ending + answer)
    if whole[: len(before)] != before:
        # The two would share a token, but the prompt's are fixed. Nothing merges with a newline.
        before, whole = ids("\n"), ids("\n" + answer)
    return whole[len(before) :]
