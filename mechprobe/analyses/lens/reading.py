"""The lens's pass: each activation is turned into its score as soon as its batch has run."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.analyses.patching.recording import STREAM, Activation
from mechprobe.analyses.study import Study
from mechprobe.engine.batches import Batch
from mechprobe.engine.memory import allocate
from mechprobe.engine.prefix_cache import Pass, run_with_prefix_cache
from mechprobe.engine.reading import batch_columns, read_positions
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.locations.sites import hook_name
from mechprobe.models.cache import Cache

Read = Float[Tensor, "batch position d_model"]


class Wanted(NamedTuple):
    """Per example: the tokens to append, and then the answer's token, with its rival's if any."""

    shared: list[tuple[int, ...]]
    tokens: Int[Tensor, "example token"]

    @property
    def has_rivals(self) -> bool:
        return self.tokens.shape[1] == 2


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
        self.ranks = room() if STREAM in study.sites and not wanted.has_rivals else None
        self.total, self.embedding = torch.zeros(2, count, shape[3])
        self.bias = torch.zeros(count)
        if not wanted.has_rivals:
            self._means = study.model.unembedding()
        self._lengths = torch.tensor(study.prompts.lengths)
        more = list(map(len, wanted.shared))
        passes = [  # One for each length of what is appended, since some edits never see padding.
            Pass(
                study.executor,
                [example for example in range(count) if more[example] == length],
                self._read,
                first_read=study.located.first_tokens,
                replies=wanted.shared,
            )
            for length in sorted(set(more))
        ]
        run_with_prefix_cache(passes, "Reading")
        if self.scores.isnan().all():
            raise MechprobeError(
                f"The heads of {study.model.name} don't add up to attn_out, as an edit or a norm "
                "comes between, so they have no direct contribution. Use attn_out, or patch them."
            )

    def _read(self, batch: Batch, cache: Cache) -> None:
        study, examples = self._study, batch.examples
        columns = batch_columns(study.located, batch)
        is_last = study.located.ranges[examples, :, 0] == self._lengths[examples, None] - 1
        columns = columns + is_last[..., None] * len(self._wanted.shared[examples[0]])
        sites = [*study.sites, *(["attn_out"] if study.heads else [])]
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
        others = (weight[:, 1], bias[:, 1]) if self._wanted.has_rivals else self._means
        vector, shift = head.linearised(final, weight[:, 0] - others[0])
        self.bias[examples] = (shift + bias[:, 0] - others[1]).cpu()

        def direct(x: Read) -> Float[Tensor, "batch position"]:
            return (x.to(vector) * vector).sum(-1).cpu()

        self.embedding[examples] = direct(read["resid_pre", 0])
        if self._wanted.has_rivals:
            self.total[examples] = head.difference(final, batch, tokens)
        else:
            self.total[examples] = direct(final) + self.bias[examples, None]
        for (s, site), (n, layer) in itertools.product(
            enumerate(study.sites), enumerate(study.layers)
        ):
            if site == STREAM:
                scores = head.difference(read[site, layer], batch, tokens)
            elif study.heads:
                scores = self._heads(layer, read[site, layer], read["attn_out", layer], vector)
            else:
                scores = direct(read[site, layer])
            self.scores[examples, s, n] = scores

    def _heads(
        self, layer: int, z: Activation, attn_out: Read, vector: Read
    ) -> Float[Tensor, "batch position head"]:
        """NaN where the heads' outputs are not what the layer adds to the stream."""
        if (projection := self._study.model.projection("attn", layer)) is None:
            return torch.full(z.shape[:3], torch.nan)
        tolerance = 1e-3 if z.dtype.itemsize > 2 else 0.05
        z, (matrix, bias), attn_out = z.float(), projection, attn_out.float()
        summed = torch.einsum("bphe,hed->bpd", z, matrix)
        summed = summed + bias
        adds_up = (summed - attn_out).norm(dim=-1) <= tolerance * attn_out.norm(dim=-1)
        scores = (z * torch.einsum("bpd,hed->bphe", vector.to(z), matrix)).sum(-1)
        return scores.where(adds_up[..., None], torch.nan).cpu()

    def _log_prob(self, stream: Read, batch: Batch) -> Float[Tensor, "2 batch position"]:
        """The answer's log-probability, and its rank."""
        found = []
        for logits, answer in self._head.logits(stream, batch, self._wanted.tokens[batch.examples]):
            own = logits.gather(1, answer)
            found.append(torch.stack([own[:, 0] - logits.logsumexp(1), 1 + (logits > own).sum(1)]))
        return torch.cat(found, 1).unflatten(1, stream.shape[:2]).cpu()
