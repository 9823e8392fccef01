"""The model's head under edits, applied to any vectors of the residual stream."""

from collections.abc import Iterator
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor

_LOGITS_AT_ONCE = 2**23

Vectors = Float[Tensor, "row *cell d_model"]
# Per row, two tokens: the first's logit less the second's is the logit difference.
Rivals = Int[Tensor, "row 2"]


class Unembedding:
    """The final norm and the unembedding of a model under edits."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._model = executor, executor.model

    def logits(
        self, stream: Vectors, batch: Batch, tokens: Int[Tensor, "row token"]
    ) -> Iterator[tuple[Float[Tensor, "vector d_vocab"], Int[Tensor, "vector token"]]]:
        """The whole vocabulary for some of the vectors at a time, with their rows' `tokens`.

        Edits treat each vector as its row's last token.
        """
        flat = stream.flatten(0, -2)
        owners = torch.arange(len(stream)).repeat_interleave(len(flat) // len(stream))
        tensors = (batch.tokens, batch.mask, batch.index, batch.position)
        last = Batch(batch.examples, *(tensor[batch.last][:, None] for tensor in tensors))
        at_once = max(1, _LOGITS_AT_ONCE // self._model.cfg.d_vocab_out)
        for rows, some in zip(owners.split(at_once), flat.split(at_once), strict=True):
            part = last.rows(rows.tolist())
            logits = self._executor.logits(some[:, None], part, part.mask)
            yield logits, tokens[rows].to(logits.device)

    def difference(
        self, stream: Vectors, batch: Batch, rivals: Rivals
    ) -> Float[Tensor, "row *cell"]:
        """The logit difference that the model would give, were this its last layer's stream."""
        if self._executor.batching.pad:
            both = self._model.logits_at(stream, rivals)
        else:  # The user's hooks may act on the head.
            parts = [every.gather(1, two) for every, two in self.logits(stream, batch, rivals)]
            both = torch.cat(parts).unflatten(0, stream.shape[:-1])
        return (both[..., 0] - both[..., 1]).cpu()

    def linearised(
        self,
        final: Float[Tensor, "row position d_model"],
        direction: Float[Tensor, "row d_model"],
    ) -> tuple[Float[Tensor, "row position d_model"], Float[Tensor, " row"]]:
        """Write `direction` · norm(x) as vector · x + constant, with the scale fixed by `final`."""
        gain, shift, centres = self._affine
        final, direction = final.to(gain), direction.to(gain)
        centred = final - centres * final.mean(-1, keepdim=True)
        normed = self._model.final_norm(final) - shift
        inverse = normed.norm(dim=-1) / (gain * centred).norm(dim=-1)
        vector = direction * gain
        vector = vector - centres * vector.mean(-1, keepdim=True)
        return inverse.nan_to_num(0)[..., None] * vector[:, None], direction @ shift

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
