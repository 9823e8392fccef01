"""The options of every analysis that scores pairs."""

from dataclasses import dataclass

from mechprobe.analyses.analysis import Analysis
from mechprobe.analyses.patching.pairs import Pair, as_pairs
from mechprobe.analyses.scoring import MetricLike, check_metric
from mechprobe.arguments import as_indices
from mechprobe.errors import MechprobeError


@dataclass(frozen=True, kw_only=True)
class Pairing(Analysis):
    """Which pairs, and by which metric. `patch` describes each option."""

    pairs: tuple[Pair, ...] | None = None
    metric: MetricLike = None
    max_pairs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metric(self.metric)
        if self.max_pairs is not None:
            (most,) = as_indices("max_pairs", [self.max_pairs])
            vars(self).update(max_pairs=most)
            if most < 1:
                raise MechprobeError(f"max_pairs can't be {most}. Give 1 or more.")
        if self.pairs is not None:
            vars(self).update(pairs=as_pairs(self.pairs))
            if self.drop_unmatched:
                raise MechprobeError(
                    "Leaving out unmatched examples would change the numbers that pairs go by. "
                    "Leave them out of the task first, or let the pairs be made from its groups."
                )
