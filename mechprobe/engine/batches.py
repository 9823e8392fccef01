"""Prompts as padded tensors, in which every token knows where in its prompt it stands."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechprobe.errors import MechprobeError, is_out_of_memory
from mechprobe.progress import progress_bar
from mechprobe.prompts.encode import Prompts

# On a CPU, a batch whose attention scores stay in the processor's cache is the fastest.
_TOKENS_PER_BATCH = {"cpu": 768}
_KEYS_PER_BATCH = {"cpu": 4096}
_TOKENS_PER_GPU_BATCH = 16384
# Past this share of a full batch, padding costs more than another batch would.
_MOST_PADDING = 1 / 16


@dataclass(frozen=True)
class Batch:
    """Some examples' tokens. `mask` is false on padding.

    `index` counts from the prompt's first token. `position` counts from its origin, such as
    the question's first token, so it is negative in the evidence. Both run on in a reply. An edit
    at a prompt's last token also covers the `opening` tokens after it, where an answer is scored.
    """

    examples: list[int]
    tokens: Int[Tensor, "batch token"]
    mask: Bool[Tensor, "batch token"]
    index: Int[Tensor, "batch token"]
    position: Int[Tensor, "batch token"]
    opening: float = 0

    def columns(self, columns: slice) -> "Batch":
        """The same examples, over some of the tokens."""
        return self._each(self.examples, lambda tensor: tensor[:, columns])

    def rows(self, rows: list[int]) -> "Batch":
        """Some of the examples, by their places in this batch."""
        return self._each([self.examples[row] for row in rows], lambda tensor: tensor[rows])

    def singly(self, chosen: Bool[Tensor, "batch token"]) -> "Batch":
        """Each chosen token as a row of its own."""
        examples = [self.examples[row] for row in chosen.nonzero()[:, 0].tolist()]
        return self._each(examples, lambda tensor: tensor[chosen][:, None])

    @property
    def last(self) -> Bool[Tensor, "batch token"]:
        """Each example's last token."""
        return self.index == self.index.where(self.mask, -1).amax(1, keepdim=True)

    def then(self, tokens: Int[Tensor, "batch new"]) -> "Batch":
        """The batch of `tokens`, as what follows each example's last token."""
        steps, last = torch.arange(1, tokens.shape[1] + 1), self.last
        index, position = (tensor[last][:, None] + steps for tensor in (self.index, self.position))
        mask = torch.ones_like(tokens).bool()
        return Batch(self.examples, tokens, mask, index, position, self.opening)

    def key_positions(self, count: int) -> Int[Tensor, "batch key"]:
        """The `position` of the last `count` keys, which may reach back into a cache."""
        return self.position[:, -1:] + torch.arange(1 - count, 1)

    def _each(self, examples: list[int], take: Callable[[Tensor], Tensor]) -> "Batch":
        tokens, mask, index, position = map(
            take, (self.tokens, self.mask, self.index, self.position)
        )
        return Batch(examples, tokens, mask, index, position, self.opening)


@dataclass(frozen=True)
class Batching:
    """How to batch: at most `size` examples, or else by tokens; padded, or of equal lengths.

    `fitting` is the tokens, with those in a cache, that are left after running out of memory.
    """

    device: torch.device
    size: int | None = None
    pad: bool = True
    progress: bool = False
    fitting: float = math.inf

    @property
    def tokens(self) -> int:
        """The most tokens to run at once."""
        return _TOKENS_PER_BATCH.get(self.device.type, _TOKENS_PER_GPU_BATCH)

    @property
    def keys(self) -> int:
        """The most tokens to attend to at once, with those that are in a cache."""
        return _KEYS_PER_BATCH.get(self.device.type, _TOKENS_PER_GPU_BATCH)


def make_batch(
    prompts: Prompts,
    examples: Sequence[int],
    *,
    left: bool = False,
    appended: Mapping[int, Sequence[int]] = {},
    cached: Mapping[int, int] = {},
) -> Batch:
    """Pad these examples on the right or the left.

    Each is followed by its entry in `appended`, and lacks as many first tokens as are `cached`.
    """
    rows = [[*prompts.input_ids[i][cached.get(i, 0) :], *appended.get(i, ())] for i in examples]
    side = "left" if left else "right"
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    lengths = torch.tensor([[len(row)] for row in rows])
    index = torch.arange(tokens.shape[1]) - (tokens.shape[1] - lengths) * left
    mask = (index >= 0) & (index < lengths)
    index = index + torch.tensor([[cached.get(i, 0)] for i in examples])
    origins = torch.tensor([[prompts.origins[i]] for i in examples])
    return Batch(list(examples), tokens, mask, index, index - origins, math.inf if appended else 0)


def for_each_batch(
    prompts: Prompts,
    examples: Iterable[int],
    batching: Batching,
    description: str,
    work: Callable[[list[int]], None],
    *,
    scale: int = 1,
    appended: Mapping[int, Sequence[int]] = {},
) -> None:
    """Call `work` on batches of similar length, longest first. It may be retried with fewer.

    `scale` allows more tokens per batch, for work that mostly runs on a few of them.
    """
    chosen = list(examples)
    total = sum(len(prompts.input_ids[i]) + len(appended.get(i, ())) for i in chosen)
    with progress_bar(description, total, batching.progress) as advance:
        in_batches(prompts, chosen, batching, work, advance, scale, {}, appended)


def in_batches(
    prompts: Prompts,
    examples: Iterable[int],
    batching: Batching,
    work: Callable[[list[int]], None],
    advance: Callable[[int], None],
    scale: int,
    cached: Mapping[int, int],
    appended: Mapping[int, Sequence[int]],
) -> Batching:
    """As `for_each_batch`, on a progress bar of the caller's, and less the `cached` tokens.

    It returns the batching to go on with, which remembers what didn't fit.
    """
    lengths = {
        i: len(prompts.input_ids[i]) + len(appended.get(i, ())) - cached.get(i, 0) for i in examples
    }
    waiting = sorted(lengths, key=lambda example: -lengths[example])
    tokens, keys = scale * batching.tokens, scale * batching.keys
    spare = scale * tokens * _MOST_PADDING
    while waiting:
        chosen, longest = waiting[:1], lengths[waiting[0]]
        past, padding = cached.get(waiting[0], 0), 0
        for rows, example in enumerate(waiting[1 : batching.size], 2):
            padding += longest - lengths[example]
            size = rows * (max(past, cached.get(example, 0)) + longest)
            full = batching.size is None and (
                rows * longest > tokens or size > keys or padding > spare
            )
            if full or size > batching.fitting or (padding and not batching.pad):
                break
            chosen.append(example)
            past = max(past, cached.get(example, 0))
        try:
            work(chosen)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(chosen) == 1:
                raise MechprobeError(
                    f"{prompts.task.where(chosen[0])}: there is too little memory for this "
                    f"prompt of {len(prompts.input_ids[chosen[0]])} tokens alone. Use more gpus, "
                    "a smaller dtype, or a batch_size of 1, which also keeps fewer shared tokens."
                ) from error
            batching = dataclasses.replace(batching, fitting=len(chosen) // 2 * (past + longest))
            continue
        advance(sum(lengths[example] for example in chosen))
        del waiting[: len(chosen)]
    return batching
