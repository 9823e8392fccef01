"""Heatmaps: a measure by layer and position, or by layer and head."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mechprobe.analyses.probing.summary import about_control
from mechprobe.analyses.summaries import summary_of
from mechprobe.analyses.transfer.summary import TransferSummary
from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError
from mechprobe.plot.canvas import add_note, drawable, literal, new_figure, tick_layers
from mechprobe.plot.layout import ROLE_COLOURS, Across, Map, Panel, maps_of, panels_of
from mechprobe.results.cells import strength
from mechprobe.results.reading import control_map, scores
from mechprobe.summaries.figures import Maps
from mechprobe.summaries.summary import Summary

_COLUMNS, _MOST_PANELS = 3, 12
_ROW_INCHES = 0.19
_TALLEST_INCHES = 40
# A map of up to this many named columns and rows has room for a number in each cell.
_MOST_WRITTEN, _WRITTEN_INCHES = 8, 0.55


def heatmap(
    result: xr.Dataset, *, control: str | None = None, measure: str | None = None
) -> Figure:
    """Draw the score by layer and position: one panel per site, all on one scale.

    With heads or neurons, a panel is one position, and shows each layer's strongest neurons in
    their order. A star marks each cell that passes the whole-map test, and
    the result's main caveat stands below.

    Args:
        control: A control whose map to draw instead, such as `"random_weights"`.
        measure: Another column of `cells.csv` to draw, such as `"share"` or `"accuracy"`. Where
            the model doesn't tell the pairs apart there are no shares, and their nats are drawn.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: The result has no such control or measure.

    Example:
        mp.plot.heatmap(result).savefig("map.png")
    """
    summary = summary_of(result)
    result, name = summary.result, str(measure or summary.score.name)
    if control is None:
        maps, (headings, caveat) = maps_of(summary), summary.about(name)
    else:
        maps = maps_of(Summary(control_map(result, control)), result)
        headings, caveat = about_control(summary, control)
    if name.endswith("share") and name in result and name not in maps:
        prefix = name.removesuffix("share")  # The caveat says why there are no shares.
        name = next(n for n in maps if summary.columns[n].measure.interval == prefix)
    return _figure(result, {"": maps[choose("measure", name, list(maps))]}, headings, caveat)


def held_and_used(result: xr.Dataset) -> Figure:
    """Draw what a probe reads at each cell, what patching it does, and the verdict on both.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: The result has no patching.

    Example:
        mp.plot.held_and_used(mp.probe(model, task, positions="last", patch=True, max_pairs=12))
    """
    summary = summary_of(result)
    if not isinstance(maps := summary.figures().get("held_and_used"), Maps):
        raise MechprobeError("The result has no patching. Probe again with --patch (patch=True).")
    return draw_maps(summary, maps)


def transfer_matrix(matrix: xr.Dataset, *, measure: str | None = None) -> Figure:
    """Draw what `transfer_by_task` or `transfer_by_layer` returns: outcomes beside a `measure`.

    That is `auroc` by default, `accuracy` or `bits`; for numbers `spearman`, `r2` or `bits`.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: This is no transfer, or it lacks the measure.

    Example:
        mp.plot.transfer_matrix(mp.transfer_by_layer(model, task, layers=[4, 8, 12]))
    """
    if not isinstance(summary := summary_of(matrix), TransferSummary):
        raise MechprobeError("Give what transfer_by_task or transfer_by_layer returns.")
    return draw_maps(summary, summary.outcomes(measure))


def draw_maps(summary: Summary, chosen: Maps) -> Figure:
    """One figure of some of a result's maps."""
    maps = maps_of(summary)
    drawn = {title: maps[name] for title, name in chosen.columns.items() if name in maps}
    return _figure(summary.result, drawn, summary.headings(), summary.small_print())


def _figure(result: xr.Dataset, maps: dict[str, Map], headings: list[str], doubt: str) -> Figure:
    """Maps one above another, or side by side if each is one panel. Each has its own scale."""
    every, steps = panels_of(result)
    parts = _strongest(result, every)
    span, labels = int(np.ptp(steps.places)) + 1, drawable(parts[0].rows, 28)
    columns, rows = min(len(parts), _COLUMNS), math.ceil(len(parts) / _COLUMNS)
    size = (
        float(np.clip(0.11 * span, 3.2 if columns == 1 else 2.2, 4.4)),
        float(np.clip(_ROW_INCHES * len(labels), 1.3, _TALLEST_INCHES / rows / len(maps))),
    )
    if steps.names:  # A matrix, whose cells are about square.
        inches = _WRITTEN_INCHES if _is_written(parts[0], steps) else _ROW_INCHES
        size = (max(inches * span, 2.2), max(inches * len(labels), 2.2))
    across, down = (len(maps), 1) if len(parts) == 1 else (1, len(maps))
    width = max(across * (columns * size[0] + 1) + 0.075 * max(map(len, labels)) + 0.9, 5.8)
    figure = new_figure(width, down * rows * (size[1] + 0.65) + 0.2, headings)
    # Side by side, a scale's label must not pass for the next map's axis.
    apart = {"wspace": 0.07} if across > 1 else None
    grid = figure.subplots(
        down * rows, across * columns, sharey=True, squeeze=False, gridspec_kw=apart
    )
    notes = []
    for (name, shown), axes in zip(maps.items(), grid.reshape(len(maps), -1), strict=True):
        for panel, part in zip(axes, parts, strict=False):
            _draw(panel, shown, part, steps, size)
            title = drawable([": ".join(filter(None, [name, part.title]))], 80)[0]
            panel.set_title(textwrap.fill(title, int(size[0] * 15)), fontsize=9, **literal())
        for spare in axes[len(parts) :]:
            spare.set_axis_off()
        _add_scale(figure, axes, shown, size[1] * rows)
        notes += _notes(shown, f" under “{name}”" if name else "")
    for panel in grid[:, 0]:
        _name_rows(panel, parts[0], labels, size[1])
    if "entity" in parts[0].roles:
        notes.append("Orange token: entity.")
    if span > len(steps.places) or scores(result).isnull().any():
        notes.append("Hatched: not measured.")
    if len(parts) < len(every):
        notes.append(f"These are the {len(parts)} strongest of {len(every)} panels.")
    add_note(figure, [" ".join(notes), doubt])
    return figure


def _strongest(result: xr.Dataset, parts: list[Panel]) -> list[Panel]:
    """As many panels as a figure can hold, in their order."""
    size = np.nan_to_num(strength(result).values.ravel(), nan=-np.inf)
    order = np.argsort([-size[part.cells].max() for part in parts], kind="stable")
    return [parts[index] for index in sorted(order[:_MOST_PANELS])]


def _draw(panel: Axes, shown: Map, part: Panel, steps: Across, size: tuple[float, float]) -> None:
    layers = np.array(steps.places)
    first, last, scale = layers.min(), layers.max(), shown.scale
    image = np.full((len(part.rows), last - first + 1), np.nan)
    image[:, layers - first] = shown.values[part.cells]
    norm = Normalize(scale.low, scale.high)
    extent = (first - 0.5, last + 0.5, len(image) - 0.5, -0.5)
    panel.imshow(image, scale.colours, norm, aspect="auto", interpolation="none", extent=extent)
    if np.isnan(image).any():
        panel.patch.set(hatch="//////", edgecolor="#d0d0d0")
    dark = scale.colours(norm(shown.values[part.cells]))[..., :3] @ (0.3, 0.59, 0.11) < 0.5
    ink = np.where(dark, "white", "#222222")
    if _is_written(part, steps) and not scale.categories:
        for (row, column), cell in np.ndenumerate(part.cells):
            text = format(shown.values[cell], "z.0%" if scale.percent else "z.2f")
            text += "★" if shown.marks is not None and shown.marks[cell] else ""
            panel.text(column, row, text, ha="center", va="center", size=8, color=ink[row, column])
    elif shown.marks is not None:
        rows, columns = shown.marks[part.cells].nonzero()
        # Many stars are small, or they would drown the colours.
        fill = 0.7 if shown.marks.mean() < 0.25 else 0.45
        points = min(fill * 72 * min(size[0] / image.shape[1], size[1] / len(image)), 6)
        colours = ink[rows, columns].tolist()
        panel.scatter(layers[columns], rows, s=points**2, c=colours, marker="*", linewidths=0)
    panel.set_xlabel(steps.title, fontsize=9, **literal())
    panel.tick_params(labelsize=8, length=2)
    panel.grid(False)
    if steps.names:
        slant = 0 if max(map(len, steps.names)) < 3 else 45
        names, end = drawable(steps.names), "right" if slant else "center"
        panel.set_xticks(layers, names, rotation=slant, ha=end, **literal())
    else:
        tick_layers(panel.xaxis, steps.places, most=int(size[0] * 3.6))


def _is_written(part: Panel, steps: Across) -> bool:
    return bool(steps.names) and max(part.cells.shape) <= _MOST_WRITTEN


def _name_rows(panel: Axes, part: Panel, labels: Sequence[str], height: float) -> None:
    size = min(8.0, 0.8 * 72 * height / len(labels))
    panel.set_yticks(range(len(labels)), labels, fontsize=size, **literal())
    panel.set_ylabel(part.axis, fontsize=9, **literal())
    for label, role in zip(panel.get_yticklabels(), part.roles, strict=True):
        label.set_color(ROLE_COLOURS.get(role, label.get_color()))


def _add_scale(figure: Figure, axes: np.ndarray, shown: Map, height: float) -> None:
    scale = shown.scale
    below, above = bool((shown.values < scale.low).any()), bool((shown.values > scale.high).any())
    bar = figure.colorbar(
        ScalarMappable(Normalize(scale.low, scale.high), scale.colours),
        ax=axes,
        extend=("neither", "min", "max", "both")[below + 2 * above],
        format=PercentFormatter(1, decimals=0) if scale.percent else None,
        pad=0.015,
        shrink=min(1, 4 / height),
        aspect=min(20, 8 * height),
    )
    bar.ax.tick_params(labelsize=8)
    if scale.categories:
        names = [textwrap.fill(name, 18) for name in scale.categories]
        bar.set_ticks(range(len(names)), labels=names)
        bar.ax.invert_yaxis()
    else:
        label = textwrap.fill(drawable([scale.label], 80)[0], int(14 * min(height, 4)))
        bar.set_label(label, fontsize=9, **literal())


def _notes(shown: Map, where: str) -> list[str]:
    notes = [f"★{where} {shown.mark_means}."] if shown.mark_means else []
    if (shown.values < shown.scale.low).any():
        notes.append(f"The lowest cell{where} is {np.nanmin(shown.values):.1f}.")
    return notes
