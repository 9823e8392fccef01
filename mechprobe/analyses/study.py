"""What every analysis starts from: one task on one model, under one set of edits."""

import copy
import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechprobe.edits.edit import Edit, apply_edits, as_edits
from mechprobe.engine.executor import Executor
from mechprobe.engine.runtime import Runtime
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import Positions, format_positions, spans_in
from mechprobe.locations.sites import SITE_TABLE
from mechprobe.models.devices import dtype_name
from mechprobe.models.model import Model
from mechprobe.prompts.encode import check_is_task, encode
from mechprobe.prompts.frame import check_template
from mechprobe.prompts.positions import Located, default_positions, locate
from mechprobe.results.metric import Metric
from mechprobe.results.schema import build_result
from mechprobe.stats.whole_map import summarize_scores
from mechprobe.tasks.audit import audit
from mechprobe.tasks.task import ProbeTask, Task
from mechprobe.tasks.twins import effective_groups
from mechprobe.tasks.unmatched import without_unmatched

_EXCERPT_LENGTH = 160

_Value = TypeVar("_Value")
Edits = Edit | Iterable[Edit]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Which cells to look at, in which prompts."""

    cells: Cells = field(default_factory=Cells)
    template: str | None = None
    drop_unmatched: bool = False

    def __post_init__(self) -> None:
        if self.template is not None:
            check_template(self.template)

    def positions_used(self) -> list[Positions]:
        """All that must be found in each prompt."""
        return [self.cells.positions]

    def matched(self, task: Task, edits: Iterable[Edit]) -> Task:
        """With `drop_unmatched`, the task less the examples that lack a span which is used."""
        check_is_task(task)
        if not (self.drop_unmatched and isinstance(task, ProbeTask)):
            return task
        used = [*self.positions_used(), *(edit.positions for edit in edits)]
        return without_unmatched(task, (span for each in used for span in spans_in(each)))


class Setup:
    """A task as a model will see it. Making one checks all that needs no weights."""

    def __init__(self, cfg: Any, tokenizer: Any, task: Task, edits: Edits, scope: Scope) -> None:
        self.cfg, self.tokenizer, self.scope = cfg, tokenizer, scope
        self.sites, self.layers = scope.cells.of_model(cfg)
        self.edits = as_edits(edits, cfg)
        self.task = scope.matched(task, self.edits)
        self.prompts = encode(self.task, tokenizer, cfg, scope.template)
        self.positions = scope.cells.positions or default_positions(self.prompts)
        self._check_edits()

    def under(self, edits: Sequence[Edit]) -> Self:
        """The same prompts under other edits."""
        other = copy.copy(self)
        other.edits = tuple(edits)
        other._check_edits()
        return other

    @cached_property
    def located(self) -> Located:
        """The positions' tokens."""
        return locate(self.prompts, self.positions)

    @cached_property
    def groups(self) -> list[str] | None:
        """The groups that splits and intervals use: the task's own, or else its twins."""
        return effective_groups(self.task)[0]

    @property
    def targets(self) -> dict[str, list[float]]:
        """The numbers to predict, by name. A task of classes has none."""
        named = self.task.targets if isinstance(self.task, ProbeTask) else {}
        return {name: list(values) for name, values in named.items()}

    @property
    def is_test(self) -> list[bool] | None:
        """The user's own test rows, if the task marks any."""
        marks = self.task.is_test if isinstance(self.task, ProbeTask) else None
        return None if marks is None else list(marks)

    @property
    def heads(self) -> list[int] | None:
        """The heads, where the site is one that has them."""
        return list(range(self.cfg.n_heads)) if SITE_TABLE[self.sites[0]].by_head else None

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The counts of sites, layers and positions, and of heads where there are any."""
        axes = (self.sites, self.layers, self.located.numbers, self.heads)
        return tuple(len(axis) for axis in axes if axis is not None)

    def inputs(self) -> dict[str, Any]:
        """All that activations depend on, but for the model."""
        # The ids stand for the template, the chat template and the tokenizer together.
        prompts = json.dumps([self.prompts.input_ids, self.prompts.roles])
        return {
            "task": self.task.digest(),
            "prompts": hashlib.sha256(prompts.encode()).hexdigest(),
            "cells": [self.sites, self.layers, self.positions],
            "edits": [edit.describe() for edit in self.edits],
        }

    def axes(self) -> dict[str, Any]:
        """The cells, as `build_result` takes them."""
        at = self.located
        positions = {"positions": at.numbers, "tokens": at.tokens, "roles": list(at.roles)}
        return {"sites": self.sites, "layers": self.layers} | positions

    def examples(self) -> dict[str, Any]:
        """The examples, as `build_result` takes them."""
        task = self.task
        texts = task.passages if isinstance(task, ProbeTask) else map("".join, self.prompts.pieces)
        return {
            "labels": list(task.labels),
            "groups": self.groups,
            "rows": list(task.rows) if isinstance(task, ProbeTask) and task.rows else None,
            "excerpts": [_excerpt(text) for text in texts],
        }

    def _check_edits(self) -> None:
        for edit in self.edits:
            edit.check_prompts(self.prompts)


class Study(Setup):
    """A setup with its model. What is costly is done once, and serves every analysis.

    `of_model` holds what doesn't depend on the task, and may be shared by all studies of a model.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        edits: Edits,
        scope: Scope,
        runtime: Runtime,
        of_model: dict[Hashable, Any] | None = None,
    ) -> None:
        super().__init__(model.cfg, model.tokenizer, task, edits, scope)
        self.model, self.runtime = model, runtime
        self.done: dict[Hashable, Any] = {}
        self.of_model = {} if of_model is None else of_model

    @cached_property
    def executor(self) -> Executor:
        """The model with the edits bound."""
        return apply_edits(self.model, self.prompts, self.edits, self.runtime)

    def once(self, name: Hashable, compute: Callable[[], _Value]) -> _Value:
        """What `compute` gave when this name was first asked for."""
        if name not in self.done:
            self.done[name] = compute()
        return self.done[name]

    def attributes(self, shown: int = 0) -> dict[str, Any]:
        """A result's provenance. Its `prompt` is that of the example `shown`."""
        task, model = self.task, self.model
        question = task.shared_question if isinstance(task, ProbeTask) else " ".join(task.tokens)
        return {
            "task": task.name,
            "question": question,
            "task_source": getattr(task, "source", ""),
            "task_digest": task.digest(),
            "model": model.name,
            "model_revision": model.revision,
            "dtype": dtype_name(model.cfg.dtype),
            "device": str(model.device),
            "template": self.prompts.template,
            "edits": [edit.describe() for edit in self.edits],
            "warnings": list(dict.fromkeys(self._warnings())),
            "positions": format_positions(self.positions),
            "prompt": "".join(self.prompts.pieces[shown]),
            "command": "",
        }

    def result(
        self, metric: Metric, scores: Float[Tensor, "example *cell"], analysis: str, seed: int
    ) -> xr.Dataset:
        """From each example's score at each cell: the mean, its interval and the whole-map test."""
        examples = self.examples()
        summary = summarize_scores(scores, examples["groups"], seed, two_sided=metric.two_sided)
        own = {
            "protocol": analysis,
            "analysis": analysis,
            "seed": seed,
            "last_position": self.located.last,
        }
        return build_result(
            dict(zip((metric.name, "low", "high", "p_value"), summary, strict=True)),
            np.asarray(scores),
            metric=metric,
            heads=self.heads,
            attributes=self.attributes() | own,
            **self.axes(),
            **examples,
        )

    def _warnings(self) -> Iterator[str]:
        model = self.model
        yield from audit(self.task)
        yield from model.warnings
        if model.is_folded:
            yield (
                f"{model.name} has folded norms, so its activations may not be the checkpoint's "
                "own. Load it by name, or without processing its weights."
            )
        if left := model.left_hooks:
            yield (
                f"Hooks were left on the model, the first at {left[0]}, and whatever they change "
                "is in this result. Give them as Hook edits, or call model.hooked.reset_hooks()."
            )
        for edit in self.edits:
            yield from edit.warnings(model, self.task)


def _excerpt(passage: str) -> str:
    text = " ".join(passage.split())
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[: _EXCERPT_LENGTH - 1]}…"
