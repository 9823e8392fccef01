"""`Hook`: the user's own function, as an edit."""

import difflib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from mechprobe.edits.edit import Edit
from mechprobe.edits.selection import Selection, edit_positions, only_at
from mechprobe.engine.batches import Batch, make_batch
from mechprobe.engine.executor import Binding, Executor
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, PositionsLike
from mechprobe.models.backend import Hooks
from mechprobe.models.model import Model
from mechprobe.tasks.task import Task

Activation = Shaped[Tensor, "batch ..."]


@dataclass(frozen=True, eq=False)
class HookBatch:
    """What a hook's function may know of the activation that it is given."""

    _batch: Batch
    _select: Callable[[Positions], Selection]

    @property
    def examples(self) -> list[int]:
        """Each row's number in the task."""
        return list(self._batch.examples)

    @property
    def index(self) -> Int[Tensor, "batch token"]:
        """Each token's place in its prompt. In a reply it runs past the prompt's end."""
        return self._batch.index.clone()

    def at(self, positions: PositionsLike) -> Bool[Tensor, "batch token"]:
        """Which of the tokens lie at these positions, such as `"city"` or `"city:last"`."""
        return self._select(edit_positions(positions)).touched(self._batch)


@dataclass(frozen=True, init=False)
class Hook(Edit):
    """Run `fn(activation, hook)` at a TransformerLens hook point.

    `fn` returns a tensor of the same shape, or changes the activation in place. It never sees
    padding. It sees a reply's tokens too, so use `positions` to act on the prompt's last alone.
    If it has a parameter `batch` with no default, that is given a `HookBatch`: which examples the
    activation holds, and where their spans are.

    Args:
        point: A name such as `blocks.3.hook_resid_post`.
        fn: The function.
        name: What results call this edit.
        positions: Keep the change only at these spans, `"last"`, `"question"` or tokens' numbers.
            The default is every token.

    Raises:
        MechprobeError: When it is used: the hook point is unknown, or never fires.

    Example:
        halve = mp.Hook("blocks.3.hook_mlp_out", lambda x, hook: x / 2)
        mp.capture(model, task, edits=[halve])
    """

    reproducible: ClassVar[bool] = False
    accepts_padding: ClassVar[bool] = False

    point: str
    fn: Callable[..., Any]
    name: str
    positions: Positions

    def __init__(
        self, point: str, fn: Callable[..., Any], name: str = "", *, positions: PositionsLike = None
    ) -> None:
        if not isinstance(point, str) or not callable(fn):
            raise MechprobeError(
                'Hook takes a hook point and a function: Hook("blocks.3.hook_resid_post", fn).'
            )
        name = str(name or f"{getattr(fn, '__name__', 'hook')} at {point}")
        vars(self).update(point=point, fn=fn, name=name, positions=edit_positions(positions))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "kind": "hook", "point": self.point, "positions": self.positions}

    def check(self, cfg: Any) -> None:
        """Only the model itself knows its hook points, so `bind` checks."""

    def warnings(self, model: Model, task: Task) -> Iterator[str]:
        if self.point.startswith(("ln_final", "unembed", "hook_unembed")):
            yield f'The hook "{self.name}" acts after the last layer, so it changes no cell.'

    def bind(self, executor: Executor) -> Binding:
        self._check_fires(executor)
        select = cache(partial(Selection.of, executor.prompts))

        def hooks(batch: Batch) -> Hooks:
            def edit(activation: Activation, hook: Any) -> Activation:
                new = self._call(activation, hook, HookBatch(batch, select))
                if self.positions is None:
                    return new
                axis = 2 if self.point.endswith(("hook_pattern", "hook_attn_scores")) else 1
                new, selection = new.movedim(axis, 1), select(self.positions)
                chosen = selection.slot(batch, new.shape[1]) < selection.slots
                return only_at(chosen, new, activation.movedim(axis, 1)).movedim(1, axis)

            return [(self.point, edit)]

        return hooks

    def _call(self, activation: Activation, hook: Any, batch: HookBatch) -> Activation:
        # A copy, since a stream may be run again, and must not be changed in place twice.
        activation = activation.clone()
        named = inspect.signature(self.fn).parameters.values()
        by_name = any(p.name == "hook" or p.kind is p.VAR_KEYWORD for p in named)
        # A parameter that is only named so, in the hook's place or with a default, is not ours.
        asks = any(p.name == "batch" and p.default is p.empty for p in list(named)[2:])
        fn = partial(self.fn, batch=batch) if asks else self.fn
        output = fn(activation, hook=hook) if by_name else fn(activation, hook)
        if output is None:
            return activation
        if not isinstance(output, Tensor) or output.shape != activation.shape:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise MechprobeError(
                f'The hook "{self.name}" returned {got}. Return None, or a tensor shaped like '
                f"the activation: {tuple(activation.shape)}."
            )
        return output

    def _check_fires(self, executor: Executor) -> None:
        model = executor.model
        if self.point not in model.hook_points:
            near = difflib.get_close_matches(self.point, model.hook_points, n=1)
            raise MechprobeError(
                f"{model.name} has no hook point {self.point!r}. "
                + (f"Did you mean {near[0]!r}? " if near else "")
                + "model.hooked.hook_dict lists them."
            )
        if model.is_read_only(self.point):
            raise MechprobeError(
                f"TransformerLens shows {self.point} of {model.name} only after it has been used, "
                "so the hook would do nothing. Choose another, such as hook_z."
            )
        fired = []
        hooks = [(self.point, lambda activation, hook: fired.append(True))]
        model.logits(model.run(make_batch(executor.prompts, [0]).tokens[:, :2], hooks), hooks)
        if not fired:
            raise MechprobeError(
                f"{self.point} never fires in {model.name}, so the hook would do nothing. Choose "
                "another, or switch it on, as model.hooked.set_use_attn_result(True) does for "
                "hook_result."
            )
