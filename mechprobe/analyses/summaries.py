"""Finding the summary that an analysis brings for its results."""

from collections.abc import Iterator
from typing import Any

# Importing a summary is what makes it known. None of them imports torch.
import mechprobe.analyses.behaviour.summary
import mechprobe.analyses.comparing.summary
import mechprobe.analyses.erasure.summary
import mechprobe.analyses.lens.summary
import mechprobe.analyses.monitoring.summary
import mechprobe.analyses.patching.summary
import mechprobe.analyses.probing.summary
import mechprobe.analyses.transfer.summary  # noqa: F401
from mechprobe.results.reading import check_result, is_difference
from mechprobe.summaries.summary import Summary


def summary_of(result: Any) -> Summary:
    """What a result says: its `answers`, `details`, `caveat` and `figures()`.

    Returns:
        The summary that its analysis brings, or else the general one.

    Raises:
        MechprobeError: This is no result.

    Example:
        print(*mp.summary_of(result).answers, sep="\\n")
    """
    result = check_result(result)
    name = "difference" if is_difference(result) else result.attrs.get("analysis")
    return {kind.analysis: kind for kind in _kinds(Summary)}.get(name or "", Summary)(result)


def _kinds(base: type[Summary]) -> Iterator[type[Summary]]:
    """In the order of their definition, so that a notebook's latest wins."""
    for kind in base.__subclasses__():
        if kind.analysis:
            yield kind
        yield from _kinds(kind)
