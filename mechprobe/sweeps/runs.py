"""A run, and the key and folder name that it gets from its inputs."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from mechprobe.errors import MechprobeError
from mechprobe.storage.files import safe_name
from mechprobe.text import visible

# Raise this when the same inputs come to give other numbers within one version of mechprobe.
KEY_VERSION = 1
_KEY_IN_NAME = 12


@dataclass
class Run:
    """One task on one model, under one set of edits and one analysis.

    `protocol` is a probe's protocol, or the name of another analysis.
    `status` is `new` if this sweep did the run and `reused` if it was already there. A run that
    `failed` has the reason in `error`. `revision` is the one that was asked for, if any.
    """

    task: str
    model: str
    edits: str
    protocol: str
    key: str
    folder: Path
    status: Literal["missing", "new", "reused", "failed"] = "missing"
    error: str = ""
    revision: str = ""

    def __str__(self) -> str:
        return " · ".join(filter(None, (self.task, self.model, self.edits, self.protocol)))


def fail(runs: Sequence[Run], message: str) -> None:
    """Mark runs as failed, and tell the user why."""
    for run in runs:
        run.status, run.error = "failed", message
    for line in [*f"mechprobe: {message}".split("\n"), *(f"  Not done: {run}" for run in runs)]:
        logging.getLogger(__name__).error("%s", visible(line))


def key_of(inputs: Mapping[str, Any]) -> str:
    """A hash of these inputs, and of the code that will read them."""
    keyed = {"key_version": KEY_VERSION, "mechprobe": version("mechprobe"), **inputs}
    return hashlib.sha256(json.dumps(keyed, sort_keys=True).encode()).hexdigest()


def file_name(key: str, task: str, model: str, *details: str) -> str:
    """Such as `passwords_smollm2-135m-instruct_calibrated_3f9a61c0d2e4`."""
    words = [safe_name(text, 40) for text in (task, Path(model).name, *details) if text]
    return "_".join([*words, key[:_KEY_IN_NAME]])


def new_run(out: Path, task: str, model: str, edits: str, protocol: str, inputs: Any) -> Run:
    """The run of `protocol` on whatever `inputs` identifies."""
    key = key_of({"inputs": inputs, "protocol": protocol})
    label = (task, model, edits, protocol)
    return Run(*label, key, out / file_name(key, *label))


def edits_name(descriptions: Sequence[Mapping[str, Any]]) -> str:
    """A set of edits in words. It is empty for the intact model."""
    return " + ".join(description["name"] for description in descriptions)


def parse_shard(shard: str | None) -> slice:
    """Read `I/N` as every Nth item, from the Ith."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if shard is None else str(shard))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise MechprobeError(f"shard can't be {shard!r}. Give I/N, from 1/N to N/N, such as 1/4.")
    return slice(int(match[1]) - 1, None, int(match[2]))


def told_apart(names: Sequence[str]) -> list[str]:
    """The names, with a number after any that repeats an earlier one."""
    counts = [names[: i + 1].count(name) for i, name in enumerate(names)]
    return [name if n == 1 else f"{name} ({n})" for name, n in zip(names, counts, strict=True)]


def grouped(items: Iterable[Any], identity: Callable[[Any], Hashable]) -> list[list[Any]]:
    """The items that have one identity, in the order of their first."""
    groups: dict[Hashable, list[Any]] = {}
    for item in items:
        groups.setdefault(identity(item), []).append(item)
    return list(groups.values())
