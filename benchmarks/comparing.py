"""How often does `compare` find a difference between two maps that hold the same information?

    python -m benchmarks.comparing [--maps 100] [--cells 12]

Each pair of maps has the same design and signal, and noise of its own.
"""

import numpy as np
import torch
import tyro
import xarray as xr

import mechprobe as mp
from benchmarks.designs import DESIGNS, Design, header, random_design, row
from mechprobe.results.measures import BITS
from mechprobe.results.schema import build_result, map_axes, unit_axis

CHOSEN = (
    "4 labels of 30",
    "2 labels of 10",
    "24 groups of 1 to 20",
    "12 groups of 10, each with one odd label",
    "Numbers in 20 groups of 5",
)


def simulate(case: Design, cells: int, signal: float, random: np.random.Generator) -> xr.Dataset:
    """A map of one layer, whose every cell holds the same signal."""
    x = case.draw(random, cells, signal)[:, None, None]
    estimate = mp.v_information(x, case.labels, groups=case.groups, numeric=case.numeric)
    attributes = dict.fromkeys(("task", "question", "model"), "simulated")
    attributes |= {"protocol": "calibrated", "estimator": estimate.estimator}
    labels = [] if case.numeric else list(map(str, case.labels))
    return build_result(
        BITS,
        estimate.measures(),
        estimate.pointwise.numpy(),
        unit_axis(labels, list(map(str, case.groups)), None, [""] * len(x)),
        map_axes(["resid_post"], [0], range(cells), ["x"] * cells, ["other"] * cells),
        attributes | {"analysis": "probe", "seed": 0, "edits": [], "warnings": []},
        targets={"y": case.labels.tolist()} if case.numeric else None,
    )


def differing(cases: list[Design], cells: int, first: float, second: float) -> float:
    """The share of pairs of maps, with these two signals, in which any cell passes at 0.05."""
    random = np.random.default_rng(0)
    pairs = ([simulate(case, cells, s, random) for s in (first, second)] for case in cases)
    return float(np.mean([mp.compare(*pair).p_value.min() <= 0.05 for pair in pairs]))


def main(maps: int = 100, cells: int = 12) -> None:
    """Print false alarms at three signals, and how often a real difference is found."""
    torch.set_num_threads(1)
    random = np.random.default_rng(1)
    cases = {name: [DESIGNS[name]] * maps for name in CHOSEN}
    cases["Drawn at random"] = [random_design(random, n % 3 == 0) for n in range(maps)]
    header("Design", "Signals 0 and 0", "2 and 2", "4 and 4", "4 and 1")
    for name, own in cases.items():
        row(
            name, *(differing(own, cells, *signals) for signals in ((0, 0), (2, 2), (4, 4), (4, 1)))
        )


if __name__ == "__main__":
    tyro.cli(main)
