"""The lens's pass: each activation is turned into its score as soon as its batch has run."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.analyses.patching.recording import Activation
from mechprobe.analyses.study import Study
from mechprobe.engine.batches import Batch
from mechprobe.engine.memory import allocate
from mechprobe.engine.metrics import Metric, Rows
from mechprobe.engine.prefix_cache import Pass, run_with_prefix_cache
from mechprobe.engine.reading import batch_columns, read_positions
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.locations.sites import SITE_TABLE, STREAM, by_cell, hook_name
from mechprobe.models.cache import Cache

Read = Float[Tensor, "batch position d_model"]


class Wanted(NamedTuple):
    """Per example: the tokens to append, and then the answer's token, with its rival's if any."""

    shared: Sequence[tuple[int, ...]]
    tokens: Int[Tensor, "example token"]
    metric: Metric | None = None


class LensReading:
    """Every example's `scores`, with the model's own `total` and the parts that are no cell.

    `ranks` are there where the scores are log-probabilities. The likeliest token has rank 1.
    """

    @torch.no_grad()
    def __init__(self, study: Study, wanted: Wanted) -> None:
        self._study, self._wanted = study, wanted
        self._head = Unembedding(study.executor)
        count, shape = len(study.task), (len(study.task), *study.map_shape)
        room = partial(allocate, shape, torch.float32, study.runtime.memory_gb / 2)
        self.scores = room()
        self.ranks = room() if STREAM in study.sites and not wanted.metric else None
        self.total, self.embedding = torch.zeros(2, count, shape[3])
        self.bias = torch.zeros(count)
        if not wanted.metric:
            self._means = study.model.unembedding()
        self._lengths = torch.tensor(study.prompts.lengths)
        # Heads and neurons are checked against the output that they should add up to.
        self._sublayer = SITE_TABLE[study.sites[0]].part_of
        first, appended = study.located.first_tokens, dict(enumerate(wanted.shared))
        every = Pass(study.executor, range(count), self._read, first_read=first, appended=appended)
        run_with_prefix_cache([every], "Reading")
        if self.scores.isnan().all():
            raise MechprobeError(
                f"In {study.model.name}, the parts of {study.sites[0]} don't add up to "
                f"{self._sublayer}_out, as an edit or a norm comes between, so they have no direct "
                f"contribution. Use {self._sublayer}_out, or patch them."
            )

    def _read(self, batch: Batch, cache: Cache) -> None:
        study, examples = self._study, batch.examples
        columns = batch_columns(study.located, batch)
        is_last = study.located.ranges[examples, :, 0] == self._lengths[examples, None] - 1
        more = torch.tensor([len(self._wanted.shared[example]) for example in examples])
        columns = columns + (is_last * more[:, None])[..., None]
        sites = [*study.sites, *([f"{self._sublayer}_out"] if self._sublayer else [])]
        points = {*itertools.product(sites, study.layers), ("resid_pre", 0)}
        read: dict[tuple[str, int], Activation] = {}

        def keep(point: tuple[str, int], x: Activation, hook: Any) -> None:
            read[point] = read_positions(x, columns)

        watchers = [(hook_name(*point), partial(keep, point)) for point in points]
        final = read_positions(study.executor.run(batch, watchers, cache=cache), columns)
        if len(broken := (~final.isfinite()).nonzero()):
            raise MechprobeError(
                f"{study.task.where(examples[int(broken[0, 0])])}: the last layer's stream is not "
                "finite. Check the edits, or set a wider dtype."
            )
        if self.ranks is not None:
            self.total[examples] = self._log_prob(final, batch)[0]
            for n, layer in enumerate(study.layers):
                found = self._log_prob(read[STREAM, layer], batch)
                self.scores[examples, 0, n], self.ranks[examples, 0, n] = found
        else:
            self._contribute(read, final, batch)

    def _contribute(self, read: dict[tuple[str, int], Read], final: Read, batch: Batch) -> None:
        study, head, examples = self._study, self._head, batch.examples
        tokens = self._wanted.tokens[examples]
        weight, bias = study.model.unembedding(tokens)
        others = (weight[:, 1], bias[:, 1]) if self._wanted.metric else self._means
        vector, shift = head.linearised(final, weight[:, 0] - others[0])
        self.bias[examples] = (shift + bias[:, 0] - others[1]).cpu()

        def direct(x: Read) -> Float[Tensor, "batch position"]:
            return (x.to(vector) * vector).sum(-1).cpu()

        def said(x: Read) -> Float[Tensor, "batch position"]:
            if (metric := self._wanted.metric) is None:
                return direct(x) + self.bias[examples, None]
            return metric(head, x[:, :, None], batch, torch.tensor(examples))

        self.embedding[examples], self.total[examples] = direct(read["resid_pre", 0]), said(final)
        for (s, site), (n, layer) in itertools.product(
            enumerate(study.sites), enumerate(study.layers)
        ):
            if site == STREAM:
                scores = said(read[site, layer])
            elif self._sublayer:
                whole = read[f"{self._sublayer}_out", layer]
                scores = self._parts(layer, by_cell(site, read[site, layer]), whole, vector)
            else:
                scores = direct(read[site, layer])
            self.scores[examples, s, n] = scores

    def _parts(
        self, layer: int, z: Float[Tensor, "batch position part feature"], whole: Read, vector: Read
    ) -> Float[Tensor, "batch position part"]:
        """NaN where the heads' or neurons' outputs are not what their layer adds to the stream."""
        if (projection := self._study.model.projection(self._sublayer, layer)) is None:
            return torch.full(z.shape[:3], torch.nan)
        tolerance = 1e-3 if z.dtype.itemsize > 2 else 0.05
        z, whole, matrix = z.float(), whole.float(), projection[0].reshape(*z.shape[2:], -1)
        summed = torch.einsum("bphe,hed->bpd", z, matrix) + projection[1]
        adds_up = (summed - whole).norm(dim=-1) <= tolerance * whole.norm(dim=-1)
        scores = (z * torch.einsum("bpd,hed->bphe", vector.to(z), matrix)).sum(-1)
        return scores.where(adds_up[..., None], torch.nan).cpu()

    def _log_prob(self, stream: Read, batch: Batch) -> Float[Tensor, "2 batch position"]:
        """The answer's log-probability, and its rank."""
        answers = self._wanted.tokens[batch.examples]

        def reduce(logits: Float[Tensor, "vector d_vocab"], rows: Rows) -> Tensor:
            own = logits.gather(1, answers[rows].to(logits.device))
            return torch.stack([own[:, 0] - logits.logsumexp(1), 1 + (logits > own).sum(1)], 1)

        return self._head.over(stream, batch, reduce).movedim(-1, 0).cpu()
