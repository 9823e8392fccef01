"""The one decoding loop: replies, in batches, with a cache of keys and values."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.engine.batches import Batch, Batching, make_batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.prefix_cache import Pass, fitting_tokens, run_with_prefix_cache
from mechprobe.errors import MechprobeError
from mechprobe.models.cache import Cache

Logits = Float[Tensor, "row d_vocab"]

# A step reads every weight however few its rows are, so many replies are written at once.
_ROWS_ON_A_CPU, _ROWS_ON_A_GPU = 64, 256


@dataclass(frozen=True)
class Sampling:
    """Sampling from the whole softmax. `draws` gives a row's uniform number for each token.

    So a reply depends neither on the rest of its batch nor on the device.
    """

    temperature: float
    draws: Callable[[int], Sequence[float]]

    def choose(self, logits: Logits, draws: Sequence[float]) -> Int[Tensor, " row"]:
        """The token at which each row's cumulative probability passes its draw."""
        scaled = (logits - logits.amax(1, keepdim=True)).cpu().double() / self.temperature
        total = scaled.exp().cumsum(1)
        targets = torch.tensor(draws, dtype=torch.float64)[:, None] * total[:, -1:]
        return torch.searchsorted(total, targets, right=True)[:, 0]


@torch.no_grad()
def decode(
    executor: Executor,
    rows: Iterable[int],
    most: int,
    opening: int = 0,
    *,
    is_whole: Callable[[int, list[int]], bool] | None = None,
    sampling: Sampling | None = None,
    keep: Callable[[int, list[int]], None] = lambda row, reply: None,
) -> dict[int, list[int]]:
    """Each row's reply, without its end token. It is greedy unless there is `sampling`.

    Args:
        rows: Examples' numbers. Counting on past the task's end gives further replies to each.
        most: The tokens after which a reply is cut off, unless `is_whole` decides that.
        opening: The tokens with which all answers begin, which an edit at `last` covers.
        keep: Is given each reply as soon as it ends.
    """
    model, prompts, batching = executor.model, executor.prompts, executor.batching
    rows, count, lengths = list(rows), len(prompts.task), prompts.lengths
    replies: dict[int, list[int]] = {}

    def goes_on(row: int, reply: list[int], token: int) -> bool:
        if token not in model.stop_ids:
            reply.append(token)
            whole = is_whole(row, reply) if is_whole else len(reply) >= most
            if not whole and lengths[row % count] + len(reply) <= model.cfg.n_ctx:
                return True
        replies[row] = reply
        keep(row, reply)
        return False

    def work(chosen: list[int]) -> None:
        # After running out of memory, some of them may have ended already.
        if not (written := {row: list[int]() for row in chosen if row not in replies}):
            return
        draws = {row: iter(sampling.draws(row)) for row in written} if sampling else {}
        batch, cache, logits = _read_prompts(executor, [row % count for row in written], opening)
        while True:
            best, tokens = (values.cpu() for values in logits.max(1))
            for place in (~best.isfinite()).nonzero()[:1, 0].tolist():
                raise MechprobeError(
                    f"{prompts.task.where(batch.examples[place])}: the logits are not finite. "
                    "Check the edits, or set a wider dtype."
                )
            if sampling:
                tokens = sampling.choose(logits, [next(draws[row]) for row in written])
            steps = list(zip(written.items(), tokens.tolist(), strict=True))
            if not (going := [n for n, (own, token) in enumerate(steps) if goes_on(*own, token)]):
                return
            if len(going) < len(written):
                cache, written = cache.rows(going), dict(steps[n][0] for n in going)
            batch = batch.then(tokens[:, None]).rows(going)
            logits = executor.logits(executor.run(batch, cache=cache), batch, batch.mask)

    usual = _ROWS_ON_A_CPU if batching.device.type == "cpu" else _ROWS_ON_A_GPU
    wide = dataclasses.replace(batching, size=batching.size or usual, fitting=fitting_tokens(model))
    room: Mapping[int, Sequence[int]] = dict.fromkeys(rows, range(most))
    _repeated(executor, max(rows, default=0) // count + 1, wide).each_batch(
        "Answering", work, rows, appended=room
    )
    return replies


def _repeated(executor: Executor, copies: int, batching: Batching) -> Executor:
    """For making batches alone: the same, with a prompt for each row."""
    prompts = executor.prompts
    if copies > 1:
        task = prompts.task.select([*range(len(prompts.task))] * copies)
        prompts = dataclasses.replace(prompts, task=task, input_ids=prompts.input_ids * copies)
    return dataclasses.replace(executor, prompts=prompts, batching=batching)


def _read_prompts(
    executor: Executor, examples: list[int], opening: int
) -> tuple[Batch, Cache, Logits]:
    """These prompts' last tokens as one batch, with their cache and their logits.

    They run in batches of their own, so that little is padding and what they share runs once.
    """
    read: dict[int, tuple[Cache, Tensor]] = {}

    def work(batch: Batch, cache: Cache) -> None:
        logits = executor.logits(executor.run(batch, cache=cache), batch, batch.last)
        read.update({i: (cache.row(row), logits[row]) for row, i in enumerate(batch.examples)})

    quiet = dataclasses.replace(executor.batching, progress=False)
    each = Pass(dataclasses.replace(executor, batching=quiet), sorted(set(examples)), work)
    run_with_prefix_cache([each], "Reading")
    whole = make_batch(executor.prompts, examples)
    caches, logits = zip(*map(read.__getitem__, examples), strict=True)
    last = dataclasses.replace(whole.singly(whole.last), opening=opening)
    return last, Cache.stack(caches), torch.stack(logits)
