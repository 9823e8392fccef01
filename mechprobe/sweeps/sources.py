"""A sweep's models: known well enough to plan with, and loaded only when a run needs them."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mechprobe.errors import MechprobeError
from mechprobe.models.devices import HALF, half_dtype
from mechprobe.models.loading.load import ModelSource, load_checkpoint, load_model, open_checkpoint
from mechprobe.models.model import Model


@dataclass(frozen=True)
class Placement:
    """`load_model`'s options."""

    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    gpus: int = 1
    revision: str | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """A model before loading. It isn't `reproducible` if the user has left hooks on it."""

    name: str
    revision: str
    cfg: Any
    tokenizer: Any
    parameters: int
    load: Callable[[], Model]
    reproducible: bool = True


def open_source(
    source: ModelSource,
    placement: Placement,
    *,
    elsewhere: bool,
    half_there: Callable[[], torch.dtype] = half_dtype,
) -> Source:
    """Read all but the weights. A model that will run `elsewhere` needs no GPU here.

    If its size calls for half precision, `half_there` says which kind the GPUs there have.
    """
    if not isinstance(source, str | os.PathLike):
        return _loaded(load_model(source, **vars(placement)))
    if placement.gpus < 1:
        raise MechprobeError(f"gpus can't be {placement.gpus}. Give 1 or more.")
    here = dataclasses.replace(placement, device="cpu", gpus=1) if elsewhere else placement
    opened = open_checkpoint(source, **vars(here))
    load = partial(load_checkpoint, opened)
    if elsewhere:
        by_size = placement.dtype in (None, "auto") and opened.cfg.dtype in HALF
        if by_size and str(placement.device) != "cpu":
            opened.cfg.dtype = half_there()
        is_folder = Path(opened.name).is_dir()
        pinned = dataclasses.replace(
            placement, dtype=opened.cfg.dtype, revision=None if is_folder else opened.revision
        )
        location = str(Path(opened.name).resolve()) if is_folder else opened.name
        load = partial(_load_again, location, pinned, opened.name, opened.revision)
    return Source(
        opened.name, opened.revision, opened.cfg, opened.tokenizer, opened.parameters, load
    )


def _loaded(model: Model) -> Source:
    """Its weights may have changed since it was loaded, so they are hashed as they are now."""
    return Source(
        model.name,
        model.fingerprint(),
        model.cfg,
        model.tokenizer,
        model.parameters,
        lambda: model,
        reproducible=not model.left_hooks,
    )


def _load_again(location: str, placement: Placement, name: str, revision: str) -> Model:
    checkpoint = open_checkpoint(location, **vars(placement))
    if checkpoint.revision != revision:
        raise MechprobeError(
            f"A worker's {location} differs from the driver's. Put the same files on every node."
        )
    return dataclasses.replace(load_checkpoint(checkpoint), name=name)
