"""`Skip`: remove attention, some of its heads, or the feed-forward layer."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.arguments import as_indices, check_range, choose, format_indices
from mechprobe.edits.edit import PositionalEdit, layers_text
from mechprobe.edits.selection import Selection, edit_positions, only_at, positions_text
from mechprobe.engine.batches import Batch, make_batch
from mechprobe.engine.executor import Binding, Executor
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, PositionsLike
from mechprobe.locations.sites import check_site, hook_name
from mechprobe.models.backend import Hooks
from mechprobe.prompts.encode import Prompts

Output = Float[Tensor, "batch token *feature"]


@dataclass(frozen=True, init=False)
class Skip(PositionalEdit):
    """Remove what a component adds to the residual stream.

    Args:
        site: `mlp_out` or `attn_out`.
        layers: A number, several, or text such as `"10-14"`. The default is every layer.
        heads: Remove only these attention heads.
        positions: Spans, `"last"`, `"question"`, or tokens' numbers. The default is every token.
        replace: Put in `zero`, or the `mean` at that position over the whole task.

    Raises:
        MechprobeError: An option is wrong. When it is used: the model lacks a layer or a head.

    Example:
        mp.capture(model, task, edits=[mp.Skip("mlp_out", layers="10-14")])
    """

    site: str
    layers: tuple[int, ...] | None
    heads: tuple[int, ...] | None
    positions: Positions
    replace: str

    def __init__(
        self,
        site: str,
        layers: int | str | Iterable[int] | None = None,
        *,
        heads: int | str | Iterable[int] | None = None,
        positions: PositionsLike = None,
        replace: str = "zero",
    ) -> None:
        vars(self).update(
            site=choose("The site to skip", site, ("mlp_out", "attn_out")),
            layers=None if layers is None else tuple(sorted(as_indices("layers", layers))),
            heads=None if heads is None else tuple(sorted(as_indices("heads", heads))),
            positions=edit_positions(positions),
            replace=choose("replace", replace, ("zero", "mean")),
        )
        if heads is not None and site != "attn_out":
            raise MechprobeError(f"{site} has no heads. Skip attn_out, or leave heads out.")

    @property
    def same_across_tasks(self) -> bool:
        return self.replace == "zero"

    @property
    def fitted_at_positions(self) -> bool:
        return self.replace == "mean"

    def describe(self) -> dict[str, Any]:
        heads = "" if self.heads is None else f" head {format_indices(self.heads)}"
        mean = " (mean)" if self.replace == "mean" else ""
        where = positions_text(self.positions)
        name = f"skip {self.site} {layers_text(self.layers)}{heads}{where}{mean}"
        return {"name": name, "kind": "skip"} | asdict(self)

    def check(self, cfg: Any) -> None:
        check_site(cfg, self.site, self.layers)
        check_range("head", self.heads or (), cfg.n_heads, cfg.model_name)

    def bind(self, executor: Executor) -> Binding:
        cfg, prompts = executor.model.cfg, executor.prompts
        layers = self.layers or range(cfg.n_layers)
        points = [
            hook_name(self.site if self.heads is None else "head_out", layer) for layer in layers
        ]
        selection = Selection.of(prompts, self.positions)
        slots = _MeanSlots(prompts, selection)
        means = _means(executor, points, max(layers) + 1, slots) if self.replace == "mean" else None

        def hooks(batch: Batch) -> Hooks:
            chosen = selection.touched(batch)
            if self.heads is not None:
                heads = torch.isin(torch.arange(cfg.n_heads), torch.tensor(self.heads))
                chosen = chosen[..., None] & heads

            def skip(point: str, output: Output, hook: Any) -> Output:
                filler = torch.zeros(()) if means is None else means[point][slots.of(batch)]
                return only_at(chosen, filler, output)

            return [(point, partial(skip, point)) for point in points]

        return hooks


def parse_skip(text: str, replace: str = "zero") -> Skip:
    """Read the command line's `SITE`, `SITE:LAYERS` or `attn_out:LAYERS:HEADS`.

    `@POSITIONS` may follow.
    """
    place, confined, positions = text.partition("@")
    site, *numbers = place.split(":", 2)
    layers, heads = [*numbers, None, None][:2]
    try:
        return Skip(
            site, layers, heads=heads, positions=positions if confined else None, replace=replace
        )
    except MechprobeError as error:
        raise MechprobeError(
            f"--skip {text}: {error} The form is mlp_out:10-14, or attn_out:3:0,2 for heads."
        ) from None


class _MeanSlots:
    """Which mean each token takes.

    A position's tokens share one. The others line up across prompts from the start, as far as the
    shortest prompt goes. Tokens past that share one mean: too few prompts reach them for a mean to
    hide any one. A reply takes the last token's.
    """

    def __init__(self, prompts: Prompts, selection: Selection) -> None:
        self._selection = selection
        self._shortest = min(selection.starts(prompts)) if selection.everywhere else 0
        self.count = selection.slots + self._shortest + 1

    def of(self, batch: Batch) -> Int[Tensor, "batch token"]:
        slots, own = self._selection.slots, self._selection.slot(batch)
        in_reply = batch.position >= self._selection.ranges[batch.examples, -1, 1:]
        other = torch.where(in_reply, slots - 1, slots + batch.index.clamp(0, self._shortest))
        return own.where(own < slots, other if self._selection.everywhere else slots)


def _means(
    executor: Executor, points: Sequence[str], stop: int, by: _MeanSlots
) -> dict[str, Float[Tensor, "slot *feature"]]:
    prompts = executor.prompts
    counts = torch.zeros(by.count, dtype=torch.float64)
    sums: dict[str, Float[Tensor, "slot *feature"]] = {}

    def work(examples: list[int]) -> None:
        batch = make_batch(prompts, examples)
        slots = by.of(batch)[batch.mask]
        found = {}

        def add_up(point: str, output: Output, hook: Any) -> None:
            values = output.cpu()[batch.mask].double()
            empty = values.new_zeros(len(counts), *values.shape[1:])
            found[point] = empty.index_add_(0, slots, values)

        executor.run(batch, [(point, partial(add_up, point)) for point in points], stop=stop)
        # Only now: a batch that runs out of memory is done again, and must not count twice.
        sums.update({point: found[point] + sums.get(point, 0) for point in points})
        counts.add_(slots.bincount(minlength=len(counts)))

    executor.each_batch("Averaging", work)
    return {
        point: (total.movedim(0, -1) / counts.clamp(min=1))
        .movedim(-1, 0)
        .to(executor.model.cfg.dtype)
        for point, total in sums.items()
    }
