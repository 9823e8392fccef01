"""`Steer` adds a vector to an activation, and `Project` removes a direction from it."""

import hashlib
import json
import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.arguments import as_indices, choose
from mechprobe.edits.edit import PositionalEdit, layers_text
from mechprobe.edits.selection import Selection, edit_positions, only_at, positions_text
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Binding, Executor, Stream
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, PositionsLike
from mechprobe.locations.sites import SITE_TABLE, check_site, hook_name
from mechprobe.models.backend import Hooks


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _AlongVector(PositionalEdit):
    """An edit that changes a site's activation along one vector."""

    site: str
    layers: tuple[int, ...] | None
    vector: Float[Tensor, " d_model"]
    positions: Positions

    def __init__(
        self,
        site: str,
        layers: int | str | Iterable[int] | None = None,
        vector: Any = None,
        *,
        positions: PositionsLike = None,
    ) -> None:
        sites = [name for name, row in SITE_TABLE.items() if not row.axis]
        vars(self).update(
            site=choose(f"The site to {self._kind}", site, sites),
            layers=None if layers is None else tuple(sorted(as_indices("layers", layers))),
            vector=_as_vector(type(self).__name__, vector),
            positions=edit_positions(positions),
        )

    @abstractmethod
    def _changed(self, x: Stream, vector: Float[Tensor, " d_model"]) -> Stream:
        """The new activation."""

    @property
    @abstractmethod
    def _amount(self) -> str:
        """What its name says before the vector."""

    @property
    def _kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def same_across_tasks(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.vector.numpy().tobytes()).hexdigest()
        where = f"{self.site} {layers_text(self.layers)}{positions_text(self.positions)}"
        return {
            "name": f"{self._kind} {where} {self._amount} vector {digest[:6]}",
            "kind": self._kind,
            "site": self.site,
            "layers": self.layers,
            "positions": self.positions,
            "vector": digest,
        }

    def check(self, cfg: Any) -> None:
        check_site(cfg, self.site, self.layers)
        if len(self.vector) != cfg.d_model:
            raise MechprobeError(
                f"The {self._kind}ing vector is {len(self.vector)} wide, and {cfg.model_name} is "
                f"{cfg.d_model}. Take the vector from this model's activations."
            )

    def bind(self, executor: Executor) -> Binding:
        layers = self.layers or range(executor.model.cfg.n_layers)
        selection, vector_on = Selection.of(executor.prompts, self.positions), cache(self.vector.to)

        def hooks(batch: Batch) -> Hooks:
            touched = selection.touched(batch)

            def edit(x: Stream, hook: Any) -> Stream:
                # The change is made in at least float32, and is rounded once.
                wide = x.to(torch.promote_types(x.dtype, torch.float32))
                return only_at(touched, self._changed(wide, vector_on(x.device, wide.dtype)), x)

            return [(hook_name(self.site, layer), edit) for layer in layers]

        return hooks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AlongVector) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash(json.dumps(self.describe()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()['name'].partition(' ')[2]})"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Steer(_AlongVector):
    """Add `strength * vector` to a site's activation.

    Args:
        site: `resid_post`, `resid_pre`, `mlp_out` or `attn_out`.
        layers: A number, several, or text such as `"10-14"`. The default is every layer.
        vector: As wide as the model, such as a probe's `mean_difference`. It is not normalised.
        positions: Spans, `"last"`, `"question"`, or tokens' numbers. `"reply"` is what the model
            writes, and `"last,reply"` starts at the token that predicts it. The default is every
            token, those of a reply too.
        strength: Multiplies the vector.

    Raises:
        MechprobeError: When it is used: the vector's width is not the site's.

    Example:
        probe = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last").at()
        vector = probe.mean_difference(*probe.labels[:2])
        mp.capture(model, task, edits=[mp.Steer("resid_post", layers=[12], vector=vector)])
    """

    strength: float

    def __init__(
        self,
        site: str,
        layers: int | str | Iterable[int] | None = None,
        vector: Any = None,
        *,
        positions: PositionsLike = None,
        strength: float = 1.0,
    ) -> None:
        super().__init__(site, layers, vector, positions=positions)
        vars(self).update(strength=as_strength(strength))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"strength": self.strength}

    def _changed(self, x: Stream, vector: Float[Tensor, " d_model"]) -> Stream:
        return x + self.strength * vector

    @property
    def _amount(self) -> str:
        return f"by {self.strength:g} times"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Project(_AlongVector):
    """Remove the direction of `vector` from a site's activation, whose part along it becomes 0.

    The arguments are those of `Steer`. The vector's length and sign don't matter.

    Raises:
        MechprobeError: The vector is all zeros; or when it is used, its width is not the site's.

    Example:
        probe = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last").at()
        without = mp.Project("resid_post", vector=probe.mean_difference(*probe.labels[:2]))
        mp.reply(model, task.select([0]), max_new_tokens=8, edits=without)
    """

    def __init__(
        self,
        site: str,
        layers: int | str | Iterable[int] | None = None,
        vector: Any = None,
        *,
        positions: PositionsLike = None,
    ) -> None:
        super().__init__(site, layers, vector, positions=positions)
        if not self.vector.any():
            raise MechprobeError("The vector is all zeros, so it has no direction. Give another.")

    def _changed(self, x: Stream, vector: Float[Tensor, " d_model"]) -> Stream:
        vector = vector / vector.abs().max()  # Its square can then neither overflow nor vanish.
        return x - (x @ vector)[..., None] * vector / (vector @ vector)

    @property
    def _amount(self) -> str:
        return "off"


def as_strength(strength: Any) -> float:
    """A finite number, as Python's own."""
    number = strength.tolist() if hasattr(strength, "tolist") else strength
    if not isinstance(number, Real) or not math.isfinite(number):
        raise MechprobeError(f"A strength can't be {strength!r}. Give a finite number.")
    return float(number)


def _as_vector(edit: str, vector: Any) -> Float[Tensor, " d_model"]:
    """A copy, so that the edit stays as it was described."""
    remedy = "Give one number for each of the model's dimensions, such as a probe's direction."
    if vector is None:
        raise MechprobeError(f"{edit} needs a vector. {remedy}")
    try:
        given = vector.detach().cpu().float().numpy() if isinstance(vector, Tensor) else vector
        values = torch.from_numpy(np.array(given, dtype=np.float32))
    except (TypeError, ValueError):
        raise MechprobeError(f"vector can't be a {type(vector).__name__}. {remedy}") from None
    if values.ndim != 1:
        raise MechprobeError(f"vector has the shape {tuple(values.shape)}. {remedy}")
    if not values.isfinite().all():
        raise MechprobeError(f"vector holds a value that is not finite. {remedy}")
    return values
