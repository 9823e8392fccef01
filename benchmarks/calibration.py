"""Can the bits, p-values and intervals be believed? Simulations, printed as Markdown tables.

python -m benchmarks.calibration [--maps 100] [--parts truth alarms ...]
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch
import tyro

from benchmarks import error_rates
from benchmarks.designs import (
    DESIGNS,
    HARD_DESIGNS,
    Design,
    design,
    header,
    numbers,
    random_design,
    row,
)
from mechprobe import MechprobeError, v_information
from mechprobe.probes.estimate import Estimate
from mechprobe.probes.linear import fit_linear_probes
from mechprobe.probes.splits import holdout, shuffle_labels

CELLS = 12
LARGE_MAP = 200
REDRAWS = 12

Part = Literal[
    "truth",
    "alarms",
    "hard",
    "controls",
    "coverage",
    "skew",
    "shares",
    "rates",
    "transfer",
    "related",
]


def estimate(case: Design, x: np.ndarray, protocol: str = "calibrated", **options) -> Estimate:
    return v_information(x, case.labels, protocol, case.groups, numeric=case.numeric, **options)


def noise(cases: Sequence[Design], protocol: str, cells: int = CELLS) -> tuple[float, float]:
    """The share of maps of noise in which any cell has p <= 0.05, and the mean bits."""
    random = np.random.default_rng(0)
    results = []
    for seed, case in enumerate(cases):
        # Independent cells, which give chance more tries than a real map's correlated ones.
        found = estimate(case, case.draw(random, cells), protocol, seed=seed)
        results.append((float(found.p_value.min() <= 0.05), float(found.bits.mean())))
    alarms, bits = np.mean(results, 0)
    return alarms, bits


def control_alarms(cases: Sequence[Design], signal: float = 3.0) -> tuple[float, ...]:
    """False alarms with shuffled labels, beyond a baseline, and on test rows of one's own.

    The shuffled cells and the baseline hold a signal. The cells beyond it copy that, and add noise.
    """
    random = np.random.default_rng(6)
    shuffled, beyond, tested = [], [], []
    for seed, case in enumerate(cases):
        x, empty = case.draw(random, CELLS, signal), case.draw(random, CELLS)
        labels = np.array(shuffle_labels(case.labels, case.groups, seed, numeric=case.numeric))
        baseline = replace(case, d=4).draw(random, 1, signal)
        copies = empty + baseline @ random.standard_normal((4, case.d))
        test = np.isin(case.groups, random.permutation(case.groups.max() + 1)[::3])
        beyond.append(estimate(case, copies, seed=seed, baseline=baseline[:, 0]))
        # Shuffling or splitting may leave a label in too few groups.
        with suppress(MechprobeError):
            shuffled.append(estimate(replace(case, labels=labels), x, seed=seed))
        with suppress(MechprobeError):
            tested.append(estimate(case, empty, seed=seed, test=test))
    return tuple(
        float(np.mean([found.p_value.min() <= 0.05 for found in maps]))
        for maps in (shuffled, beyond, tested)
    )


def planted_found(case: Design, maps: int, signal: float = 3.0) -> float:
    """The share of maps in which the one cell with a signal, and no other, has p <= 0.05."""
    random = np.random.default_rng(1)
    found = 0
    for seed in range(maps):
        x = np.concatenate([case.draw(random, 1, signal), case.draw(random, CELLS - 1)], 1)
        passed = estimate(case, x, seed=seed).p_value <= 0.05
        found += passed.nonzero().flatten().tolist() == [0]
    return found / maps


def coverage(case: Design, protocol: str, signal: float, trials: int, batch: int = 20) -> float:
    """The share of intervals that cover what the fitted probes score on fresh data.

    That score is taken on new features for the same labels, and has sampling error of its own.
    """
    random = np.random.default_rng(2)
    covered = []
    for seed in range(-(-trials // batch)):
        x = case.draw(random, batch, signal)
        found = estimate(case, x, protocol, seed=seed)
        if protocol == "calibrated":
            fitted = fit_linear_probes(
                x, case.labels, case.groups, seed, numeric=case.numeric, by_fold=True
            )
            draws = [case.draw(random, batch, signal) for _ in range(REDRAWS)]
            scores = [
                probe.bits(fresh, case.labels)[fitted.folds == fold]
                for fold, probe in enumerate(fitted.by_fold)
                for fresh in draws
            ]
        else:
            # Drawing the held-out examples anew leaves the probe as it was.
            held = holdout(case.labels, case.groups, seed)[1].numpy()
            again = np.tile(x, (1, REDRAWS, 1))
            again[held] = case.draw(random, REDRAWS * batch, signal)[held]
            scores = [estimate(case, again, protocol, seed=seed).pointwise[held]]
        fresh = torch.cat(scores).reshape(-1, batch).mean(0)
        covered.append((found.low <= fresh) & (fresh <= found.high))
    return torch.cat(covered).double().mean().item()


def conditional(case: Design, k: int, signal: float = 1.0) -> tuple[float, float, float]:
    """The true and the estimated bits that a cell adds to k features, and what a copy adds.

    Baseline and cell are independent views of the label, so together they are one view with
    sqrt(2) times the signal. The cell also holds a copy of the baseline's signal.
    """
    random = np.random.default_rng(4)
    baseline = Design(case.labels, case.groups, k).draw(random, 1, signal)
    copies = baseline[..., :2] @ random.standard_normal((2, case.d))
    x = np.concatenate([case.draw(random, CELLS, signal) + copies, copies], 1)
    bits = v_information(x, case.labels, groups=case.groups, baseline=baseline[:, 0]).bits
    truth = case.true_bits(2**0.5 * signal) - case.true_bits(signal)
    return truth, bits[:-1].mean().item(), bits[-1].item()


def print_truth() -> None:
    header("Design", "Features", "True bits", "`calibrated`")
    random = np.random.default_rng(5)

    def show(name: str, case: Design, signal: float, truth: float, x: np.ndarray | None = None):
        x = case.draw(random, CELLS, signal) if x is None else x
        row(name, str(case.d), f"{truth:.3f}", f"{estimate(case, x).bits.mean():.3f}")

    for name, case in [
        ("2 labels of 2,000", design([2000] * 2, d=8)),
        ("Skewed, 3,600 and 400", design([3600, 400], d=8)),
        *(("4 labels of 100", design([100] * 4, d=d)) for d in (8, 64, 576)),
        ("4,000 numbers", numbers(4000, d=8)),
        ("400 numbers", numbers(400, d=576)),
    ]:
        show(name, case, 2, case.true_bits(2))
    case = design([100] * 4, d=576)
    turned = case.draw(random, CELLS, 2) @ np.linalg.qr(random.standard_normal((576, 576)))[0]
    show("4 labels of 100, spread over all features", case, 2, case.true_bits(2), turned)
    case = design([100] * 2, d=4096)
    x = case.draw(random, CELLS)
    x[..., 0] += 10 * case.labels[:, None]
    show("2 labels of 100, one feature moved by 10", case, 0, 1, x)
    case = design([100] * 2, d=64)
    x = case.draw(random, CELLS) + 1.25 * case.labels[:, None, None]
    show("2 labels of 100, far apart", case, 0, 1, x)
    x[0] *= 1000
    show("The same, with one row times 1,000", case, 0, 1, x)
    header("Examples", "Baseline features", "True bits added", "Estimated", "Added by a copy")
    for examples, k in [(4000, 4), (400, 4), (400, 200)]:
        bits = conditional(design([examples // 2] * 2, d=8), k)
        row(str(examples), str(k), *(f"{value:.3f}" for value in bits))


def main(
    maps: int = 100, parts: tuple[Part, ...] = get_args(Part), patched: tuple[Path, ...] = ()
) -> None:
    """Run the simulations on one thread.

    Args:
        maps: How many maps stand behind each figure. Designs drawn at random and intervals get
            twice as many, and planted cells and the paper's protocol half. Scores that
            need no probe get ten times as many.
        parts: Which tables to print.
        patched: Results of `patch` to resample. By default, GPT-2's heads are patched on two tasks.
    """
    torch.set_num_threads(1)
    random = np.random.default_rng(7)
    drawn = {
        f"{name}, in designs drawn at random": [
            random_design(random, numeric) for _ in range(2 * maps)
        ]
        for name, numeric in (("Classes", False), ("Numbers", True))
    }
    if "truth" in parts:
        print_truth()
    if "alarms" in parts:
        header("False alarms", "`calibrated`", "`paper`", "Planted", "Noise, bits")
        for name, cases in ({n: [case] * maps for n, case in DESIGNS.items()} | drawn).items():
            alarms, bits = noise(cases, "calibrated")
            paper = "" if cases[0].numeric else noise(cases[::2], "paper")[0]
            planted = "" if name in drawn else planted_found(cases[0], maps // 2)
            row(name, alarms, paper, planted, f"{bits:.3f}")
    if "hard" in parts:
        header(f"False alarms in {LARGE_MAP} cells", "`calibrated`")
        for name, case in HARD_DESIGNS.items():
            row(name, noise([case] * maps, "calibrated", LARGE_MAP)[0])
    if "controls" in parts:
        header("False alarms", "Shuffled labels", "Beyond a baseline", "Own test rows")
        chosen = ("24 groups of 1 to 20", "12 groups of 10, each with one odd label")
        for name, cases in ({n: [DESIGNS[n]] * maps for n in chosen} | drawn).items():
            row(name, *control_alarms(cases))
    if "coverage" in parts:
        header("Coverage", "Signal 1", "2", "4", "`paper`, 2")
        for name, case in DESIGNS.items():
            rates = [coverage(case, "calibrated", signal, 2 * maps) for signal in (1, 2, 4)]
            row(name, *rates, "" if case.numeric else coverage(case, "paper", 2, 2 * maps))
    real = error_rates.real_scores(patched) if {"skew", "shares"} & set(parts) else {}
    if "skew" in parts:
        error_rates.print_skew(10 * maps, real)
    if "shares" in parts:
        error_rates.print_shares(10 * maps, real)
    if "rates" in parts:
        error_rates.print_rates(10 * maps)
    if "transfer" in parts:
        error_rates.print_transfer(maps)
    if "related" in parts:
        error_rates.print_related(maps)


if __name__ == "__main__":
    tyro.cli(main)
