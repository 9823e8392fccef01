"""Flags that several commands share, in groups. Nothing here imports torch."""

import dataclasses
import inspect
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from mechprobe.arguments import as_indices
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.models import DEFAULT_MODEL
from mechprobe.sweeps.runs import parse_shard

if TYPE_CHECKING:
    from mechprobe.edits.edit import Edit


@dataclass(frozen=True)
class Models:
    """Which models to run, and where.

    Args:
        model: Hub ids or local folders.
        revision: A branch, tag or commit on the hub.
        device: cpu, cuda or cuda:N. The default is a GPU where there is one.
        dtype: The default is float32 up to 3 billion parameters, and bfloat16 above.
        gpus: Spread each model over this many GPUs.
        batch_size: Examples per forward pass. The default goes by their length.
    """

    model: tuple[str, ...] = (DEFAULT_MODEL,)
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    gpus: int = 1
    batch_size: int | None = None


@dataclass(frozen=True)
class Where:
    """Which cells to look at.

    Args:
        sites: From resid_post, mlp_out, attn_out and resid_pre; or head_out alone, for each head.
        layers: Such as 0-9,20. The default is all.
        positions: Joined by commas: last; a span's mean, such as city, or its city:first or
            city:last token; each token of the question, or all.
    """

    sites: tuple[str, ...] = ()
    layers: str | None = None
    positions: str | None = None

    def cells(self) -> Cells:
        """The cells, or an error that names the flag."""
        layers = None if self.layers is None else as_indices("--layers", self.layers)
        return Cells(self.sites or None, layers, self.positions)


@dataclass(frozen=True)
class Editing:
    """What to change in the model.

    Args:
        skip: A run for each value: mlp_out:10-14, attn_out:3:0,2 for heads, several joined by +,
            or none for the intact model. @city:last after one confines it to those positions.
        replace: What stands in for a skipped output.
        adapter: A saved adapter, added to every run but that of --skip none.
    """

    skip: tuple[str, ...] = ()
    replace: Literal["zero", "mean"] = "zero"
    adapter: Path | None = None

    def edit_sets(self) -> "list[list[Edit]]":
        """The edits of each run."""
        from mechprobe.edits.adapter import load_adapter
        from mechprobe.edits.skip import parse_skip

        if self.replace != "zero" and not self.skip:
            raise MechprobeError("--replace says what stands in for --skip. Give that too.")
        if self.adapter is not None and set(self.skip) == {"none"}:
            raise MechprobeError("--skip none is the intact model. Leave it out to use --adapter.")
        repair: list[Edit] = [] if self.adapter is None else [load_adapter(self.adapter)]
        return [
            [*(parse_skip(part, self.replace) for part in text.split("+")), *repair]
            if text != "none"
            else []
            for text in self.skip
        ] or [repair]


@dataclass(frozen=True)
class Sweeping:
    """How to spread and plan the runs.

    Args:
        memory_gb: The memory for activations. Larger ones lie in a temporary file.
        dry_run: Print the runs, tokens, memory and disk, and load no weights.
        shard: Such as 1/4: this job's share of a job array.
        ray: Run on Ray: local, auto, or a head node's HOST:PORT.
        replicas: On Ray, the copies of each model. The default fills the GPUs, or else is one per
            node.
    """

    memory_gb: float = 4.0
    dry_run: bool = False
    shard: str | None = None
    ray: str | None = None
    replicas: int | None = None

    def __post_init__(self) -> None:
        parse_shard(self.shard)


ModelFlags = Annotated[Models, tyro.conf.OmitArgPrefixes]
WhereFlags = Annotated[Where, tyro.conf.OmitArgPrefixes]
EditFlags = Annotated[Editing, tyro.conf.OmitArgPrefixes]
SweepFlags = Annotated[Sweeping, tyro.conf.OmitArgPrefixes]


def flag(parameter: str) -> str:
    """A parameter's name on the command line."""
    return "--" + parameter.replace("_", "-")


def given_flags(command: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A command's arguments that are not at their defaults, with its groups taken apart."""
    given: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(value := values[name]):
            given |= given_flags(type(value), vars(value))
        elif value != parameter.default:
            given[name] = value
    return given


def command_line(name: str, given: Mapping[str, Any]) -> str:
    """The command line that has these arguments."""
    words = ["mechprobe", name]
    for option, value in given.items():
        words += [] if option == "tasks" else [flag(option)]
        words += [] if value is True else list(value) if type(value) is tuple else [value]
    return shlex.join(map(str, words))
