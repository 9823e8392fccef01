"""Metrics: from the last layer's stream to one number for each row that is scored.

A *row* is whatever has answers of its own: an example, or a pair.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.prefix_cache import Pass, run_with_prefix_cache
from mechprobe.engine.unembedding import Unembedding
from mechprobe.models.cache import Cache
from mechprobe.prompts.answers import Contrast

Rows = Int[Tensor, " row"]
# The stream of each row's last tokens, for one run or for each of some cells.
Ends = Float[Tensor, "row *cell token d_model"]


class Metric(ABC):
    """Differentiable in the stream.

    Each row's prompt is followed by its `appended` tokens, and the last `width` tokens are read.
    """

    appended: Sequence[tuple[int, ...]]
    width = 1

    @abstractmethod
    def __call__(
        self, head: Unembedding, stream: Ends, batch: Batch, rows: Rows
    ) -> Float[Tensor, "row *cell"]:
        """The scores of these rows, on the CPU. `batch` ends with their last tokens."""


class LogitDiff(Metric):
    """The answer's logit less the rival's, at the token where they part."""

    def __init__(self, contrasts: Sequence[Contrast]) -> None:
        self.appended = [each.shared for each in contrasts]
        self.tokens = torch.tensor([(each.first, each.second) for each in contrasts])

    def __call__(
        self, head: Unembedding, stream: Ends, batch: Batch, rows: Rows
    ) -> Float[Tensor, "row *cell"]:
        both = head.at(stream[..., -1, :], batch, self.tokens[rows])
        return (both[..., 0] - both[..., 1]).cpu()


def last_tokens(
    stream: Float[Tensor, "batch token d_model"], batch: Batch, count: int
) -> Float[Tensor, "batch last d_model"]:
    """Each example's last tokens, whatever the padding. The first is repeated if it has too few."""
    columns = batch.last.int().argmax(1, keepdim=True) + torch.arange(1 - count, 1)
    return stream[torch.arange(len(stream))[:, None], columns.clamp(min=0)]


@torch.no_grad()
def evaluate(executor: Executor, metric: Metric, examples: Iterable[int]) -> Float[Tensor, " row"]:
    """The metric, whose rows are these examples, of the model under its edits."""
    rows = {example: row for row, example in enumerate(examples)}
    scores, head = torch.zeros(len(rows)), Unembedding(executor)

    def work(batch: Batch, cache: Cache) -> None:
        own = torch.tensor([rows[example] for example in batch.examples])
        ends = last_tokens(executor.run(batch, cache=cache), batch, metric.width)
        scores[own] = metric(head, ends, batch, own)

    appended = {example: metric.appended[row] for example, row in rows.items()}
    if rows:
        every = Pass(executor, list(rows), work, appended=appended)
        run_with_prefix_cache([every], "Weighing answers")
    return scores
