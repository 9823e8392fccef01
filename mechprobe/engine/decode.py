"""Greedy replies, in batches, with a cache of keys and values."""

import dataclasses
import math
import re
from collections.abc import Iterable

import torch

from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.prefix_cache import Pass, run_with_prefix_cache
from mechprobe.errors import MechprobeError
from mechprobe.models.cache import Cache

# A base model goes on to invent more questions and evidence, so a reply is one line. A line that
# ends in a colon only introduces the next.
_FIRST_LINE = re.compile(r".*?[^\s:](?=[^\S\n]*\n)", re.DOTALL)


@torch.no_grad()
def decode(
    executor: Executor, examples: Iterable[int], most: int, opening: int = 0
) -> dict[int, list[int]]:
    """Each example's reply, up to `most` tokens, its end token or the end of its first line.

    `opening` counts the tokens with which all answers begin, which an edit at `last` covers.
    """
    model = executor.model
    replies: dict[int, list[int]] = {}

    def goes_on(example: int, logit: float, token: int) -> bool:
        if not math.isfinite(logit):
            raise MechprobeError(
                f"{executor.prompts.task.where(example)}: the logits are not finite. "
                "Check the edits, or set a wider dtype."
            )
        if token in model.stop_ids:
            return False
        reply = replies[example]
        reply.append(token)
        return len(reply) < most and not _FIRST_LINE.match(_text(executor, reply))

    def work(batch: Batch, cache: Cache) -> None:
        replies.update({example: [] for example in batch.examples})
        batch = dataclasses.replace(batch, opening=opening)
        while True:
            best = (
                executor.logits(executor.run(batch, cache=cache), batch, batch.last).cpu().max(-1)
            )
            chosen = zip(batch.examples, *(values.tolist() for values in best), strict=True)
            if not (going := [row for row, choice in enumerate(chosen) if goes_on(*choice)]):
                return
            if len(going) < len(batch.examples) or not batch.mask.all():
                cache = Cache.stack([cache.row(row) for row in going])
            batch = batch.then(best.indices[:, None]).rows(going)

    run_with_prefix_cache([Pass(executor, list(examples), work)], "Answering", scale=2)
    return replies


def reply_text(executor: Executor, reply: list[int]) -> str:
    """A reply's first line."""
    text = _text(executor, reply)
    line = _FIRST_LINE.match(text)
    return (line[0] if line else text).strip()


def _text(executor: Executor, reply: list[int]) -> str:
    return executor.model.tokenizer.decode(reply, skip_special_tokens=True)
