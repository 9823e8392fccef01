"""Figures as data. `plot/` draws them with matplotlib, and the report with Vega-Lite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import xarray as xr
from jaxtyping import Float

from mechprobe.locations.sites import site_title
from mechprobe.results.cells import position_groups, ranked
from mechprobe.results.reading import axis_title, cell_axes, is_difference, score_of
from mechprobe.text import visible

# Okabe and Ito's colours, which stay apart under colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")

_MOST_NEURONS = 15

Values = Float[np.ndarray, " point"]


@dataclass(frozen=True)
class Maps:
    """Heatmaps that belong together: by its heading, each one's column in `cells.csv`."""

    title: str
    columns: Mapping[str, str]


@dataclass(frozen=True)
class Series:
    """One curve, with its 95% interval where it has one. `faint` ones of one name share a key."""

    name: str
    colour: str
    x: Values
    mean: Values
    low: Values | None = None
    high: Values | None = None
    faint: bool = False


@dataclass(frozen=True)
class Chart:
    """Curves that share their axes. `ceiling` is the highest value possible.

    On a scale of `steps`, such as layers, x holds whole numbers, and those left out show as gaps.
    With `names`, x numbers those, and the points are not joined.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    ceiling: float | None = None
    scale: Literal["steps", "linear", "log"] = "steps"
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Scatter:
    """A point per example, coloured by its `shade` or its label.

    With neither, `x` is the truth and `y` its prediction.
    """

    title: str
    x_label: str
    y_label: str
    x: Values
    y: Values
    shade: Values | None = None
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Charts:
    """One figure's panels, with the `note` that explains them.

    `shared` panels have one y axis. `protocol` is given where it may not be the result's own.
    """

    title: str
    note: str
    panels: Sequence[Chart | Scatter]
    shared: bool = False
    protocol: str = ""


@dataclass(frozen=True)
class Node:
    """A box in a diagram. One that stands for a `head` has its layer and its number."""

    name: str
    x: int
    y: int
    head: tuple[int, int] | None

    WIDTH: ClassVar[float] = 0.86
    HEIGHT: ClassVar[float] = 0.46


@dataclass(frozen=True)
class Link:
    """A line through these points."""

    name: str
    x: Values
    y: Values
    value: float
    dashed: bool


@dataclass(frozen=True)
class Diagram:
    """A graph, laid out in columns and rows. `label` says what its links' values are."""

    title: str
    note: str
    label: str
    nodes: Sequence[Node]
    links: Sequence[Link]

    # Of the lowest value, of zero and of the highest.
    COLOURS: ClassVar[tuple[str, ...]] = (PALETTE[0], "#b8b8b8", PALETTE[1])

    @cached_property
    def largest(self) -> float:
        """How far the scale reaches from zero: at least so far that noise stays pale."""
        return max([0.05, *(abs(link.value) for link in self.links)])

    def width(self, link: Link) -> float:
        """A link's width, in points."""
        return 0.5 + 4 * (abs(link.value) / self.largest) ** 0.5


def colour(index: int) -> str:
    """The colour of a chart's curve of this number."""
    return PALETTE[index % len(PALETTE)]


def series_of(result: xr.Dataset, variable: str, name: str, colour: str) -> Series:
    """The curve of a variable that has one axis, with its interval if the result holds one."""
    prefix = "" if variable == score_of(result).name else f"{variable}_"
    (axis,) = result[variable].dims
    steps = result[axis].values
    x = steps if steps.dtype.kind in "fiu" else np.arange(len(steps))
    order = np.argsort(x)
    parts = (variable, f"{prefix}low", f"{prefix}high")
    mean, low, high = (result[part].values[order] if part in result else None for part in parts)
    return Series(name, colour, x[order], np.asarray(mean), low, high)


def curve_axis(result: xr.Dataset) -> str:
    """What curves run along: the layers, or else the first axis."""
    return "layer" if "layer" in cell_axes(result) else cell_axes(result)[0]


def score_charts(result: xr.Dataset, label: str) -> list[Chart]:
    """The score's curves: a chart per site, a curve per position and source.

    Along any other axis, such as heads, each point is the strongest step's.
    """
    axes, across, score = cell_axes(result), curve_axis(result), score_of(result)
    others = [axis for axis in axes if axis not in (across, "site", "position", "source")]
    groups = _position_curves(result) if "position" in axes else {score.title: []}
    sources = result.source.values.tolist() if "source" in set(axes) - {across} else [None]
    lines = [(name, source) for name in groups for source in sources]

    def curve(own: xr.Dataset, name: str, source: Any, index: int) -> Series:
        own = own[[score.name, "low", "high"]]
        # A mean's error is at most the mean of its parts' errors, however they are correlated.
        # The pointwise values would give too narrow a band: they don't show what folds share.
        if positions := groups[name]:
            own = own.isel(position=positions).mean("position", skipna=False, keep_attrs=True)
        if source is not None:
            own, name = own.sel(source=source), f"{name} to {visible(str(source))}"
        if others:
            size = abs(own[score.name] - score.centre) if score.two_sided else own[score.name]
            own = own.isel(size.fillna(-np.inf).argmax(others))
        return series_of(own, score.name, name, colour(index))

    steps = result[across].values
    which = "".join(f", strongest {axis_title(result, axis).lower()}" for axis in others)
    sites = result.site.values.tolist() if "site" in axes else []
    return [
        Chart(
            title + which,
            axis_title(result, across),
            label,
            [curve(own, *line, index) for index, line in enumerate(lines)],
            None if is_difference(result) else score.maximum or None,
            "linear" if steps.dtype.kind == "f" else "steps",
            [] if steps.dtype.kind in "fiu" else [visible(str(step)) for step in steps],
        )
        for title, own in [(site_title(s), result.sel(site=s)) for s in sites]
        or [(score.title, result)]
    ]


def strongest_neurons(result: xr.Dataset, label: str) -> dict[str, Charts]:
    """A map has no room for the neurons' numbers, so a chart names those that stand out."""
    if not {"layer", "neuron"} <= set(cell_axes(result)):
        return {}
    cells = ranked(result, _MOST_NEURONS)
    names = [f"{cell.where['layer']}.{cell.where['neuron']}" for cell in cells]
    if result.sizes.get("position", 1) > 1:
        tokens = (result.token.sel(position=cell.where["position"]).item() for cell in cells)
        names = [f"{n} at {visible(t).strip()}" for n, t in zip(names, tokens, strict=True)]
    numbers = np.array([(cell.value, cell.low, cell.high) for cell in cells]).T
    series = Series(score_of(result).title, PALETTE[0], np.arange(len(cells)), *numbers)
    title = f"The {len(cells)} strongest of {result.low.size:,}"
    chart = Chart(title, "Layer and neuron", label, [series], names=names)
    note = "Those that pass come first. Bars are 95% intervals. The largest of many reads large."
    return {"neurons": Charts("The strongest neurons", note, [chart])}


def _position_curves(result: xr.Dataset) -> dict[str, list[int]]:
    """The groups of the sweep's table, by their names in a legend, less cue and chat markup."""
    groups = position_groups(result)
    if result.sizes["position"] == 1:
        groups = dict(list(groups.items())[:1]) or {"other": [0]}
    elif set(groups) - {"cue", "template"}:
        groups = {name: at for name, at in groups.items() if name not in ("cue", "template")}
    roles = ("entity", "other", "cue", "template")
    names = {"last": "last token"} | {role: f"{role} tokens (mean)" for role in roles}
    return {names.get(name, visible(name)): at for name, at in groups.items()}
