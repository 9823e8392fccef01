"""What a result declares: its axes, its measures and the maps that it holds beside its own."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import xarray as xr

from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError
from mechprobe.results.measures import STANDARD, Measure
from mechprobe.results.schema import INFERENCE, SIGNIFICANCE_LEVEL, attribute, with_attributes
from mechprobe.storage.formats import RESULT
from mechprobe.storage.old_results import result_version


class Column(NamedTuple):
    """A measure's values, by cell. `inference` marks the end of an interval, or a p-value."""

    measure: Measure
    values: xr.DataArray
    inference: bool


def check_result(given: Any, source: object = "The result") -> xr.Dataset:
    """A result in today's format, with every axis of its map. Anything else is refused."""
    result = getattr(given, "result", given)  # What `accuracy` returns holds one.
    known = isinstance(result, xr.Dataset) and (stored := result_version(result)) is not None
    if known:  # A file that was opened with plain xarray has not been migrated.
        result = RESULT.migrate(result, stored, source)
    if not known or not {score_of(result).name, *INFERENCE, "pointwise"} <= set(result):
        raise MechprobeError(
            f"This {type(given).__name__} is not a result. "
            "Give what an analysis such as probe returns, or load_result."
        )
    for axis in result.attrs["axes"].split():
        if not result.sizes.get(axis):
            raise MechprobeError(
                f"The result has lost its {axis} axis. "
                f"Select with a list, which keeps it: result.sel({axis}=[...])."
            )
    return result


def cell_axes(result: xr.Dataset) -> tuple[str, ...]:
    """The axes of a result's map."""
    return tuple(result.attrs["axes"].split())


def axis_title(result: xr.Dataset, axis: str) -> str:
    """What figures call an axis."""
    return str(result[axis].attrs.get("long_name", axis.replace("_", " ").capitalize()))


def unit_of(result: xr.Dataset) -> str:
    """What was scored: `example` or `pair`."""
    return str(result.excerpt.dims[0])


def score_of(result: xr.Dataset) -> Measure:
    """A result's main measure. The most bits possible depend on its labels."""
    score = Measure(**attribute(result, "metric"))
    return replace(score, interval="", maximum=result.attrs.get(f"max_{score.name}", score.maximum))


def measure_of(result: xr.Dataset, name: str) -> Measure:
    """What one of a result's variables is."""
    if name == (score := score_of(result)).name:
        return score
    declared = {each["name"]: Measure(**each) for each in attribute(result, "measures")}
    measure = (STANDARD | declared).get(
        name, Measure(name, "", name.replace("_", " ").capitalize())
    )
    return replace(measure, interval=f"{name}_") if measure.interval is None else measure


def scores(result: xr.Dataset) -> xr.DataArray:
    """The map of the score. A cell that wasn't measured is NaN."""
    return result[score_of(result).name].transpose(*cell_axes(result))


def columns(result: xr.Dataset) -> dict[str, Column]:
    """All that a result holds per cell, the score first. A measure per target comes for each."""
    axes = cell_axes(result)
    names = [
        name
        for name in dict.fromkeys([score_of(result).name, "low", "high", "accuracy", "p_value"])
        | dict.fromkeys(map(str, result))
        if name in result and set(result[name].dims) - {"target"} == set(axes)
    ]
    measures = {name: measure_of(result, name) for name in names}
    ends = {f"{m.interval}{end}": (m, end) for m in measures.values() for end in INFERENCE}
    found = {}
    for name in names:
        values = result[name].transpose(*axes, ...)
        if "target" not in values.dims:
            found[name] = Column(measures[name], values, name in ends)
            continue
        whole, end = ends.get(name, (measures[name], ""))
        for target in result.target.values.tolist():
            stem = f"{whole.name}_{target}"  # As in r2_latitude and r2_latitude_low.
            own = replace(whole, name=stem, title=f"{whole.title} of {target}", interval=f"{stem}_")
            found[f"{stem}_{end}" if end else stem] = Column(
                own, values.sel(target=target), bool(end)
            )
    return found


def part(result: xr.Dataset, prefix: str, score: Measure) -> xr.Dataset:
    """The variables whose names begin so, such as `patch_`, as a result of their own."""
    own = {str(name).removeprefix(prefix): name for name in result if str(name).startswith(prefix)}
    axes = set(cell_axes(result))
    others = [name for name in result if set(result[name].dims) - {"target"} == axes]
    chosen = result.drop_vars(others).assign({name: result[stored] for name, stored in own.items()})
    return with_attributes(chosen, metric=asdict(score))


def controls(result: xr.Dataset) -> list[str]:
    """The names of the control maps that a result holds."""
    return result.control.values.tolist() if "control" in result.dims else []


def control_map(result: xr.Dataset, control: str) -> xr.Dataset:
    """A control's measures, under the names that the main map uses."""
    if not controls(result):
        raise MechprobeError("The result has no controls. Probe again with --controls.")
    chosen = result.sel(control=choose("control", control, controls(result)), drop=True)
    return part(chosen, "control_", score_of(result))


def is_difference(result: xr.Dataset) -> bool:
    """Whether the scores are one map minus another."""
    return result.attrs.get("kind") == "difference"


def is_tested(result: xr.Dataset) -> bool:
    """Whether the analysis gave its cells a whole-map test."""
    return bool(result.p_value.notnull().any())


def passing(result: xr.Dataset) -> xr.DataArray:
    """Which cells stand out from chance, allowing for the whole map."""
    return (result.p_value <= SIGNIFICANCE_LEVEL).transpose(*cell_axes(result))


def edit_names(result: xr.Dataset) -> list[str]:
    """The names of a result's edits, with a count where several share one."""
    counts = Counter(edit["name"] for edit in attribute(result, "edits"))
    return [name if n == 1 else f"{name} \N{MULTIPLICATION SIGN}{n}" for name, n in counts.items()]
