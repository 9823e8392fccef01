"""Cells that hold lists and objects, and the dotted names that reach into them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

MAX_CHARACTERS = 1_000_000
# How NumPy prints an array, as in the objects that pandas saves from a data set.
_ARRAY = re.compile(r"\barray\((\[.*?\])(?:,\s+dtype=[^()]+)?\)(?=\s*[,}])", re.DOTALL)


class JsonNumber(str):
    """A number in a JSON file, as it is spelt there: a label of 1e5 is not one of 100000."""

    __slots__ = ()


def opened(cell: Any) -> Any:
    """A cell, as a list or a dictionary if it is one in any form, such as JSON or Python text."""
    if not (isinstance(cell, str) and re.match(r"\s*[\[{]", cell)):
        return cell.tolist() if hasattr(cell, "tolist") else cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    with (
        suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        if len(cell) <= MAX_CHARACTERS:
            # NumPy puts no commas between an array's objects.
            text = _ARRAY.sub(r"\1", cell.strip()).replace("}\n {", "}, {")
            return value if isinstance(value := ast.literal_eval(text), list | dict) else cell
    return cell


def as_json(value: Any) -> Any:
    """A nested value as `json.loads` would give it."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, JsonNumber):
        return json.loads(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def reach(cell: Any, path: str) -> Any:
    """What a dotted path leads to, or None. In a list it picks by number, or goes through all."""
    value = opened(cell)
    if isinstance(value, list) and not path.partition(".")[0].isdecimal():
        found = (opened(reach(item, path)) for item in value if isinstance(item, Mapping))
        items = [
            x
            for each in found
            for x in (each if isinstance(each, list) else [each])
            if x is not None
        ]
        return items[0] if len(items) == 1 else items or None
    if isinstance(value, list):
        value = {str(number): item for number, item in enumerate(value)}
    for key, item in value.items() if isinstance(value, Mapping) else ():
        if path == key:
            return item.tolist() if hasattr(item, "tolist") else item
        if path.startswith(f"{key}.") and (inner := reach(item, path[len(key) + 1 :])) is not None:
            return inner
    return None


def leaves(cells: Mapping[str, Any], depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Each value that is no object, with its dotted name."""
    for key, cell in cells.items():
        if isinstance(cell, Mapping) and cell and depth:
            yield from ((f"{key}.{name}", leaf) for name, leaf in leaves(cell, depth - 1))
        else:
            yield key, cell
