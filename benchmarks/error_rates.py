"""The parts of `calibration` on skewed scores, shares, detectors and related rows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import stats

import mechprobe as mp
from benchmarks.designs import header, row
from mechprobe.probes.linear import fit_linear_probes
from mechprobe.results.measures import USED_SHARE
from mechprobe.stats.intervals import ratio_interval
from mechprobe.stats.rates import Ranking
from mechprobe.stats.whole_map import flipped_p, whole_map_p

CELLS = 50
EFFECT = 1.5
INDIRECT_OBJECTS = Path(__file__).parents[1] / "experiments" / "indirect_objects.csv"

# Each has a mean of 0 and a variance of 1.
SHAPES = {
    "Normal": stats.norm(),
    "Exponential": stats.expon(-1),
    "Lognormal": stats.lognorm(1, -((np.e - 1) ** -0.5), (np.e**2 - np.e) ** -0.5),
}

# By name: each group's mean score in each cell, and its mean total.
Patched = dict[str, tuple[np.ndarray, np.ndarray]]


def real_scores(files: Sequence[Path]) -> Patched:
    """Those of stored results of `patch`, or else of GPT-2's heads at the last token."""

    def results() -> Iterator[xr.Dataset]:
        yield from map(mp.load_result, files)
        for source in () if files else (INDIRECT_OBJECTS, "passwords"):
            (task,) = mp.read_tasks(source)
            yield mp.patch("gpt2", task, "head_out", positions="last", max_pairs=60)

    found = {}
    for result in results():
        columns = np.c_[result.total, result.pointwise.values.reshape(result.sizes["pair"], -1)]
        means = pd.DataFrame(columns).groupby(result.group.values).mean().dropna(axis=1).values
        found[f"Real, {result.attrs['task']}"] = means[:, 1:][:, means.std(0)[1:] > 0], means[:, 0]
    return found


def print_skew(maps: int, real: Patched) -> None:
    """Maps of no effect, and the same with an effect of either sign planted in one cell."""
    random = np.random.default_rng(8)
    draws: dict[str, Callable[[int], np.ndarray]] = {
        name: partial(lambda shape, n: shape.rvs((n, CELLS), random), shape)
        for name, shape in SHAPES.items()
    }
    draws["Lognormal, in a map of one cell"] = lambda n: SHAPES["Lognormal"].rvs((n, 1), random)
    for name, (scores, _) in real.items():
        draws[name] = partial(random.choice, scores - scores.mean(0))
    header("Scores", "Groups", "Flips alone", "False alarms", "Of a used size", "Effect found")
    for name, draw in draws.items():
        scores, total = real.get(name, (None, None))
        spread = np.ones(CELLS) if scores is None else scores.std(0)
        for groups in (12, 30):
            tally = []
            for seed in range(maps):
                x = draw(groups)
                passed = whole_map_p(x, seed=seed, two_sided=True).numpy() <= 0.05
                large = total is not None and abs(x.mean(0)) >= USED_SHARE * total.mean()
                flips = flipped_p(x, seed=seed, two_sided=True).min() <= 0.05
                cell = random.integers(x.shape[1])
                x[:, cell] += random.choice([-EFFECT, EFFECT]) * spread[cell]
                found = whole_map_p(x, seed=seed, two_sided=True)[cell] <= 0.05
                tally.append([flips, passed.any(), (passed & large).any(), found])
            flips, alarms, used, found = np.mean(tally, 0)
            row(name, str(groups), flips, alarms, "" if total is None else used, found)


def print_shares(maps: int, real: Patched) -> None:
    """A simulated cell's score is 0.4 of the total, plus noise."""
    random = np.random.default_rng(9)

    def simulated(mean: float, groups: int) -> tuple[np.ndarray, np.ndarray, float]:
        total = random.normal(mean, 1, groups)
        return 0.4 * total[:, None] + random.normal(0, 0.3, (groups, CELLS)), total, 0.4

    def resampled(scores: np.ndarray, total: np.ndarray, groups: int) -> tuple[np.ndarray, ...]:
        rows = random.integers(len(total), size=groups)
        return scores[rows], total[rows], scores.mean(0) / total.mean()

    draws = {f"Totals of {mean} ± 1": partial(simulated, mean) for mean in (5, 0.5, 0.2)}
    draws |= {name: partial(resampled, *columns) for name, columns in real.items()}
    header("Coverage of `share`", "12 groups", "30 groups", "Without ends, of 12")
    for name, draw in draws.items():
        tally = np.empty((2, maps, 2))
        for place in np.ndindex(2, maps):
            scores, total, truth = draw((12, 30)[place[0]])
            _, low, high = map(np.asarray, ratio_interval(*map(torch.tensor, (scores, total))))
            tally[place] = ((low <= truth) & (truth <= high)).mean(), np.isinf(low).mean()
        row(name, *tally[..., 0].mean(1), tally[0, :, 1].mean())


def print_rates(maps: int) -> None:
    """A fixed detector. Negatives are standard normal, and positives moved to give the AUROC."""
    random = np.random.default_rng(10)
    header("Coverage", "AUROC", "Its width", "Recall at 1%")
    for positives, negatives, area, size, missed in [
        (20, 1980, 0.96, 1, 0),
        (10, 990, 0.96, 1, 0),
        (5, 495, 0.96, 1, 0),
        (20, 1980, 0.999, 1, 0.1),
        (500, 500, 0.8, 1, 0),
        (100, 2000, 0.96, 10, 0),
    ]:
        shift, groups = 2**0.5 * stats.norm.ppf(area), np.arange(positives + negatives) // size
        truth = np.arange(len(groups)) < positives
        shared, own = random.standard_normal((2, maps, len(groups)))
        moved = truth & (random.random(own.shape) >= missed)
        scores = torch.tensor(0.8**0.5 * shared[:, groups] + 0.2**0.5 * own + shift * moved)
        ranking = Ranking(torch.tensor(truth)[None], groups, torch.zeros(len(groups)), 0.01)
        auroc, recall = ranking.auroc(scores[:, None]), ranking.recall(scores[:, None])
        caught = stats.norm.cdf(shift - stats.norm.isf(0.01))
        name = f"AUROC {area}, {positives} positives of {len(groups):,}"
        row(
            name + f", in groups of {size}" * (size > 1) + f", {missed:.0%} hidden" * (missed > 0),
            covered(auroc, area + missed * (0.5 - area)),
            f"{(auroc[2] - auroc[1]).mean():.2f}",
            covered(recall, caught + missed * (0.01 - caught)),
        )
    for positives, negatives, shift in [(10, 490, 2.5), (100, 400, 1.0)]:
        y = np.arange(positives + negatives) < positives
        x = shifted(random, y, shift, maps // 4)
        found, fitted = mp.v_information(x, y), fit_linear_probes(x, y, by_fold=True)
        # A fold's probe separates fresh examples by the part of its direction that is right.
        weights = torch.stack([probe.weight.diff(dim=1)[:, 0] for probe in fitted.by_fold])
        apart = (shift * weights[..., 0] / weights.norm(dim=-1)).nan_to_num(0).numpy()
        auroc, recall = (
            torch.stack([getattr(found, f"{name}{end}") for end in ("", "_low", "_high")])
            for name in ("auroc", "recall")
        )
        caught = stats.norm.cdf(apart - stats.norm.isf(0.01)) * (apart != 0)
        row(
            f"A probe's own folds, {positives} positives of {len(y)}",
            covered(auroc, torch.tensor(stats.norm.cdf(apart / 2**0.5).mean(0))),
            f"{(auroc[2] - auroc[1]).mean():.2f}",
            covered(recall, torch.tensor(caught.mean(0))),
        )


def covered(rate: torch.Tensor, truth: torch.Tensor | float) -> float:
    return ((rate[1] <= truth) & (truth <= rate[2])).double().mean().item()


def shifted(random: np.random.Generator, y: np.ndarray, shift: float, cells: int) -> np.ndarray:
    """Cells of 8 normal features, the first of which is moved by the label."""
    x = random.standard_normal((len(y), cells, 8))
    x[..., 0] += shift * y[:, None]
    return x


def print_transfer(maps: int) -> None:
    """Probes fitted on 500 examples of each label, 2.5 deviations apart, and tested on 2,000."""
    random, fitted = np.random.default_rng(11), np.arange(1000) % 2
    probes = mp.fit_probes(mp.as_activations(shifted(random, fitted, 2.5, 12), fitted))
    header("Test", "Some cell transfers", "Mean bits", "`fixed_recall`", "`fixed_fpr`")
    for name, positives, shift, offset in [
        ("As in training", 1000, 2.5, 0),
        ("20 positives, no signal", 20, 0, -3),
        ("20 positives, ranked well but none caught", 20, 2.5, -6),
    ]:
        y, tally = (np.arange(2000) < positives).astype(int), []
        for seed in range(maps):
            x = shifted(random, y, shift, 12) + offset * np.eye(8)[0]
            found = mp.transfer(probes, mp.as_activations(x, y), seed=seed)
            means = (found[measure].mean() for measure in ("bits", "fixed_recall", "fixed_fpr"))
            tally.append([(found.outcome == "transfers").any(), *means])
        some, bits, recall, flagged = np.mean(tally, 0)
        row(name, some, f"{bits:.2f}", recall, flagged)


def print_related(maps: int) -> None:
    """150 ungrouped rows whose features say nothing of the target, but for the last case."""
    random, shape = np.random.default_rng(12), (150, 3, 64)

    def wordings() -> tuple[np.ndarray, np.ndarray]:
        thing = random.permutation(150) % 30
        x = random.normal(size=shape)[thing] + 0.3 * random.normal(size=shape)
        return x, random.normal(size=30)[thing]

    def drifting(memory: float) -> tuple[np.ndarray, np.ndarray]:
        x, y = random.normal(size=shape), random.normal(size=150)
        for place in range(1, 150):
            x[place] += memory * x[place - 1]
            y[place] += memory * y[place - 1]
        return x, y

    def in_order() -> tuple[np.ndarray, np.ndarray]:
        y = np.sort(random.normal(size=150))
        return random.normal(size=shape) + y[:, None, None], y

    header("Rows", "Passes with no warning", "Warns of drift")
    for name, draw in {
        "30 targets in 5 wordings each": wordings,
        "Random walks": partial(drifting, 1),
        "Neighbours correlate at 0.5": partial(drifting, 0.5),
        "A real signal, sorted by target": in_order,
    }.items():
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            found = [mp.v_information(*draw(), seed=seed, numeric=True) for seed in range(maps)]
        silent = [bool(each.p_value.min() <= 0.05) and not each.warnings for each in found]
        row(name, np.mean(silent), np.mean(["drift" in "".join(each.warnings) for each in found]))
