"""Which label a detector looks for, and how many false positives it is allowed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.text import visible

DEFAULT_FPR = 0.01


def in_order(labels: Iterable[Any]) -> list[Any]:
    """Labels sorted as scikit-learn sorts them, or by their text if they can't be compared."""
    labels = list(labels)
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=str)


@dataclass(frozen=True)
class OperatingPoint:
    """Recall is that of the label `positive`, where `fpr` of the other examples are flagged too.

    Of two labels, the positive is by default the second in sorted order. With more, each takes its
    turn, and their rates are averaged.
    """

    fpr: float = DEFAULT_FPR
    positive: Any = None

    def __post_init__(self) -> None:
        if not (isinstance(self.fpr, Real) and 0 < float(self.fpr) < 1):
            raise MechprobeError(
                f"fpr can't be {self.fpr!r}. Give a share between 0 and 1, such as 0.01 for 1%."
            )
        vars(self).update(fpr=float(self.fpr))

    def positives(self, labels: Iterable[Any]) -> list[Any]:
        """Those of the labels that are looked for. Labels from a file are text, so 1 finds "1"."""
        known = in_order(dict.fromkeys(labels))
        if self.positive is None:
            return known[-1:] if len(known) == 2 else known
        for name in (self.positive, str(self.positive)):
            if name in known:
                return [name]
        shown = ", ".join(map(repr, known[:12])) + ", ..." * (len(known) > 12)
        raise MechprobeError(f"positive can't be {self.positive!r}. Give one of {shown}.")

    def negatives(self, labels: Iterable[Any], counts: Mapping[Any, int]) -> int:
        """The fewest negatives of any positive among `labels`, given each label's examples."""
        return sum(counts.values()) - max(counts.get(name, 0) for name in self.positives(labels))

    def title(self, labels: Iterable[Any]) -> str:
        """As in `of "1" at 1% false positives`."""
        positives = self.positives(labels)
        whose = f'of "{visible(str(positives[0]))}"' if len(positives) == 1 else "per label"
        return f"{whose} at {100 * self.fpr:g}% false positives"

    def shortage(self, negatives: int, purpose: str) -> list[str]:
        """A sentence, if not even one of so many negatives may be flagged."""
        if negatives >= (needed := math.ceil(1 / self.fpr - 1e-9)):
            return []
        return [
            f"Too few negatives {purpose} at {100 * self.fpr:g}% false positives: there are "
            f"{negatives:,}, and that takes {needed:,}. Add some, or raise --fpr (fpr=)."
        ]
