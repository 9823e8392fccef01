"""`mechprobe demo`: the way of one password, from the evidence to the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mechprobe as mp
from mechprobe.cli.analyses import Probe

if TYPE_CHECKING:
    from mechprobe.sweeps.outcome import Sweep

_PAIRS = 20


def demo(out: Path = Path("runs/demo")) -> int:
    """Follow a password that a small model has just read, from the evidence to its answer.

    Args:
        out: Where to write the results.
    """
    return _Demo(tasks=("passwords",), out=out).run()


@dataclass(frozen=True, kw_only=True)
class _Demo(Probe):
    def analyses(self, tasks: "Sequence[mp.ProbeTask]") -> "list[mp.Analysis]":
        # Random weights would cost a second map, and the bits beyond the tokens a third.
        cheap = ("bag_of_tokens", "prompt_length", "token_identity")
        return [
            mp.Probe("resid_post", controls=cheap, patch=True, max_pairs=_PAIRS),
            mp.Patch("head_out", positions="last", sources="answer:first", max_pairs=_PAIRS),
        ]

    def show(self, done: "Sweep") -> int:
        if not done.failures:
            file = self.out / "whole_way.png"
            mp.plot.whole_way(*done.results()).savefig(file)
            print(f"Figure: {file}")
        return super().show(done)

    def line(self, **more: Any) -> str:
        return "mechprobe demo"
