"""Causal tracing: a prompt is paired with itself, with noise on some tokens' embeddings.

Each draw of the noise is one more copy of the task, and more runs of the metric.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.pairs import Pairs
from mechprobe.analyses.patching.recording import Text
from mechprobe.analyses.scoring import MetricLike, make_metric
from mechprobe.edits.edit import Edit
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Binding, Executor, Stream
from mechprobe.engine.metrics import Ends, Metric, Rows, Scores
from mechprobe.engine.unembedding import Unembedding
from mechprobe.locations.positions import Positions, format_positions
from mechprobe.models.backend import Hooks
from mechprobe.models.model import Model
from mechprobe.prompts.encode import Prompts
from mechprobe.prompts.sources import locate_sources
from mechprobe.stats.seeds import generator
from mechprobe.text import plural

# Both are ROME's: the noise in standard deviations of the embeddings, and its draws.
DEVIATIONS, DRAWS = 3, 10
_TOKENS_AT_ONCE = 2048


def with_noise(pairs: Pairs, metric: MetricLike, at: Positions, draws: int, seed: int) -> Pairs:
    """Noise the side of each pair whose number lies past the task's own examples."""
    setup, size = pairs.setup, len(pairs.setup.task)
    locate_sources(setup.prompts, at, "noise")  # Its errors then name the task's own rows.
    scored = [example % size for example in pairs.donors for _ in range(draws)]
    sides = (setup.answers.own, setup.answers.rivals)
    own, rivals = ([side[example] for example in scored] for side in sides)
    copies = setup.of_task(setup.task.select([*range(size)] * (1 + draws)))
    note = (
        f"Each prompt is paired with itself under noise on the embeddings of {format_positions(at)}"
        f": Gaussian, with {DEVIATIONS} times the standard deviation of the vocabulary's "
        f"embeddings. A score is the mean over {plural(draws, 'draw')} of the noise."
    )
    changed: dict[str, Any] = {
        "setup": copies.under([*setup.edits, Noise(at, size, seed)]),
        "metric": _MeanOfDraws(make_metric(metric, setup, scored, own, rivals), draws),
        "notes": [note, *pairs.notes],
    }
    return _NoisedPairs(**vars(pairs) | changed)


class _MeanOfDraws(Metric):
    """Each row's score is the mean of so many neighbouring rows' of another metric."""

    def __init__(self, each: Metric, draws: int) -> None:
        super().__init__(each.shared[::draws])
        self.each, self.draws, self.rows = each, draws, each.rows // draws
        self.measure, self.width, self.appended = each.measure, each.width, each.appended

    def __call__(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        return self.each(head, stream, batch, runs)

    def refer(self, runs: Rows, stream: Ends) -> None:
        self.each.refer(runs, stream)

    def combine(self, scores: Scores, runs: Rows) -> Float[Tensor, "row *cell"]:
        return self.each.combine(scores, runs).unflatten(0, (-1, self.draws)).mean(1)


@dataclass(frozen=True)
class _NoisedPairs(Pairs):
    metric: _MeanOfDraws

    def texts(self, side: Sequence[int]) -> list[Text]:
        """A noised example's later draws are in the later copies of the task."""
        draws = self.metric.draws
        size = len(self.setup.task) // (1 + draws)
        both = zip(super().texts(side), (self.metric.each.rows % draws).tolist(), strict=True)
        return [Text(i + size * draw * (i >= size), more) for (i, more), draw in both]


@dataclass(frozen=True)
class Noise(Edit):
    """Noise in each copy of a task of `size` examples but the first.

    A draw depends on the seed, the copy and the example's text, and not on the other examples.
    """

    positions: Positions
    size: int
    seed: int

    def describe(self) -> dict[str, Any]:
        return {"name": f"noise on {format_positions(self.positions)}", "seed": self.seed}

    def check(self, cfg: Any) -> None:
        """Every model has embeddings."""

    def check_prompts(self, prompts: Prompts) -> None:
        """`with_noise` has found the tokens."""

    def bind(self, executor: Executor) -> Binding:
        scale = DEVIATIONS * embedding_deviation(executor.model)
        ranges = locate_sources(executor.prompts, self.positions).tolist()
        digests = executor.prompts.task.example_digests()

        def hooks(batch: Batch) -> Hooks:
            def add(embeddings: Stream, hook: Any) -> Stream:
                noise = torch.zeros(embeddings.shape)
                for row, example in enumerate(batch.examples):
                    if not (copy := example // self.size):
                        continue
                    tokens = torch.tensor(sorted({t for r in ranges[example] for t in range(*r)}))
                    random = generator(self.seed, f"noise {copy} {digests[example]}")
                    drawn = random.standard_normal((len(tokens), noise.shape[2]), "float32")
                    column, token = (batch.index[row, :, None] == tokens).nonzero().T
                    noise[row, column] = scale * torch.from_numpy(drawn)[token]
                return (embeddings + noise.to(embeddings.device)).to(embeddings.dtype)

            return [("hook_embed", add)]

        return hooks


def embedding_deviation(model: Model) -> float:
    """Over the whole vocabulary, as embeddings enter the stream: some designs scale them."""
    sums = torch.zeros(2, dtype=torch.float64)
    for tokens in torch.arange(model.cfg.d_vocab, device=model.device).split(_TOKENS_AT_ONCE):
        values = model.hooked.embed(tokens[None]).float()
        sums += torch.stack([values.sum(), values.square().sum()]).cpu()
    mean, square = sums / (model.cfg.d_vocab * values.shape[-1])
    return float((square - mean**2).sqrt())
