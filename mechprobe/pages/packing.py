"""Numbers and attention, packed small enough for a page that can be mailed."""

import base64
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import UInt8

from mechprobe.results.cells import step_titles
from mechprobe.results.reading import unit_of
from mechprobe.results.schema import NAMED_ROLES
from mechprobe.text import visible

# How many of its largest weights a head keeps for each token, tried in turn until the page fits.
_KEPT = (32, 16, 8, 4, 2, 1)
# The mean over the heads is the first view, and is more spread out than any one head.
_MEAN_KEEPS_MORE = 4


def pack(content: bytes) -> str:
    """Deflate and encode, as `unpack` in `common.js` expects."""
    return base64.b64encode(zlib.compress(content)).decode()


def script_json(value: Any) -> str:
    """JSON that can't end the script element that holds it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def pack_attention(result: xr.Dataset) -> dict[str, Any] | None:
    """A result's attention, a block `[shown, 1 + head, position, key]` of bytes for each layer.

    The extra head, the first, is the mean of the others. It is taken here, before any thinning.
    """
    if "attention" not in result:
        return None
    unit = unit_of(result)
    # A pair is shown by its recipient's prompt, unless the result says otherwise.
    side = result.attrs.get("shown_as", "recipient")
    examples = result.coords.get(side, result[unit]).values.tolist()
    result = result.isel(shown=np.isin(result.attention_example, examples))
    if not result.sizes["shown"]:
        return None
    stored = result.attention.transpose("layer", "shown", "head", "position", "key").values
    shown = result.isel({unit: [examples.index(n) for n in result.attention_example.values]})
    columns = (
        shown.label,
        result.attention_example,
        shown.row,
        result.attention_token,
        result.attention_length,
        result.attention_query.transpose("shown", "position"),
    )
    return {
        "layers": result.layer.values.tolist(),
        "heads": result["head"].values.tolist(),
        "tokens": [visible(token) for token in result.token.values.tolist()],
        "titles": step_titles(result, "position"),
        # The square pattern numbers its rows from 0, so it suits only positions numbered so.
        "square": result.position.values.tolist() == list(range(result.sizes["position"]))
        and not np.isin(result.role, NAMED_ROLES).any(),
        "shape": [stored.shape[1], stored.shape[2] + 1, *stored.shape[3:]],
        "examples": [
            {
                "label": visible(label),
                "where": f"row {row}" if row >= 0 else f"example {example}",
                "tokens": tokens[:length],
                "queries": queries,
            }
            for label, example, row, tokens, length, queries in zip(
                *(column.values.tolist() for column in columns), strict=True
            )
        ],
        "kept": None,
        "blocks": [pack(_with_mean(layer).tobytes()) for layer in stored],
    }


def fit_attention(attention: dict[str, Any] | None, room: float) -> str:
    """The JSON of packed attention in `room` bytes, keeping as many weights as will fit."""
    if attention is None or len(whole := script_json(attention)) <= room:
        return script_json(None) if attention is None else whole
    if "blocks" not in attention:
        return whole
    spare = room - len(script_json(attention | {"blocks": []}))
    most = attention["kept"]["head"] if attention["kept"] else math.inf
    for kept in (kept for kept in _KEPT if kept < most):
        if blocks := _thinned(attention["blocks"], attention["shape"], kept, spare):
            thinning = {"head": kept, "mean": kept * _MEAN_KEEPS_MORE}
            return script_json(attention | {"kept": thinning, "blocks": blocks})
    return script_json({"omitted": True})


def _with_mean(
    layer: UInt8[np.ndarray, "shown head position key"],
) -> UInt8[np.ndarray, "shown 1+head position key"]:
    # A byte is 255 * sqrt(weight), so the mean weight is the bytes' root mean square.
    mean = np.sqrt(np.square(layer, dtype=np.float32).mean(1, keepdims=True))
    return np.concatenate([np.rint(mean).astype(np.uint8), layer], axis=1)


def _thinned(blocks: Sequence[str], shape: Sequence[int], kept: int, room: float) -> list[str]:
    """Each block with only its largest weights; or none, once on course to overflow `room`."""
    thinned: list[str] = []
    for block in blocks:
        whole = np.frombuffer(zlib.decompress(base64.b64decode(block)), np.uint8).reshape(shape)
        falling = np.argsort(~whole, axis=-1, kind="stable")
        layer = whole.copy()
        np.put_along_axis(layer[:, :1], falling[:, :1, :, kept * _MEAN_KEEPS_MORE :], 0, axis=-1)
        np.put_along_axis(layer[:, 1:], falling[:, 1:, :, kept:], 0, axis=-1)
        thinned.append(pack(layer.tobytes()))
        share = min(1, 1.25 * len(thinned) / len(blocks))
        if sum(len(block) + 3 for block in thinned) > room * share:
            return []
    return thinned
