"""`train_toy`: full-batch Adam on a stack of small models, each as if it were alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from mechprobe.errors import MechprobeError
from mechprobe.progress import progress_bar
from mechprobe.toy.recipe import Recipe, Schedule, Weights, whole_number
from mechprobe.toy.stacked import stacked_logits
from mechprobe.toy.trained import Toy, build_toy

# A stack holds about this many activations in each pass. Larger ones are no faster.
_ACTIVATIONS_PER_STACK = 2_000_000
# One seed with more than this would need many gigabytes.
_MOST_ACTIVATIONS = 500_000_000
# Torch's generator ignores a seed's higher bits.
_LAST_SEED = 2**32 - 1
UNSCORED = -1

# SIMD and scalar instructions round differently. Padding each model's parameters to whole SIMD
# vectors makes its updates independent of its place in the stack.
_ADAM_VECTOR = 64


def train_toy(
    n: int = 15,
    *,
    heads: int = 4,
    d_mlp: int = 32,
    seeds: Iterable[int] = (0,),
    steps: int = 1000,
    layers: int = 1,
    d_model: int = 8,
    d_head: int | None = None,
    learning_rate: float = 1e-3,
    schedule: Schedule = "constant",
    progress: bool = False,
) -> list[Toy]:
    """Train one small transformer per seed to recall a random matrix: `[n + 1, i, j, M[i, j]]`.

    A seed gives the same toy whichever seeds are trained with it, and the same matrix at every
    size of model. Training runs on one CPU thread and leaves the global generator alone.

    Args:
        n: The matrix has `n * n` facts, and each has one of `n` answers.
        heads: Attention heads per layer.
        d_mlp: Hidden units of the feed-forward layer. With 0 there is none.
        seeds: Each draws a matrix and the initial weights.
        steps: Full-batch Adam steps. The default stops before convergence.
        layers: How many transformer blocks.
        d_model: The width of the residual stream.
        d_head: The width of a head. The default is `d_model / heads`.
        learning_rate: Adam's, or with the cosine schedule its first value.
        schedule: `constant`, or `cosine` to decay to 0.
        progress: Show progress on standard error.

    Returns:
        A toy for each seed.

    Raises:
        MechprobeError: A size or another option is out of range.

    Example:
        (toy,) = mp.train_toy(n=8, steps=50)
    """
    d_head = _head_width(d_model, heads) if d_head is None else d_head
    recipe = Recipe(n, heads, d_mlp, layers, d_model, d_head, steps, learning_rate, schedule)
    chosen, size = _check_seeds(seeds), _stack_size(recipe)
    forward, toys = partial(stacked_logits, recipe), []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        progress_bar("Training toys", len(chosen) * recipe.steps, progress) as advance,
    ):
        for first in range(0, len(chosen), size):
            stack = chosen[first : first + size]
            generators = [torch.Generator().manual_seed(seed) for seed in stack]
            facts = [recipe.draw_facts(generator) for generator in generators]
            starts = [recipe.draw_weights(generator) for generator in generators]
            answers = torch.stack(facts).flatten(1)
            trained = fit_stack(forward, starts, answers, recipe.rates(), advance)
            for seed, matrix, weights in zip(stack, facts, trained, strict=True):
                if not all(weight.isfinite().all() for weight in weights.values()):
                    raise MechprobeError(
                        f"Training diverged at seed {seed}. Lower learning_rate from "
                        f"{learning_rate}."
                    )
                toys.append(build_toy(recipe, seed, matrix, weights))
    return toys


def _head_width(d_model: int, heads: int) -> int:
    d_head, left = divmod(whole_number("d_model", d_model, 2), whole_number("heads", heads, 1))
    if left:
        raise MechprobeError(
            f"{heads} heads can't share d_model {d_model} evenly. "
            "Choose heads that divide it, or set d_head."
        )
    return d_head


def _check_seeds(seeds: Iterable[int]) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        raise MechprobeError(f"seeds can't be {seeds!r}. Give a list, such as [0] or range(8).")
    chosen = [whole_number("A seed", seed, 0) for seed in seeds]
    if not chosen or len(set(chosen)) < len(chosen) or max(chosen) > _LAST_SEED:
        raise MechprobeError(
            f"seeds must hold one or more different numbers from 0 to {_LAST_SEED}. "
            "Give a list, such as [0] or range(8)."
        )
    return chosen


def _stack_size(recipe: Recipe) -> int:
    block = 4 * recipe.d_model + 4 * recipe.heads * recipe.d_head + recipe.d_mlp
    activations = recipe.n**2 * (recipe.layers * block + recipe.d_vocab)
    if activations > _MOST_ACTIVATIONS:
        raise MechprobeError(
            f"n = {recipe.n} gives {recipe.n**2:,} facts, too many for one batch of a model of "
            "this size. Lower n, or the model's widths."
        )
    return max(1, _ACTIVATIONS_PER_STACK // activations)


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
    spare = flat.new_zeros(len(flat), -flat.shape[1] % _ADAM_VECTOR)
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
