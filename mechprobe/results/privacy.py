"""A result without its examples' text, for sharing where the data is private."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from mechprobe.results.reading import unit_of
from mechprobe.results.schema import NAMED_ROLES

_TEXTS = ("question", "prompt")
_SENTENCES = ("warnings", "notes")
# What is said of each example, and is not its text. Any other words of an example are left out.
_KEPT = re.compile(r"(\w+_)?(label|task|kind|outcome)")
_QUOTED = re.compile(r"""(?<!Task )(?<!\w)(".*?"|'.*?'|“.*?”)(?!\w)""", re.DOTALL)


def leave_out_text(result: xr.Dataset) -> xr.Dataset:
    """All its numbers, with the names of its task, labels and spans. Groups become numbers."""
    unit = unit_of(result)
    result = result.drop_dims(["shown", "key"], errors="ignore").copy()
    for name, variable in list(result.variables.items()):
        if variable.dtype.kind not in "OUST" or name in result.dims or _KEPT.fullmatch(str(name)):
            continue
        if str(name).endswith("group"):
            numbers = {group: n for n, group in enumerate(dict.fromkeys(variable.values.flat))}
            result[name] = variable.copy(data=np.vectorize(numbers.get)(variable).astype(str))
        elif name == "token":
            named, numbered = result.role.isin(NAMED_ROLES), result.position.astype(str)
            result[name] = variable.copy(data=np.where(named, variable, numbered))
        elif unit in variable.dims or "token" in str(name) or str(name).startswith("replies_"):
            result[name] = variable.copy(data=np.full(variable.shape, ""))
    attributes = _without_text(result.attrs)
    if sides := json.loads(attributes.get("sides", "[]")):
        attributes["sides"] = json.dumps(list(map(_without_text, sides)))
    return result.assign_attrs(attributes)


def _without_text(attributes: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: "" if name in _TEXTS else value for name, value in attributes.items()}
    for name in attributes.keys() & _SENTENCES:
        kept[name] = json.dumps([_QUOTED.sub('"…"', each) for each in json.loads(kept[name])])
    return kept
