"""The shape of a result: an `xarray.Dataset`, built here and nowhere else.

`docs/formats.md` lists every variable and attribute.
"""

import json
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

FORMAT_VERSION = 1
CELL = ("site", "layer", "position")
MEASURES = ("bits", "low", "high", "accuracy", "p_value")
SIGNIFICANCE_LEVEL = 0.05

# netCDF attributes are flat, so these hold JSON. `attribute` decodes them.
_JSON_ATTRIBUTES = ("edits", "erasure", "sides", "versions", "warnings")
_LIBRARIES = ("mechprobe", "torch", "transformer-lens", "transformers", "numpy", "xarray")


def build_result(
    measures: Mapping[str, ArrayLike],
    pointwise: Float[np.ndarray, "example site layer position"],
    *,
    sites: Sequence[str],
    layers: Sequence[int],
    tokens: Sequence[str],
    roles: Sequence[str],
    labels: Sequence[str],
    groups: Sequence[str] | None,
    rows: Sequence[int] | None,
    excerpts: Sequence[str],
    attributes: Mapping[str, Any],
    positions: Sequence[int] | None = None,
) -> xr.Dataset:
    """Name the axes of an estimate. Without groups, each example is a group of its own."""
    examples = range(len(labels))
    shares = np.array(list(Counter(labels).values())) / len(labels)
    result = xr.Dataset(
        {name: (CELL, np.asarray(measures[name], dtype=np.float64)) for name in MEASURES}
        | {"pointwise": (("example", *CELL), pointwise.astype(np.float32, copy=False))},
        coords={
            "site": _texts(sites),
            "layer": np.asarray(layers, dtype=np.int64),
            "position": np.asarray(positions or range(len(tokens)), dtype=np.int64),
            "token": ("position", _texts(tokens)),
            "role": ("position", _texts(roles)),
            "example": np.asarray(examples),
            "label": ("example", _texts(labels)),
            "group": ("example", _texts(groups or [str(i) for i in examples])),
            "row": ("example", np.asarray(rows or [-1] * len(labels), dtype=np.int64)),
            "excerpt": ("example", _texts(excerpts)),
        },
    )
    common = {
        "format_version": FORMAT_VERSION,
        "kind": "map",
        "max_bits": float(-(shares * np.log2(shares)).sum()),
        "versions": versions(),
    }
    return with_attributes(result, **(common | dict(attributes)))


def with_attention(
    result: xr.Dataset,
    examples: Sequence[int],
    patterns: Sequence[Float[np.ndarray, "layer head position key"]],
    tokens: Sequence[Sequence[str]],
) -> xr.Dataset:
    """Add where the probed positions attend, for a few examples.

    A weight is stored as the byte `round(255 * sqrt(weight))`, which keeps detail in small
    weights. The probed positions are the last of an example's `attention_length` tokens.
    """
    lengths = [len(example_tokens) for example_tokens in tokens]
    stored = np.zeros((len(examples), *patterns[0].shape[:-1], max(lengths)), dtype=np.uint8)
    keys = np.full((len(examples), max(lengths)), "", dtype=object)
    for shown, length in enumerate(lengths):
        stored[shown, ..., :length] = np.rint(255 * np.sqrt(patterns[shown].clip(0, 1)))
        keys[shown, :length] = _texts(tokens[shown])
    return result.assign(
        attention=(("shown", "layer", "head", "position", "key"), stored),
        attention_token=(("shown", "key"), keys),
        attention_length=("shown", np.asarray(lengths)),
        attention_example=("shown", np.asarray(examples)),
    )


def with_controls(
    result: xr.Dataset,
    maps: Mapping[str, Mapping[str, ArrayLike]],
    baselines: Mapping[str, Mapping[str, ArrayLike]],
) -> xr.Dataset:
    """Add `control_bits`... (a map per control) and `baseline_bits`... (a number per baseline).

    The controls are `shuffled_labels`, `random_weights` and `beyond_tokens`, the bits that a cell
    adds to the bag of tokens. The baselines are `bag_of_tokens` and `prompt_length`.
    """
    for dim, inner, estimates in (("control", CELL, maps), ("baseline", (), baselines)):
        result = result.assign_coords({dim: _texts(list(estimates))})
        for name in MEASURES:
            stacked = np.stack([np.asarray(e[name], np.float64) for e in estimates.values()])
            result[f"{dim}_{name}"] = ((dim, *inner), stacked)
    return result


def with_usage(
    result: xr.Dataset,
    layers: Sequence[int],
    measures: Mapping[str, ArrayLike],
    erasure: Mapping[str, Any],
) -> xr.Dataset:
    """Add, per `erased_layer`, what erasing the label's subspace does on held-out examples.

    `encoded` and `bits_left` are a probe's bits at the last token before and after erasure.
    `effect` and `placebo_effect` are the falls in the right answer's log2-probability, and `used`
    is their difference. `encoded` and `used` come with `_low` and `_high`. `erasure` holds `site`,
    `positions`, `onward`, `held_out` (a count) and `intact` (the mean log2-probability).
    """
    variables = {name: ("erased_layer", np.asarray(v, np.float64)) for name, v in measures.items()}
    result = result.assign_coords(erased_layer=np.asarray(layers)).assign(variables)
    return with_attributes(result, erasure=dict(erasure))


def with_attributes(result: xr.Dataset, **attributes: Any) -> xr.Dataset:
    """Set attributes, in a form that netCDF can hold."""
    encoded = {k: json.dumps(v) if k in _JSON_ATTRIBUTES else v for k, v in attributes.items()}
    return result.assign_attrs(
        {k: _storable(v) if isinstance(v, str) else v for k, v in encoded.items()}
    )


def attribute(result: xr.Dataset, name: str) -> Any:
    """Read an attribute, decoding those that hold JSON."""
    return json.loads(result.attrs[name]) if name in _JSON_ATTRIBUTES else result.attrs[name]


def versions() -> dict[str, str]:
    """The versions of Python and of the libraries that shape a result."""
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def _storable(text: str) -> str:
    """HDF5 strings can hold neither NUL nor half a surrogate pair."""
    return text.replace("\0", "\N{SYMBOL FOR NULL}").encode(errors="replace").decode()


def _texts(values: Sequence[str]) -> np.ndarray:
    return np.array([_storable(value) for value in values], dtype=str)
