"""The figures that a run's folder holds."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

from mechprobe.plot.charts import draw_own_charts
from mechprobe.plot.diagrams import draw_diagram
from mechprobe.plot.maps import draw_maps
from mechprobe.summaries.figures import Maps
from mechprobe.summaries.summary import Summary


def figure_files(summary: Summary) -> dict[str, Callable[[], Figure]]:
    """By file name, what draws each of a summary's figures."""
    diagrams = summary.diagrams().items()
    return {f"{n}.png": partial(draw_diagram, data, summary.headings()) for n, data in diagrams} | {
        f"{name}.png": partial(draw_maps, summary, data)
        if isinstance(data, Maps)
        else partial(draw_own_charts, summary, data)
        for name, data in summary.figures().items()
    }
