"""The lens's pass: each activation is turned into its score as soon as its batch has run."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.recording import Activation
from mechprobe.analyses.study import Study
from mechprobe.engine.batches import Batch
from mechprobe.engine.memory import allocate
from mechprobe.engine.metrics import LogitDiff, Logits, LogProb, Rows, each_run
from mechprobe.engine.reading import batch_columns, read_positions
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.locations.sites import SITE_TABLE, STREAM, by_cell, hook_name
from mechprobe.models.cache import Cache

# At each position, the tokens that the metric reads.
Read = Float[Tensor, "run position token d_model"]


class LensReading:
    """At some positions: each example's `scores`, its own `total`, and the parts that are no cell.

    `ranks` are there where the scores are log-probabilities. The likeliest token has rank 1, and an
    answer has the rank of its least likely token.
    """

    @torch.no_grad()
    def __init__(self, study: Study, metric: LogitDiff, positions: Sequence[int]) -> None:
        self._study, self._metric, self._positions = study, metric, list(positions)
        self._head, self._alone = Unembedding(study.executor), isinstance(metric, LogProb)
        shape = [len(metric.rows), *study.map_shape]
        shape[3] = len(positions)
        room = partial(allocate, shape, torch.float32, study.runtime.memory_gb / 2)
        self.scores = room()
        self.ranks = room() if STREAM in study.sites and self._alone else None
        self.total, self._linear, self.embedding, self.bias = torch.zeros(4, shape[0], shape[3])
        self._means = study.model.unembedding()
        # Heads and neurons are checked against the output that they should add up to.
        self._sublayer = SITE_TABLE[study.sites[0]].part_of
        examples = range(len(study.task))
        each_run(
            study.executor, metric, examples, self._read, "Reading", study.located.first_tokens
        )
        if self.scores.isnan().all():
            raise MechprobeError(
                f"In {study.model.name}, the parts of {study.sites[0]} don't add up to "
                f"{self._sublayer}_out, as an edit or a norm comes between, so they have no direct "
                f"contribution. Use {self._sublayer}_out, or patch them."
            )
        if len(metric.rows) > len(examples):
            self._combine()
        if self._alone and self.ranks is None:
            self.total = self._linear
        elif any(len(each.answers + each.rivals) > 2 for each in metric.contrasts):
            # Weighing several aliases is not linear. What that adds belongs to no component.
            self.bias = self.bias + self.total - self._linear

    def _combine(self) -> None:
        """From runs to examples. A run's contributions count as far as it moves the total."""
        metric, runs = self._metric, torch.arange(len(self.total))
        with torch.inference_mode(False), torch.enable_grad():
            totals = self.total.clone().requires_grad_()
            (weights,) = torch.autograd.grad(metric.combine(totals, runs.clone()).sum(), totals)

        def summed(x: Tensor) -> Tensor:
            return x.new_zeros(len(metric.shared), *x.shape[1:]).index_add(0, metric.rows, x)

        by_cell = weights.view(len(runs), 1, -1, *[1] * (self.scores.ndim - 4))
        sites = zip(self._study.sites, self.scores.unbind(1), strict=True)
        self.scores = torch.stack(
            [
                metric.combine(x, runs) if site == STREAM else summed(x * by_cell)
                for site, x in sites
            ],
            1,
        )
        self.total = metric.combine(self.total, runs)
        self._linear, self.embedding, self.bias = (
            summed(x * weights) for x in (self._linear, self.embedding, self.bias)
        )
        if self.ranks is not None:
            counts = metric.rows.bincount().tolist()
            self.ranks = torch.stack([own.amin(0) for own in self.ranks.split(counts)])

    def _read(self, runs: Rows, batch: Batch, cache: Cache) -> None:
        study, width = self._study, self._metric.width
        more = torch.tensor([len(self._metric.appended[run]) for run in runs.tolist()])
        steps = (more[:, None] + torch.arange(1 - width, 1)).clamp(min=0)[:, None, :, None]
        columns = batch_columns(study.located, batch)[:, self._positions, None] + steps
        sites = [*study.sites, *([f"{self._sublayer}_out"] if self._sublayer else [])]
        points = {*itertools.product(sites, study.layers), ("resid_pre", 0)}
        read: dict[tuple[str, int], Read] = {}

        def at_columns(x: Activation) -> Read:
            return read_positions(x, columns.flatten(1, 2)).unflatten(1, (-1, width))

        def keep(point: tuple[str, int], x: Activation, hook: Any) -> None:
            read[point] = at_columns(x)

        watchers = [(hook_name(*point), partial(keep, point)) for point in points]
        final = at_columns(study.executor.run(batch, watchers, cache=cache))
        if len(broken := (~final.isfinite()).nonzero()):
            raise MechprobeError(
                f"{study.task.where(batch.examples[int(broken[0, 0])])}: the last layer's stream "
                "is not finite. Check the edits, or set a wider dtype."
            )
        self.total[runs] = self._metric(self._head, final, batch, runs)
        if self.ranks is not None:
            for n, layer in enumerate(study.layers):
                found = self._log_prob(read[STREAM, layer], batch, runs)
                self.scores[runs, 0, n], self.ranks[runs, 0, n] = found
        else:
            self._contribute(read, final, batch, runs)

    def _contribute(
        self, read: dict[tuple[str, int], Read], final: Read, batch: Batch, runs: Rows
    ) -> None:
        study, head, metric = self._study, self._head, self._metric
        rows, bias = study.model.unembedding(metric.targets(runs).clamp(min=0))
        weights = metric.weights(head, final, batch, runs).to(rows)
        direction = torch.einsum("rpta,rtad->rptd", weights, rows - self._means[0])
        vector, shift = head.linearised(final, direction)
        shift = shift + torch.einsum("rpta,rta->rpt", weights, bias - self._means[1])

        def direct(x: Read) -> Float[Tensor, "run position"]:
            return (x.to(vector) * vector).sum((-1, -2)).cpu()

        self.bias[runs], self.embedding[runs] = shift.sum(-1).cpu(), direct(read["resid_pre", 0])
        self._linear[runs] = direct(final) + self.bias[runs]
        for (s, site), (n, layer) in itertools.product(
            enumerate(study.sites), enumerate(study.layers)
        ):
            if site == STREAM:
                scores = metric(head, read[site, layer], batch, runs)
            elif self._sublayer:
                parts = by_cell(site, read[site, layer].flatten(1, 2))
                whole = read[f"{self._sublayer}_out", layer].flatten(1, 2)
                scores = self._parts(layer, parts, whole, vector.flatten(1, 2))
                scores = scores.unflatten(1, (-1, metric.width)).sum(2)
            else:
                scores = direct(read[site, layer])
            self.scores[runs, s, n] = scores

    def _parts(
        self,
        layer: int,
        z: Float[Tensor, "run token part feature"],
        whole: Float[Tensor, "run token d_model"],
        vector: Float[Tensor, "run token d_model"],
    ) -> Float[Tensor, "run token part"]:
        """NaN where the heads' or neurons' outputs are not what their layer adds to the stream."""
        if (projection := self._study.model.projection(self._sublayer, layer)) is None:
            return torch.full(z.shape[:3], torch.nan)
        tolerance = 1e-3 if z.dtype.itemsize > 2 else 0.05
        z, whole, matrix = z.float(), whole.float(), projection[0].reshape(*z.shape[2:], -1)
        summed = torch.einsum("bphe,hed->bpd", z, matrix) + projection[1]
        adds_up = (summed - whole).norm(dim=-1) <= tolerance * whole.norm(dim=-1)
        scores = (z * torch.einsum("bpd,hed->bphe", vector.to(z), matrix)).sum(-1)
        return scores.where(adds_up[..., None], torch.nan).cpu()

    def _log_prob(
        self, stream: Read, batch: Batch, runs: Rows
    ) -> Sequence[Float[Tensor, "run position"]]:
        """The metric and the answer's rank, from one pass over the vocabulary."""
        targets = self._metric.targets(runs)
        run, step = (targets >= 0).any(2).nonzero().T

        def reduce(logits: Logits, rows: Rows) -> Float[Tensor, "row 2"]:
            tokens = targets[run[rows], step[rows]].to(logits.device)
            own = logits.gather(1, tokens.clamp(min=0)).where(tokens >= 0, -torch.inf)
            rank = 1 + (logits > own.amax(1, keepdim=True)).sum(1)
            return torch.stack([own.logsumexp(1) - logits.logsumexp(1), rank], 1)

        found = torch.zeros(*targets.shape[:2], stream.shape[1], 2)
        vectors = stream[run, :, step]
        found[run, step] = self._head.over(vectors, batch.rows(run.tolist()), reduce).cpu()
        return found[..., 0].sum(1), found[..., 1].amax(1)
