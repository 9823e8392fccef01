"""What users pass as a task's columns, such as arrays and series, as plain Python values."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mechprobe.errors import MechprobeError

# Arguments of `apply_chat_template` that are not the template's variables.
_NOT_VARIABLES = re.compile(
    r"tokenize\w*|add_generation_prompt|continue_final_message|chat_template|conversation|messages"
    r"|return_\w+|padding|truncation|max_length"
)


def as_list(values: Any) -> list[Any]:
    """A list of Python's own values, from one value or from a list, array, tensor or series."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def as_named(field: str, columns: Any) -> list[tuple[str, list[Any]]]:
    if not hasattr(columns, "items"):
        raise MechprobeError(f"{field} goes by name. Give {{name: [a value per example]}}.")
    return [(str(name), as_list(column)) for name, column in columns.items()]


def as_chat_options(given: Any) -> dict[str, Any]:
    """A chat template's variables, from a mapping or its JSON."""
    try:
        options = json.loads(given if isinstance(given, str) else json.dumps(dict(given)))
    except (TypeError, ValueError):
        options = None
    if not isinstance(options, Mapping) or not all(map(str.isidentifier, options)):
        raise MechprobeError(
            f"chat_options is {str(given)[:60]!r}. Give the template's variables as a JSON object, "
            'such as {"enable_thinking": false}.'
        )
    if taken := list(filter(_NOT_VARIABLES.fullmatch, options)):
        raise MechprobeError(f"chat_options can't set {taken[0]}, which mechprobe sets. Drop it.")
    return dict(options)


def as_span(given: Any) -> str | tuple[int, int]:
    if isinstance(given, list | tuple) and [type(end) for end in given] == [int, int]:
        return given[0], given[1]
    return "" if is_missing(given) else str(given)


def as_aliases(column: Any) -> list[list[str]]:
    return [as_texts(aliases) for aliases in as_list(column)]


def as_ids(field: str, column: Any) -> list[Any]:
    """Per example a token id, or a list of them where it hasn't just one."""
    lists = list(map(as_list, as_list(column)))
    for example, ids in enumerate(lists):
        if not all(map(is_id, ids)):
            raise MechprobeError(
                f"{field}[{example}] is {str(ids)[:40]}. Give token ids, which are whole numbers."
            )
    return [ids[0] if len(ids) == 1 else ids for ids in ([int(float(i)) for i in x] for x in lists)]


def is_id(value: object) -> bool:
    return re.fullmatch(r"-?[0-9]{1,10}(\.0*)?", str(value)) is not None


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def is_missing(value: object) -> bool:
    """Only NaN and pandas's NA fail to equal themselves."""
    return value is None or (value == value) is not True


def as_texts(values: Any) -> list[str]:
    return [str(value) for value in as_list(values) if not is_missing(value)]


def as_column(field: str, values: Any) -> list[str]:
    """A column as text, with no gaps: they would become one more label, or one group."""
    column = as_list(values)
    for example, value in enumerate(column):
        if is_missing(value):
            raise MechprobeError(
                f"{field}[{example}] is missing. Fill it in, or drop that example."
            )
    return as_texts(column)
