"""The shape of a result: an `xarray.Dataset`, built here and nowhere else.

`docs/formats.md` lists every variable and attribute.
"""

import dataclasses
import json
import platform
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from mechprobe.locations.sites import site_axis
from mechprobe.results.measures import BITS, Measure
from mechprobe.storage.formats import RESULT

# What every result holds per cell, beside its score.
INFERENCE = ("low", "high", "p_value")
NAMED_ROLES = ("span", "last")
SIGNIFICANCE_LEVEL = 0.05

# netCDF attributes are flat, so these hold JSON. `attribute` decodes them.
_JSON_LISTS = ("edited", "edits", "measures", "notes", "sides", "warnings")
_JSON = (*_JSON_LISTS, "erasure", "metric", "versions")
_LIBRARIES = ("mechprobe", "torch", "transformer-lens", "transformers", "numpy", "xarray")


class Axis(NamedTuple):
    """One dimension of a result, such as `layer`, `head` or `strength`.

    Args:
        name: The dimension.
        steps: Its coordinates: numbers, or names.
        title: What figures call it. The default is its name.
        more: Further coordinates along it, by name.

    Example:
        mp.Axis("window", [1, 5, 10], "Layers in the window")
    """

    name: str
    steps: Sequence[Any]
    title: str = ""
    more: Mapping[str, Sequence[Any]] = {}


def map_axes(
    sites: Sequence[str],
    layers: Sequence[int],
    positions: Sequence[int],
    tokens: Sequence[str],
    roles: Sequence[str],
    parts: int = 0,
) -> list[Axis]:
    """Site, layer and position; and for a site that has them, its heads or neurons, its `parts`."""
    return [
        Axis("site", sites),
        Axis("layer", layers),
        Axis("position", positions, more={"token": tokens, "role": roles}),
        *([Axis(site_axis(sites[0]), range(parts))] if parts else []),
    ]


def unit_axis(
    labels: Sequence[str],
    groups: Sequence[str] | None,
    rows: Sequence[int] | None,
    excerpts: Sequence[str],
    unit: str = "example",
    **more: Sequence[Any],
) -> Axis:
    """What is scored: examples or pairs. Without groups, each is a group of its own."""
    count = len(excerpts)
    columns: dict[str, Sequence[Any]] = {
        "label": labels or [""] * count,
        "group": groups or [str(number) for number in range(count)],
        "row": rows or [-1] * count,
        "excerpt": excerpts,
    }
    return Axis(unit, range(count), more=columns | more)


def build_result(
    score: Measure,
    values: Mapping[str, ArrayLike],
    pointwise: Float[np.ndarray, "unit *cell"],
    units: Axis,
    axes: Sequence[Axis],
    attributes: Mapping[str, Any],
    *,
    measures: Iterable[Measure] = (),
    targets: Mapping[str, Sequence[float]] | None = None,
) -> xr.Dataset:
    """Name the axes of what an analysis measured.

    Args:
        values: Per cell: the score under its name, `low`, `high`, `p_value` and any others. One
            with a further axis has a value per target.
        pointwise: The score of each of the `units`, NaN where it wasn't scored.
        attributes: Among them `analysis`. An analysis can add sentences to the summary as `notes`,
            and replace its first as `headline`.
        measures: What the other values are, unless they are standard ones.
        targets: The true numbers, by the target's name. They become `truth`.
    """
    coords: dict[str, Any] = {}
    for axis in (*axes, units):
        about = {"long_name": axis.title} if axis.title else {}
        coords[axis.name] = (axis.name, as_column(axis.steps), about)
        coords |= {name: (axis.name, as_column(column)) for name, column in axis.more.items()}
    if targets:
        coords["target"] = as_column(list(targets))
        coords["truth"] = ((units.name, "target"), np.array(list(targets.values()), np.float64).T)
    cell = [axis.name for axis in axes]
    names = dict.fromkeys([score.name, *INFERENCE, *values])
    variables = {name: _variable(cell, values[name]) for name in names}
    variables["pointwise"] = ((units.name, *cell), pointwise.astype(np.float32, copy=False))

    usual: dict[str, Any] = {"kind": "map", "last_position": -1, "versions": versions()}
    if score.name == BITS.name and any(labels := units.more["label"]):
        usual["max_bits"] = label_bits(labels)
    fixed = {
        "format_version": RESULT.version,
        "axes": " ".join(cell),
        "metric": dataclasses.asdict(score),
        "measures": [],
    }
    result = with_attributes(xr.Dataset(variables, coords), **usual | dict(attributes) | fixed)
    return with_measures(result, measures)


def label_bits(labels: Sequence[str]) -> float:
    """The labels' entropy: the most bits that a probe can read."""
    shares = np.array(list(Counter(labels).values())) / len(labels)
    return float(-(shares * np.log2(shares)).sum())


def with_measures(result: xr.Dataset, measures: Iterable[Measure]) -> xr.Dataset:
    """Declare what some variables are."""
    declared = [*attribute(result, "measures"), *map(dataclasses.asdict, measures)]
    return with_attributes(result, measures=declared)


def with_stack(
    result: xr.Dataset, dim: str, inner: Iterable[Any], parts: Mapping[str, Mapping[str, ArrayLike]]
) -> xr.Dataset:
    """Add named sets of values along a new dimension: `control` gives `control_bits` and so on."""
    if not parts:
        return result
    result = result.assign_coords({dim: as_column(list(parts))})
    for name in next(iter(parts.values())):
        stacked = np.stack([np.asarray(part[name]) for part in parts.values()])
        result[f"{dim}_{name}"] = _variable([dim, *inner], stacked)
    return result


def with_attention(
    result: xr.Dataset,
    examples: Sequence[int],
    patterns: Sequence[Float[np.ndarray, "layer head position key"]],
    tokens: Sequence[Sequence[str]],
    queries: Sequence[Sequence[int]],
) -> xr.Dataset:
    """Add where each position attends, for a few examples. In pairs, these are recipients.

    A weight is stored as the byte `round(255 * sqrt(weight))`, which keeps detail in small
    weights. `queries` gives each position's index among an example's `tokens`: for a span's mean,
    that of its last token.
    """
    if not examples:
        return result
    lengths = [len(example_tokens) for example_tokens in tokens]
    stored = np.zeros((len(examples), *patterns[0].shape[:-1], max(lengths)), dtype=np.uint8)
    keys = np.full((len(examples), max(lengths)), "", dtype=object)
    for shown, length in enumerate(lengths):
        stored[shown, ..., :length] = np.rint(255 * np.sqrt(patterns[shown].clip(0, 1)))
        keys[shown, :length] = as_column(tokens[shown])
    return result.assign(
        attention=(("shown", "layer", "head", "position", "key"), stored),
        attention_token=(("shown", "key"), keys),
        attention_length=("shown", np.asarray(lengths)),
        attention_example=("shown", np.asarray(examples)),
        attention_query=(("shown", "position"), np.asarray(queries, dtype=np.int64)),
    )


def with_attributes(result: xr.Dataset, **attributes: Any) -> xr.Dataset:
    """Set attributes, in a form that netCDF can hold."""
    encoded = {k: json.dumps(v) if k in _JSON else v for k, v in attributes.items()}
    return result.assign_attrs(
        {k: _storable(v) if isinstance(v, str) else v for k, v in encoded.items()}
    )


def with_sentences(result: xr.Dataset, **lists: Iterable[str]) -> xr.Dataset:
    """Add to a result's `notes` or `warnings` those that it lacks."""
    return with_attributes(
        result,
        **{name: list(dict.fromkeys([*attribute(result, name), *lists[name]])) for name in lists},
    )


def attribute(result: xr.Dataset, name: str) -> Any:
    """Read an attribute, decoding those that hold JSON. A list that is missing is empty."""
    stored = result.attrs.get(name, "[]") if name in _JSON_LISTS else result.attrs[name]
    return json.loads(stored) if name in _JSON else stored


def versions() -> dict[str, str]:
    """The versions of Python and of the libraries that shape a result."""
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def as_column(values: Sequence[Any]) -> np.ndarray:
    """Numbers or texts, in a form that netCDF can hold."""
    return np.array([_storable(value) if isinstance(value, str) else value for value in values])


def _variable(dims: Sequence[str], values: ArrayLike) -> tuple[tuple[str, ...], np.ndarray]:
    array = np.asarray(values)
    if array.dtype.kind == "f":
        array = array.astype(np.float64)
    return (*dims, "target")[: array.ndim], array


def _storable(text: str) -> str:
    """HDF5 strings can hold neither NUL nor half a surrogate pair."""
    return text.replace("\0", "\N{SYMBOL FOR NULL}").encode(errors="replace").decode()
