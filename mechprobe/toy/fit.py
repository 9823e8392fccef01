"""Full-batch Adam on a stack of small models, each as if it were alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from mechprobe.toy.recipe import Weights

UNSCORED = -1

# Vector and scalar instructions round differently. With whole vectors for every model, its place
# in the stack doesn't decide which of them updates it.
_VECTOR = 64


def fit_stack(
    forward: Callable[[Weights], Float[Tensor, "seed d_vocab token"]],
    starts: Sequence[Weights],
    answers: Int[Tensor, "seed fact"],
    rates: Iterable[float],
    advance: Callable[[float], None] = lambda done: None,
) -> list[Weights]:
    """Take a step per learning rate, on each model's mean loss over the answers it is scored on."""
    shapes = {name: weight.shape for name, weight in starts[0].items()}
    flat = torch.stack([torch.cat([start[name].flatten() for name in shapes]) for start in starts])
    spare = flat.new_zeros(len(flat), -flat.shape[1] % _VECTOR)
    flat = torch.cat([flat, spare], dim=1)
    # The weights are views, so Adam has one tensor to update.
    weights = {name: view.requires_grad_() for name, view in _views(flat, shapes).items()}
    optimizer = torch.optim.Adam([flat], fused=True)
    counts = (answers != UNSCORED).sum(1, keepdim=True)
    with _one_thread():
        for rate in rates:
            logits = forward(weights)
            padded = pad(answers, (0, logits.shape[2] - answers.shape[1]), value=UNSCORED)
            loss = cross_entropy(logits, padded, ignore_index=UNSCORED, reduction="sum")
            gradients = torch.autograd.grad(loss, list(weights.values()))
            flat.grad = torch.cat([*(part.flatten(1) for part in gradients), spare], 1) / counts
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            advance(len(starts))
    trained = _views(flat, shapes)
    return [{name: trained[name][i].clone() for name in shapes} for i in range(len(starts))]


def _views(flat: Float[Tensor, "seed parameter"], shapes: dict[str, torch.Size]) -> Weights:
    sizes = [math.prod(shape) for shape in shapes.values()]
    parts = flat[:, : sum(sizes)].split(sizes, dim=1)
    return {
        name: part.unflatten(1, shape).detach()
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


@contextmanager
def _one_thread() -> Iterator[None]:
    """Threads would split sums by the size of the stack, and training magnifies the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
