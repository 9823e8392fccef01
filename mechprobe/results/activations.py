"""`Activations`: what a model held at the probed cells, with all that a result needs beside it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.arguments import format_indices
from mechprobe.locations.sites import site_axis
from mechprobe.results.schema import Axis, map_axes, unit_axis
from mechprobe.storage.files import PathLike
from mechprobe.storage.formats import ACTIVATIONS
from mechprobe.storage.tensors import load_tensors, save_tensors

# What the file's JSON holds, beside the tensors `values` and `attention.N`.
_RECORD = (
    *("input_ids", "token_ranges", "sites", "layers", "positions", "tokens", "roles"),
    *("labels", "targets", "groups", "is_test", "digests", "rows", "excerpts", "held_out"),
    *("shown", "shown_tokens", "attributes"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """A task's activations, in its order and the model's dtype, on the CPU.

    `input_ids` are the ids that the model saw. `positions` numbers the positions that were read,
    and `tokens` and `roles` name them. `token_ranges` holds, per example and position, the index of
    its first token and of the one after its last. `held_out` lists the examples
    that a probe may use: all, unless an erasure was fitted on some. For the few examples in
    `shown`, `attention` holds where the probed tokens attend, and `shown_tokens` the prompt.
    """

    values: Float[Tensor, "example site layer position *feature"]
    input_ids: list[list[int]]
    token_ranges: list[list[list[int]]]
    sites: list[str]
    layers: list[int]
    positions: list[int]
    tokens: list[str]
    roles: list[str]
    labels: list[str]
    targets: dict[str, list[float]]
    groups: list[str] | None
    rows: list[int] | None
    excerpts: list[str]
    held_out: list[int]
    shown: list[int]
    shown_tokens: list[list[str]]
    attention: list[Float[Tensor, "layer head position key"]]
    attributes: dict[str, Any]
    is_test: list[bool] | None = None
    # Each example's hash, by which kept probes know those that they were fitted on.
    digests: list[str] = field(default_factory=list)

    @property
    def token_index(self) -> Int[Tensor, "example position"]:
        """Where in each example's `input_ids` each position is. For a mean, its last token."""
        return torch.tensor(self.token_ranges)[..., 1] - 1

    @property
    def by_cell(self) -> Float[Tensor, "example site layer position *part feature"]:
        """The values with each cell's features last. A neuron is a cell of one feature."""
        whole = self.values.ndim == 5 and self.input_ids[0]  # An array's site is only a name.
        return self.values[..., None] if whole and site_axis(self.sites[0]) else self.values

    @property
    def axes(self) -> list[Axis]:
        """The axes of their map."""
        parts = self.by_cell.shape[4:-1]
        return map_axes(self.sites, self.layers, self.positions, self.tokens, self.roles, *parts)

    @property
    def examples(self) -> Axis:
        """The axis of their examples."""
        return unit_axis(self.labels, self.groups, self.rows, self.excerpts)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, which `load_activations` opens."""
        tensors = {f"attention.{i}": rows for i, rows in enumerate(self.attention)}
        record = {name: getattr(self, name) for name in _RECORD}
        save_tensors(path, ACTIVATIONS, tensors | {"values": self.values}, record)

    def __repr__(self) -> str:
        return (
            f"Activations({self.attributes['task']!r}, {len(self.values)} examples, "
            f"{'/'.join(self.sites)}, layers {format_indices(self.layers)}, "
            f"{len(self.tokens)} positions)"
        )


def load_activations(path: PathLike) -> Activations:
    """Open saved activations, to probe them with no model. The values are read as needed.

    Returns:
        What `capture` returned.

    Raises:
        MechprobeError: The file is missing or damaged, holds something else, or is of a later
            version.

    Example:
        acts = mp.capture(model, task, sites="resid_post", layers=[12], positions="last")
        acts.save("a.safetensors")
        mp.probe(mp.load_activations("a.safetensors"))
    """
    tensors, details = load_tensors(path, ACTIVATIONS, ["values"], _RECORD)
    attention = [tensors[f"attention.{i}"] for i in range(len(details["shown"]))]
    return Activations(values=tensors["values"], attention=attention, **details)
