"""`Gap`: move the question away from the evidence, and change no token."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mechprobe.arguments import as_indices
from mechprobe.edits.edit import PositionalEdit
from mechprobe.edits.selection import Selection, edit_positions
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Binding, Executor
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, PositionsLike, format_positions
from mechprobe.locations.spans import QUESTION
from mechprobe.models.backend import Hooks
from mechprobe.models.cache import Heads
from mechprobe.prompts.encode import Prompts
from mechprobe.tasks.task import Task


@dataclass(frozen=True, init=False)
class Gap(PositionalEdit):
    """Leave positions empty before the question's first token, in a model with rotary embeddings.

    Queries and keys from there on are rotated further, at `hook_rot_q` and `hook_rot_k`. That is
    what Hugging Face's `position_ids` do when they skip as many numbers.

    Args:
        size: The number of positions, or one for each label, such as `{"near": 0, "far": 3}`.
        positions: Put the gap before the first of these tokens instead, such as a span's.

    Raises:
        MechprobeError: A size is wrong. When it is used: the model has no rotary embedding.

    Example:
        mp.capture(model, task, edits=[mp.Gap(3)])
    """

    size: int | tuple[tuple[str, int], ...]
    positions: Positions

    def __init__(
        self, size: int | Mapping[Any, int], *, positions: PositionsLike = QUESTION
    ) -> None:
        vars(self).update(positions=edit_positions(positions))
        if self.positions is None:
            raise MechprobeError("A gap before every token moves none. Give a span, or last.")
        if isinstance(size, Mapping):
            sizes = sorted((str(label), _checked(steps)) for label, steps in size.items())
            vars(self).update(size=tuple(sizes))
        else:
            vars(self).update(size=_checked(size))

    @property
    def same_across_tasks(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        size: Any = self.size if isinstance(self.size, int) else dict(self.size)
        steps = size if isinstance(size, int) else f"{'/'.join(map(str, size.values()))} by label"
        described = {"name": f"gap of {steps}", "kind": "gap", "size": size}
        if self.positions == QUESTION:
            return described
        name = f"gap of {steps} before {format_positions(self.positions)}"
        return described | {"name": name, "positions": self.positions}

    def check(self, cfg: Any) -> None:
        if cfg.positional_embedding_type != "rotary":
            raise MechprobeError(
                f"{cfg.model_name} has no rotary embedding, which Gap turns. Choose a model that "
                "has one, such as LLaMA or Pythia, or move the question with tasks.with_newlines."
            )

    def check_prompts(self, prompts: Prompts) -> None:
        super().check_prompts(prompts)
        self._sizes(prompts.task)

    def bind(self, executor: Executor) -> Binding:
        model, sizes = executor.model, torch.tensor(self._sizes(executor.prompts.task))
        if max(executor.prompts.lengths) + int(sizes.max()) > model.cfg.n_ctx:
            raise MechprobeError(
                f"A gap of {int(sizes.max())} takes the longest prompt past the model's context of "
                f"{model.cfg.n_ctx}. Give a smaller one, or shorten the evidence."
            )
        starts = Selection.of(executor.prompts, self.positions).ranges[..., 0].amin(1)

        def hooks(batch: Batch) -> Hooks:
            def turn(layer: int, heads: Heads, hook: Any) -> Heads:
                moved = batch.key_positions(heads.shape[1]) >= starts[batch.examples, None]
                return model.rotate(heads, layer, moved * sizes[batch.examples, None])

            return [
                (f"blocks.{layer}.attn.hook_rot_{kind}", partial(turn, layer))
                for layer in range(model.cfg.n_layers)
                for kind in "qk"
            ]

        return hooks

    def _sizes(self, task: Task) -> list[int]:
        if isinstance(self.size, int):
            return [self.size] * len(task)
        if not task.labels:
            raise MechprobeError(f'Task "{task.name}" has no labels. Give the gap one size.')
        sizes = dict(self.size)
        if lacking := [label for label in task.labels if label not in sizes]:
            raise MechprobeError(
                f'The gap has no size for the label "{lacking[0]}" of "{task.name}". '
                "Give one for every label, or one number for all."
            )
        return [sizes[label] for label in task.labels]


def _checked(size: Any) -> int:
    (steps,) = as_indices("A gap's size", [size])
    if steps < 0:
        raise MechprobeError(f"A gap's size can't be {steps}. Give 0 or more.")
    return steps
