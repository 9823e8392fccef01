"""How probes transfer between every pair of tasks, or of layers."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from mechprobe.analyses.summaries import summary_of
from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError
from mechprobe.plot.canvas import add_note, drawable, literal, new_figure
from mechprobe.plot.layout import scale_of
from mechprobe.results.reading import axis_title, measure_of
from mechprobe.summaries.figures import Matrix
from mechprobe.summaries.summary import Summary

_MEASURES = ("auroc", "spearman", "accuracy", "bits", "r2")
_WORDS = {"nothing": "nothing found"}
_MARKS = {"transfers": "o", "miscalibrated": "+", "reverses": "x"}
# Up to this many rows, a cell has room for its number and its outcome.
_MOST_WRITTEN = 8


def transfer_matrix(matrix: xr.Dataset, *, measure: str | None = None) -> Figure:
    """Draw what `transfer_by_task` or `transfer_by_layer` returns, with each cell's outcome.

    `measure` is `auroc`, which is the default, `accuracy` or `bits`. For numbers it is `spearman`,
    `r2` or `bits`.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: This is not such a matrix, or it lacks the measure.

    Example:
        mp.plot.transfer_matrix(mp.transfer_by_layer(model, task, layers=[4, 8, 12]))
    """
    summary = summary_of(matrix)
    if not isinstance(data := summary.figures().get("matrix"), Matrix):
        raise MechprobeError(
            "transfer_matrix draws what transfer_by_task or transfer_by_layer returns. "
            "For a result of transfer, use heatmap."
        )
    return draw_matrix(summary, data, measure)


def draw_matrix(summary: Summary, data: Matrix, measure: str | None = None) -> Figure:
    """One measure of a matrix. With several targets it is their mean."""
    matrix = summary.result
    known = [name for name in _MEASURES if name in matrix]
    name = choose("measure", measure or known[0], known)
    values = matrix[name].mean(set(matrix[name].dims) - {"fitted", "tested"}).values
    outcomes, scale = matrix.outcome.values, scale_of(measure_of(matrix, name), values)
    by_layer, written = matrix.fitted.dtype.kind == "i", max(values.shape) <= _MOST_WRITTEN
    fitted, tested = (drawable(list(map(str, matrix[d].values))) for d in ("fitted", "tested"))

    side = float(np.clip((0.95 if written else 0.17) * max(values.shape), 2.8, 9))
    margin = 0.07 * max(map(len, fitted))
    figure = new_figure(side + margin + 2.4, side + 0.7 + margin / 2, summary.headings())
    panel, norm = figure.subplots(), Normalize(scale.low, scale.high)
    image = panel.imshow(values, scale.colours, norm, interpolation="none", origin="upper")
    dark = scale.colours(norm(values))[..., :3] @ (0.3, 0.59, 0.11) < 0.5
    ink = np.where(dark, "white", "#222222")
    if written:
        for (row, column), value in np.ndenumerate(values):
            text = f"{value:z.2f}\n{_WORDS.get(outcome := outcomes[row, column], outcome)}"
            panel.text(column, row, text, ha="center", va="center", size=8, color=ink[row, column])
    else:
        for outcome, mark in _MARKS.items():
            rows, columns = np.nonzero(outcomes == outcome)
            size = 4 if mark == "o" else 16
            panel.scatter(columns, rows, size, ink[rows, columns].tolist(), marker=mark, lw=0.6)
    step = 1 + len(fitted) // 20 if by_layer else 1
    slant: dict[str, Any] = (
        {} if by_layer else {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    )
    panel.set_xticks(range(0, len(tested), step), tested[::step], size=8, **slant, **literal())
    panel.set_yticks(range(0, len(fitted), step), fitted[::step], size=8, **literal())
    panel.set_xlabel(axis_title(matrix, "tested"), fontsize=9)
    panel.set_ylabel(axis_title(matrix, "fitted"), fontsize=9)
    below = bool(np.nanmin(values) < scale.low)
    bar = figure.colorbar(image, ax=panel, extend="min" if below else "neither", shrink=0.8)
    bar.set_label(scale.label, fontsize=9)
    bar.ax.tick_params(labelsize=8)
    key = "Dot: transfers. Plus: ranks rightly but is miscalibrated. Cross: reverses."
    lowest = f"The lowest cell is {np.nanmin(values):.1f}." if below else ""
    add_note(figure, ["" if written else key, summary.caveat, lowest])
    return figure
