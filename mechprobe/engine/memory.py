"""Room for activations: on the GPU, in memory, or past a budget in a temporary file."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.models.devices import free_bytes
from mechprobe.models.model import Model
from mechprobe.models.spread import homes


def working_bytes(model: Model, otherwise: float) -> float:
    """What may be held beside the weights: the free memory of the model's fullest CUDA GPU."""
    cards = {device for device in homes(model.hooked) if device.type == "cuda"}
    return min(map(free_bytes, cards), default=otherwise)


def allocate(shape: Sequence[int], dtype: torch.dtype, memory_gb: float) -> Float[Tensor, "..."]:
    """An empty tensor. One on disk has no name there, so it goes when the tensor does."""
    size = math.prod(shape) * dtype.itemsize
    if size <= memory_gb * 1e9:
        return torch.empty(tuple(shape), dtype=dtype)
    try:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # Or a full disk would show later, as a bus error.
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise MechprobeError(
            f"The activations take {size / 1e9:.1f} GB, more than memory_gb, and don't fit in "
            f"{tempfile.gettempdir()}: {error.strerror}. Raise memory_gb, set TMPDIR to a larger "
            "disk, or choose fewer sites, layers or positions."
        ) from error
    return torch.frombuffer(mapped, dtype=dtype).view(tuple(shape))
