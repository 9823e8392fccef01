"""Finding, ranking and naming the cells of a result."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mechprobe.arguments import choose, format_indices
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import TWINS_DIFFER
from mechprobe.locations.sites import site_axis
from mechprobe.results.reading import (
    axis_title,
    cell_axes,
    passing,
    score_of,
    scores,
    unit_of,
)
from mechprobe.results.schema import INFERENCE, NAMED_ROLES, SIGNIFICANCE_LEVEL
from mechprobe.text import visible


@dataclass(frozen=True)
class Cell:
    """One cell of a map, with its score.

    `where` is what `result.sel` takes to find it, and `words` names its step along each axis.
    """

    where: Mapping[str, Any]
    words: Mapping[str, str]
    value: float
    low: float
    high: float
    p_value: float

    @property
    def passes(self) -> bool:
        """Whether the cell stands out from chance, allowing for the whole map."""
        return self.p_value <= SIGNIFICANCE_LEVEL

    @property
    def component(self) -> str:
        """The site and layer in short, such as `mlp_out 27`, or `head 9.6` for layer 9's head 6."""
        site, layer = self.where["site"], self.where["layer"]
        if (axis := site_axis(site)) in self.where:
            return f"{axis} {layer}.{self.where[axis]}"
        return f"{site} {layer}"

    def __str__(self) -> str:
        return ", ".join(self.words[axis] for axis in spoken_order(list(self.words)))


def spoken_order(axes: Sequence[str]) -> list[str]:
    """The order in which a cell's name gives its axes: the position comes last."""
    return sorted(axes, key=lambda axis: axis == "position")


def step_titles(result: xr.Dataset, axis: str) -> list[str]:
    """Each step of an axis in words, such as "layer 3" or "the last token"."""
    steps = result[axis].values.tolist()
    if axis == "position":
        return list(
            map(position_title, *(result[c].values.tolist() for c in ("token", "role")), steps)
        )
    if axis == "site":
        return steps
    title = axis_title(result, axis)
    return [
        f"{title[:1].lower()}{title[1:]} "
        + (f'"{visible(step)}"' if isinstance(step, str) else f"{step:g}")
        for step in steps
    ]


def position_title(token: str, role: str, number: int) -> str:
    """A position in words."""
    if role == "last":
        return "the last token"
    if role != "span":
        return f'token "{visible(token).strip()}" (position {number})'
    if token == "all":
        return "all tokens together"
    if token == TWINS_DIFFER:
        return "the place where the twins differ"
    span, _, end = visible(token).rpartition(":")
    if span and end in ("first", "last"):
        return f'the {end} token of "{span}"'
    return f'the span "{visible(token)}"'


def last_index(result: xr.Dataset) -> int | None:
    """Where the prompt's last token lies among the positions, if it is one of them."""
    positions = result.position.values.tolist() if "position" in result.dims else []
    last = result.attrs["last_position"]
    return positions.index(last) if last in positions else None


def position_groups(result: xr.Dataset) -> dict[str, list[int]]:
    """The positions that tables and curves show: the last token, each named one and each role.

    The last token is unlike any other, so it stays out of the means of the question's own words.
    """
    last, roles = last_index(result), result.role.values.tolist()
    groups = {} if last is None else {"last": [last]}
    tokens = [index for index, role in enumerate(roles) if role not in NAMED_ROLES]
    if tokens != [last]:  # One token can't speak for its role.
        for role in ("entity", "other", "cue", "template"):
            apart = last if role in ("entity", "other") else None
            if own := [index for index in tokens if roles[index] == role and index != apart]:
                groups[role] = own
    for index, (token, role) in enumerate(zip(result.token.values.tolist(), roles, strict=True)):
        if role in NAMED_ROLES and (role, index) != ("last", last):
            groups[f"{token} (span)" if token in groups else token] = [index]
    return groups


def ranked(result: xr.Dataset, count: int, among: xr.DataArray | None = None) -> list[Cell]:
    """The first `count` cells: those that pass before the rest, then by score or by its size."""
    axes = cell_axes(result)
    numbers = [scores(result).values, *(result[name].transpose(*axes).values for name in INFERENCE)]
    size = strength(result).values.ravel()
    order = np.lexsort((-size, ~passing(result).values.ravel()))
    if among is not None:
        order = order[among.broadcast_like(result.low).transpose(*axes).values.ravel()[order]]
    measured = order[~np.isnan(size[order])]
    order = measured[:count] if measured.size else order[:1]
    steps = [result[axis].values.tolist() for axis in axes]
    titles = [step_titles(result, axis) for axis in axes]
    return [
        Cell(
            dict(zip(axes, map(operator.getitem, steps, index), strict=True)),
            dict(zip(axes, map(operator.getitem, titles, index), strict=True)),
            *(float(values[index]) for values in numbers),
        )
        for index in zip(*np.unravel_index(order, numbers[0].shape), strict=True)
    ]


def strength(result: xr.Dataset) -> xr.DataArray:
    """What cells are ranked by: the score, or its size where either sign is a finding."""
    score = score_of(result)
    return abs(scores(result) - score.centre) if score.two_sided else scores(result)


def lowest_at(result: xr.Dataset, cell: Cell, count: int) -> pd.DataFrame:
    """The examples or pairs with the lowest scores of their own at a cell."""
    name, unit = score_of(result).name, unit_of(result)
    table = pd.DataFrame(
        {
            "row": pd.array([row if row >= 0 else None for row in result.row.values], "Int64"),
            "label": result.label.values,
            name: result.pointwise.sel(cell.where).values.astype(float),
            "excerpt": result.excerpt.values,
        },
        index=pd.Index(result[unit].values, name=unit),
    )
    table = table.dropna(subset=name).sort_values(name, kind="stable").head(count)
    table.attrs["cell"] = str(cell)
    return table


def narrow(
    result: xr.Dataset, site: str | None, layer: int | None, position: int | str | None
) -> xr.Dataset:
    """The part of a result at this site, layer and position. `None` keeps all of an axis."""
    for axis, given in (("site", site), ("layer", layer), ("position", position)):
        if given is not None and axis not in cell_axes(result):
            raise MechprobeError(f"The result has no {axis} axis. Leave {axis} out.")
    if site is not None:
        result = result.sel(site=[choose("site", site, result.site.values.tolist())])
    if layer is not None:
        result = result.isel(layer=[find_layer(result.layer.values.tolist(), layer)])
    if position is not None:
        tokens, numbers = result.token.values.tolist(), result.position.values.tolist()
        last = result.attrs["last_position"]
        result = result.isel(position=[find_position(tokens, numbers, position, last)])
    return result


def find_layer(layers: Sequence[int], layer: int) -> int:
    """Where a layer lies among those that were probed."""
    if layer not in layers:
        raise MechprobeError(
            f"Layer {layer!r} wasn't probed. Choose from {format_indices(layers)}."
        )
    return layers.index(layer)


def find_position(
    tokens: Sequence[str], numbers: Sequence[int], position: int | str, last: int
) -> int:
    """Where a position lies, given its number, its token or name, or a count from the end.

    `last` is the number of the prompt's last token, which "last" selects.
    """
    if position == "last":
        found = [i for i, number in enumerate(numbers) if number == last]
    elif isinstance(position, str):
        found = [i for i, token in enumerate(tokens) if token == position] or [
            i for i, token in enumerate(tokens) if token.strip() == position
        ]
    elif position in range(-len(tokens), 0):
        found = [len(tokens) + operator.index(position)]
    else:
        found = [i for i, number in enumerate(numbers) if number == position]
    if len(found) != 1:
        listed = ", ".join(f"{numbers[i]} {tokens[i]!r}" for i in found or range(len(tokens)))
        fault = "names several positions" if found else "wasn't probed"
        raise MechprobeError(f"Position {position!r} {fault}. Give a number from: {listed}.")
    return found[0]
