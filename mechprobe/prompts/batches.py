"""Prompts as padded tensors, in which every token knows where in its prompt it stands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechprobe.errors import MechprobeError
from mechprobe.progress import progress_bar
from mechprobe.prompts.encode import Prompts

# On a CPU, a batch whose attention scores stay in the processor's cache is the fastest.
_TOKENS_PER_BATCH = {"cpu": 1024}
_TOKENS_PER_GPU_BATCH = 16384


@dataclass(frozen=True)
class Batch:
    """Some examples' tokens. `mask` is false on padding.

    `index` counts from the prompt's first token. `position` counts from the question's first, so
    it is negative in the evidence, and runs past the prompt's positions in a reply.
    """

    examples: list[int]
    tokens: Int[Tensor, "batch token"]
    mask: Bool[Tensor, "batch token"]
    index: Int[Tensor, "batch token"]
    position: Int[Tensor, "batch token"]

    def columns(self, columns: slice) -> "Batch":
        """The same examples, over some of the tokens."""
        tensors = (self.tokens, self.mask, self.index, self.position)
        return Batch(self.examples, *(tensor[:, columns] for tensor in tensors))

    def then(self, tokens: Int[Tensor, "batch new"]) -> "Batch":
        """The batch of `tokens` as what follows this one, which must be padded on the left."""
        steps = torch.arange(1, tokens.shape[1] + 1)
        mask = torch.ones_like(tokens, dtype=torch.bool)
        return Batch(
            self.examples, tokens, mask, self.index[:, -1:] + steps, self.position[:, -1:] + steps
        )


@dataclass(frozen=True)
class Batching:
    """How to batch: at most `size` examples, or else by tokens; padded, or of equal lengths."""

    device: torch.device
    size: int | None = None
    pad: bool = True
    progress: bool = False

    def __post_init__(self) -> None:
        check_batch_size(self.size)


def check_batch_size(size: int | None) -> None:
    """Refuse a batch of no examples."""
    if size is not None and size < 1:
        raise MechprobeError(f"batch_size can't be {size}. Give 1 or more.")


def make_batch(
    prompts: Prompts,
    examples: Sequence[int],
    *,
    left: bool = False,
    replies: Sequence[Sequence[int]] | None = None,
) -> Batch:
    """Pad these examples, each followed by its entry in `replies`, on the right or the left."""
    rows = [[*prompts.input_ids[i], *(replies[i] if replies else ())] for i in examples]
    side = "left" if left else "right"
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    lengths = torch.tensor([[len(row)] for row in rows])
    index = torch.arange(tokens.shape[1]) - (tokens.shape[1] - lengths) * left
    leads = torch.tensor([[len(prompts.input_ids[i]) - prompts.width] for i in examples])
    return Batch(list(examples), tokens, (index >= 0) & (index < lengths), index, index - leads)


def for_each_batch(
    prompts: Prompts,
    examples: Iterable[int],
    batching: Batching,
    description: str,
    work: Callable[[list[int]], None],
    *,
    scale: int = 1,
) -> None:
    """Call `work` on batches of similar length, longest first. It may be retried with fewer.

    `scale` allows more tokens per batch, for work that mostly runs on a few of them.
    """
    lengths = {example: len(prompts.input_ids[example]) for example in examples}
    waiting = sorted(lengths, key=lambda example: -lengths[example])
    budget = scale * _TOKENS_PER_BATCH.get(batching.device.type, _TOKENS_PER_GPU_BATCH)
    limit = batching.size
    with progress_bar(description, sum(lengths.values()), batching.progress) as advance:
        while waiting:
            longest = lengths[waiting[0]]
            chosen = waiting[: limit or max(1, budget // longest)]
            if not batching.pad:
                chosen = [example for example in chosen if lengths[example] == longest]
            try:
                work(chosen)
            except torch.OutOfMemoryError as error:
                if len(chosen) == 1:
                    raise MechprobeError(
                        f"{prompts.task.where(chosen[0])}: the GPU has too little memory for this "
                        f"prompt of {longest} tokens alone. Use more gpus, or a smaller dtype."
                    ) from error
                budget, limit = len(chosen) // 2 * longest, limit and len(chosen) // 2
                continue
            advance(sum(lengths[example] for example in chosen))
            del waiting[: len(chosen)]
