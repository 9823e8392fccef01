"""The migrations of results. Each knows only its two versions, and never changes."""

import json
from typing import Any

# Version 2 saved these with no number, and without all that a map has.
_UNNUMBERED = ("dose_response", "transfer_by_layer", "transfer_by_task")
_CHANGE = {"unit": "nats", "title": "Change in logit difference", "two_sided": True}


def result_version(result: Any) -> Any:
    """The version of a dataset's format, or None if it is no result."""
    unnumbered = 2 if result.attrs.get("analysis") in _UNNUMBERED else None
    return result.attrs.get("format_version", unnumbered)


def result_2(result: Any) -> Any:
    """Version 1 always held bits, at positions that ran up to the prompt's last token."""
    last = int(result.position.max())
    two_sided = result.attrs.get("kind") == "difference"
    metric = {"name": "bits", "unit": "bits", "title": "V-information", "two_sided": two_sided}
    if "attention" in result:
        # A saved selection may lack the last positions. They show as keys that get no weight.
        attended = result.attention.any(("layer", "head", "position"))
        unreached = attended.isel(key=slice(None, None, -1)).argmax("key")
        last += int((result.attention_length - result.sizes["key"] + unreached).min())
        queries = result.attention_length - 1 - (last - result.position)
        result = result.assign(attention_query=queries.transpose("shown", "position").variable)
    return result.assign_attrs(format_version=2, metric=json.dumps(metric), last_position=last)


def result_3(result: Any) -> Any:
    """Version 2 declared neither axes nor measures, nor which positions each edit writes to."""
    if "format_version" not in result.attrs:
        result = _completed(result)
    old, protocol = result.attrs, result.attrs.get("protocol", "")
    axes = [axis for axis in ("site", "layer", "position", "head") if axis in result.low.coords]
    new = {"format_version": 3, "axes": " ".join(axes or result.low.dims)}
    metric = json.loads(old["metric"])
    new["analysis"] = old.get("analysis", "probe" if metric["name"] == "bits" else "")
    if metric["name"] == "bits":
        new["metric"] = json.dumps(metric | {"least": 0.25, "decimals": 2})
        new["estimator"] = old.get("estimator") or protocol.replace("calibrated", "calibrated-1")
    if "patch_logit_diff" in result:
        share = {"unit": "", "title": "Share of the whole swap's effect", "two_sided": True}
        new["measures"] = json.dumps(
            [
                _CHANGE | {"name": "patch_logit_diff", "interval": "patch_"},
                share | {"name": "patch_share", "least": 0.2, "percent": True},
                {"name": "patch_measured", "unit": "", "title": "Patched exactly"},
            ]
        )
    if "position" in axes:
        new["edited"] = _edited(result, old)
    if "sides" in old:
        sides = [side | {"edited": _edited(result, side)} for side in json.loads(old["sides"])]
        new["sides"] = json.dumps(sides)
    if "erasure" in old:
        erasure = json.loads(old["erasure"])
        last = _covers(erasure["positions"], old["last_position"], "last", True)
        new["erasure"] = json.dumps(erasure | {"reaches_last": last})
    return result.assign_attrs(new)


def _completed(result: Any) -> Any:
    """A dose-response curve or a transfer matrix, with what it didn't record left blank."""
    blank = result.low * float("nan")
    if result.attrs["analysis"] == "dose_response":
        metric = _CHANGE | {"name": "logit_diff"}
        result = result.assign(p_value=blank)
    else:
        metric = {"name": "bits", "unit": "bits", "title": "V-information"}
        result = result.assign(pointwise=blank.expand_dims(example=[0]))
    count = result.sizes["example"]
    groups = [str(example) for example in range(count)]
    columns = {"label": [""] * count, "group": groups, "row": [-1] * count, "excerpt": [""] * count}
    result = result.assign_coords({name: ("example", values) for name, values in columns.items()})
    task = result.attrs.get("task", "Transfer between tasks")
    return result.assign_attrs(metric=json.dumps(metric), kind="map", last_position=-1, task=task)


def _edited(result: Any, attributes: Any) -> str:
    """The positions that each edit writes to, as far as their names tell."""
    last = result.attrs["last_position"]
    columns = (result[name].values.ravel().tolist() for name in ("position", "token", "role"))
    named = [
        (number, token if role in ("span", "last") else None)
        for number, token, role in zip(*columns, strict=True)
    ]
    return json.dumps(
        [
            [n for n, name in named if _covers(edit.get("positions"), n, name, n == last, last)]
            for edit in json.loads(attributes.get("edits", "[]"))
        ]
    )


def _covers(where: Any, number: int, name: str | None, is_last: bool, last: int = -1) -> bool:
    own = [None, "all", number, str(number)]
    if name is None:
        own += ["question", number - last - 1] if last >= 0 else ["question"]
    else:
        own += [name, name.rpartition(":")[0] or name]
    own += ["last", "question", -1] if is_last else []
    chosen = where if isinstance(where, list) else [where]
    return any(position in own or str(position) == name for position in chosen)
