"""What every analysis starts from: one task on one model, under one set of edits."""

import copy
import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from mechprobe.edits.edit import Edit, apply_edits, as_edits
from mechprobe.edits.selection import Selection
from mechprobe.engine.executor import Executor
from mechprobe.engine.metrics import LogProb, evaluate
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import (
    TWINS_DIFFER,
    Positions,
    each_position,
    format_positions,
    spans_in,
)
from mechprobe.locations.sites import site_axis, site_shape
from mechprobe.locations.spans import USER, Span
from mechprobe.models.devices import dtype_name
from mechprobe.models.model import Model
from mechprobe.prompts.answers import Answers, Ids, encode_answers
from mechprobe.prompts.encode import Prompts, encode
from mechprobe.prompts.frame import check_template
from mechprobe.prompts.positions import Located, default_positions, is_implied, locate
from mechprobe.results.schema import Axis, map_axes, unit_axis
from mechprobe.tasks.audit import audit_all
from mechprobe.tasks.task import Task, check_is_task
from mechprobe.tasks.twins import effective_groups

_EXCERPT_LENGTH = 160

_Value = TypeVar("_Value")
Edits = Edit | Iterable[Edit]
Twins = Callable[["Setup"], list[Span] | None]


@dataclass(frozen=True, kw_only=True)
class Scope(Cells):
    """Which cells to look at, in which prompts."""

    template: str | None = None
    drop_unmatched: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template is not None:
            check_template(self.template)

    @property
    def reads_next_token(self) -> bool:
        """Whether it scores what follows the prompt. A chat's reasoning is then turned off."""
        return False

    @property
    def writes_replies(self) -> bool:
        """Whether the model goes on from the prompts, so that an edit may act on that alone."""
        return False

    @property
    def twins(self) -> "Twins | None":
        """If it patches twins, what finds the place where they differ."""
        return None

    def positions_used(self) -> list[Positions]:
        """All that must be found in each prompt."""
        return [self.positions]

    def matched(self, task: Task, edits: Iterable[Edit]) -> Task:
        """With `drop_unmatched`, the task less the examples that lack a span which is used."""
        check_is_task(task)
        if not self.drop_unmatched:
            return task
        used = [*self.positions_used(), *(at for edit in edits for at in edit.positions_used())]
        spans = (span for each in used for span in spans_in(each))
        own = (span for span in spans if span != TWINS_DIFFER and not is_implied(task, span))
        return task.without_unmatched(own)


class Setup:
    """A task as a model will see it. Making one checks all that needs no weights."""

    def __init__(self, cfg: Any, tokenizer: Any, task: Task, edits: Edits, scope: Scope) -> None:
        self.cfg, self.tokenizer, self.scope = cfg, tokenizer, scope
        self.sites, self.layers = scope.of_model(cfg)
        self.edits = as_edits(edits, cfg)
        self.task = scope.matched(task, self.edits)
        self.prompts = self.encode(self.task)
        self._check_edits()

    def under(self, edits: Sequence[Edit]) -> Self:
        """The same prompts under other edits."""
        other = copy.copy(self)
        other.edits = tuple(edits)
        other._check_edits()
        return other

    def of_task(self, task: Task) -> Self:
        """Another task, at the same cells and under the same edits."""
        if TWINS_DIFFER in spans_in(self.positions):  # These are found in this task, and kept.
            _ = self._twins_differ
        other = copy.copy(self)
        for name in ("located", "groups", "answers", "executor"):
            vars(other).pop(name, None)
        other.task, other.prompts = task, self.encode(task)
        other._check_edits()
        return other

    @cached_property
    def answers(self) -> Answers:
        """The tokens of each example's answer and rival."""
        return self.encode_answers()

    def encode_answers(self, given: Sequence[str | int | None] | None = None) -> Answers:
        """The task's, or an answer and a rival that are given for all its examples."""
        return encode_answers(self.prompts, self.tokenizer, self.cfg, None, given)

    @cached_property
    def positions(self) -> Positions:
        """Those asked for, or the usual ones: after the twins' difference, if they leave it out."""
        usual = self.scope.positions or default_positions(self.prompts)
        if self.scope.positions or not self._twins_differ:
            return usual
        mapped = self.locate(usual).ranges[..., 0].tolist()
        both = zip(self._twins_differ, mapped, strict=False)
        covered = all(set(range(*span)) <= set(tokens) for span, tokens in both)
        return usual if covered else (TWINS_DIFFER, *each_position(usual))

    @cached_property
    def located(self) -> Located:
        """The positions' tokens."""
        return self.locate(self.positions)

    def locate(self, positions: Positions) -> Located:
        """Any positions' tokens."""
        if TWINS_DIFFER not in spans_in(positions):
            return locate(self.prompts, positions)
        if not self._twins_differ:
            raise MechprobeError(
                f'positions can\'t be {TWINS_DIFFER} in task "{self.task.name}": it needs twins '
                "that are patched. Use patch or --patch, on a task with groups, or name a span."
            )
        spans = dict(self.prompts.spans)
        spans[TWINS_DIFFER] = [*self._twins_differ[: len(self.task)]]
        return locate(replace(self.prompts, spans=spans), positions)

    @cached_property
    def _twins_differ(self) -> list[Span] | None:
        return self.scope.twins(self) if self.scope.twins else None

    @cached_property
    def groups(self) -> list[str] | None:
        """The groups that splits and intervals use: the task's own, or else its twins."""
        return effective_groups(self.task)[0]

    @property
    def targets(self) -> dict[str, list[float]]:
        """The numbers to predict, by name. A task of classes has none."""
        return {name: list(values) for name, values in self.task.targets.items()}

    @property
    def is_test(self) -> list[bool] | None:
        """The user's own test rows, if the task marks any."""
        return None if self.task.is_test is None else list(self.task.is_test)

    def axes(self, located: Located | None = None) -> list[Axis]:
        """The axes of its map; or of one with other positions."""
        at, site = located or self.located, self.sites[0]
        parts = site_shape(site, self.cfg)[0] if site_axis(site) else 0
        return map_axes(self.sites, self.layers, at.numbers, at.tokens, at.roles, parts)

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The length of each of those axes."""
        return tuple(len(axis.steps) for axis in self.axes())

    @property
    def excerpts(self) -> list[str]:
        """How each example begins, or a conversation's last request, since many begin alike.

        Where examples of one prompt differ in a span, as a sentence's words do, it comes first.
        """
        task, pieces = self.task, self.prompts.pieces
        texts = task.passages if task.has_text else ["".join(own) for own in pieces]
        if task.messages:
            asked = ([m["content"] for m in own if m["role"] == USER] for own in task.messages)
            texts = [own[-1] if own else text for own, text in zip(asked, texts, strict=True)]
        for name, given in task.spans.items():
            if len(set(zip(task.passages, given, strict=True))) > len(set(task.passages)):
                marked = zip(pieces, self.prompts.spans[name], texts, strict=True)
                texts = [f"[{''.join(p[slice(*s or (0,))]).strip()}] {t}" for p, s, t in marked]
        return [_excerpt(text) for text in texts]

    def examples(self) -> Axis:
        """The axis of its examples."""
        return unit_axis(self.task.labels, self.groups, self.task.rows, self.excerpts)

    def at_positions(self, located: Located) -> dict[str, Any]:
        """A map's attributes: its last token's position, and those that each edit writes to."""
        origins, edited = torch.tensor(self.prompts.origins)[:, None, None], []
        start, stop = (located.ranges - origins)[:, :, None].unbind(-1)
        for edit in self.edits:
            chosen = Selection.of(self.prompts, edit.positions)
            first, end = chosen.ranges[:, None].unbind(-1)
            touched = ((first < stop) & (start < end)).any(2).all(0) | chosen.everywhere
            edited.append(torch.tensor(located.numbers)[touched].tolist())
        return {"last_position": located.last, "edited": edited}

    def inputs(self) -> dict[str, Any]:
        """All that activations depend on, but for the model."""
        # The ids stand for the template, the chat template and the tokenizer together.
        prompts = json.dumps([self.prompts.input_ids, self.prompts.roles, self.prompts.spans])
        return {
            "task": self.task.digest(),
            "prompts": hashlib.sha256(prompts.encode()).hexdigest(),
            "cells": [self.sites, self.layers, self.positions],
            "edits": [edit.describe() for edit in self.edits],
        }

    def encode(self, task: Task) -> Prompts:
        """Any task's prompts, written as its own are."""
        template, next_token = self.scope.template, self.scope.reads_next_token
        return encode(task, self.tokenizer, self.cfg, template, next_token=next_token)

    def _check_edits(self) -> None:
        for edit in self.edits:
            edit.check_prompts(self.prompts)
            reaches = Selection.of(self.prompts, edit.positions).reaches(self.prompts)
            if not (reaches or self.scope.writes_replies):
                raise MechprobeError(
                    f'The edit "{edit.describe()["name"]}" would do nothing: the task has no '
                    'replies. Give a task that mp.reply returned, or the positions "last,reply".'
                )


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

    def encode_answers(self, given: Sequence[str | int | None] | None = None) -> Answers:
        """The model chooses the joins, with no edits: results under any edits score one thing."""

        def likelihood(examples: Sequence[int], answers: Sequence[Ids]) -> list[float]:
            intact = apply_edits(
                self.model, self.prompts, (), replace(self.runtime, progress=False)
            )
            return evaluate(intact, LogProb([(ids,) for ids in answers]), examples).tolist()

        return encode_answers(self.prompts, self.tokenizer, self.cfg, likelihood, given)

    def once(self, name: Hashable, compute: Callable[[], _Value]) -> _Value:
        """What `compute` gave when this name was first asked for."""
        if name not in self.done:
            self.done[name] = compute()
        return self.done[name]

    def attributes(self, shown: int = 0, probes: bool = True) -> dict[str, Any]:
        """A result's provenance. Its `prompt` is that of the example `shown`.

        Without `probes`, it lacks the warnings that bear on probes alone.
        """
        task, model = self.task, self.model
        return {
            "task": task.name,
            "question": task.shared_question,
            "task_source": without_path(task, task.source),
            "task_digest": task.digest(),
            "model": model.name,
            "model_revision": model.revision,
            "dtype": dtype_name(model.cfg.dtype),
            "device": str(model.device),
            "template": self.prompts.template,
            "edits": [edit.describe() for edit in self.edits],
            "warnings": [without_path(task, w) for w in dict.fromkeys(self._warnings(probes))],
            "positions": format_positions(self.positions),
            "prompt": "".join(self.prompts.pieces[shown]),
            "command": "",
        }

    def _warnings(self, probes: bool) -> Iterator[str]:
        model = self.model
        yield from audit_all([self.task], probes)
        yield from self.prompts.notes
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


def without_path(task: Task, text: str) -> str:
    """The text with the task's file named without its folders, since results are sent around."""
    return text.replace(task.source, Path(task.source).name)


def _excerpt(passage: str) -> str:
    text = " ".join(passage.split())
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[: _EXCERPT_LENGTH - 1]}…"
