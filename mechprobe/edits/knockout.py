"""`Knockout`: keep some tokens from attending to others."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechprobe.arguments import as_indices, check_range
from mechprobe.edits.edit import PositionalEdit, layers_text
from mechprobe.edits.selection import Selection, edit_positions, positions_text
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Binding, Executor
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import (
    LAST,
    Positions,
    PositionsLike,
    as_positions,
    format_positions,
)
from mechprobe.models.backend import Hooks
from mechprobe.models.fused import Scores
from mechprobe.models.model import Model
from mechprobe.prompts.encode import Prompts
from mechprobe.prompts.positions import locate
from mechprobe.prompts.sources import SourceRanges, check_sight, in_sight, locate_sources

_POINT = "blocks.{}.attn.hook_attn_scores"


@dataclass(frozen=True, init=False)
class Knockout(PositionalEdit):
    """Set the attention scores from some positions to some sources to -∞, in every head.

    Args:
        layers: A number, several, or text such as `"10-14"`. The default is every layer.
        positions: The tokens that attend: spans, `"last"`, `"question"` or tokens' numbers.
            `"all"` is every token, those of a reply too.
        sources: The tokens that they can't attend to, named in the same way.

    Raises:
        MechprobeError: There are no sources. When it is used: a source comes after the positions,
            or a token would have nothing left to attend to.

    Example:
        mp.accuracy(model, task, edits=[mp.Knockout("10-14", "last", sources=["answer"])])
    """

    layers: tuple[int, ...] | None
    positions: Positions
    sources: Positions

    def __init__(
        self,
        layers: int | str | Iterable[int] | None = None,
        positions: PositionsLike = LAST,
        sources: PositionsLike = None,
    ) -> None:
        if sources is None:
            raise MechprobeError('Knockout needs the tokens to hide. Give sources=["subject"].')
        vars(self).update(
            layers=None if layers is None else tuple(sorted(as_indices("layers", layers))),
            positions=edit_positions(positions),
            sources=as_positions(sources, "sources"),
        )

    @property
    def same_across_tasks(self) -> bool:
        return True

    def positions_used(self) -> list[Positions]:
        return [self.positions, self.sources]

    def describe(self) -> dict[str, Any]:
        where = f"{layers_text(self.layers)}{positions_text(self.positions)}"
        return {
            "name": f"knockout of {format_positions(self.sources)} in attention {where}",
            "kind": "knockout",
            "layers": self.layers,
            "positions": self.positions,
            "sources": self.sources,
        }

    def check(self, cfg: Any) -> None:
        check_range("layer", self.layers or (), cfg.n_layers, cfg.model_name)

    def shareable(self, prompts: Prompts) -> list[int]:
        """With no positions it acts from the first source on, which differs by example."""
        if self.positions is not None:
            return super().shareable(prompts)
        return locate_sources(prompts, self.sources)[..., 0].amin(1).tolist()

    def check_prompts(self, prompts: Prompts) -> None:
        sources = locate_sources(prompts, self.sources)
        first = torch.zeros(len(sources), dtype=torch.long)
        if self.positions is not None:
            at = locate(prompts, self.positions, editing=True).ranges
            check_sight(in_sight(at, sources), self.sources)
            first = at[..., 0].amin(1)
        check_something_left(prompts, first, sources)

    def bind(self, executor: Executor) -> Binding:
        prompts, layers = executor.prompts, self.layers or range(executor.model.cfg.n_layers)
        check_can_block(executor.model, layers)
        selection = Selection.of(prompts, self.positions)
        sources, ends = locate_sources(prompts, self.sources), torch.tensor(prompts.lengths)

        def hooks(batch: Batch) -> Hooks:
            own = through_opening(sources[batch.examples], ends[batch.examples], batch.opening)
            return blocking(batch, layers, selection.touched(batch), own)

        return hooks


def through_opening(
    ranges: Int[Tensor, "row range 2"], ends: Int[Tensor, " row"], opening: float
) -> Tensor:
    """A range that ends with its prompt goes on through the tokens appended for scoring."""
    start, stop = ranges.float().unbind(-1)
    return torch.stack([start, stop.where(stop != ends[:, None], stop + opening)], -1)


def blocking(
    batch: Batch, layers: Iterable[int], queries: Bool[Tensor, "batch token"], sources: Tensor
) -> Hooks:
    """Hooks that hide each row's ranges of `sources` from its `queries`."""

    def block(scores: Scores, hook: Any) -> Scores:
        keys = batch.index[:, -1:, None] + torch.arange(1 - scores.shape[-1], 1)
        inside = ((sources[..., :1] <= keys) & (keys < sources[..., 1:])).any(1)
        hidden = queries[:, None, :, None] & inside[:, None, None]
        return scores.masked_fill(hidden.to(scores.device), -torch.inf)

    return [(_POINT.format(layer), block) for layer in layers]


def check_can_block(model: Model, layers: Iterable[int]) -> None:
    """Refuse a design whose attention scores can be read, but not changed."""
    if any(model.is_read_only(_POINT.format(layer)) for layer in layers):
        raise MechprobeError(
            f"This version of TransformerLens can't change the attention of {model.name}, so a "
            'knockout would do nothing. Use 3.9: pip install "transformer-lens==3.9.*".'
        )


def check_something_left(
    prompts: Prompts, first: Int[Tensor, " example"], sources: SourceRanges
) -> None:
    """Refuse sources that cover each token up to the `first` that attends: it has no softmax."""
    covered = torch.zeros_like(first)
    for _ in range(sources.shape[1]):
        covered = sources[..., 1].where(sources[..., 0] <= covered[:, None], 0).amax(1)
    if blind := (first < covered).nonzero()[:, 0].tolist():
        raise MechprobeError(
            f"{prompts.task.where_all(blind)}: the knockout leaves a token nothing to attend to, "
            "as the sources cover the prompt up to it. Choose later positions or fewer sources, "
            "or put a token before them with --bos."
        )
