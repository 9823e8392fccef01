"""Fitting LEACE erasers (Belrose et al. 2023) inside a model, each under those before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from fancy_einsum import einsum
from jaxtyping import Float
from torch import Tensor

from mechprobe.edits.leace_fit import fit_leace
from mechprobe.edits.selection import Selection, only_at
from mechprobe.engine.batches import Batch, make_batch
from mechprobe.engine.executor import Binding, Executor, Stream
from mechprobe.errors import within_memory
from mechprobe.locations.positions import Positions
from mechprobe.locations.sites import hook_name
from mechprobe.models.backend import Hooks
from mechprobe.models.cache import Cache
from mechprobe.progress import progress_bar
from mechprobe.stats.groups import encode
from mechprobe.stats.seeds import generator

# Its multiples spread evenly between 0 and 1, which gives each token of a prompt another draw.
_GOLDEN = (5**0.5 - 1) / 2

Amounts = Float[Tensor, "batch token rank"]


@dataclass(frozen=True)
class Eraser:
    """One layer's erasers: one for each slot of `selection`, and a last one for all other tokens.

    A token loses `readers @ (x - centres)` along the orthonormal `directions`.
    """

    selection: Selection
    centres: Float[Tensor, "slot d_model"]
    readers: Float[Tensor, "slot rank d_model"]
    directions: Float[Tensor, "slot rank d_model"]

    def amounts(self, x: Stream, batch: Batch) -> Amounts:
        """How far each token has to move along each direction."""
        centres, readers = (self._per_token(t, batch, x) for t in (self.centres, self.readers))
        return einsum("batch token d, batch token rank d -> batch token rank", x - centres, readers)

    def move(self, x: Stream, batch: Batch, amounts: Amounts, layer: int) -> Stream:
        """Take these amounts away from the chosen tokens."""
        directions = self._per_token(self.directions, batch, x)
        change = einsum(
            "batch token rank, batch token rank d -> batch token d", amounts, directions
        )
        moved = x - change
        if moved.dtype != x.dtype:
            moved = _round_at_random(moved, x.dtype, batch, layer)
        return only_at(self.selection.touched(batch), moved, x)

    def _per_token(
        self, slots: Float[Tensor, "slot *rest"], batch: Batch, x: Stream
    ) -> Float[Tensor, "batch token *rest"]:
        return slots.to(x.device)[self.selection.slot(batch).to(x.device)]


def _round_at_random(x: Stream, dtype: torch.dtype, batch: Batch, layer: int) -> Stream:
    """Round up or down so that the mean is exact, by draws that don't depend on the batching.

    An erasure moves most features by less than a step of half precision. Rounding to the nearest
    step would take them back to where they were, label and all.
    """
    rows = [generator(n, f"rounding {layer}").random((1, x.shape[-1])) for n in batch.examples]
    offsets = torch.from_numpy(np.stack(rows)).float().to(x.device)
    draws = (offsets + (_GOLDEN * batch.index.double() % 1).to(offsets)[..., None]) % 1
    near = x.to(dtype)
    far = near.nextafter(torch.full_like(near, torch.inf).copysign(x - near).to(dtype))
    return far.where(draws * (far.float() - near).abs() < (x - near).abs(), near)


def erasing(
    site: str,
    erasers: dict[int, Eraser],
    measure: Callable[[Eraser, Stream, Batch], Amounts] = Eraser.amounts,
) -> Binding:
    """Hooks that move each layer's activations by the amounts that `measure` gives."""

    def erase(layer: int, batch: Batch, x: Stream, hook: Any) -> Stream:
        return erasers[layer].move(x, batch, measure(erasers[layer], x, batch), layer)

    def hooks(batch: Batch) -> Hooks:
        return [(hook_name(site, layer), partial(erase, layer, batch)) for layer in erasers]

    return hooks


def split_point(executor: Executor, selection: Selection, batch: Batch) -> int:
    """How many columns of a left-padded batch erasure can't reach, so that runs can share them."""
    if selection.everywhere or not executor.batching.pad:
        return 0
    return int(selection.touched(batch).any(0).byte().argmax())


# All the training examples are held at once, so a smaller batch might not be enough.
@within_memory(
    "fit the erasers", "Lower batch_size, erase at fewer layers or positions, or use more gpus"
)
def fit_erasers(
    executor: Executor,
    site: str,
    chains: Sequence[Sequence[int]],
    positions: Positions,
    train: Sequence[int],
) -> list[dict[int, Eraser]]:
    """For each chain of layers, erasers that are each fitted with the chain's earlier ones on.

    The training examples pass through the model together, a layer at a time. The chains share the
    evidence where they don't touch it, and everything before their first layer.
    """
    last, selection = max(map(max, chains)), Selection.of(executor.prompts, positions)
    prefixes: list[Batch] = []
    tails: list[Batch] = []
    prefix_streams: list[Stream] = []
    intact: list[Stream] = []

    def embed(examples: list[int]) -> None:
        batch = make_batch(executor.prompts, examples, left=True)
        stream = executor.run(batch, stop=0, cache=Cache.empty(len(examples)))
        cut = split_point(executor, selection, batch)
        prefixes.append(batch.columns(slice(cut)))
        tails.append(batch.columns(slice(cut, None)))
        prefix_streams.append(stream[:, :cut])
        intact.append(stream[:, cut:])

    def step(
        under: Executor, layer: int, streams: list[Stream], caches: list[Cache]
    ) -> list[Stream]:
        return [
            under.run(tail, entering=(layer, stream), stop=layer + 1, cache=cache.fork())
            for tail, stream, cache in zip(tails, streams, caches, strict=True)
        ]

    executor.each_batch("Embedding", embed, train)
    fitted: list[dict[int, Eraser]] = [{} for _ in chains]
    streams: dict[int, list[Stream]] = {}
    with progress_bar("Fitting erasers", last + 1, executor.batching.progress) as advance:
        for layer in range(last + 1):
            caches = [Cache.empty(len(prefix.examples)) for prefix in prefixes]
            for i, (prefix, cache) in enumerate(zip(prefixes, caches, strict=True)):
                if prefix.tokens.shape[1]:
                    entering = (layer, prefix_streams[i])
                    prefix_streams[i] = executor.run(
                        prefix, entering=entering, stop=layer + 1, cache=cache
                    )
            for c, chain in enumerate(chains):
                under, before = executor, streams.pop(c, intact)
                if layer in chain:
                    seen: list[Stream] = []
                    step(executor.under(_recording(site, layer, seen)), layer, before, caches)
                    fitted[c][layer] = _fit(executor, selection, tails, seen)
                    under = executor.under(erasing(site, {layer: fitted[c][layer]}))
                if min(chain) <= layer < max(chain):
                    streams[c] = step(under, layer, before, caches)
            if layer < max(map(min, chains)):
                intact = step(executor, layer, intact, caches)
            advance(1)
    return fitted


def _recording(site: str, layer: int, seen: list[Stream]) -> Binding:
    return lambda batch: [(hook_name(site, layer), lambda x, hook: seen.append(x.clone()))]


def _fit(
    executor: Executor, selection: Selection, batches: list[Batch], seen: list[Stream]
) -> Eraser:
    slots, d_model = selection.slots, seen[0].shape[-1]
    # Of the other devices, Apple's has no float64.
    device = seen[0].device if seen[0].is_cuda else torch.device("cpu")
    codes, names = encode("labels", executor.prompts.task.labels)
    # The last label's column follows from the others.
    one_hot = torch.eye(len(names), dtype=torch.float64)[torch.from_numpy(codes), :-1]
    rank, dtype = min(len(names) - 1, d_model), torch.promote_types(seen[0].dtype, torch.float32)
    centres = torch.zeros(slots + 1, d_model, dtype=dtype, device=device)
    readers, directions = centres.new_zeros(2, slots + 1, rank, d_model)
    for slot in range(slots + selection.everywhere):
        chosen = [batch.mask & (selection.slot(batch) == slot) for batch in batches]
        examples = [
            b.examples[row]
            for b, c in zip(batches, chosen, strict=True)
            for row in c.nonzero()[:, 0].tolist()
        ]
        x = torch.cat([x[c].to(device) for x, c in zip(seen, chosen, strict=True)]).double()
        mean = x.mean(0)
        x -= mean
        rounding = (8 * torch.finfo(dtype).eps) ** 2 * mean.square().sum() * len(x)
        if x.norm() ** 2 > rounding:  # A constant holds nothing to erase.
            left, right = fit_leace(x, one_hot[examples].to(device))
            basis, mixing = torch.linalg.qr(left)
            centres[slot], directions[slot], readers[slot] = mean, basis.T, mixing @ right
    return Eraser(selection, *(part.to(seen[0].device) for part in (centres, readers, directions)))
