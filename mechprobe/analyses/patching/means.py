"""The label's own directions: its classes' means, or the slopes of its numbers."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.subspaces import (
    Folds,
    Places,
    Subspaces,
    independent_sets,
    orthonormal,
)
from mechprobe.analyses.patching.swaps import Features, Swaps
from mechprobe.analyses.study import Setup
from mechprobe.probes.splits import assign_folds
from mechprobe.stats.groups import Codes, encode

# A penalty on each answer's own mean. It leaves to the label whatever either could account for.
_PENALTY = 0.1


def label_values(setup: Setup) -> Float[Tensor, "example column"]:
    """A column for each target, standardised; or for each class, of ones and zeros."""
    if not setup.targets:
        codes, names = encode("y", setup.task.labels)
        return torch.eye(len(names), dtype=torch.float64)[codes]
    values = torch.tensor(list(setup.targets.values()), dtype=torch.float64).T
    return ((values - values.mean(0)) / values.std(0)).nan_to_num(0)


def label_codes(setup: Setup) -> Codes:
    """Numbers that are equal for examples of one label, or of the same targets."""
    return encode("y", list(zip(*setup.targets.values(), strict=True)) or setup.task.labels)[0]


class Means:
    """At each place, the regression of the activations on the label, fitted on the other folds.

    With `answers`, the label's part is taken among examples of one answer, as far as it can be.
    """

    def __init__(self, places: Places, seed: int, answers: Codes | None = None) -> None:
        study, self._pairs = places.study, places.aligned.pairs
        self._values, size = label_values(study), len(study.task)
        strata = np.zeros(size, np.int64) if study.targets else label_codes(study)
        sets = independent_sets(places.aligned, study.groups, size)
        folds: Folds = torch.from_numpy(assign_folds(strata, sets, seed))
        weights = torch.zeros(int(folds.max()) + 1, *self._values.T.shape, dtype=torch.float64)
        for fold, own in enumerate(weights):
            if (rest := folds != fold).any():
                keys = None if answers is None else torch.from_numpy(answers)[rest]
                own[:, rest] = _regression(self._values[rest], keys)
        slopes, basis = (places.blank(*weights.shape[:2]) for _ in range(2))
        for some, x in places.activations():
            found = torch.einsum("fce,epd->fpcd", weights, x.double() - x[0])
            slopes[:, some], basis[:, some] = found.float(), orthonormal(found)
        self._slopes = Subspaces(places, slopes, folds)
        self.swap = Subspaces(places, basis, folds).swap

    def shift(self, own: Features, donor: Features, swaps: Swaps) -> Features:
        """The write that adds the mean of the donor's label, less that of the recipient's."""
        sides = torch.tensor([self._pairs.donors, self._pairs.recipients])[:, swaps.pair]
        steps = torch.sub(*self._values[sides]).float()
        return own.float() + (steps[..., None] * self._slopes.at(swaps)).sum(1).to(own.device)


def _regression(
    values: Float[Tensor, "example column"], answers: Tensor | None
) -> Float[Tensor, "column example"]:
    """What turns activations into each column's least-squares coefficients."""
    design = weighted = torch.nn.functional.pad(values - values.mean(0), (1, 0), value=1)
    if answers is not None:
        sums = design.new_zeros(int(answers.max()) + 1, design.shape[1])
        means = sums.index_add(0, answers, design) / (answers.bincount()[:, None] + _PENALTY)
        weighted = design - means[answers]
    return (torch.linalg.pinv(weighted.T @ design, rtol=1e-11, hermitian=True) @ weighted.T)[1:]
