"""The phrases that every summary shares, so that a quantity is always written in one way."""

import math

import numpy as np
import xarray as xr

from mechprobe.arguments import format_indices
from mechprobe.results.cells import Cell, last_index, step_titles
from mechprobe.results.measures import Measure
from mechprobe.results.reading import is_difference, passing, score_of, scores
from mechprobe.results.schema import SIGNIFICANCE_LEVEL
from mechprobe.text import joined, plural, visible

TEST = f"the whole-map test (p ≤ {SIGNIFICANCE_LEVEL})"

_MOST_TARGETS = 4
_MOST_STEPS_NAMED = 3


def decimals(measure: Measure, values: xr.DataArray) -> int:
    """The measure's own; or two, or as many as give the largest of small values two digits."""
    if measure.decimals is not None:
        return measure.decimals
    if measure.percent or values.dtype.kind != "f":
        return 0
    largest = np.abs(values.values[np.isfinite(values.values)]).max(initial=0) or 1
    return int(np.clip(1 - math.floor(math.log10(largest)), 2, 9))


def number(result: xr.Dataset, value: float, *, signed: bool = True) -> str:
    """A score, with its sign where either sign is a finding."""
    score = score_of(result)
    sign = "+" if signed and score.two_sided and not score.centre else ""
    return f"{value:{sign}z.{decimals(score, scores(result))}{'%' if score.percent else 'f'}}"


def amount(result: xr.Dataset, value: float, *, of_possible: bool = False) -> str:
    """A score with its unit, and if asked with the most that is possible."""
    score, text = score_of(result), number(result, value)
    bounded = score.maximum and not score.percent and not is_difference(result)
    if of_possible and bounded and value > -0.005:
        text += f" of {number(result, score.maximum or 0, signed=False)} possible"
    return f"{text} {score.unit}".strip()


def interval(low: float, high: float, form: str = "z.2f") -> str:
    """A 95% interval."""
    return f"95% interval {low:{form}} to {high:{form}}"


def estimate(result: xr.Dataset, cell: Cell) -> str:
    """A cell's score, with its interval where it has one."""
    score = amount(result, cell.value, of_possible=True)
    if math.isnan(cell.low):
        return score
    low, high = (number(result, end, signed=False) for end in (cell.low, cell.high))
    return f"{score} (95% interval {low} to {high})"


def fit(result: xr.Dataset, cell: Cell) -> str:
    """How well a cell's probe predicts, to follow its bits: accuracy and AUROC, or R²."""
    at, parts = result.sel(cell.where), []
    if "accuracy" in at and np.isfinite(at.accuracy):
        parts.append(f"{float(at.accuracy):.0%} accuracy")
    if "auroc" in at and np.isfinite(at.auroc):
        parts.append(f"an AUROC of {float(at.auroc):.2f}")
    if "r2" in at:
        each = [f"{r2:z.2f} for {visible(str(name))}" for name, r2 in at.r2.to_series().items()]
        if len(each) > _MOST_TARGETS:
            each[_MOST_TARGETS:] = [f"{len(each) - _MOST_TARGETS} more"]
        parts.append(f"R² of {joined(each)}")
    return f", with {joined(parts)}" if parts else ""


def count_passing(result: xr.Dataset) -> str:
    """As in "3 of 120 cells pass"."""
    count, size = int(passing(result).sum()), int(scores(result).count())
    return f"{count:,} of {plural(size, 'cell')} {'passes' if count == 1 else 'pass'}"


def along(chosen: xr.DataArray, axis: str) -> np.ndarray:
    """Which steps of an axis have a chosen cell."""
    return chosen.any(set(chosen.dims) - {axis}).values


def layers_of(chosen: xr.DataArray) -> str:
    """The layers that hold chosen cells."""
    layers = sorted(chosen.layer.values[along(chosen, "layer")].tolist())
    if (listed := format_indices(layers)).count(",") > 3:
        return f"{len(layers)} layers from {layers[0]} to {layers[-1]}"
    return f"layer{'s' * (len(layers) > 1)} {listed.replace(',', ', ')}"


def steps_of(result: xr.Dataset, chosen: xr.DataArray, axis: str = "position") -> str:
    """The steps of an axis that hold chosen cells."""
    found, titles = np.flatnonzero(along(chosen, axis)).tolist(), step_titles(result, axis)
    if axis == "position" and (last := last_index(result)) is not None:
        titles[last] = "the last token"
    if len(found) <= _MOST_STEPS_NAMED:
        return joined([titles[step] for step in found])
    every = plural(len(titles), axis.replace("_", " "))
    return f"all {every}" if len(found) == len(titles) else f"{len(found)} of {every}"


def positions_of(result: xr.Dataset) -> str:
    """All of a map's positions: by name if they are few, and else by their count."""
    if (count := result.sizes["position"]) > _MOST_STEPS_NAMED:
        return f"the map's {count:,}"
    return steps_of(result, xr.ones_like(result.position, bool))


def region(result: xr.Dataset, chosen: xr.DataArray) -> str:
    """As in "layers 20-29 of resid_post and mlp_out, at the last token"."""
    if not {"site", "layer", "position"} <= set(chosen.dims):
        return "; ".join(steps_of(result, chosen, str(axis)) for axis in chosen.dims)
    sites = joined(result.site.values[along(chosen, "site")].tolist())
    return f"{layers_of(chosen)} of {sites}, at {steps_of(result, chosen)}"
