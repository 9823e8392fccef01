"""Where a model runs and in what precision, and running a half-precision one in float32."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
# By size alone, not by free memory, so that one command gives the same numbers on any machine.
_LARGEST_IN_FLOAT32 = 3_000_000_000
HALF = (torch.bfloat16, torch.float16)

# Reading a tensor's metadata, or indexing it, needs no float32 copy of the whole tensor.
_METADATA = ("__get__", "size", "dim", "numel", "is_floating_point")
_INDEXING = ("__getitem__", "embedding")


def pick_device(device: str | torch.device | None = None, gpus: int = 1) -> torch.device:
    """The device asked for, or else the first CUDA GPU, or else the CPU."""
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise MechprobeError(
            f"The device {str(device)!r} can't be used here: {str(error).splitlines()[0][:120]}. "
            "Choose cpu, cuda or cuda:N, or leave the device out."
        ) from error
    free = torch.cuda.device_count() - (chosen.index or 0) if chosen.type == "cuda" else 0
    if gpus not in range(1, max(free, 1) + 1):
        raise MechprobeError(
            f"gpus can't be {gpus!r}: there are {free} CUDA GPUs from the device {chosen} on. "
            "Ask for fewer, or leave it out."
        )
    return chosen


def pick_dtype(
    dtype: str | torch.dtype | None, device: torch.device, parameters: int = 0
) -> torch.dtype:
    """The dtype asked for, or else float32 up to 3 billion parameters and half precision above."""
    if dtype not in (None, "auto"):
        name = dtype_name(dtype)
        return getattr(torch, choose("dtype", _SHORT_NAMES.get(name, name), _DTYPES))
    return torch.float32 if parameters <= _LARGEST_IN_FLOAT32 else half_dtype(device)


def half_dtype(device: torch.device | None = None) -> torch.dtype:
    """The half precision that a device computes in. By default, this machine's own device."""
    device = device or pick_device()
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def free_bytes(device: torch.device) -> int:
    """What a CUDA GPU has room for, with what torch holds in reserve; or else main memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def check_room_in_float32(name: str, parameters: int, reason: str, otherwise: str = "") -> None:
    """Weights load through main memory, where running out would end the process with no error."""
    if (needed := 4 * parameters) > free_bytes(torch.device("cpu")):
        raise MechprobeError(
            f"{name} needs float32, since {reason}. That takes {needed / 1e9:.1f} GB of main "
            f"memory, which isn't free. Use a machine with more{otherwise}."
        )


def dtype_name(dtype: str | torch.dtype) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def describe_device(device: torch.device) -> str:
    """The device, with its card's name or its count of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


class InFloat32(TorchFunctionMode):
    """A context in which each of torch's operations converts half-precision inputs to float32."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _METADATA:
            return func(*args, **kwargs)
        if name in _INDEXING:
            return _wide(func(*args, **kwargs))
        return func(*_wide(args), **{key: _wide(value) for key, value in kwargs.items()})


def _wide(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF else value
    return type(value)(map(_wide, value)) if type(value) in (list, tuple) else value
