"""What every edit is, and a model under edits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from mechprobe.arguments import format_indices
from mechprobe.edits.selection import Selection
from mechprobe.engine.batches import Batching
from mechprobe.engine.executor import Binding, Executor
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, spans_in
from mechprobe.locations.spans import REPLY
from mechprobe.models.model import Model
from mechprobe.prompts.encode import Prompts
from mechprobe.prompts.positions import is_implied
from mechprobe.tasks.task import Task


class Edit(ABC):
    """A frozen, hashable intervention at some `positions`, or at every token."""

    # Whether `describe` tells all that the edit does, so that a sweep may reuse its runs.
    reproducible: ClassVar[bool] = True
    # Whether its hooks may be shown padding.
    accepts_padding: ClassVar[bool] = True

    positions: Positions

    @property
    def same_across_tasks(self) -> bool:
        """Whether it is fitted to no task, so that related tasks may share prefixes under it."""
        return False

    @property
    def fitted_at_positions(self) -> bool:
        """Whether it is fitted to the task's activations at its positions."""
        return False

    def positions_used(self) -> list[Positions]:
        """All that must be found in each prompt."""
        return [self.positions]

    def shareable(self, prompts: Prompts) -> list[int] | None:
        """Per example, the leading tokens that it treats alike in all prompts that begin so.

        Only those may come from the prefix cache. The default, None, shares nothing.
        """
        return None

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that affects the edit, as JSON, with a readable `name`."""

    @abstractmethod
    def check(self, cfg: Any) -> None:
        """Refuse a model, given by its configuration, that lacks what the edit acts on."""

    @abstractmethod
    def bind(self, executor: "Executor") -> Binding:
        """Fit whatever needs fitting, and return the maker of each batch's hooks."""

    def check_prompts(self, prompts: Prompts) -> None:
        """Refuse a task that the edit can't be used on."""
        Selection.of(prompts, self.positions)
        self.fitted_on(prompts.task)
        unwritten = REPLY in spans_in(self.positions) and is_implied(prompts.task, REPLY)
        if unwritten and self.fitted_at_positions:
            raise MechprobeError(
                f'The edit "{self.describe()["name"]}" is fitted at its positions, and the task '
                "has no replies yet. Leave those out, or give a task that mp.reply returned."
            )

    def warnings(self, model: Model, task: Task) -> Iterator[str]:
        """What the reader of a result under this edit must know."""
        yield from ()

    def held_out(self, task: Task) -> list[int]:
        """The examples on which a probe under this edit may be trained and scored."""
        return list(range(len(task)))

    def fitted_on(self, task: Task) -> frozenset[int]:
        """The examples whose labels or answers the edit is fitted to."""
        return frozenset()


class PositionalEdit(Edit):
    """An edit that treats all tokens before its positions alike, whatever the example."""

    def shareable(self, prompts: Prompts) -> list[int]:
        return Selection.of(prompts, self.positions).starts(prompts)


def as_edits(edits: Edit | Iterable[Edit] | None, cfg: Any) -> tuple[Edit, ...]:
    """One edit or several, each checked against the model's configuration."""
    several = isinstance(edits, Iterable) and not isinstance(edits, str)
    listed: tuple[Any, ...] = tuple(edits) if several else () if edits is None else (edits,)  # type: ignore[arg-type]
    for edit in listed:
        if not isinstance(edit, Edit):
            raise MechprobeError(
                f"{edit!r} is not an edit. Give one such as a Skip or an adapter, or wrap "
                "your own function in a Hook."
            )
        edit.check(cfg)
    return listed


@torch.no_grad()
def apply_edits(
    model: Model, prompts: Prompts, edits: Sequence[Edit], runtime: Runtime
) -> Executor:
    """Bind the edits in order, so that each is fitted under those before it."""
    pad = all(edit.accepts_padding for edit in edits) and not model.left_hooks
    batching = Batching(model.device, runtime.batch_size, pad, runtime.progress)
    # The last token always runs. So does a question, which keeps batches free of padding.
    limits = prompts.origins if prompts.has_questions else [n - 1 for n in prompts.lengths]
    executor = Executor(model, prompts, batching, [0] * len(limits) if model.left_hooks else limits)
    for edit in edits:
        edit.check_prompts(prompts)
        executor = executor.under(edit.bind(executor), edit.shareable(prompts))
    return executor


def held_out(task: Task, edits: Iterable[Edit]) -> list[int]:
    """The examples that a probe may use under all of these edits."""
    return sorted(set(range(len(task))).intersection(*(edit.held_out(task) for edit in edits)))


def unseen(task: Task, edits: Iterable[Edit]) -> list[int]:
    """The examples that none of the edits is fitted to."""
    seen = frozenset[int]().union(*(edit.fitted_on(task) for edit in edits))
    return [example for example in range(len(task)) if example not in seen]


def layers_text(layers: Iterable[int] | None) -> str:
    """Layers as they stand in an edit's name."""
    return "all layers" if layers is None else format_indices(layers)
