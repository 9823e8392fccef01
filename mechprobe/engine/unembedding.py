"""The model's head under edits, applied to any vectors of the residual stream."""

from collections.abc import Callable
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor

_LOGITS_AT_ONCE = 2**23

Vectors = Float[Tensor, "row *cell d_model"]
# From some vectors' logits, and the row that each is of, to what is kept of them.
Reduce = Callable[[Float[Tensor, "vector d_vocab"], Int[Tensor, " vector"]], Tensor]


class Unembedding:
    """The final norm and the unembedding of a model under edits."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._model = executor, executor.model

    def over(self, stream: Vectors, batch: Batch, reduce: Reduce) -> Float[Tensor, "row *kept"]:
        """Reduce the whole vocabulary's logits, for some of the vectors at a time.

        Edits treat each vector as its row's last token.
        """
        flat = stream.flatten(0, -2)
        owners = torch.arange(len(stream)).repeat_interleave(len(flat) // len(stream))
        last = batch.singly(batch.last)
        at_once, kept = max(1, _LOGITS_AT_ONCE // self._model.cfg.d_vocab_out), []
        for rows, some in zip(owners.split(at_once), flat.split(at_once), strict=True):
            part = last.rows(rows.tolist())
            kept.append(reduce(self._executor.logits(some[:, None], part, part.mask), rows))
        return torch.cat(kept).unflatten(0, stream.shape[:-1])

    def at(
        self, stream: Vectors, batch: Batch, tokens: Int[Tensor, "row token"]
    ) -> Float[Tensor, "row *cell token"]:
        """The logits of a few tokens for each row, were this the last layer's stream."""
        if self._executor.batching.pad:
            return self._model.logits_at(stream, tokens)
        # The user's hooks may act on the head, so all of it must run.
        return self.over(stream, batch, lambda x, rows: x.gather(1, tokens[rows].to(x.device)))

    def log_probabilities(
        self, stream: Vectors, batch: Batch, tokens: Int[Tensor, "row token"]
    ) -> Float[Tensor, "row *cell token"]:
        """As `at`, among the whole vocabulary."""

        def reduce(x: Float[Tensor, "vector d_vocab"], rows: Int[Tensor, " vector"]) -> Tensor:
            return x.gather(1, tokens[rows].to(x.device)) - x.logsumexp(1, keepdim=True)

        return self.over(stream, batch, reduce)

    def linearised(
        self, final: Vectors, direction: Vectors
    ) -> tuple[Vectors, Float[Tensor, "row *cell"]]:
        """Write `direction` · norm(x) as vector · x + constant, with the scale fixed by `final`."""
        gain, shift, centres = self._affine
        final, direction = final.to(gain), direction.to(gain)
        centred = final - centres * final.mean(-1, keepdim=True)
        normed = self._model.final_norm(final) - shift
        inverse = normed.norm(dim=-1) / (gain * centred).norm(dim=-1)
        vector = direction * gain
        vector = vector - centres * vector.mean(-1, keepdim=True)
        return inverse.nan_to_num(0)[..., None] * vector, direction @ shift

    @cached_property
    def _affine(self) -> tuple[Float[Tensor, " d_model"], Float[Tensor, " d_model"], bool]:
        """The norm's gain (up to a factor), its shift, and whether it takes the mean off.

        They are read from its outputs, since designs store them differently: Gemma's gain is 1 + w.
        """
        row, _ = self._model.unembedding(torch.tensor(0))
        signs = 1.0 - torch.arange(len(row), device=row.device) % 2 * 2
        inputs = torch.stack([0 * signs, signs.abs(), signs])
        shift, of_ones, of_signs = self._model.final_norm(inputs).float()
        centres = bool((of_ones - shift).norm() < 0.1 * (of_signs - shift).norm())
        return (of_signs - shift) / (signs - centres * signs.mean()), shift, centres
