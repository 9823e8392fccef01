"""A sweep's models: known well enough to plan with, and loaded only when a run needs them."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from mechprobe.errors import MechprobeError
from mechprobe.models.devices import dtype_name, half_dtype
from mechprobe.models.loading.load import ModelSource, load_checkpoint, load_model, open_checkpoint
from mechprobe.models.model import Model
from mechprobe.sweeps.connect import check_address, half_on_cluster


@dataclass(frozen=True)
class Placement:
    """Where the models run, as `sweep` takes it."""

    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    gpus: int = 1
    ray: str | None = None
    replicas: int | None = None

    def __post_init__(self) -> None:
        if self.gpus < 1:
            raise MechprobeError(f"gpus can't be {self.gpus}. Give 1 or more.")
        if self.ray is not None:
            check_address(self.ray)
        if self.replicas is not None and (self.ray is None or self.replicas < 1):
            raise MechprobeError("replicas takes 1 or more, and needs ray. Or leave it out.")

    @cached_property
    def half(self) -> torch.dtype:
        """The kind of half precision that the GPUs there have."""
        return half_on_cluster(self.ray) if self.ray else half_dtype()


@dataclass(eq=False)
class Source:
    """A model before loading. It isn't `reproducible` if the user has left hooks on it.

    `revision` is a commit or a hash, and `asked` is what the user called it.
    """

    name: str
    revision: str
    cfg: Any
    tokenizer: Any
    parameters: int
    load: Callable[[], Model]
    reproducible: bool = True
    asked: str = ""
    label: str = ""
    half_by_size: bool = False

    def identity(self) -> tuple[str, str, str]:
        """Half precision that mechprobe chose may give way to float32, so it is another dtype."""
        return self.name, self.revision, "auto " * self.half_by_size + dtype_name(self.cfg.dtype)


def open_sources(
    models: Sequence[ModelSource], revisions: Sequence[Any], at: Placement, dry_run: bool = False
) -> list[Source]:
    """Each model at each revision, with all read but the weights."""
    sources = []
    for model in models:
        for revision in revisions:
            source = _open(model, revision, at, elsewhere=dry_run or bool(at.ray))
            source.asked = revision or ""
            source.label = source.name + f"@{revision}" * bool(revision and len(revisions) > 1)
            sources.append(source)
    return sources


def _open(given: ModelSource, revision: str | None, at: Placement, elsewhere: bool) -> Source:
    """A model that will run `elsewhere` needs no GPU here."""
    options: dict[str, Any] = {"device": at.device, "dtype": at.dtype, "gpus": at.gpus}
    if not isinstance(given, str | os.PathLike):
        model = load_model(given, revision=revision, **options)
        # Its weights may have changed since it was loaded, so they are hashed as they are now.
        known = (model.name, model.fingerprint(), model.cfg, model.tokenizer, model.parameters)
        return Source(*known, lambda: model, reproducible=not model.left_hooks)
    here = options | {"device": "cpu", "gpus": 1} if elsewhere else options
    opened = open_checkpoint(given, revision=revision, **here)
    name, load = opened.name, partial(load_checkpoint, opened)
    if elsewhere:
        if opened.half_by_size and str(at.device) != "cpu":
            opened.cfg.dtype = at.half
        is_folder = Path(opened.files.name).is_dir()
        options |= {"dtype": opened.cfg.dtype, "revision": None if is_folder else opened.revision}
        location = str(Path(opened.files.name).resolve()) if is_folder else name
        load = partial(_load_again, location, options, opened.revision, opened.half_by_size)
    known = (name, opened.revision, opened.cfg, opened.tokenizer, opened.parameters)
    return Source(*known, load, half_by_size=opened.half_by_size)


def _load_again(location: str, options: dict[str, Any], revision: str, by_size: bool) -> Model:
    checkpoint = open_checkpoint(location, **options)
    if checkpoint.revision != revision:
        raise MechprobeError(
            f"A worker's {location} differs from the driver's. Put the same files on every node."
        )
    return load_checkpoint(dataclasses.replace(checkpoint, half_by_size=by_size))
