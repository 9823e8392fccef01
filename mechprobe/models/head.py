"""The unembedding in float32. In half precision, GPT-2's logits would move in steps of 0.5."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.models.backend import Logits

Normed = Float[Tensor, "*batch d_model"]
Matrix = Float[Tensor, "d_model d_vocab"]

_WEIGHTS_AT_ONCE = 2**23


def unembed_in_float32(
    head: Any, normed: Normed, matrix: Matrix, bias: Float[Tensor, " d_vocab"] | None
) -> Logits:
    """Stands in for a `head` whose weights are in half precision, with its hook points."""
    logits = _Product.apply(head.hook_in(normed).float(), matrix)
    return head.hook_out(logits if bias is None else logits + bias)


class _Product(torch.autograd.Function):
    """It converts a slice of the matrix at a time. Autograd itself would keep them all."""

    @staticmethod
    def forward(ctx: Any, normed: Normed, matrix: Matrix) -> Logits:
        ctx.matrix = matrix
        logits = normed.new_empty(*normed.shape[:-1], matrix.shape[1])
        for tokens in _slices(matrix):
            logits[..., tokens] = normed @ matrix[:, tokens].float()
        return logits

    @staticmethod
    def backward(ctx: Any, *gradients: Logits) -> tuple[Any, None]:
        (gradient,), matrix = gradients, ctx.matrix
        return sum(gradient[..., t] @ matrix[:, t].float().T for t in _slices(matrix)), None


def _slices(matrix: Matrix) -> list[slice]:
    step = max(1, _WEIGHTS_AT_ONCE // matrix.shape[0])
    return [slice(start, start + step) for start in range(0, matrix.shape[1], step)]
