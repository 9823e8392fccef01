"""What do the estimator, and tuned logistic regression, read in real cells?

python -m benchmarks.real_cells ACTIVATIONS.safetensors [--cells 96] [--rivals 12]
"""

import warnings
from itertools import product
from pathlib import Path

import numpy as np
import torch
import tyro
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import scale
from torch import Tensor

import mechprobe as mp
from benchmarks.designs import header, row
from mechprobe.probes.splits import assign_folds
from mechprobe.stats.groups import Codes, encode, encode_groups

RIVALS = {
    "L2": [LogisticRegression(C=c, tol=1e-3, max_iter=200) for c in (1e-3, 1e-2, 0.1, 1, 10, 300)],
    "L1": [
        OneVsRestClassifier(LogisticRegression(C=c, l1_ratio=1, solver="liblinear", tol=1e-2))
        for c in (0.03, 0.1, 0.3, 1, 3, 30)
    ],
}


def tuned_bits(
    x: Float[np.ndarray, "example d"], labels: Codes, groups: Codes, models: list
) -> float:
    """Held-out bits on `calibrated`'s folds, with a model chosen on its inner splits."""
    folds, shares = assign_folds(labels, groups, 0), np.bincount(labels) / len(labels)
    count = folds.max() + 1
    totals = np.zeros((len(models), count, count))
    for (number, model), first, second in product(enumerate(models), range(count), range(count)):
        if first <= second:
            train = (folds != first) & (folds != second)
            with warnings.catch_warnings(action="ignore"):
                p = model.fit(x[train], labels[train]).predict_proba(x)
            bits = np.log2((p / shares)[range(len(x)), labels] + 1e-12)
            totals[number, first, second] = bits[folds == second].sum()
            totals[number, second, first] = bits[folds == first].sum()
    outer = totals.diagonal(axis1=1, axis2=2)
    return outer[(totals.sum(2) - outer).argmax(0), range(count)].sum() / len(x)


def measure(x: Float[Tensor, "example cell d"], y: list, groups: list | None, rivals: int) -> None:
    """Print one row for these cells. Logistic regression gets `rivals` of them, evenly spaced."""
    labels, members = encode("y", y)[0], encode_groups(groups, len(y))
    bits = mp.v_information(x, labels, groups=members).bits.numpy()
    few = np.arange(rivals) * x.shape[1] // rivals
    best = [
        max(tuned_bits(scale(cell.double().numpy()), labels, members, m) for m in RIVALS.values())
        for cell in x[:, few].unbind(1)
    ]
    gaps = bits[few] - best
    header("`calibrated`", "Less the best logistic")
    row(
        f"{bits.mean():.3f}",
        f"{gaps.mean():+.2f}, from {gaps.min():+.2f} to {gaps.max():+.2f}; "
        f"{(gaps < -0.1).sum()} of {rivals} under -0.1",
    )


def main(source: Path, /, cells: int = 96, rivals: int = 12) -> None:
    """Measure on cells drawn at random from activations that `acts.save` wrote."""
    torch.set_num_threads(1)
    acts = mp.load_activations(source)
    values = acts.values.flatten(1, -2)
    drawn = np.sort(np.random.default_rng(0).choice(values.shape[1], cells, replace=False))
    measure(values[:, drawn], list(acts.labels), acts.groups, rivals)


if __name__ == "__main__":
    tyro.cli(main)
