"""Which tokens an edit touches."""

import operator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.engine.batches import Batch
from mechprobe.locations.positions import (
    ALL,
    LAST,
    Positions,
    PositionsLike,
    as_positions,
    each_position,
    format_positions,
)
from mechprobe.locations.spans import PROMPT, QUESTION, REPLY
from mechprobe.prompts.encode import Prompts
from mechprobe.prompts.positions import locate

LAST_OF_PROMPT = f"{PROMPT}:{LAST}"


@dataclass(frozen=True, eq=False)
class Selection:
    """The tokens at some positions of a task's prompts, or else `everywhere`, replies included.

    Each position is a *slot*: tokens that play one part in every example, and so share a mean or
    an eraser. With `everywhere`, the slots are the shared question's tokens, or else the last.
    `ranges` count from each prompt's origin, as a batch's `position` does. A slot that reaches
    its prompt's end, which is in `ends`, goes on through the batch's `opening`.
    """

    ranges: Int[Tensor, "example slot 2"]
    everywhere: bool
    ends: Int[Tensor, " example"] | None = None

    @classmethod
    def of(cls, prompts: Prompts, positions: Positions) -> "Selection":
        """The selection of these positions, or of every token."""
        aligned = QUESTION if prompts.question else LAST
        ranges = locate(prompts, positions or aligned, editing=True).ranges
        origins = torch.tensor(prompts.origins)
        ends = None if positions is None else torch.tensor(prompts.lengths) - origins
        return cls(ranges - origins[:, None, None], positions is None, ends)

    def reaches(self, prompts: Prompts) -> bool:
        """Whether it has any token of the prompts, and not only those of a reply to come."""
        return any(map(operator.lt, self.starts(prompts), prompts.lengths))

    def in_prompts(self) -> "Selection":
        """The same, but for the tokens of any opening."""
        return Selection(self.ranges, self.everywhere)

    @property
    def slots(self) -> int:
        """How many there are."""
        return self.ranges.shape[1]

    def slot(self, batch: Batch, keys: int | None = None) -> Int[Tensor, "batch token"]:
        """Each token's slot, or `slots` if it has none. With `keys`, that of the last so many."""
        position = batch.position if keys is None else batch.key_positions(keys)
        start, stop = self.ranges[batch.examples, None].unbind(-1)
        if batch.opening and self.ends is not None:
            stop = stop.where(stop != self.ends[batch.examples, None, None], stop + batch.opening)
        inside = (start <= position[..., None]) & (position[..., None] < stop)
        return inside.byte().argmax(-1).where(inside.any(-1), self.slots)

    def touched(self, batch: Batch) -> Bool[Tensor, "batch token"]:
        """The chosen tokens of a batch."""
        return batch.mask if self.everywhere else batch.mask & (self.slot(batch) < self.slots)

    def starts(self, prompts: Prompts) -> list[int]:
        """Per example, the index of the first token that has a slot."""
        return (self.ranges[..., 0].amin(1) + torch.tensor(prompts.origins)).tolist()


def edit_positions(positions: PositionsLike) -> Positions:
    """An edit's positions in their normal form, in which every token is None."""
    read = as_positions(positions)
    if LAST in (each := each_position(read)) and REPLY in each:
        # So that the edit touches the same tokens when the reply is read as when it was written.
        return as_positions([LAST_OF_PROMPT if position == LAST else position for position in each])
    return None if ALL in each else read


def positions_text(positions: Positions) -> str:
    """The end of an edit's name."""
    if all(isinstance(position, int) for position in each_position(positions)):
        return f" at position {format_positions(positions)}" if positions else ""
    usual: dict[Positions, str] = {QUESTION: " in the question", LAST: " at the last token"}
    return usual.get(positions, f" at {format_positions(positions)}")


def only_at(
    chosen: Bool[Tensor, "batch *token"],
    new: Float[Tensor, "#batch *#rest"],
    old: Float[Tensor, "batch *rest"],
) -> Float[Tensor, "batch *rest"]:
    """`new` where chosen, and `old` elsewhere."""
    chosen = chosen.reshape(*chosen.shape, *[1] * (old.ndim - chosen.ndim))
    return torch.where(chosen.to(old.device), new.to(old), old)
