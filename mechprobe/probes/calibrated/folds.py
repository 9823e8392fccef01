"""Nested cross-validation: which examples train, tune and test each probe, in every cell."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.splits import assign_folds
from mechprobe.probes.targets import Targets
from mechprobe.stats.groups import Codes, encode


@dataclass(frozen=True)
class CrossValidation:
    """Examples are sorted by fold, with a user's test rows last. `order` says where each came from.

    A cell has a probe for each row of `tune`, which is 1 at the examples that the probe learns
    from. It scores its slice of `scored`. Usually there is a probe for each fold. A `final` probe,
    which comes last, learns from all folds.

    Numeric `targets` are standardised: times `scale`, plus `offset`, gives them back. `units`
    counts the examples that can be taken as independent.
    """

    order: Int[Tensor, " example"]
    folds: tuple[slice, ...]
    tune: Float[Tensor, "probe example"]
    scored: tuple[slice, ...]
    final: bool
    numeric: bool
    targets: Float[Tensor, "example target"]
    offset: Float[Tensor, " target"]
    scale: Float[Tensor, " target"]
    groups: Int[Tensor, " example"]
    units: int

    @property
    def training(self) -> slice:
        """The examples that some probe learns from."""
        return slice(0, self.folds[-1].stop)

    @property
    def testing(self) -> slice:
        """The examples that some probe scores."""
        return slice(self.scored[0].start, self.scored[-1].stop)

    @property
    def fold_probes(self) -> int:
        """How many probes leave a fold out."""
        return len(self.tune) - self.final

    @property
    def scorers(self) -> Int[Tensor, " scored"]:
        """The probe that scores each of the `testing` examples, on the CPU."""
        return torch.repeat_interleave(
            torch.tensor([rows.stop - rows.start for rows in self.scored])
        )

    def held_out(
        self, values: Float[Tensor, "cell probe *rest example"]
    ) -> Float[Tensor, "cell *rest scored"]:
        """Each scored example's value, from the probe that never saw it."""
        return torch.cat([values[:, p, ..., rows] for p, rows in enumerate(self.scored)], -1)


def cross_validation(
    targets: Targets,
    seed: int,
    device: torch.device,
    by_fold: bool = True,
    final: bool = False,
) -> CrossValidation:
    """Split the examples. With test rows of the user's own, there is a final probe and no other."""
    count = len(targets.codes)
    train = np.ones(count, dtype=bool) if targets.test is None else ~targets.test
    if targets.test is not None:
        by_fold, final = False, True
    strata = np.zeros(count, dtype=np.int64) if targets.numeric else targets.codes
    folds = np.full(count, count)
    folds[train] = assign_folds(
        encode("y", strata[train])[0], encode("groups", targets.groups[train])[0], seed
    )
    order = np.argsort(folds, kind="stable")
    edges = [0, *np.cumsum(np.bincount(folds[train])).tolist()]
    spans = tuple(slice(start, stop) for start, stop in pairwise(edges) if stop > start)
    scored = (spans if by_fold else ()) + ((slice(edges[-1], count),) if final else ())
    tune = np.ones((len(scored), count))
    for weights, rows in zip(tune, scored, strict=True):
        weights[rows] = 0
    offset, scale = np.zeros(len(targets.names)), np.ones(len(targets.names))
    if targets.numeric:
        offset, scale = targets.values[train].mean(0), targets.values[train].std(0)
    return CrossValidation(
        order=torch.as_tensor(order, device=device),
        folds=spans,
        tune=torch.as_tensor(tune, device=device),
        scored=scored,
        final=final,
        numeric=targets.numeric,
        targets=torch.as_tensor((targets.values[order] - offset) / scale, device=device),
        offset=torch.as_tensor(offset, device=device),
        scale=torch.as_tensor(scale, device=device),
        groups=torch.as_tensor(targets.groups[order], device=device),
        units=_count_units(targets.codes[train], targets.groups[train]),
    )


def _count_units(codes: Codes, groups: Codes) -> int:
    """A group with a single label counts once, since its examples may be near copies."""
    pure = np.bincount(np.unique(np.stack([groups, codes]), axis=1)[0]) == 1
    return int(pure.sum() + (~pure[groups]).sum())
