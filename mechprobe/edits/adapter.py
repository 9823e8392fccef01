"""`Adapter`: a small trained correction to the residual stream."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import layer_norm

from mechprobe.edits.edit import PositionalEdit
from mechprobe.edits.selection import Selection, edit_positions, only_at, positions_text
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Binding, Executor, Stream
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions
from mechprobe.locations.sites import check_site, hook_name
from mechprobe.models.backend import Hooks
from mechprobe.models.model import Model
from mechprobe.stats.seeds import generator
from mechprobe.storage.files import PathLike
from mechprobe.storage.formats import ADAPTER
from mechprobe.storage.tensors import Tensors, load_tensors, save_tensors
from mechprobe.tasks.task import Task

_WEIGHTS = ("w_in", "b_in", "w_out", "b_out")
_RECORD = ("layer", "positions", "training", "scores")


def adapt(
    x: Float[Tensor, "*batch token d_model"],
    w_in: Float[Tensor, "*#batch d_model hidden"],
    b_in: Float[Tensor, "*#rows hidden"],
    w_out: Float[Tensor, "*#batch hidden d_model"],
    b_out: Float[Tensor, "*#rows d_model"],
) -> Float[Tensor, "*batch token d_model"]:
    """What an adapter computes. Leading axes broadcast, so that many can be trained as one."""
    return x + torch.relu(layer_norm(x, x.shape[-1:]) @ w_in + b_in) @ w_out + b_out


@torch.inference_mode(False)
def initial_weights(d_model: int, hidden: int, seed: int) -> list[Float[Tensor, "..."]]:
    """Weights in `adapt`'s order, with an output of zero: training starts from no change."""
    drawn = generator(seed, "adapter").normal(0, d_model**-0.5, (d_model, hidden))
    zeros = (torch.zeros(shape) for shape in (hidden, (hidden, d_model), d_model))
    return [torch.from_numpy(drawn).float(), *zeros]


@dataclass(frozen=True, eq=False, repr=False)
class Adapter(PositionalEdit):
    """Adds `relu(layer_norm(x) @ w_in + b_in) @ w_out + b_out` to one layer's `resid_post`.

    `fit_adapter` makes one. `training` records how, and `scores` holds the answer accuracy
    `before` and `after`, on a count of `examples` that were `held_out` or not.
    """

    layer: int
    w_in: Float[Tensor, "d_model hidden"]
    b_in: Float[Tensor, " hidden"]
    w_out: Float[Tensor, "hidden d_model"]
    b_out: Float[Tensor, " d_model"]
    _: KW_ONLY
    positions: Positions = None
    training: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)

    @property
    def weights(self) -> Tensors:
        """The four tensors, by name."""
        return {name: getattr(self, name) for name in _WEIGHTS}

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, which `load_adapter` reads."""
        save_tensors(path, ADAPTER, self.weights, {name: getattr(self, name) for name in _RECORD})

    @property
    def same_across_tasks(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        numbers = torch.cat([weight.detach().cpu().flatten() for weight in self.weights.values()])
        return {
            "name": f"adapter after layer {self.layer}{positions_text(self.positions)}",
            "kind": "adapter",
            "layer": self.layer,
            "positions": self.positions,
            "hidden": len(self.b_in),
            "weights": hashlib.sha256(numbers.double().numpy().tobytes()).hexdigest(),
        }

    def check(self, cfg: Any) -> None:
        check_site(cfg, "resid_post", [self.layer])
        if len(self.b_out) != cfg.d_model:
            raise MechprobeError(
                f"The adapter is {len(self.b_out)} wide, and {cfg.model_name} is {cfg.d_model}. "
                "Fit an adapter on this model."
            )

    def fitted_on(self, task: Task) -> frozenset[int]:
        seen = set(self.training.get("example_digests", ()))
        return frozenset(i for i, digest in enumerate(task.example_digests()) if digest in seen)

    def warnings(self, model: Model, task: Task) -> Iterator[str]:
        if self.fitted_on(task):
            yield (
                "An adapter was trained on this task's answers, so bits after it may come from "
                "that training. Probe examples that it never saw."
            )

    def bind(self, executor: Executor) -> Binding:
        selection = Selection.of(executor.prompts, self.positions).in_prompts()

        def hooks(batch: Batch) -> Hooks:
            point = hook_name("resid_post", self.layer)
            return [(point, lambda x, hook: self.on(x, selection.touched(batch)))]

        return hooks

    def on(self, stream: Stream, chosen: Bool[Tensor, "batch token"]) -> Stream:
        """The stream of a batch, adapted at the chosen tokens in at least float32."""
        x = stream.to(torch.promote_types(stream.dtype, torch.float32))
        adapted = adapt(x, *(weight.to(x) for weight in self.weights.values()))
        return only_at(chosen, adapted, stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapter) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash(json.dumps(self.describe()))

    def __repr__(self) -> str:
        return f"Adapter(layer={self.layer}, hidden={len(self.b_in)}, scores={dict(self.scores)})"


def load_adapter(path: PathLike) -> Adapter:
    """Open an adapter that `save` wrote.

    Returns:
        What `fit_adapter` returned.

    Raises:
        MechprobeError: The file is missing or damaged, holds something else, or is of a later
            version.

    Example:
        mp.fit_adapter(model, task, layer=10, steps=2).save("adapter.safetensors")
        adapter = mp.load_adapter("adapter.safetensors")
    """
    tensors, details = load_tensors(path, ADAPTER, _WEIGHTS, _RECORD)
    details |= {name: tensors[name].clone() for name in _WEIGHTS}
    details["positions"] = edit_positions(details["positions"])
    return Adapter(**details)
