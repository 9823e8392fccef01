"""The figures that a run's folder holds."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

from mechprobe.plot.charts import draw_charts
from mechprobe.plot.diagrams import draw_diagram
from mechprobe.plot.maps import draw_maps
from mechprobe.summaries.figures import Charts, Diagram, Maps
from mechprobe.summaries.summary import Summary


def figure_files(summary: Summary) -> dict[str, Callable[[], Figure]]:
    """By file name, what draws each of a summary's figures."""

    def draw(data: Maps | Charts | Diagram) -> Figure:
        if isinstance(data, Maps):
            return draw_maps(summary, data)
        if isinstance(data, Diagram):
            return draw_diagram(data, summary.headings())
        return draw_charts(data, summary.headings(data.protocol))

    return {f"{name}.png": partial(draw, data) for name, data in summary.figures().items()}
