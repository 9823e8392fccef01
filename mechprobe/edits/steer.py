"""`Steer`: add a vector to an activation."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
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
class Steer(PositionalEdit):
    """Add `strength * vector` to a site's activation.

    Args:
        site: `resid_post`, `resid_pre`, `mlp_out` or `attn_out`.
        layers: A number, several, or text such as `"10-14"`. The default is every layer.
        vector: As wide as the model, such as a probe's `mean_difference`. It is not normalised.
        positions: Spans, `"last"`, `"question"`, or tokens' numbers. The default is every token,
            those of a reply too.
        strength: Multiplies the vector.

    Raises:
        MechprobeError: When it is used: the vector's width is not the site's.

    Example:
        probe = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last").at()
        vector = probe.mean_difference(*probe.labels[:2])
        mp.capture(model, task, edits=[mp.Steer("resid_post", layers=[12], vector=vector)])
    """

    site: str
    layers: tuple[int, ...] | None
    vector: Float[Tensor, " d_model"]
    positions: Positions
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
        sites = [name for name, row in SITE_TABLE.items() if not row.axis]
        vars(self).update(
            site=choose("The site to steer", site, sites),
            layers=None if layers is None else tuple(sorted(as_indices("layers", layers))),
            vector=_as_vector(vector),
            positions=edit_positions(positions),
            strength=as_strength(strength),
        )

    @property
    def same_across_tasks(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.vector.numpy().tobytes()).hexdigest()
        where = f"{self.site} {layers_text(self.layers)}{positions_text(self.positions)}"
        return {
            "name": f"steer {where} by {self.strength:g} times vector {digest[:6]}",
            "kind": "steer",
            "site": self.site,
            "layers": self.layers,
            "positions": self.positions,
            "strength": self.strength,
            "vector": digest,
        }

    def check(self, cfg: Any) -> None:
        check_site(cfg, self.site, self.layers)
        if len(self.vector) != cfg.d_model:
            raise MechprobeError(
                f"The steering vector is {len(self.vector)} wide, and {cfg.model_name} is "
                f"{cfg.d_model}. Take the vector from this model's activations."
            )

    def bind(self, executor: Executor) -> Binding:
        layers = self.layers or range(executor.model.cfg.n_layers)
        selection = Selection.of(executor.prompts, self.positions)

        def hooks(batch: Batch) -> Hooks:
            def steer(x: Stream, hook: Any) -> Stream:
                # The sum is in at least float32, and is rounded once.
                moved = x + self.strength * self.vector.to(x.device)
                return only_at(selection.touched(batch), moved, x)

            return [(hook_name(self.site, layer), steer) for layer in layers]

        return hooks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steer) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash(json.dumps(self.describe()))

    def __repr__(self) -> str:
        return f"Steer({self.describe()['name'].removeprefix('steer ')})"


def as_strength(strength: Any) -> float:
    """A finite number, as Python's own."""
    number = strength.tolist() if hasattr(strength, "tolist") else strength
    if not isinstance(number, Real) or not math.isfinite(number):
        raise MechprobeError(f"A strength can't be {strength!r}. Give a finite number.")
    return float(number)


def _as_vector(vector: Any) -> Float[Tensor, " d_model"]:
    """A copy, so that the edit stays as it was described."""
    remedy = "Give one number for each of the model's dimensions, such as a probe's direction."
    if vector is None:
        raise MechprobeError(f"Steer needs a vector. {remedy}")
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
