"""What is measured of a circuit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mechprobe.results.measures import Measure

# A circuit is faithful if its faithfulness is at most this far from 1.
FAITHFUL_WITHIN = 0.15
# The sizes at which MIB scores circuits, as shares of all edges.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)

FAITHFULNESS = Measure(
    "faithfulness",
    "",
    "Faithfulness",
    least=1,
    decimals=2,
    definition="(circuit - corrupted) / (clean - corrupted), of the mean metric. An edge outside "
    "the circuit carries what its sender gave on the corrupted prompt.",
)
ERROR = Measure("error", "", "Error per pair", decimals=2, subtracts=True)
KL = Measure("kl", "nats", "KL from the whole model", subtracts=True)
BY_SIZE = (FAITHFULNESS, ERROR, KL)
RANDOM = tuple(
    replace(own, name=f"random_{own.name}", title=f"{own.title}, random circuits", subtracts=False)
    for own in BY_SIZE
)


def mib_sizes(edges: int) -> list[int]:
    """MIB's sizes in a graph of so many edges."""
    return sorted({int(share * edges) for share in MIB_SHARES})


def model_distance(sizes: Sequence[int], faithfulness: Sequence[float], edges: int) -> float | None:
    """MIB's CMD: the area between faithfulness and 1. It takes every one of MIB's sizes."""
    found = dict(zip(sizes, faithfulness, strict=True)) | {edges: 1}
    if not set(mib_sizes(edges)) <= set(found):
        return None
    gaps = np.abs([found[int(share * edges)] - 1 for share in MIB_SHARES])
    return float(np.diff(MIB_SHARES) @ (gaps[1:] + gaps[:-1]) / 2)


def leading(faithfulness: Sequence[float]) -> int:
    """Among rising sizes, the place of the first that is faithful, or else of the closest."""
    return int(np.maximum(np.abs(np.subtract(faithfulness, 1)), FAITHFUL_WITHIN).argmin())
