"""Check the features, and work through them a few cells at a time on one device."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.errors import MechprobeError, is_out_of_memory
from mechprobe.progress import progress_bar

# Temporary tensors of about this size stay in a CPU's cache.
CACHED_VALUES = 2**17

Features = Float[Tensor, "example *cell d"] | Float[np.ndarray, "example *cell d"]
Chunk = Float[Tensor, "cell example d"]
PerFeature = Float[Tensor, "cell 1 d"]

# A CPU is fastest on chunks that stay in its caches, and a GPU on large ones.
_CPU_CHUNK_BYTES = 2**26
_GPU_CHUNK_BYTES = 2**30


def as_features(name: str, values: Any, examples: int) -> Features:
    """Check the shape, without reading or copying a tensor or an array."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        features = values.detach() if isinstance(values, Tensor) else np.asarray(values)
        if (
            features.is_complex()
            if isinstance(features, Tensor)
            else features.dtype.kind not in "biuf"
        ):
            raise TypeError
    except (TypeError, ValueError, RuntimeError):
        raise MechprobeError(
            f"{name} must hold real numbers, in the same shape for every example."
        ) from None
    if features.ndim < 2 or 0 in features.shape:
        raise MechprobeError(
            f"{name} has the shape {tuple(features.shape)}. Give it examples on its first axis "
            "and features on its last, and no empty axis; one feature is (examples, 1)."
        )
    if len(features) != examples:
        raise MechprobeError(
            f"{name} has {len(features)} examples but y has {examples} labels. Give one label per "
            f"example, with examples on the first axis of {name}."
        )
    return features


def read_cells(name: str, x: Features, cells: range, device: torch.device) -> Chunk:
    """Read some cells, numbered in row-major order, in their own precision."""
    shape = tuple(x.shape[1:-1])
    # Indexing copies these cells alone, where a reshape might copy all of x.
    index = np.unravel_index(np.array(cells), shape) if shape else (None,)
    picked = x[(slice(None), *index)]
    if isinstance(picked, np.ndarray):
        native = picked.dtype.kind == "f" and picked.itemsize <= 8
        picked = torch.from_numpy(picked.astype(f"f{picked.itemsize if native else 8}"))
    chunk = picked.to(device).transpose(0, 1)
    if not chunk.is_floating_point():
        chunk = chunk.double()
    if not (chunk.amax().isfinite() and chunk.amin().isfinite()):
        cell, example, feature = (~chunk.isfinite()).nonzero()[0].tolist()
        place = ", ".join(map(str, (example, *np.unravel_index(cells[cell], shape), feature)))
        raise MechprobeError(
            f"{name}[{place}] is {chunk[cell, example, feature].item()}, and a probe needs "
            "finite values. Drop that example, or compute it in float32 if it overflowed."
        )
    return chunk


def choose_device(device: str | torch.device | None, x: Features) -> torch.device:
    """The device that was asked for, or else where `x` is."""
    if device is None:
        device = x.device if isinstance(x, Tensor) else "cpu"
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError):
        raise MechprobeError(f'There is no device {device!r} here. Try "cpu".') from None
    try:
        torch.empty(0, dtype=torch.float64, device=place)
    except TypeError:  # Apple's GPUs have no float64.
        return torch.device("cpu")
    return place


def map_cells(
    work: Callable[[Chunk], Iterable[Tensor]],
    x: Features,
    bytes_per_cell: int,
    device: torch.device,
    progress: bool,
) -> list[Tensor]:
    """Join, on the CPU, what `work` gives for each chunk. Cells are on the first axis of both.

    A chunk that runs out of memory is halved.
    """
    budget = _CPU_CHUNK_BYTES if device.type == "cpu" else _GPU_CHUNK_BYTES
    count, size = math.prod(x.shape[1:-1]), max(1, budget // bytes_per_cell)
    parts, done = [], 0
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        progress_bar("Probing", count, progress) as advance,
    ):
        while done < count:
            cells = range(done, min(done + size, count))
            try:
                parts.append([part.cpu() for part in work(read_cells("x", x, cells, device))])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(cells) == 1:
                    raise MechprobeError(
                        f"Probing one cell takes about {bytes_per_cell / 1e9:.1f} GB, which "
                        f"{device} can't spare. Free some of its memory, probe on another device, "
                        "or use fewer examples."
                    ) from error
                size = len(cells) // 2
                continue
            done += len(cells)
            advance(len(cells))
    return [torch.cat(part) for part in zip(*parts, strict=True)]
