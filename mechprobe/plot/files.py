"""The figures that a run's folder holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from mechprobe.plot.charts import draw_charts
from mechprobe.plot.maps import draw_maps
from mechprobe.plot.matrices import draw_matrix
from mechprobe.summaries.figures import Charts, Maps, Matrix
from mechprobe.summaries.summary import Summary

_DRAW: dict[type, Callable[[Summary, Any], Figure]] = {
    Maps: draw_maps,
    Matrix: draw_matrix,
    Charts: draw_charts,
}


def figure_files(summary: Summary) -> dict[str, Callable[[], Figure]]:
    """By file name, what draws each of a summary's figures."""
    figures = summary.figures().items()
    return {f"{name}.png": partial(_DRAW[type(data)], summary, data) for name, data in figures}
