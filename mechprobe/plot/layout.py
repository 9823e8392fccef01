"""A map's colours, and how it is cut into flat panels. The figures and the report share these."""

import itertools
from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int
from matplotlib import colormaps
from matplotlib.colors import Colormap, ListedColormap, to_rgba
from numpy.typing import ArrayLike

from mechprobe.locations.sites import site_axis, site_title
from mechprobe.results.cells import step_titles, strength
from mechprobe.results.measures import Measure
from mechprobe.results.reading import axis_title, cell_axes, passing, scores
from mechprobe.results.schema import NAMED_ROLES
from mechprobe.summaries.summary import Summary
from mechprobe.text import visible

ROLE_COLOURS = {"entity": "#b84a00", "template": "#808080"}

_BELOW_ZERO = "#6e655e"
# An axis of more steps than `_MOST_ROWS`, such as neurons, shows only its strongest. Positions
# are all shown.
_MOST_ROWS, _STRONGEST_ROWS = 128, 20


@dataclass(frozen=True)
class Scale:
    """Colours from `low` to `high`. With `categories`, a value is a category's index."""

    low: float
    high: float
    colours: Colormap
    label: str
    percent: bool = False
    categories: tuple[str, ...] = ()


@dataclass(frozen=True)
class Map:
    """One measure of every cell, flattened. `mark_means` says what the marked cells have."""

    values: Float[np.ndarray, " cell"]
    scale: Scale
    marks: Bool[np.ndarray, " cell"] | None = None
    mark_means: str = ""


@dataclass(frozen=True)
class Panel:
    """A grid of cells, which index the flattened map. `axis` says what the `rows` are."""

    title: str
    axis: str
    rows: list[str]
    roles: list[str]
    cells: Int[np.ndarray, "row column"]


@dataclass(frozen=True)
class Across:
    """The panels' columns. Each layer stands at its own number, so that gaps show."""

    title: str
    places: list[int]
    names: list[str]


def maps_of(summary: Summary, whole: xr.Dataset | None = None) -> dict[str, Map]:
    """A map for each measure that is worth drawing, by its column in `cells.csv`.

    A colour means the same score in a difference's two sides, and in a result's map and its
    controls: for one of those, give the `whole`.
    """
    maps, whole = {}, summary.result if whole is None else whole
    for name, (measure, column, inference) in summary.columns.items():
        values = column.values.ravel()
        if measure.categories:
            codes = {category: code for code, category in enumerate(measure.categories)}
            values = np.array([codes.get(value, np.nan) for value in values], float)
        drawable = values.dtype.kind in "fiu" and np.isfinite(values).any()
        if name == summary.score.name or (drawable and not inference):
            alike = ("a", "b") if name in ("a", "b") else (name, f"control_{name}")
            related = [whole[n].values.ravel() for n in alike if n in whole]
            scale = scale_of(measure, np.concatenate(related) if len(related) > 1 else values)
            marks, means = summary.marks(name) or (None, "")
            maps[name] = Map(values, scale, None if marks is None else marks.values.ravel(), means)
    return maps


def scale_of(measure: Measure, values: ArrayLike) -> Scale:
    """Red to blue about the centre, where either sign is a finding; or else darker from zero up."""
    if measure.categories:
        titles, colours = zip(*measure.categories.values(), strict=True)
        return Scale(-0.5, len(titles) - 0.5, ListedColormap(colours), measure.label, False, titles)
    finite, centre = np.ma.masked_invalid(values).compressed() - measure.centre, measure.centre
    lowest, highest = float(finite.min(initial=0)), float(finite.max(initial=0))
    if measure.two_sided:
        reach = max(-lowest, highest, (measure.maximum or 0) / 10 or measure.least) or 1
        low, high = centre - reach, centre + reach
        return Scale(low, high, colormaps["RdBu"], measure.label, measure.percent)
    if (high := measure.maximum or max(highest, measure.least)) <= 0:
        return Scale(lowest or -1, 0, colormaps["YlGnBu"], measure.label)
    # Values below zero turn grey, down to at most minus `high`.
    shares = np.linspace(low := max(lowest, -high), high, 256) / high
    grey = (-shares).clip(min=0)[:, None]
    ramp = (1 - grey) * colormaps["YlGnBu"](shares.clip(min=0)) + grey * to_rgba(_BELOW_ZERO)
    return Scale(low, high, ListedColormap(ramp), measure.label, measure.percent)


def panels_of(result: xr.Dataset) -> tuple[list[Panel], Across]:
    """Layers run across, and heads, neurons or positions down. Other axes get a panel per step."""
    axes = list(cell_axes(result))
    across = "layer" if "layer" in axes else axes[-1]
    rest = [axis for axis in axes if axis != across]
    part = site_axis(result.site.values[0]) if "site" in axes else ""
    down = part if part in rest else rest[-1] if rest else ""
    split = [axis for axis in rest if axis != down]
    cells = scores(result).copy(data=np.arange(result.low.size).reshape(scores(result).shape))
    grid = cells.transpose(*split, ..., across).values
    grid = grid.reshape(-1, result.sizes.get(down, 1), result.sizes[across])

    title, rows, roles = "", [""], [""]
    if down:
        title, rows = axis_title(result, down), _step_names(result, down)
        roles = result.role.values.tolist() if down == "position" else [""] * len(rows)
    if len(rows) > _MOST_ROWS and down != "position":
        # Neurons of one number in two layers have nothing in common, so each column has its own.
        size, passes = (each.values.ravel()[grid] for each in (strength(result), passing(result)))
        order = np.lexsort((-size, ~passes), axis=1)[:, :_STRONGEST_ROWS]
        grid = np.take_along_axis(grid, order, axis=1)
        title = f"{title}, by rank (of {len(rows):,})"
        rows, roles = [f"#{rank + 1}" for rank in range(_STRONGEST_ROWS)], roles[:_STRONGEST_ROWS]

    names = [step_titles(result, axis) for axis in split]
    if split == ["site"]:
        names = [list(map(site_title, names[0]))]
    panels = [
        Panel(" at ".join(words), title, rows, roles, own)
        for words, own in zip(itertools.product(*names), grid, strict=True)
    ]
    title = axis_title(result, across)
    if across.endswith("layer"):
        return panels, Across(title, result[across].values.tolist(), [])
    return panels, Across(title, list(range(result.sizes[across])), _step_names(result, across))


def _step_names(result: xr.Dataset, axis: str) -> list[str]:
    """Short names. A position has its own, or its token and its number."""
    steps = result[axis].values.tolist()
    if axis != "position":
        return [visible(step) if isinstance(step, str) else f"{step:g}" for step in steps]
    return [
        visible(token) if role in NAMED_ROLES else f"{visible(token).strip()} ({number})"
        for token, role, number in zip(result.token.values, result.role.values, steps, strict=True)
    ]
