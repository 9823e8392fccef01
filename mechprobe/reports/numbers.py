"""The numbers of a run, for the page's scripts: its cells, and the views that draw them."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from mechprobe.analyses.probing.summary import control_title
from mechprobe.pages.packing import pack
from mechprobe.plot.layout import ROLE_COLOURS, Map, maps_of, panels_of
from mechprobe.results.cells import last_index, spoken_order, step_titles
from mechprobe.results.reading import cell_axes, control_map, controls
from mechprobe.summaries.figures import Chart, Charts, Maps, Scatter
from mechprobe.summaries.phrases import decimals
from mechprobe.summaries.summary import Summary

_MOST_POINTS = 3000


def run_numbers(summary: Summary) -> str:
    """The maps and charts of a result, packed. A cell is an index into the flattened map."""
    result, figures = summary.result, summary.figures()
    axes, opening, (panels, across) = cell_axes(result), summary.opening_cell, panels_of(result)
    sources = {"": summary} | {n: Summary(control_map(result, n)) for n in controls(result)}
    numbers = {
        "headings": summary.headings(),
        "caveat": summary.caveat,
        "axes": {axis: result[axis].values.tolist() for axis in axes},
        "titles": {axis: step_titles(result, axis) for axis in spoken_order(axes)},
        # What else names the steps of an axis, such as a position's token and role.
        "along": {
            name: [values.dims[0], values.values.tolist()]
            for name, values in result.coords.items()
            if name not in axes and values.ndim == 1 and values.dims[0] in axes
        },
        "last": last_index(result),
        "panels": panels,
        "across": across,
        "roleColours": ROLE_COLOURS,
        "opening": {axis: result.get_index(axis).get_loc(opening.where[axis]) for axis in axes},
        "sources": {name: _source(source) for name, source in sources.items()},
        "views": list(_views(sources, [f for f in figures.values() if isinstance(f, Maps)])),
        "transcripts": summary.transcripts(),
        "sections": [
            _section(charts)
            for name, charts in figures.items()
            if isinstance(charts, Charts) and (name != "curves" or "layer" not in axes)
        ],
    }
    return pack(json.dumps(numbers, separators=(",", ":"), default=_plain).encode())


def _source(summary: Summary) -> dict[str, Any]:
    """The columns of the model's map or of a control's, and how to tell them for one cell."""
    lines = [
        {
            "name": name,
            "title": measure.label,
            "prefix": measure.interval,
            "digits": decimals(measure, values),
            "percent": measure.percent,
        }
        for name, (measure, values, inference) in summary.columns.items()
        if not inference
    ]
    return {
        "columns": {name: column.values.values.ravel() for name, column in summary.columns.items()},
        "lines": lines,
        "curves": _section(summary.curves()) if "layer" in cell_axes(summary.result) else None,
    }


def _views(sources: dict[str, Summary], own: list[Maps]) -> Iterator[dict[str, Any]]:
    """What the menu offers: the analysis's own maps, each measure, and each control."""
    maps = maps_of(main := sources[""])
    # Two maps fit side by side. A further one has its own place in the menu.
    shown = {tuple(each.columns.values())[:2]: each.title for each in own}
    shown |= {(name,): each.scale.label for name, each in maps.items()}
    for names, title in shown.items():
        drawn = [_map(name, maps[name]) for name in names if name in maps]
        yield {"id": "-".join(names), "title": title, "source": "", "maps": drawn}
    for name in filter(None, sources):
        drawn = [_map(main.score.name, maps_of(sources[name], main.result)[main.score.name])]
        title = control_title(name)
        yield {"id": name, "title": title[0].upper() + title[1:], "source": name, "maps": drawn}


def _map(name: str, shown: Map) -> dict[str, Any]:
    """The values are the column's own, unless they stand for categories."""
    scale = shown.scale
    steps = np.linspace(0, 1, len(scale.categories) or 64)
    return {
        "column": name,
        "codes": shown.values if scale.categories else None,
        "marks": None if shown.marks is None else shown.marks.astype(int),
        "markMeans": shown.mark_means,
        "scale": vars(scale) | {"colours": [to_hex(colour) for colour in scale.colours(steps)]},
    }


def _section(charts: Charts) -> dict[str, Any]:
    return vars(charts) | {"panels": list(map(_panel, charts.panels))}


def _panel(panel: Chart | Scatter) -> dict[str, Any]:
    """A page draws an even sample of a scatter plot's points."""
    if isinstance(panel, Chart):
        return vars(panel)
    kept = np.linspace(0, len(panel.x) - 1, min(len(panel.x), _MOST_POINTS)).round().astype(int)
    fields = {k: v[kept] if isinstance(v, np.ndarray) else v for k, v in vars(panel).items()}
    return fields | {"total": len(panel.x)}


def _plain(value: Any) -> Any:
    """Six digits of each number. JSON has no NaN or infinity, so those become null."""
    if dataclasses.is_dataclass(value):
        return vars(value)
    if value.dtype.kind != "f":
        return value.tolist()
    return [float(f"{v:.6g}") if math.isfinite(v) else None for v in value.tolist()]
