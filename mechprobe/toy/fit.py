"""Full-batch Adam on a stack of toys."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from mechprobe.toy.recipe import Recipe, Weights
from mechprobe.toy.stacked import stacked_logits

# Vector and scalar instructions round differently. With whole vectors for every seed, the place
# of a seed in the stack doesn't decide which of them updates it.
_VECTOR = 64


def fit_stack(
    recipe: Recipe,
    starts: Sequence[Weights],
    facts: Int[Tensor, "seed i j"],
    advance: Callable[[float], None],
) -> list[Weights]:
    """Train each of `starts` on its own facts. Only the answer is scored."""
    shapes = recipe.shapes()
    flat = torch.stack([torch.cat([start[name].flatten() for name in shapes]) for start in starts])
    flat = pad(flat, (0, -flat.shape[1] % _VECTOR)).requires_grad_()
    optimizer = torch.optim.Adam([flat], fused=True)
    answers = facts.flatten(1)
    with _one_thread():
        for step in range(recipe.steps):
            logits = stacked_logits(recipe, _unpack(flat, shapes))
            loss = cross_entropy(logits, answers, reduction="sum") / answers.shape[1]
            (flat.grad,) = torch.autograd.grad(loss, flat)
            optimizer.param_groups[0]["lr"] = recipe.rate_at(step)
            optimizer.step()
            advance(len(starts))
    trained = _unpack(flat.detach(), shapes)
    return [{name: trained[name][i].clone() for name in shapes} for i in range(len(starts))]


def _unpack(flat: Float[Tensor, "seed parameter"], shapes: dict[str, tuple[int, ...]]) -> Weights:
    sizes = [math.prod(shape) for shape in shapes.values()]
    *parts, _ = flat.split([*sizes, flat.shape[1] - sum(sizes)], dim=1)
    return {
        name: part.view(-1, *shape) if shape[1:] else part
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
