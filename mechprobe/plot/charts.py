"""Curves and scatter plots."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import stdtrit

from mechprobe.analyses.probing.summary import prediction_figures
from mechprobe.analyses.summaries import leading_at, summary_of
from mechprobe.errors import MechprobeError
from mechprobe.plot.canvas import (
    add_legend,
    add_note,
    drawable,
    has_gaps,
    literal,
    new_figure,
    tick_layers,
)
from mechprobe.results.reading import edit_names
from mechprobe.summaries.figures import (
    Chart,
    Charts,
    Scatter,
    Series,
    colour,
    curve_axis,
    score_charts,
)
from mechprobe.summaries.summary import Summary
from mechprobe.text import plural

_MARKERS = "os^DvPX*"


def curves(result: Any) -> Figure:
    """Draw the score by layer: at the last token, at each named position, and over each role.

    Give one result, a list of them, or what `sweep` returns. Several go on one figure, each named
    by what sets it apart. A sweep's tasks are averaged, with an interval across the tasks.

    The cue and chat markup are left out. Bands are 95% intervals, each for its own layer. That of
    a mean is the mean of its cells' intervals, which errs wide. Where layers were left out, the
    line is dotted and the intervals are bars.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: This is no result, or the results' scores differ.

    Example:
        mp.plot.curves(result)
    """
    if is_sweep := hasattr(result, "runs"):
        result = result.results()
    several = isinstance(result, Iterable) and not isinstance(result, xr.Dataset | str)
    summaries = [summary_of(each) for each in (result if several else [result])]
    if len(labels := {summary.score.label for summary in summaries}) != 1:
        found = f"These have {' and '.join(sorted(labels))}" if labels else "There are none"
        raise MechprobeError(f"curves draws results that have one score. {found}.")
    if len(summaries) == 1:
        return draw_own_charts(summaries[0], Summary.curves(summaries[0]))
    return _together(summaries, is_sweep)


def usage(result: xr.Dataset) -> Figure:
    """Draw, by layer, the bits that are held beside the effect of erasing them.

    The effect is the fall in the right answer's log2-probability; what exceeds the placebo's counts
    as used. Bands are 95% intervals, each for its own layer. The bits are the calibrated probe's,
    whatever the map's protocol.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: The result has no erasure test.

    Example:
        mp.plot.usage(mp.erasure(model, task, mp.Erase(layers=[12], positions="last")))
    """
    return _named(result, "usage", "The result has no erasure test. Probe again with --erase.")


def directions(result: xr.Dataset) -> Figure:
    """Draw, by layer, the share of each direction that was swapped, beside the whole cell's.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: No direction was swapped, or the model doesn't tell the pairs apart.

    Example:
        found = mp.patch(model, task, "resid_post", positions="last", along="mean", max_pairs=12)
        mp.plot.directions(found)
    """
    refusal = (
        "The result has no shares of directions. Patch with --along (along=), on pairs that the "
        "model tells apart."
    )
    return _named(result, "directions", refusal)


def dose_response(curve: xr.Dataset) -> Figure:
    """Draw steering's effect and its damage by strength, beside those of random vectors.

    `curve` is what `mechprobe.dose_response` returns. Bands are 95% intervals.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: This is not such a curve.

    Example:
        import torch
        steer = mp.Steer("resid_post", layers=[12], vector=torch.ones(model.cfg.d_model))
        some = task.select(range(6))
        mp.plot.dose_response(mp.dose_response(model, some, steer, answer="yes", rival="no"))
    """
    return _named(curve, "doses", "This is no curve of doses. Give what dose_response returns.")


def predictions(
    result: xr.Dataset,
    *,
    site: str | None = None,
    layer: int | None = None,
    position: int | str | None = None,
) -> Figure:
    """Draw each example's held-out prediction against its true number, at one cell.

    The cell is the best of those at the given `site`, `layer` and `position`. Two targets are also
    drawn against each other, so that latitude and longitude make a map.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: The result has no numeric predictions.

    Example:
        import numpy as np
        x = np.random.default_rng(0).normal(size=(100, 8))
        mp.plot.predictions(mp.probe(mp.as_activations(x, x[:, 0] + x[:, 1], numeric=True)))
    """
    summary = summary_of(result)
    cell = leading_at(summary.result, site, layer, position)
    if not (found := prediction_figures(summary.result, cell)):
        raise MechprobeError(
            "The result has no numeric predictions. Probe a task that was read with --target."
        )
    return draw_own_charts(summary, found["predictions"])


def draw_own_charts(summary: Summary, charts: Charts) -> Figure:
    """One figure of a result's charts, under its headings and above its caveat."""
    note = " ".join(filter(None, [charts.note, summary.small_print()]))
    return draw_charts(replace(charts, note=note), summary.headings(charts.protocol))


def draw_charts(charts: Charts, headings: Sequence[str]) -> Figure:
    """One figure of charts, with one legend."""
    panels = charts.panels
    columns = min(len(panels), 2 if isinstance(panels[0], Scatter) else 3)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(max(3.7 * columns + 0.5, 5.8), 3.2 * rows, headings)
    tied: dict[str, Axes] = {}
    for index, data in enumerate(panels):
        if isinstance(data, Scatter):
            plane = tied.get("plane") if data.shade is not None else None
            panel = figure.add_subplot(rows, columns, index + 1, sharex=plane, sharey=plane)
            tied |= {} if data.shade is None else {"plane": panel}
            _draw_scatter(panel, data)
        else:
            same = tied.get(data.y_label) if charts.shared else None
            panel = tied[data.y_label] = figure.add_subplot(rows, columns, index + 1, sharey=same)
            _draw_chart(panel, data)
        title, x_label, y_label = drawable([data.title, data.x_label, data.y_label], 96)
        panel.set_title(textwrap.fill(title, 48), fontsize=9, **literal())
        panel.set_xlabel(x_label, fontsize=9, **literal())
        panel.set_ylabel(textwrap.fill(y_label, 44), fontsize=9, **literal())
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    marks = [mark for panel in figure.axes for mark in (*panel.lines, *panel.collections)]
    keys = {mark.get_gid(): mark for mark in marks if mark.get_gid()}
    if keys:
        add_legend(figure, list(keys.values()), list(map(str, keys)), charts.note)
    else:
        add_note(figure, [charts.note])
    return figure


def _named(result: xr.Dataset, name: str, refusal: str) -> Figure:
    summary = summary_of(result)
    if not isinstance(charts := summary.figures().get(name), Charts):
        raise MechprobeError(refusal)
    return draw_own_charts(summary, charts)


def _together(summaries: Sequence[Summary], over_tasks: bool) -> Figure:
    """The curves of several results. What they all share goes in the heading."""
    models = {(s.subject()[0], s.result.attrs.get("model_revision")) for s in summaries}
    every = [_traits(summary, revised=len(models) > len(dict(models))) for summary in summaries]
    common = [trait for trait in every[0] if all(trait in own for own in every)]
    charts: dict[str, tuple[Chart, dict[str, list[Series]]]] = {}
    for index, (summary, own) in enumerate(zip(summaries, every, strict=True)):
        name = [trait for trait in own[over_tasks:] if trait not in common]
        name += [f"result {every[: index + 1].count(own)}"] if every.count(own) > 1 else []
        for chart in score_charts(_with_shared_names(summary, summaries), summary.score.label):
            lines = charts.setdefault(chart.title, (chart, {}))[1]
            for series in chart.series:
                words = [*name, series.name] if len(chart.series) > 1 or not name else name
                lines.setdefault(", ".join(words), []).append(series)
    names = list(dict.fromkeys(name for _, lines in charts.values() for name in lines))
    ceilings = {summary.score.maximum for summary in summaries}
    panels = [
        replace(
            chart,
            series=[_mean(same, name, colour(names.index(name))) for name, same in lines.items()],
            ceiling=chart.ceiling if len(ceilings) == 1 else None,
        )
        for chart, lines in charts.values()
    ]
    tasks = list(dict.fromkeys(own[0] for own in every))
    title = tasks[0] if len(tasks) == 1 else plural(len(tasks), "task")
    note = "Bands are 95% intervals across the tasks." if over_tasks and len(tasks) > 1 else ""
    setting = " · ".join(trait for trait in common if trait not in (title, "intact"))
    return draw_charts(Charts("", note, panels, summaries[0].sites_compare), [title, setting])


def _traits(summary: Summary, revised: bool) -> list[str]:
    """The task, and then all else that could set a result apart."""
    about, (task, setting) = summary.result.attrs, summary.headings()
    revision = about.get("revision") or about.get("model_revision", "").split(":")[-1][:8]
    more = [f"revision {revision}"] * revised + ["intact"] * (not edit_names(summary.result))
    return [task, *setting.split(" · "), *summary.extras(), *more]


def _with_shared_names(summary: Summary, summaries: Sequence[Summary]) -> xr.Dataset:
    """Where the curves run along names, such as labels, only those that all results have."""
    steps = summary.result[axis := curve_axis(summary.result)].values
    if steps.dtype.kind in "fiu":
        return summary.result
    if not (shared := set.intersection(*(set(s.result[axis].values) for s in summaries))):
        raise MechprobeError(f"The results share no step of {axis}. Draw each alone.")
    return summary.result.sel({axis: sorted(shared)})


def _mean(same: Sequence[Series], name: str, colour: str) -> Series:
    """The mean of several tasks' curves, with Student's interval."""
    if len(same) == 1:
        return replace(same[0], name=name, colour=colour)
    values = np.stack([series.mean for series in same])
    mean, error = values.mean(0), values.std(0, ddof=1) / len(same) ** 0.5
    margin = error * stdtrit(len(same) - 1, 0.975)
    return Series(name, colour, same[0].x, mean, mean - margin, mean + margin)


def _draw_chart(panel: Axes, chart: Chart) -> None:
    steps = sorted({x for series in chart.series for x in series.x.tolist()})
    stepped = chart.scale == "steps"
    for index, (series, marker) in enumerate(zip(chart.series, itertools.cycle(_MARKERS))):
        named: dict[str, Any] = {"color": series.colour, "label": series.name, "gid": series.name}
        if series.faint:
            panel.plot(series.x, series.mean, linewidth=0.8, zorder=1, **named)
            continue
        gaps = stepped and has_gaps(series.x.tolist())
        apart = gaps or len(series.x) == 1 or bool(chart.names)
        # Bars stand side by side, so that none hides another.
        x = series.x + (0.15 * (index - (len(chart.series) - 1) / 2) if apart and stepped else 0)
        style = "none" if chart.names else ":" if gaps else "--" if series.low is None else "-"
        size = 4 if len(steps) <= 12 else 2
        panel.plot(x, series.mean, ls=style, linewidth=1.3, marker=marker, markersize=size, **named)
        if series.low is None or series.high is None:
            continue
        if apart:
            panel.vlines(x, series.low, series.high, series.colour, alpha=0.4, lw=3)
        else:
            panel.fill_between(x, series.low, series.high, color=series.colour, alpha=0.18, lw=0)
    panel.axhline(0, color="#999999", linewidth=0.7, zorder=0)
    if chart.ceiling is not None:
        panel.axhline(chart.ceiling, color="#777777", lw=0.8, ls=":", gid="possible", zorder=0)
    if chart.scale == "log":
        panel.set_xscale("log")
        panel.minorticks_off()
        ticks = steps[:: math.ceil(len(steps) / 5)]
        panel.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
    elif chart.names:
        panel.set_xticks(steps, drawable(chart.names), rotation=30, ha="right", **literal())
    elif stepped:
        tick_layers(panel.xaxis, steps, most=12)
    if stepped and (len(steps) == 1 or chart.names):
        panel.set_xlim(steps[0] - 0.5, steps[-1] + 0.5)


def _draw_scatter(panel: Axes, points: Scatter) -> None:
    size = float(np.clip(6000 / len(points.x), 1.5, 14))
    style: dict[str, Any] = {"s": size, "alpha": 0.6, "lw": 0, "rasterized": len(points.x) > 5000}
    if points.labels:
        for index, label in enumerate(dict.fromkeys(points.labels)):
            own, marker = [each == label for each in points.labels], _MARKERS[index % len(_MARKERS)]
            x, y = points.x[own], points.y[own]
            panel.scatter(x, y, color=colour(index), marker=marker, gid=label, **style)
    elif points.shade is not None:
        panel.scatter(points.x, points.y, c=points.shade, **style)
    else:
        panel.scatter(points.x, points.y, color=colour(0), **style)
        panel.axline((points.x[0], points.x[0]), slope=1, color="#555555", lw=0.8, ls="--")
