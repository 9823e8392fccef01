"""Finding the summary that an analysis brings for its results, and the cell that it leads with."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import pandas as pd
import xarray as xr

# Importing a summary is what makes it known. None of them imports torch.
import mechprobe.analyses.behaviour.summary
import mechprobe.analyses.circuits.summary
import mechprobe.analyses.comparing.summary
import mechprobe.analyses.erasure.summary
import mechprobe.analyses.knockout.summary
import mechprobe.analyses.lens.summary
import mechprobe.analyses.monitoring.summary
import mechprobe.analyses.patching.summary
import mechprobe.analyses.probing.summary
import mechprobe.analyses.transfer.summary  # noqa: F401
from mechprobe.errors import MechprobeError
from mechprobe.results.cells import Cell, lowest_at, narrow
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


def hardest(
    result: xr.Dataset,
    count: int = 10,
    *,
    site: str | None = None,
    layer: int | None = None,
    position: int | str | None = None,
) -> pd.DataFrame:
    """The examples or pairs with the lowest scores of their own at one cell, the lowest first.

    The cell is the one that the report leads with, of those at the given `site`, `layer` and
    `position`. It is named in the table's `attrs["cell"]`. Below zero bits, a probe did worse than
    with no activations. `row` is the example's row in its task file, where it came from one.

    Returns:
        A table with a row for each example or pair.

    Raises:
        MechprobeError: The result has no such site, layer or position.

    Example:
        print(mp.hardest(result, 5))
    """
    if not isinstance(count, Integral) or count < 1:
        raise MechprobeError(f"count can't be {count!r}. Give a whole number, 1 or more.")
    result = check_result(result)
    return lowest_at(result, leading_at(result, site, layer, position), count)


def leading_at(
    result: xr.Dataset, site: str | None, layer: int | None, position: int | str | None
) -> Cell:
    """The cell that a summary would lead with, of those at this site, layer and position."""
    return summary_of(narrow(result, site, layer, position)).leading_cell


def _kinds(base: type[Summary]) -> Iterator[type[Summary]]:
    """In the order of their definition, so that a notebook's latest wins."""
    for kind in base.__subclasses__():
        if kind.analysis:
            yield kind
        yield from _kinds(kind)
