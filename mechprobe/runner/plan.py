"""Planning a sweep: every run with its key, and every check that needs no weights."""

import dataclasses
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mechprobe.activations.capture import choose_cells
from mechprobe.activations.memory import DEFAULT_MEMORY_GB
from mechprobe.edits.edit import Edit, as_edits
from mechprobe.edits.erase import Erase
from mechprobe.errors import MechprobeError
from mechprobe.models.devices import dtype_name
from mechprobe.probes.splits import check_labels
from mechprobe.prompts.encode import encode
from mechprobe.prompts.frame import check_template
from mechprobe.runner.runs import Run, edits_name, file_name, key_of, new_run, told_apart
from mechprobe.runner.sources import Source
from mechprobe.sites import POSITIONS, as_indices, choose
from mechprobe.tasks.task import Task


@dataclass(frozen=True)
class Options:
    """What every run of a sweep shares, as `Study` takes it."""

    sites: Sequence[str] | None = None
    layers: Sequence[int] | None = None
    positions: str = "question"
    template: str | None = None
    controls: bool = False
    usage: Erase | None = None
    seed: int = 0
    batch_size: int | None = None
    memory_gb: float = DEFAULT_MEMORY_GB
    progress: bool = False

    def __post_init__(self) -> None:
        choose("positions", self.positions, POSITIONS)
        vars(self).update(seed=as_indices("seed", [self.seed])[0], controls=bool(self.controls))
        if self.template is not None:
            check_template(self.template)
        if self.usage is not None and not isinstance(self.usage, Erase):
            raise MechprobeError(f"usage can't be {self.usage!r}. Give an Erase.")
        if self.batch_size is not None and self.batch_size < 1:
            raise MechprobeError(f"batch_size can't be {self.batch_size}. Give 1 or more.")
        if not self.memory_gb >= 0:
            raise MechprobeError(f"memory_gb can't be {self.memory_gb}. Give 0 or more.")


@dataclass(frozen=True)
class Job:
    """One capture, and the runs that it serves: one per protocol.

    `kept` is where its activations go, on request. `shape` is theirs, and `longest` the tokens in
    the longest prompt. A job whose task failed a check has only the reason, in `error`.
    """

    source: Source
    task: Task
    edits: tuple[Edit, ...]
    runs: tuple[Run, ...]
    kept: Path | None = None
    shape: tuple[int, ...] = ()
    tokens: int = 0
    longest: int = 0
    error: str = ""


def plan(
    tasks: Sequence[Task],
    sources: Sequence[Source],
    edit_sets: Sequence[Any],
    protocols: Sequence[str],
    options: Options,
    out: Path,
    keep_activations: bool,
) -> list[Job]:
    """The jobs, model by model. A fault in an option is raised; one in a task is its job's own."""
    jobs: list[Job] = []
    sources = _distinct(sources, map(_identity, sources))
    for source, model_name in zip(sources, told_apart([s.name for s in sources]), strict=True):
        cells = choose_cells(source.cfg, options.sites, options.layers)
        if options.usage is not None:
            options.usage.check(source.cfg)
        checked = [as_edits(edits, source.cfg) for edits in edit_sets]
        checked = _distinct(checked, map(_edits_identity, checked))
        names = [edits_name([edit.describe() for edit in edits]) for edits in checked]
        for task in _distinct(tasks, (task.digest() for task in tasks)):
            job, inputs = _measure(source, task, cells, options)
            for edits, name, told in zip(checked, names, told_apart(names), strict=True):
                label = (task.name, source.name, name)
                captured = inputs | {"edits": [edit.describe() for edit in edits]}
                if not (source.keyable and all(edit.keyable for edit in edits)):
                    captured["once"] = uuid.uuid4().hex
                probed = captured | {
                    "seed": options.seed,
                    "controls": options.controls,
                    "usage": options.usage and options.usage.describe(),
                }
                kept = out / f"{file_name(key_of(captured), *label)}.safetensors"
                runs = (new_run(out, *label, protocol, probed) for protocol in protocols)
                changes: dict[str, Any] = {
                    "edits": edits,
                    "runs": tuple(
                        dataclasses.replace(r, model=model_name, edits=told) for r in runs
                    ),
                    "kept": kept if keep_activations else None,
                    "error": job.error or _fault(task, [*edits, options.usage]),
                }
                jobs.append(dataclasses.replace(job, **changes))
    return jobs


def _measure(
    source: Source, task: Task, cells: tuple[list[str], list[int]], options: Options
) -> tuple[Job, dict[str, Any]]:
    """A task's job before edits, and the inputs that its activations depend on."""
    inputs = {
        "task": task.digest(),
        "model": _identity(source),
        "cells": [*cells, options.positions],
    }
    try:
        prompts = encode(task, source.tokenizer, source.cfg, options.template)
    except MechprobeError as error:
        return Job(source, task, (), (), error=str(error)), inputs
    # The ids stand for the template, the chat template and the tokenizer together.
    inputs["prompts"] = key_of({"ids": prompts.input_ids, "roles": prompts.roles})
    lengths = [len(ids) for ids in prompts.input_ids]
    width = prompts.width if options.positions == "question" else 1
    shape = (len(task), len(cells[0]), len(cells[1]), width, source.cfg.d_model)
    return Job(source, task, (), (), shape=shape, tokens=sum(lengths), longest=max(lengths)), inputs


def _identity(source: Source) -> tuple[str, str, str]:
    """A folder's revision is a hash of its files, so the path that leads to it doesn't matter."""
    name = Path(source.name).name if Path(source.name).is_dir() else source.name
    return name, source.revision, dtype_name(source.cfg.dtype)


def _edits_identity(edits: Sequence[Edit]) -> str:
    return key_of({"edits": [edit.describe() if edit.keyable else id(edit) for edit in edits]})


def _fault(task: Task, edits: Iterable[Edit | None]) -> str:
    try:
        check_labels(task.labels, task.groups)
    except MechprobeError as error:
        return f'Task "{task.name}": {error}'
    try:
        for edit in filter(None, edits):
            edit.fitted_on(task)
    except MechprobeError as error:
        return str(error)
    return ""


def _distinct(items: Iterable[Any], identities: Iterable[Any]) -> list[Any]:
    first: dict[Any, Any] = {}
    for item, identity in zip(items, identities, strict=True):
        first.setdefault(identity, item)
    return list(first.values())
