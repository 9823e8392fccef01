"""Readable `--help`: tyro would show each flag's type, as in `{None}|STR`, and empty defaults."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import tyro

# What stands for a flag's value, where that is not the last word of its name.
_VALUES = {
    "tasks": "TASKS",
    **dict.fromkeys(("label", "target", "answer", "rival", "spans", "group", "split"), "COLUMN"),
    **dict.fromkeys(
        ("test", "adapter", "substitute", "steer", "project", "probe", "unrelated"), "FILE"
    ),
    "out": "PATH",
    "probe_at": "SITE:LAYER:POSITION",
    "between": "LABEL",
    "task": "NAME",
    "shard": "I/N",
    "ray": "ADDRESS",
}


@cache
def readable(command: Callable[..., Any]) -> Callable[..., Any]:
    """Annotate a command's parameters, and those of its groups of flags, for tyro."""
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.default):
            group: Any = type(parameter.default)
            readable(group)
            continue
        shown = tyro.conf.arg(metavar=_value(parameter), help_behavior_hint=_hint(parameter))
        annotated: Any = Annotated[parameter.annotation, shown]
        command.__annotations__[name] = annotated
        if isinstance(command, type):
            vars(command)["__init__"].__annotations__[name] = annotated
    return command


def _value(parameter: inspect.Parameter) -> str | None:
    kind = parameter.annotation
    several = get_origin(kind) is tuple
    inner = get_args(kind)[0] if several or get_origin(kind) is Union else kind
    if kind is bool:
        return None
    if get_origin(inner) is Literal:
        value = "|".join(get_args(inner))
    elif {int, float} & {inner, *get_args(inner)}:
        value = "N"
    else:
        value = _VALUES.get(parameter.name, parameter.name.split("_")[-1].upper())
    return f"{value} ..." if several else value


def _hint(parameter: inspect.Parameter) -> str:
    default = parameter.default
    if default is parameter.empty:
        return "" if parameter.kind is parameter.POSITIONAL_ONLY else "(required)"
    if default is None or default is False or default == ():
        return ""
    return f"(default: {' '.join(default) if isinstance(default, tuple) else default})"
