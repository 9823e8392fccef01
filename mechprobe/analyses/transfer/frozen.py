"""`Probes`: a frozen probe for each cell, and its file. Nothing here needs a model."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Int
from torch import Tensor

from mechprobe.arguments import choose, format_indices
from mechprobe.errors import MechprobeError
from mechprobe.probes.linear import LinearProbe
from mechprobe.results.activations import Activations
from mechprobe.results.cells import find_layer, find_position
from mechprobe.storage.files import PathLike
from mechprobe.storage.formats import PROBES
from mechprobe.storage.tensors import Tensors, load_tensors, save_tensors

# The attributes that count, by label, the examples that were fitted on and those left out.
LABEL_COUNTS = ("label_counts", "rare_labels")

_AXES = ("sites", "layers", "positions", "tokens", "roles", "attributes")
_RECORD = (*_AXES, "labels", "folds", "groups", "digests")


@dataclass(frozen=True, eq=False)
class Training:
    """What is needed to score a training example out of fold, should a test hold one.

    `by_fold[folds[i]]` never saw the group of example `i`. An example is recognised by any of its
    `digests`, which hash its text and its tokens, or by `fingerprints`, which hash its activations.
    """

    by_fold: tuple[LinearProbe, ...]
    folds: list[int]
    groups: list[str] | None
    digests: list[list[str]]
    fingerprints: Int[Tensor, "example site layer position"]


@dataclass(frozen=True, eq=False, repr=False)
class Probes:
    """A frozen probe for each site, layer and position. `fit_probes` makes them.

    `stacked` holds them all, with those three axes first. `attributes` says where they came from,
    as a result's do: `task`, `model`, `model_revision`, `dtype`, `positions`, `edits` and so on.
    """

    stacked: LinearProbe
    sites: list[str]
    layers: list[int]
    positions: list[int]
    tokens: list[str]
    roles: list[str]
    attributes: dict[str, Any]
    training: Training

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, or the names of the targets."""
        return self.stacked.labels

    def at(
        self,
        site: str | None = None,
        layer: int | None = None,
        position: int | str | None = None,
        head: int | None = None,
    ) -> "KeptProbe":
        """One cell's probe. An axis with a single entry can be left out.

        `position` is a name such as `"last"`, a token's text or its number. At the site `neuron`,
        `head` is the neuron's number.
        """
        cell: tuple[int, ...] = find_cell(self, site, layer, position)
        heads = self.stacked.weight.shape[3:-2]
        if head not in (range(*heads) if heads else [None]):
            remedy = (
                f"Give one from 0 to {heads[0] - 1}"
                if heads
                else "Only head_out has heads, and neuron neurons"
            )
            raise MechprobeError(f"head can't be {head!r}. {remedy}.")
        cell = cell if head is None else (*cell, head)
        return KeptProbe(**vars(self.stacked[cell]), source=self, cell=cell)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, which `load_probes` opens."""
        training = self.training
        parts = {"probe": self.stacked} | {f"fold{n}": p for n, p in enumerate(training.by_fold)}
        tensors = {
            _key(part, name): tensor.clone()  # safetensors refuses tensors that share memory.
            for part, probe in parts.items()
            for name, tensor in probe.tensors().items()
        } | {"fingerprints": training.fingerprints}
        record = {name: getattr(self, name) for name in (*_AXES, "labels")}
        record |= {name: getattr(training, name) for name in ("folds", "groups", "digests")}
        checks = {"checked": _RECORD, "checksum": _checksum(tensors, record, _RECORD)}
        save_tensors(path, PROBES, tensors, record | checks)

    def __repr__(self) -> str:
        return (
            f"Probes({self.attributes['task']!r}, {self.attributes['model']!r}, "
            f"{'/'.join(self.sites)}, layers {format_indices(self.layers)}, "
            f"positions {self.attributes['positions'] or format_indices(self.positions)})"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class KeptProbe(LinearProbe):
    """One cell's probe, which knows the `source` that it is of, and its `cell` there."""

    source: Probes
    cell: tuple[int, ...]

    @property
    def site(self) -> str:
        """The site that it reads."""
        return self.source.sites[self.cell[0]]

    @property
    def layer(self) -> int:
        """The layer that it reads."""
        return self.source.layers[self.cell[1]]

    def without(self, fold: int) -> LinearProbe:
        """The probe that never saw this fold. A number below 0 stands for no fold."""
        return self if fold < 0 else self.source.training.by_fold[fold][self.cell]


def load_probes(path: PathLike) -> Probes:
    """Open saved probes. No model is loaded.

    Returns:
        What `fit_probes` returned.

    Raises:
        MechprobeError: The file is damaged, or holds something else.

    Example:
        probes = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last")
        probes.save("p.safetensors")
        probe = mp.load_probes("p.safetensors").at("resid_post", 12, "last")
    """
    fields = (*_RECORD, "checked", "checksum")
    mapped, record = load_tensors(path, PROBES, ["probe.weight", "fingerprints"], fields)
    tensors, labels = {name: t.clone() for name, t in mapped.items()}, tuple(record["labels"])
    if _checksum(tensors, record, record["checked"]) != record["checksum"]:
        raise MechprobeError(
            f"{path} is damaged: its weights or their attributes have changed. Save the probes "
            "again."
        )

    def probe(part: str) -> LinearProbe:
        keys = {field.name: _key(part, field.name) for field in dataclasses.fields(LinearProbe)}
        own: dict[str, Any] = {name: tensors[key] for name, key in keys.items() if key in tensors}
        return LinearProbe(labels, **own)

    by_fold = tuple(probe(f"fold{fold}") for fold in range(max(record["folds"]) + 1))
    training = Training(
        by_fold, record["folds"], record["groups"], record["digests"], tensors["fingerprints"]
    )
    return Probes(probe("probe"), training=training, **{name: record[name] for name in _AXES})


def find_cell(
    grid: Probes | Activations, site: str | None, layer: int | None, position: int | str | None
) -> tuple[int, int, int]:
    """A cell's place on each axis. None stands for an axis's only entry."""
    for name, given, axis in (
        ("site", site, grid.sites),
        ("layer", layer, grid.layers),
        ("position", position, grid.tokens),
    ):
        if given is None and len(axis) > 1:
            raise MechprobeError(f"Name the {name}: there are {len(axis)}, such as {axis[-1]!r}.")
    last = grid.attributes["last_position"]
    return (
        0 if site is None else grid.sites.index(choose("site", site, grid.sites)),
        0 if layer is None else find_layer(grid.layers, layer),
        0 if position is None else find_position(grid.tokens, grid.positions, position, last),
    )


def _key(part: str, field: str) -> str:
    """The name in the file of one of a `LinearProbe`'s tensors."""
    return f"{part}.{'far_doubt' if field == 'outlier_doubt' else field}"


def _checksum(tensors: Tensors, record: dict[str, Any], checked: Sequence[str]) -> str:
    """safetensors has no checksum, and a changed weight or template gives plausible numbers."""
    digest = hashlib.sha256(json.dumps([record.get(name) for name in checked]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
