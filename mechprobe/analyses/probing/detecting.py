"""Probes as detectors: the options that fix a recall, and what a result says of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import xarray as xr

from mechprobe.analyses.analysis import Analysis
from mechprobe.results.measures import STANDARD
from mechprobe.results.schema import with_attributes, with_measures, with_sentences
from mechprobe.stats.operating_point import DEFAULT_FPR, OperatingPoint


@dataclass(frozen=True, kw_only=True)
class Detecting(Analysis):
    """An analysis that gives the recall of the label `positive`, at `fpr` false positives."""

    fpr: float = DEFAULT_FPR
    positive: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        positive = None if self.positive is None else str(self.positive)
        vars(self).update(fpr=self.point.fpr, positive=positive)

    @property
    def point(self) -> OperatingPoint:
        """Those two options, as one value."""
        return OperatingPoint(self.fpr, self.positive)


def with_operating_point(
    result: xr.Dataset, point: OperatingPoint, labels: Sequence[str], *tests: Mapping[str, int]
) -> xr.Dataset:
    """Say what a result's `recall` is, given how many of each label each test scored."""
    positives = point.positives(labels)
    recall = dataclasses.replace(STANDARD["recall"], title=f"Recall {point.title(labels)}")
    negatives = min(point.negatives(labels, counts) for counts in tests)
    result = with_sentences(
        with_measures(result, [recall]), notes=point.shortage(negatives, "to measure recall")
    )
    positive = positives[0] if len(positives) == 1 else ""
    return with_attributes(result, fpr=point.fpr, positive=positive, negatives=negatives)
