"""`Measure`: a quantity that a result holds for each cell, with all that is needed to show it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace


@dataclass(frozen=True)
class Measure:
    """A quantity that an analysis gives for each cell. A result's main measure is its *score*.

    Args:
        name: The result's variable, and the column in its tables, such as `logit_diff`.
        unit: Follows each number in a sentence, such as `nats`. It may be empty.
        title: Labels axes and scales, such as `Logit difference`.
        two_sided: Whether a value below `centre` is a finding too. Cells are then ranked by their
            size, and drawn on a scale that is centred there.
        maximum: The highest value possible, where there is one. It fixes the scale.
        definition: A sentence that tells a reader what it is.
        centre: The value that stands for no effect.
        least: A scale reaches at least this far from `centre`, so that noise stays pale.
        percent: Show it as a percentage.
        decimals: How many to show. By default, enough for the largest value.
        interval: What precedes `low`, `high` and `p_value` in the names of its interval and its
            test. By default that is nothing for the score, and otherwise its name and `_`.
        subtracts: Whether `compare` gives its difference.
        categories: For a measure of words: each one's title and colour.

    Example:
        mp.Measure("log_norm", "doublings", "Log of the norm", two_sided=True)
    """

    name: str
    unit: str
    title: str
    two_sided: bool = False
    maximum: float | None = None
    definition: str = ""
    _: KW_ONLY
    centre: float = 0
    least: float = 0
    percent: bool = False
    decimals: int | None = None
    interval: str | None = None
    subtracts: bool = False
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)

    @property
    def label(self) -> str:
        """The title with its unit."""
        return f"{self.title} ({self.unit})" if self.unit else self.title


# The least share, either way, at which a cell that passes the whole-map test counts as used.
USED_SHARE = 0.05

_NOTHING = "#f0f0f0"

BITS = Measure("bits", "bits", "V-information", least=0.25, decimals=2)
SHARE = Measure(
    "share", "", "Share of the whole swap's effect", True, least=0.2, percent=True, subtracts=True
)
LABEL_SHARE = replace(SHARE, name="label_share", title="Share of the label's own direction")
# What can be swapped, by the start of the name of its share.
DIRECTIONS = {
    "whole": "the whole cell",
    "mean": "the labels' means",
    "probe": "the probe's weights",
    "learned": "a learned subspace",
    "random": "a random subspace",
    "given": "the given subspace",
}
OUTCOME = Measure(
    "outcome",
    "",
    "Outcome",
    categories={
        "transfers": ["transfers", "#0072b2"],
        "miscalibrated": ["ranks rightly but is miscalibrated", "#9fd3f0"],
        "reverses": ["reverses", "#d55e00"],
        "nothing": ["nothing found", _NOTHING],
    },
)
VERDICT = Measure(
    "verdict",
    "",
    "Verdict",
    categories={
        "held_and_used": ["held and used", "#d55e00"],
        "used_only": ["used only", "#f0c34a"],
        "held_only": ["held only", "#56b4e9"],
        "unclear": ["unclear", "#a8a8a8"],
        "neither": ["neither", _NOTHING],
    },
)
WHY_UNCLEAR = Measure(
    "why_unclear",
    "",
    "Why the verdict is unclear",
    categories={
        "direction": ["the cell is used, but maybe not for the label", "#d55e00"],
        "cancel": ["the pairs' effects cancel", "#cc79a7"],
        "rare": ["a few pairs' effects are large", "#009e73"],
        "few_groups": ["the groups are too few", "#9fd3f0"],
        "uncertain": ["the share is uncertain", "#a8a8a8"],
    },
)

# What a variable of this name is, in a result that doesn't declare it.
STANDARD = {
    measure.name: measure
    for measure in (
        BITS,
        SHARE,
        OUTCOME,
        VERDICT,
        WHY_UNCLEAR,
        Measure("accuracy", "", "Accuracy", maximum=1, percent=True, subtracts=True),
        Measure("auroc", "", "AUROC", True, centre=0.5, least=0.5, subtracts=True),
        Measure("recall", "", "Recall", maximum=1, percent=True),
        Measure("r2", "", "R²", maximum=1, subtracts=True),
        Measure("spearman", "", "Rank correlation", True, least=1),
        Measure("rank", "", "Median rank of the answer"),
        Measure("measured", "", "Patched exactly"),
    )
}
