"""The numbers of a run, for the page's scripts: its cells, and the views that draw them."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int
from matplotlib.colors import to_hex

from mechprobe.analyses.probing.summary import about_control, control_title
from mechprobe.pages.packing import pack
from mechprobe.plot.layout import ROLE_COLOURS, Map, maps_of, panels_of
from mechprobe.results.cells import last_index, spoken_order, step_titles
from mechprobe.results.reading import cell_axes, control_map, controls, scores
from mechprobe.summaries.figures import Chart, Charts, Diagram, Maps, Node, Scatter
from mechprobe.summaries.phrases import decimals
from mechprobe.summaries.summary import Summary

_MOST_POINTS = 3000

_Cells = Int[np.ndarray, " shown"]


def run_numbers(summary: Summary) -> str:
    """The maps and charts of a result, packed. A cell is an index into the flattened map."""
    result, figures = summary.result, summary.figures()
    axes, opening, (panels, across) = cell_axes(result), summary.opening_cell, panels_of(result)
    sources = {"": summary} | {n: Summary(control_map(result, n)) for n in controls(result)}
    start = {axis: result.get_index(axis).get_loc(opening.where[axis]) for axis in axes}
    first = np.ravel_multi_index(tuple(start.values()), scores(result).shape)
    shown = np.union1d([panel.cells for panel in panels], first)
    numbers = {
        "headings": summary.headings(),
        "caveat": summary.small_print(),
        "noun": summary.noun,
        "chartsFirst": all(isinstance(figure, Charts) for figure in figures.values()),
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
        "opening": start,
        "sources": {name: _source(summary, name, own, shown) for name, own in sources.items()},
        "views": list(_views(sources, [f for f in figures.values() if isinstance(f, Maps)], shown)),
        "transcripts": summary.transcripts(),
        "diagram": next(map(_diagram, summary.diagrams().values()), None),
        "sections": [
            _section(charts, summary.headings(charts.protocol), summary.small_print())
            for name, charts in figures.items()
            if isinstance(charts, Charts) and (name != "curves" or "layer" not in axes)
        ],
    }
    return pack(json.dumps(numbers, separators=(",", ":"), default=_plain).encode())


def _source(main: Summary, control: str, summary: Summary, shown: _Cells) -> dict[str, Any]:
    """The columns of the model's map or of a control's, and how to tell them for one cell."""
    lines = [
        {
            "name": name,
            "title": measure.label,
            "prefix": measure.interval,
            "digits": decimals(measure, values),
            "percent": measure.percent,
            "unit": measure.unit,
            "signed": measure.two_sided and not measure.centre,
            "test": summary.test_of(name),
            "categories": {code: title for code, (title, _) in measure.categories.items()},
        }
        for name, (measure, values, inference) in summary.columns.items()
        if not inference
    ]
    about = about_control(main, control) if control else (main.headings(), main.small_print())
    return {
        "columns": {
            n: _by_cell(c.values.values.ravel(), shown) for n, c in summary.columns.items()
        },
        "lines": lines,
        "curves": _section(summary.curves(), *about)
        if "layer" in summary.result.low.dims
        else None,
    }


def _by_cell(values: np.ndarray | None, shown: _Cells) -> Any:
    """A list of all cells' values; or where the maps show only some cells, theirs by index."""
    if values is None or len(values) == len(shown):
        return values
    return dict(zip(shown.tolist(), _plain(values[shown]), strict=True))


def _views(sources: dict[str, Summary], own: list[Maps], shown: _Cells) -> Iterator[dict[str, Any]]:
    """What the menu offers: the analysis's own maps, each measure, and each control."""
    maps = maps_of(main := sources[""])
    # Two maps fit side by side. A further one has its own place in the menu.
    offered = {tuple(each.columns.values())[:2]: each.title for each in own}
    offered |= {(name,): each.scale.label for name, each in maps.items()}
    for names, title in offered.items():
        drawn = [_map(name, maps[name], shown, *main.about(name)) for name in names if name in maps]
        yield {"id": "-".join(names), "title": title, "source": "", "maps": drawn}
    for name in filter(None, sources):
        control = maps_of(sources[name], main.result)[main.score.name]
        drawn = [_map(main.score.name, control, shown, *about_control(main, name))]
        title = control_title(name)
        yield {"id": name, "title": title[0].upper() + title[1:], "source": name, "maps": drawn}


def _map(name: str, own: Map, shown: _Cells, headings: list[str], caveat: str) -> dict[str, Any]:
    """The values are the column's own, unless they stand for categories."""
    scale = own.scale
    steps = np.linspace(0, 1, len(scale.categories) or 64)
    return {
        "column": name,
        "headings": headings,
        "caveat": caveat,
        "codes": _by_cell(own.values if scale.categories else None, shown),
        "marks": _by_cell(None if own.marks is None else own.marks.astype(int), shown),
        "markMeans": own.mark_means,
        "scale": vars(scale) | {"colours": [to_hex(colour) for colour in scale.colours(steps)]},
    }


def _section(charts: Charts, headings: list[str], caveat: str) -> dict[str, Any]:
    panels = list(map(_panel, charts.panels))
    return vars(charts) | {"panels": panels, "headings": headings, "caveat": caveat}


def _diagram(data: Diagram) -> dict[str, Any]:
    links = [vars(link) | {"width": data.width(link)} for link in data.links]
    shape = {"largest": data.largest, "colours": data.COLOURS, "box": [Node.WIDTH, Node.HEIGHT]}
    return vars(data) | shape | {"links": links}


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
