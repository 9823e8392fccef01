"""A circuit as a layered graph."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.colors import FuncNorm, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from mechprobe.analyses.circuits.diagram import diagram
from mechprobe.analyses.circuits.stored import chosen_size
from mechprobe.analyses.summaries import summary_of
from mechprobe.plot.canvas import add_note, new_figure
from mechprobe.summaries.figures import Diagram, Node

_COLUMN_INCHES, _ROW_INCHES = 0.62, 0.42


def circuit(result: xr.Dataset, size: int | None = None) -> Figure:
    """Draw a circuit as a layered graph, with width and colour for each edge's effect.

    The default `size` is the one whose edges were tested. Others show each edge's attribution.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: The result has no such circuit.

    Example:
        mp.plot.circuit(mp.circuit(model, task, edges=["input->m0", "m0->logits"], max_pairs=12))
    """
    summary = summary_of(result)
    drawn = diagram(summary.result, chosen_size(summary.result, size))
    return draw_diagram(drawn, summary.headings())


def draw_diagram(data: Diagram, headings: Sequence[str]) -> Figure:
    """Widths and colours follow the square root of a value, so that small ones show."""
    columns, rows = (1 + max(getattr(node, axis) for node in data.nodes) for axis in "xy")
    width = max(_COLUMN_INCHES * (columns + 1) + 1.2, 5.8)
    figure = new_figure(width, max(_ROW_INCHES * rows, 2.4) + 0.3, [*headings, data.title])
    panel, largest = figure.add_subplot(), data.largest
    roots = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: np.sign(x) * np.square(x))
    colours = LinearSegmentedColormap.from_list("effect", Diagram.COLOURS)
    scale = ScalarMappable(FuncNorm(roots, -largest, largest), colours)
    for link in data.links:
        colour, thickness = scale.to_rgba(np.array([link.value]))[0], data.width(link)
        style = "--" if link.dashed else "-"
        panel.plot(link.x, link.y, style, color=colour, lw=thickness, alpha=0.9, zorder=1)
    for node in data.nodes:
        corner = node.x - Node.WIDTH / 2, node.y - Node.HEIGHT / 2
        fill = "white" if node.head else "#e4e7eb"
        box = FancyBboxPatch(corner, Node.WIDTH, Node.HEIGHT, "round,pad=0,rounding_size=0.08")
        panel.add_patch(box).set(facecolor=fill, edgecolor="#333333", linewidth=0.7, zorder=2)
        panel.text(node.x, node.y, node.name, ha="center", va="center_baseline", fontsize=7.5)
    reach = (width - 1.2) / _COLUMN_INCHES / 2
    panel.set(xlim=((columns - 1) / 2 - reach, (columns - 1) / 2 + reach), ylim=(-0.5, rows - 0.5))
    panel.set_axis_off()
    if data.label:
        ticks = largest * np.array([-1, -0.25, 0, 0.25, 1])
        bar = figure.colorbar(scale, ax=panel, shrink=min(1, 6 / rows), ticks=ticks, format="%.2g")
        bar.set_label(data.label, fontsize=8)
        bar.ax.tick_params(labelsize=8)
    add_note(figure, [data.note])
    return figure
