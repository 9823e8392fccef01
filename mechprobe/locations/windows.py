"""Windows: several neighbouring layers that are changed at once, named by the middle one."""

from typing import Any

from mechprobe.arguments import as_indices
from mechprobe.errors import MechprobeError


def as_window(size: Any) -> int:
    """A number of layers."""
    (layers,) = as_indices("window", [size])
    if layers < 1:
        raise MechprobeError(f"window can't be {layers}. Give a number of layers, 1 or more.")
    return layers


def window_around(layer: int, size: int, depth: int) -> range:
    """It is cut short at the model's ends. An even one has its extra layer below, as ROME's has."""
    first = layer - size // 2
    return range(max(first, 0), min(first + size, depth))


def window_notes(size: int) -> list[str]:
    """What the reader of a map by window must know."""
    note = f"Each layer stands for the {size} around it, or fewer at the model's first and last."
    return [note] * (size > 1)
