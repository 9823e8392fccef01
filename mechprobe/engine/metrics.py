"""Metrics: from the last layer's stream to one number for each row that is scored.

A *row* is whatever has answers of its own: an example, or a pair. A *run* is a row's prompt with
some tokens appended. A row needs several where its aliases go different ways.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.prefix_cache import Pass, run_with_prefix_cache
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.models.cache import Cache
from mechprobe.prompts.answers import Aliases, Contrast, Ids
from mechprobe.results.measures import Measure

Rows = Int[Tensor, " row"]
# The stream of each run's last tokens, once or for each of some cells.
Ends = Float[Tensor, "run *cell token d_model"]
Scores = Float[Tensor, "run *cell"]
Logits = Float[Tensor, "row d_vocab"]
# A user's metric: from logits, and each one's example by its number in the task, to scores.
MetricFunction = Callable[[Logits, Rows], Any]

# The logarithm of nothing. With infinity, gradients would be NaN.
_NEVER = -1e30


class Metric(ABC):
    """Differentiable in the stream, of which it reads each run's last `width` tokens.

    `rows` holds each run's row, in order. All of a row's runs begin with its `shared` tokens,
    and the tokens that are `weighed` come next.
    """

    measure: Measure
    width = 1

    def __init__(self, shared: Sequence[Ids]) -> None:
        self.shared = self.appended = shared
        self.weighed: Sequence[Ids] = [()] * len(shared)
        self.rows = torch.arange(len(shared))

    @abstractmethod
    def __call__(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        """The scores of these runs, on the CPU. `batch` ends with their last tokens."""

    def refer(self, runs: Rows, stream: Ends) -> None:  # noqa: B027
        """Take note of the donor's prediction, before these runs are scored."""

    def combine(self, scores: Scores, runs: Rows) -> Float[Tensor, "row *cell"]:
        """Some rows' scores, from those of all their runs, in order."""
        return scores

    def change(self, before: Float[Tensor, " run"], changes: Scores, runs: Rows) -> Tensor:
        """How far some rows' scores move, given how far those of their runs do."""
        if len(self.rows) == len(self.shared):
            return changes
        before = before.double().view(-1, *[1] * (changes.ndim - 1))
        return (self.combine(before + changes, runs) - self.combine(before, runs)).to(changes)

    def runs(self, rows: Rows) -> Rows:
        """All the runs of these rows."""
        return torch.isin(self.rows, rows).nonzero()[:, 0]

    def rounds(self, examples: Sequence[int]) -> list[dict[int, int]]:
        """The runs by example, given each row's example. No round has an example twice."""
        rounds, seen = defaultdict[int, dict[int, int]](dict), Counter[int]()
        for run, row in enumerate(self.rows.tolist()):
            rounds[seen[examples[row]]][examples[row]] = run
            seen[examples[row]] += 1
        return list(rounds.values())


class _Run(NamedTuple):
    """After the row's shared tokens comes the `path`, and then any of `answers` or `rivals`."""

    row: int
    path: Ids
    answers: Ids = ()
    rivals: Ids = ()


class LogitDiff(Metric):
    """log P(any alias of the answer) - log P(any alias of the rival), where they part."""

    measure = Measure("logit_diff", "nats", "Logit difference", two_sided=True)

    def __init__(self, contrasts: Sequence[Contrast]) -> None:
        super().__init__([each.shared for each in contrasts])
        self.contrasts = contrasts
        self.weighed = [tuple({a[0] for a in (*c.answers, *c.rivals)}) for c in contrasts]
        runs = [run for row, each in enumerate(contrasts) for run in _runs(row, each)]
        self.rows = torch.tensor([run.row for run in runs], dtype=torch.long)
        self.appended = [self.shared[run.row] + run.path for run in runs]
        self.width = 1 + max((len(run.path) for run in runs), default=0)
        self._paths = _padded([run.path for run in runs])
        sides = _padded([side for run in runs for side in (run.answers, run.rivals)])
        self._tokens = sides.unflatten(0, (len(runs), 2))
        self._has = (self._tokens >= 0).any(2)

    def __call__(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        # In a ratio of two probabilities, the rest of the vocabulary cancels.
        last = self._last(head, stream, batch, runs, normalised=not self._has[runs].all())
        sides = last.logsumexp(-1) + self._path(head, stream, batch, runs)[..., None]
        sides = sides.where(_against(self._has[runs], sides), 0)
        return sides[..., 0] - sides[..., 1]

    def combine(self, scores: Scores, runs: Rows) -> Float[Tensor, "row *cell"]:
        if len(self.rows) == len(self.shared):
            return scores
        counts = self.rows[runs].unique_consecutive(return_counts=True)[1].tolist()
        rows = zip(scores.split(counts), self._has[runs, 0].split(counts), strict=True)
        return torch.stack(
            [
                own[is_answer].logsumexp(0)
                - (0 if is_answer.all() else (-own[~is_answer]).logsumexp(0))
                for own, is_answer in rows
            ]
        )

    def targets(self, runs: Rows) -> Int[Tensor, "run token alias"]:
        """The tokens that are scored at each of a run's last `width` tokens, padded with -1."""
        ends = self._tokens[runs].flatten(1)
        paths = pad(self._paths[runs, :, None], (0, ends.shape[1] - 1), value=-1)
        return torch.cat([paths, ends[:, None]], 1)

    def weights(
        self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows
    ) -> Float[Tensor, "run *cell token alias"]:
        """How much the logit of each of those `targets` counts in the run's score."""
        signs = self._has[runs] * torch.tensor([1, -1])
        last = self._last(head, stream, batch, runs, normalised=False).softmax(-1)
        last = (last * _against(signs[..., None], last)).flatten(-2)[..., None, :]
        earlier = (self.targets(runs)[:, :-1] >= 0) * signs.sum(1)[:, None, None]
        return torch.cat([_against(earlier, last).expand(*last.shape[:-2], -1, -1), last], -2)

    def _last(
        self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows, normalised: bool
    ) -> Float[Tensor, "run *cell 2 alias"]:
        tokens = self._tokens[runs]
        read = head.log_probabilities if normalised else head.at
        found = read(stream[..., -1, :], batch, tokens.flatten(1).clamp(min=0)).cpu()
        found = found.unflatten(-1, tokens.shape[1:])
        return found.where(_against(tokens >= 0, found), _NEVER)

    def _path(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        """The log-probability of each run's path."""
        paths, total = self._paths[runs], torch.zeros(stream.shape[:-2])
        run, step = (paths >= 0).nonzero().T
        if not len(run):
            return total
        vectors = stream.movedim(-2, 1)[run, step - self.width]
        found = head.log_probabilities(vectors, batch.rows(run.tolist()), paths[run, step, None])
        return total.index_add(0, run, found[..., 0].cpu())


class LogProb(LogitDiff):
    """log P(any alias of the answer), with all of its tokens."""

    measure = Measure("log_prob", "nats", "Log-probability of the answer", maximum=0)

    def __init__(self, answers: Sequence[Aliases]) -> None:
        super().__init__([Contrast((), aliases, ()) for aliases in answers])


class ProbDiff(LogitDiff):
    """P(any alias of the answer) - P(any alias of the rival), where they part."""

    measure = Measure("prob_diff", "", "Probability difference", two_sided=True)

    def __call__(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        sides = self._last(head, stream, batch, runs, normalised=True).exp().sum(-1)
        return (sides[..., 0] - sides[..., 1]) * self._path(head, stream, batch, runs).exp()

    def combine(self, scores: Scores, runs: Rows) -> Float[Tensor, "row *cell"]:
        rows, owner = self.rows[runs].unique_consecutive(return_inverse=True)
        return scores.new_zeros(len(rows), *scores.shape[1:]).index_add(0, owner, scores)


class Divergence(Metric):
    """Minus KL(the donor's prediction, this one)."""

    measure = Measure("kl", "nats", "Negative KL divergence", maximum=0)

    def __init__(self, shared: Sequence[Ids]) -> None:
        super().__init__(shared)
        self._donors: dict[int, Float[Tensor, " d_model"]] = {}

    def refer(self, runs: Rows, stream: Ends) -> None:
        self._donors |= zip(runs.tolist(), stream[:, -1].detach().clone(), strict=True)

    def __call__(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        def reduce(logits: Logits, rows: Rows) -> Float[Tensor, " row"]:
            distinct, owner = runs[rows].unique(return_inverse=True)
            places = torch.zeros_like(distinct).scatter(0, owner, rows).tolist()
            donors = torch.stack([self._donors[run] for run in distinct.tolist()])
            wanted = head.over(donors, batch.rows(places), lambda x, _: x.log_softmax(1))[owner]
            return (wanted.exp() * (logits.log_softmax(1) - wanted)).sum(1)

        return head.over(stream[..., -1, :], batch, reduce).cpu()


class Function(Metric):
    """A function of the user's. `where` names a row's example in an error."""

    def __init__(
        self,
        function: MetricFunction,
        name: str,
        shared: Sequence[Ids],
        examples: Sequence[int],
        where: Callable[[int], str],
    ) -> None:
        super().__init__(shared)
        self.measure = Measure(name, "", name, two_sided=True)
        self._function, self._examples, self._where = function, torch.tensor(examples), where

    def __call__(self, head: Unembedding, stream: Ends, batch: Batch, runs: Rows) -> Scores:
        def reduce(logits: Logits, rows: Rows) -> Float[Tensor, " row"]:
            examples = self._examples[runs[rows]]
            scores = self._function(logits, examples)
            fault = self._fault(scores, logits)
            if not fault and not (finite := torch.as_tensor(scores).isfinite().cpu()).all():
                examples, fault = examples[~finite], "a number that is not finite. Check its logs."
            if fault:
                where = self._where(int(examples[0]))
                raise MechprobeError(f"{where}: the metric {self.measure.name} gave {fault}")
            return torch.as_tensor(scores).to(logits)

        return head.over(stream[..., -1, :], batch, reduce).cpu()

    @staticmethod
    def _fault(scores: Any, logits: Logits) -> str:
        if (shape := getattr(scores, "shape", None)) is None or shape != logits.shape[:1]:
            gave = f"a {type(scores).__name__}" if shape is None else f"the shape {list(shape)}"
            return (
                f"{gave} for logits of the shape {list(logits.shape)}. Return a tensor with one "
                "number for each row of the logits, and take no mean."
            )
        if logits.requires_grad and not getattr(scores, "requires_grad", False):
            return "no gradient. Write it in torch alone, or patch with the method exact."
        return ""


def last_tokens(
    stream: Float[Tensor, "batch token d_model"], batch: Batch, count: int
) -> Float[Tensor, "batch last d_model"]:
    """Each example's last tokens, whatever the padding. The first is repeated if it has too few."""
    columns = batch.last.int().argmax(1, keepdim=True) + torch.arange(1 - count, 1)
    return stream[torch.arange(len(stream))[:, None], columns.clamp(min=0)]


def each_run(
    executor: Executor,
    metric: Metric,
    examples: Sequence[int],
    work: Callable[[Rows, Batch, Cache], None],
    description: str,
    first_read: Sequence[int] | None = None,
) -> None:
    """Hand `work` every run in batches, given each row's example."""

    def of_round(runs: dict[int, int], batch: Batch, cache: Cache) -> None:
        work(torch.tensor([runs[example] for example in batch.examples]), batch, cache)

    passes = [
        Pass(
            executor,
            list(runs),
            partial(of_round, runs),
            first_read=first_read,
            appended={example: metric.appended[run] for example, run in runs.items()},
        )
        for runs in metric.rounds(examples)
    ]
    if passes:
        run_with_prefix_cache(passes, description)


@torch.no_grad()
def evaluate(executor: Executor, metric: Metric, examples: Sequence[int]) -> Float[Tensor, " row"]:
    """The metric of the model under its edits, given each row's example."""
    scores, head = torch.zeros(len(metric.rows)), Unembedding(executor)

    def work(runs: Rows, batch: Batch, cache: Cache) -> None:
        ends = last_tokens(executor.run(batch, cache=cache), batch, metric.width)
        scores[runs] = metric(head, ends, batch, runs)

    each_run(executor, metric, examples, work, "Weighing answers")
    return metric.combine(scores, torch.arange(len(scores)))


def _runs(row: int, contrast: Contrast) -> list[_Run]:
    """One run if the aliases differ in their last tokens alone. Else one for each path and side."""
    sides = [defaultdict[Ids, Ids](tuple) for _ in range(2)]
    for ends, aliases in zip(sides, contrast[1:], strict=True):
        for alias in aliases:
            ends[alias[:-1]] += alias[-1:]
    answers, rivals = sides
    if {*answers, *rivals} == {()}:
        return [_Run(row, (), answers[()], rivals[()])]
    runs = [_Run(row, path, answers=tokens) for path, tokens in answers.items()]
    return runs + [_Run(row, path, rivals=tokens) for path, tokens in rivals.items()]


def _padded(lists: Sequence[Ids]) -> Int[Tensor, "list item"]:
    """With -1 on the left."""
    width = max(map(len, lists), default=0)
    rows = [(-1,) * (width - len(own)) + own for own in lists]
    return torch.tensor(rows, dtype=torch.long).view(len(rows), width)


def _against(by_run: Tensor, by_cell: Tensor) -> Tensor:
    """`[run, ...]` as `[run, *cell, ...]`, to broadcast."""
    return by_run[:, *[None] * (by_cell.ndim - by_run.ndim)]
