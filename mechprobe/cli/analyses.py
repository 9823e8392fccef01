"""The analyses' commands. A new option is one more field, and a new analysis one more class."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import OmitArgPrefixes

from mechprobe.cli.command import Command
from mechprobe.cli.flags import Where
from mechprobe.errors import MechprobeError

if TYPE_CHECKING:
    from mechprobe.sweeps.outcome import Sweep


@dataclass(frozen=True, kw_only=True)
class Patch(Command):
    """Map how much the answer depends on each site, layer and token, by swapping in a twin's."""

    name = "patch"
    where: OmitArgPrefixes[Where] = Where()
    # screened estimates every cell by gradient, and measures those that could matter.
    method: Literal["exact", "screened"] = "exact"
    # Such as 0:1,1:0, each a donor and a recipient by example number from 0. By default, examples
    # of one group with different answers are paired, in both directions.
    pairs: str | None = None
    max_pairs: int | None = None  # Take at most this many pairs, spread over the groups.
    together: bool = False  # Patch all positions at once. With --positions all: every token.

    def options(self) -> dict[str, Any]:
        return super().options() | {"pairs": None if self.pairs is None else _pairs(self.pairs)}


@dataclass(frozen=True, kw_only=True)
class Lens(Command):
    """Read the answer off each layer, or find what each component adds to it directly.

    By default it reads resid_post at the last token. Other --sites give direct contributions.
    """

    name = "lens"
    where: OmitArgPrefixes[Where] = Where()


@dataclass(frozen=True, kw_only=True)
class Accuracy(Command):
    """Score greedy replies: how often they give the answer, its rival, and the truth."""

    name = "accuracy"
    out: Path = Path("runs/accuracy")  # Gets a folder per run, with replies.csv and accuracy.csv.
    closed_book: bool = False  # Leave the evidence out, to see whether the model knew the fact.
    max_new_tokens: int = 40  # A reply also ends with its first line.

    def show(self, done: "Sweep") -> int:
        from mechprobe.cli.output import print_pooled_scores

        status = super().show(done)
        print_pooled_scores(done)
        return status


def _pairs(text: str) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"\s*(\d{1,9}):(\d{1,9})\s*", part) for part in text.split(",")]
    if not all(found):
        raise MechprobeError(
            f"--pairs can't be {text!r}. Give DONOR:RECIPIENT as example numbers from 0, joined "
            "by commas: 0:1,1:0."
        )
    return [(int(pair[1]), int(pair[2])) for pair in found if pair]
