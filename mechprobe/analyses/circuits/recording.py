"""A few pairs, recorded once so that they can be scored under any number of masks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechprobe.analyses.circuits.forward import MaskedModel
from mechprobe.analyses.circuits.plan import Plan
from mechprobe.engine.batches import Batch, make_batch
from mechprobe.engine.executor import Stream
from mechprobe.engine.metrics import last_tokens
from mechprobe.engine.unembedding import Unembedding
from mechprobe.models.cache import Cache

PerPair = Float[Tensor, " pair"]


class Recording:
    """`batch` has the clean prompts' windows, with a row for each run of the metric.

    `clean` and `corrupted` are the whole model's scores on the two prompts.
    """

    @torch.no_grad()
    def __init__(self, model: MaskedModel, plan: Plan, pairs: Sequence[int]) -> None:
        self.pairs, self._metric, self._head = list(pairs), plan.metric, Unembedding(model.executor)
        executor, metric = model.executor, plan.metric
        rows = [_row(plan, pair, run) for pair in pairs for run in plan.runs[pair]]
        self._runs = torch.tensor([row.run for row in rows])
        sources = [torch.tensor(row.counterparts[row.start :]) for row in rows]
        columns = torch.arange(len(rows))[:, None], pad_sequence(sources, batch_first=True)
        activations = {}

        def keep(name: str, x: Tensor, hook: Any) -> None:
            activations[name] = x[columns]

        whole = _batch(plan, [(row.corrupted, 0, row.run) for row in rows])
        cache = Cache.empty(len(rows))
        hooks = [(name, partial(keep, name)) for name in model.points]
        corrupted = executor.run(whole, hooks, cache=cache)
        before = Cache.stack([cache.row(n, slice(row.start)) for n, row in enumerate(rows)])
        self.batch = _batch(plan, [(row.clean, row.start, row.run) for row in rows])
        self.final = executor.run(self.batch, cache=before.fork())
        self.run = partial(model.run, self.batch, _ungrouped(before, model.cfg), activations)

        metric.refer(self._runs, last_tokens(self.final, self.batch, metric.width))
        self.clean, self.corrupted = self.scores(self.final), self.scores(corrupted, whole)
        # A pair's prediction is read in its first run, where its answers part.
        first = [plan.runs[pair][0] for pair in pairs]
        later = torch.tensor([len(metric.appended[run]) for run in first])
        later -= torch.tensor([len(metric.shared[pair]) for pair in pairs])
        places = [self._runs.tolist().index(run) for run in first]
        self._first = self.batch.rows(places)
        self._read = torch.tensor(places), self._first.mask.sum(1) - 1 - later
        self._expected = self._prediction(self.final)

    def scores(self, final: Stream, batch: Batch | None = None) -> PerPair:
        """The metric, given what the logits receive."""
        batch, metric = batch or self.batch, self._metric
        ends = last_tokens(final, batch, metric.width)
        return metric.combine(metric(self._head, ends, batch, self._runs), self._runs)

    def divergence(self, final: Stream) -> PerPair:
        """KL(the whole model's prediction ‖ this one)."""
        return (self._expected.exp() * (self._expected - self._prediction(final))).sum(1).cpu()

    def _prediction(self, final: Stream) -> Float[Tensor, "pair d_vocab"]:
        return self._head.over(final[self._read], self._first, lambda x, _: x.log_softmax(1))


class _Row(NamedTuple):
    """One run of a pair. Its window begins at the token `start`."""

    run: int
    clean: int
    corrupted: int
    start: int
    counterparts: list[int]


def _row(plan: Plan, pair: int, run: int) -> _Row:
    clean, corrupted = plan.paired.donors[pair], plan.paired.recipients[pair]
    own = plan.counterparts[pair]
    appended = range(own[-1] + 1, own[-1] + 1 + len(plan.metric.appended[run]))
    return _Row(run, clean, corrupted, plan.shared[pair], [*own, *appended])


def _batch(plan: Plan, rows: Sequence[tuple[int, int, int]]) -> Batch:
    """From each row's example, first token and run. One example may be in several rows."""
    prompts, appended = plan.setup.prompts, plan.metric.appended
    each = [
        make_batch(prompts, [example], appended={example: appended[run]}, cached={example: start})
        for example, start, run in rows
    ]
    tokens, mask = (
        pad_sequence([getattr(one, name)[0] for one in each], batch_first=True)
        for name in ("tokens", "mask")
    )
    steps = torch.arange(tokens.shape[1])
    index = torch.cat([one.index[:, :1] for one in each]) + steps
    position = torch.cat([one.position[:, :1] for one in each]) + steps
    return Batch([row[0] for row in rows], tokens, mask, index, position, each[0].opening)


def _ungrouped(cache: Cache, cfg: Any) -> Cache:
    """With keys and values for every head."""

    def copied(heads: Tensor) -> Tensor:
        return heads.repeat_interleave(cfg.n_heads // heads.shape[2], 2)

    return Cache(cache.mask, {n: (copied(k), copied(v)) for n, (k, v) in cache.layers.items()})
