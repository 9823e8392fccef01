"""`compare`: one map minus another, paired by example."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from mechprobe.arguments import format_indices
from mechprobe.errors import MechprobeError
from mechprobe.probes.protocols import RETIRED
from mechprobe.results.cells import last_index
from mechprobe.results.measures import Measure
from mechprobe.results.reading import (
    cell_axes,
    check_result,
    edit_names,
    is_difference,
    measure_of,
    score_of,
    scores,
    unit_of,
)
from mechprobe.results.schema import NAMED_ROLES, Axis, attribute, build_result
from mechprobe.stats.groups import encode
from mechprobe.stats.intervals import Z_95, PerCell, interval
from mechprobe.stats.whole_map import whole_map_p

# Attributes that speak of one side's findings.
_NOT_SHARED = ("edited", "erasure", "headline", "notes")
_IDENTIFYING = {"label": "labels", "truth": "targets", "donor": "donors", "recipient": "recipients"}


def compare(a: xr.Dataset, b: xr.Dataset) -> xr.Dataset:
    """The scores of `a` minus those of `b`, with 95% intervals and two-sided whole-map p-values.

    Both must have scored the same examples or pairs, in one order and one metric, at the same
    cells. Probes must share an estimator and a seed. Chat markup that only one has is left out.

    Returns:
        A result whose scores are differences. `a` and `b` hold the two maps themselves.

    Raises:
        MechprobeError: The two differ in their examples, cells, metric, estimator or seed.

    Example:
        skipped = mp.probe(model, task, positions="last", edits=[mp.Skip("mlp_out", 10)])
        change = mp.compare(skipped, result)
    """
    a, b = check_result(a), check_result(b)
    _check_methods(a, b)
    a, b = _same_cells(_scored(a), _scored(b))
    warnings = _check_examples(a, b)

    unit, axes, score = unit_of(a), cell_axes(a), score_of(a)
    first, second = (r.pointwise.transpose(unit, *axes).values for r in (a, b))
    pointwise, groups = torch.from_numpy(first - second), a.group.values.tolist()
    mean, _, high = interval(pointwise, groups)
    margin, t = high - mean, None
    if any(result.attrs.get("estimator", "").startswith("calibrated") for result in (a, b)):
        units = _count_units(zip(groups, a.label.values, strict=True))
        margin = _with_training_noise(margin, units) * pointwise.nan_to_num(0).any(0)
        t = (Z_95 * mean / margin).nan_to_num(0)
    p_value = whole_map_p(pointwise, groups, int(a.attrs.get("seed", 0)), two_sided=True, t=t)
    others = [measure_of(a, str(name)) for name in a if name in b and name != score.name]
    others = [m for m in others if m.subtracts and set(axes) <= set(a[m.name].dims)]
    values: dict[str, Any] = {
        score.name: mean,
        "low": mean - margin,
        "high": mean + margin,
        "p_value": p_value.where(~mean.isnan(), mean),
        "a": scores(a).values,
        "b": scores(b).values,
    } | {
        m.name: a[m.name].transpose(*axes, ...).values - b[m.name].transpose(*axes, ...).values
        for m in others
    }
    warnings += [warning for result in (a, b) for warning in attribute(result, "warnings")]
    return build_result(
        replace(Measure(**attribute(a, "metric")), two_sided=True, centre=0),
        values,
        pointwise.numpy(),
        _axis(a, unit),
        [_axis(a, axis) for axis in axes],
        _attributes(a, b) | {"warnings": list(dict.fromkeys(warnings))},
        measures=others,
        targets=_targets(a),
    )


def _axis(result: xr.Dataset, name: str) -> Axis:
    along = {str(n): c.values.tolist() for n, c in result.coords.items() if c.dims == (name,)}
    return Axis(name, along.pop(name), result[name].attrs.get("long_name", ""), along)


def _attributes(a: xr.Dataset, b: xr.Dataset) -> dict[str, Any]:
    """Those that both share, and what the difference is of."""
    keys = [k for k in a.attrs if k not in _NOT_SHARED and str(a.attrs[k]) == str(b.attrs.get(k))]
    own = {key: attribute(a, key) for key in keys}
    if "estimator" in own:
        own.setdefault("protocol", own["estimator"])
    last = next((index for index in map(last_index, (a, b)) if index is not None), None)
    return own | {
        "kind": "difference",
        "task": a.attrs["task"],
        "last_position": -1 if last is None else int(a.position[last]),
        "comparison": f"{_side(a, b) or 'a'} minus {_side(b, a) or 'b'}",
        "sides": [{key: str(value) for key, value in r.attrs.items()} for r in (a, b)],
    }


def _count_units(units: Iterable[tuple[str, str]]) -> float:
    """Kish's effective number of units. A group's examples of one label stand or fall together."""
    sizes = np.array(list(Counter(units).values()))
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _with_training_noise(margin: PerCell, units: float) -> PerCell:
    """Widen a margin for what the spread of the pointwise values can't show.

    Under cross-validation two examples each train the other's probe, which at worst doubles the
    variance. And a probe's luck shifts every example alike, so the standard error is at least the
    cost of one confident mistake.
    """
    mistake = math.log2(2 * units) / units
    return (2 * margin.square() + (Z_95 * mistake) ** 2).sqrt()


def _targets(result: xr.Dataset) -> dict[str, list[float]]:
    if "truth" not in result.coords:
        return {}
    columns = result.truth.transpose("target", ...).values.tolist()
    return dict(zip(result.target.values.tolist(), columns, strict=True))


def _check_methods(a: xr.Dataset, b: xr.Dataset) -> None:
    if is_difference(a) or is_difference(b):
        raise _refusal("one is already a difference", "Give two results of one analysis")
    kinds = [f"{score_of(r).title} by {unit_of(r)}" for r in (a, b)]
    if kinds[0] != kinds[1]:
        raise _refusal(f"their metrics differ ({' and '.join(kinds)})", "Run one analysis on both")
    if cell_axes(a) != cell_axes(b):
        both = " against ".join(", ".join(cell_axes(result)) for result in (a, b))
        raise _refusal(f"their axes differ ({both})", "Run both on the same sites")
    if not all("estimator" in result.attrs for result in (a, b)):
        return  # Only a probe's scores depend on the seed, through its folds.
    estimators = [result.attrs["estimator"] for result in (a, b)]
    if estimators.count(RETIRED) == 1:
        both = " and ".join(estimators)
        raise _refusal(f"their estimators differ ({both})", "Probe the older one again")
    for name, values in (("protocol", estimators), ("seed", [r.attrs.get("seed") for r in (a, b)])):
        if values[0] != values[1]:
            both = f"{a.attrs.get(name)} and {b.attrs.get(name)}"
            raise _refusal(f"their {name}s differ ({both})", f"Probe both with one {name}")


def _refusal(reason: str, remedy: str) -> MechprobeError:
    return MechprobeError(f"These results can't be paired: {reason}. {remedy}.")


def _scored(result: xr.Dataset) -> xr.Dataset:
    return result.isel({unit_of(result): result.pointwise.notnull().any(cell_axes(result)).values})


def _same_cells(a: xr.Dataset, b: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    axes = [axis for axis in cell_axes(a) if axis != "position"]
    axes += ["target"] if "target" in (*a.dims, *b.dims) else []
    for axis in axes:
        both: list[list[Any]] = [r[axis].values.tolist() if axis in r.dims else [] for r in (a, b)]
        if sorted(both[0]) != sorted(both[1]):
            first, second = (_listed(steps) or "none" for steps in both)
            raise _refusal(
                f"their {axis}s differ ({first} against {second})",
                f"If those in common do line up, pick them with result.sel({axis}=[...])",
            )
    b = b.sel({axis: a[axis].values for axis in axes})
    return _same_positions(a, b) if "position" in cell_axes(a) else (a, b)


def _listed(steps: list[Any]) -> str:
    whole = all(isinstance(step, int) for step in steps)
    return format_indices(steps) if whole else ", ".join(map(str, steps))


def _same_positions(a: xr.Dataset, b: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    if set(a.role.values) <= set(NAMED_ROLES) and sorted(_words(a)) == sorted(_words(b)):
        b = b.isel(position=[_words(b).index(word) for word in _words(a)])
    if _words(a) != _words(b):
        a, b = (result.isel(position=result.role.values != "template") for result in (a, b))
    only_last = all(r.sizes["position"] == 1 and last_index(r) == 0 for r in (a, b))
    named = "last" in (*a.role.values, *b.role.values)
    if (_words(a) != _words(b) and not (only_last and named)) or not _words(a):
        raise _refusal(
            f"their tokens differ ({_words(a)} against {_words(b)})",
            "To compare the last token alone, pick it with result.isel(position=[-1])",
        )
    return a, b


def _words(result: xr.Dataset) -> list[str]:
    return [token.strip() for token in result.token.values.tolist()]


def _check_examples(a: xr.Dataset, b: xr.Dataset) -> list[str]:
    """Refuse examples that aren't the same, and warn of those that may not be."""
    remedy, unit = "Run both on the same examples, in one order", unit_of(a)
    if a.sizes[unit] != b.sizes[unit]:
        raise _refusal(
            f"they scored {a.sizes[unit]} and {b.sizes[unit]} {unit}s",
            f"{remedy}. To pair with an erasure, probe task.select(erase.held_out(task))",
        )
    same_task = a.attrs.get("task_digest", "a") == b.attrs.get("task_digest")
    if same_task and (a[unit].values != b[unit].values).any():
        raise _refusal("they scored different examples", "Give their erasures one seed")
    for name, noun in _IDENTIFYING.items():
        if name in a.coords and name in b.coords:
            first, second = (r[name].transpose(unit, ...).values for r in (a, b))
            for place in np.argwhere(first != second)[:1, 0]:
                raise _refusal(f"their {noun} differ at {unit} {int(a[unit][place])}", remedy)
    if (encode("groups", a.group.values)[0] != encode("groups", b.group.values)[0]).any():
        raise _refusal("their examples are grouped differently", remedy)
    first, second = a.excerpt.values.tolist(), b.excerpt.values.tolist()
    if all(x.startswith(y) or y.startswith(x) for x, y in zip(first, second, strict=True)):
        return []
    if sorted(first) == sorted(second):
        raise _refusal("they hold the same passages in another order", remedy)
    if a.attrs.get("question") != b.attrs.get("question"):
        raise _refusal("they are of different tasks, with other questions and passages", remedy)
    return ["The two results' passages open differently. They are paired by their order alone."]


def _side(result: xr.Dataset, other: xr.Dataset) -> str:
    """What sets a result apart from the other."""
    parts = [
        result.attrs[key]
        for key in ("task", "model", "revision", "steer", "method")
        if result.attrs.get(key) not in (None, other.attrs.get(key))
    ]
    if result.attrs.get("edits", "[]") != other.attrs.get("edits", "[]"):
        parts += edit_names(result) or ["intact"]
    if (analysis := result.attrs["analysis"]) != other.attrs["analysis"]:
        parts.append(analysis)
    return ", ".join(parts)
