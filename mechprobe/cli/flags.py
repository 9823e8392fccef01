"""Flags that several commands share, in groups. Nothing here imports torch."""

import dataclasses
import runpy
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import mechprobe as mp
from mechprobe.arguments import as_indices
from mechprobe.errors import MechprobeError
from mechprobe.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from mechprobe.analyses.transfer.frozen import KeptProbe


@dataclass(frozen=True)
class Models:
    """Which models to run, and where."""

    model: tuple[str, ...] = (DEFAULT_MODEL,)  # Hub ids or local folders.
    revision: tuple[str, ...] = ()  # Branches, tags or commits on the hub. Each gets its runs.
    device: str | None = None  # cpu, cuda or cuda:N. The default is a GPU where there is one.
    dtype: str | None = None  # The default is float32 up to 3 billion parameters, then bfloat16.
    gpus: int = 1  # Spread each model over this many GPUs.
    batch_size: int | None = None  # Examples per forward pass. The default goes by their length.


@dataclass(frozen=True)
class Where:
    """Which cells to look at."""

    # From resid_post, mlp_out, attn_out and resid_pre; or head_out or neuron alone, for each one.
    sites: tuple[str, ...] = ()
    layers: str | None = None  # Such as 0-9,20. The default is all.
    # Joined by commas: last; a span's mean, such as city, or its city:first or city:last token;
    # each token of the question, or all.
    positions: str | None = None

    def __post_init__(self) -> None:
        if self.layers is not None:
            as_indices("--layers", self.layers)


@dataclass(frozen=True)
class Editing:
    """What to change in the model."""

    # A run for each value: mlp_out:10-14, attn_out:3:0,2 for heads, several joined by +, or none
    # for the intact model. @city:last after one confines it to those positions.
    skip: tuple[str, ...] = ()
    replace: Literal["zero", "mean"] = "zero"  # What stands in for a skipped output.
    adapter: Path | None = None  # A saved adapter, added to every run but that of --skip none.
    # A probes file. Adds the difference of two labels' means, at its probe's site and layer.
    steer: Path | None = None
    project: Path | None = None  # A probes file. Removes the direction of that difference.
    strength: tuple[float, ...] = ()  # Multiplies what --steer adds. A run for each value.
    # Which probe of a file, as in resid_post:12:last. Parts with one choice may be left empty.
    probe_at: str | None = None
    # The two labels: from the first, towards the second. Of two, the default is their order.
    between: tuple[str, ...] = ()
    edit_layers: str | None = None  # Steer or project at these layers instead, such as 0-29.
    # The tokens to steer or project at, such as reply or last,reply. The default is all.
    edit_positions: str | None = None

    def edit_sets(self) -> "list[list[mp.Edit]]":
        """The edits of each run."""
        from mechprobe.edits.skip import parse_skip

        if self.replace != "zero" and not self.skip:
            raise MechprobeError("--replace says what stands in for --skip. Give that too.")
        if self.adapter is not None and set(self.skip) == {"none"}:
            raise MechprobeError("--skip none is the intact model. Leave it out to use --adapter.")
        repair: list[mp.Edit] = [] if self.adapter is None else [mp.load_adapter(self.adapter)]
        for name in ("strength", "between", "edit_layers", "edit_positions", "probe_at"):
            if getattr(self, name) and not (self.steer or (self.project and name != "strength")):
                raise MechprobeError(f"{flag(name)} needs a probes file. Give one with --steer.")
        projected = [mp.Project(**self.along(self.project))] if self.project else []
        along = self.along(self.steer) if self.steer else {}
        steered = [[mp.Steer(**along, strength=s)] for s in self.strength or [1] if along] or [[]]
        skips = [
            [parse_skip(part, self.replace) for part in text.split("+")]
            for text in self.skip
            if text != "none"
        ]
        others = [*repair, *projected]
        edited = [[*skip, *others, *steer] for skip in skips or [[]] for steer in steered]
        if "none" in self.skip:
            edited = [edits for edits in edited if edits]
            edited.insert(self.skip.index("none") * len(steered), [])
        return edited

    def probe(self, file: Path) -> "KeptProbe":
        """The probe of a file that --probe-at names."""
        site, layer, position = [*(self.probe_at or "").split(":", 2), "", ""][:3]
        probes, number = mp.load_probes(file), position.lstrip("-").isdecimal()
        try:
            layers = as_indices("The layer", layer) if layer else [None]
            if layers[1:]:
                raise MechprobeError("Name one layer.")
            return probes.at(site or None, layers[0], int(position) if number else position or None)
        except MechprobeError as error:
            raise MechprobeError(
                f"{file}: {error} Choose its probe with --probe-at SITE:LAYER:POSITION."
            ) from None

    def along(self, file: Path) -> dict[str, Any]:
        """The arguments of an edit along the difference of two labels' means in a probes file."""
        probe = self.probe(file)
        if len(labels := self.between or probe.labels) != 2:
            raise MechprobeError(f"Give --between two labels of {file}: {list(probe.labels)}.")
        return {
            "site": probe.site,
            "layers": probe.layer if self.edit_layers is None else self.edit_layers,
            "vector": probe.mean_difference(*labels),
            "positions": self.edit_positions,
        }


@dataclass(frozen=True)
class Sweeping:
    """How to spread and plan the runs."""

    memory_gb: float = 4.0  # The memory for activations. Larger ones lie in a temporary file.
    dry_run: bool = False  # Print the runs, tokens, memory and disk, and load no weights.
    shard: str | None = None  # Such as 1/4: this job's share of a job array.
    ray: str | None = None  # Run on Ray: local, auto, or a head node's HOST:PORT.
    # On Ray, the copies of each model. The default fills the GPUs, or else is one per node.
    replicas: int | None = None


def read_metric(text: str | None) -> Any:
    """A metric's name as it is, and FILE.py:NAME as that function."""
    file, _, name = (text or "").rpartition(":")
    if not file:
        return text
    if not Path(file).is_file():
        raise MechprobeError(f"--metric: {file} doesn't exist. Give FILE.py:NAME, or a metric.")
    if not callable(function := runpy.run_path(file).get(name)):
        raise MechprobeError(
            f"--metric: {file} has no function {name}. Define {name}(logits, rows)."
        )
    return function


def flag(parameter: str) -> str:
    """A parameter's name on the command line."""
    return "--" + parameter.replace("_", "-")


def given_flags(flags: Any, but: Container[str] = ()) -> dict[str, Any]:
    """The fields that are not at their defaults, with groups taken apart."""
    given: dict[str, Any] = {}
    for field in (field for field in dataclasses.fields(flags) if field.name not in but):
        if dataclasses.is_dataclass(value := getattr(flags, field.name)):
            given |= given_flags(value)
        elif value != field.default:
            given[field.name] = value
    return given
