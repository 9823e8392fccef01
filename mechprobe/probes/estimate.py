"""V-information: how many bits of the label a linear probe can read from each cell."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.probes import paper
from mechprobe.probes.calibrated import fitting, inference
from mechprobe.probes.calibrated.folds import CrossValidation, cross_validation
from mechprobe.probes.drift import drift_warning
from mechprobe.probes.features import (
    Chunk,
    Features,
    as_features,
    choose_device,
    map_cells,
    read_cells,
)
from mechprobe.probes.protocols import check_protocol, estimator_name
from mechprobe.probes.ranking import RATES, Rates
from mechprobe.probes.splits import NUMERIC_REMEDY, looks_continuous
from mechprobe.probes.targets import Targets, read_targets
from mechprobe.stats.intervals import PerCell, interval
from mechprobe.stats.operating_point import DEFAULT_FPR, OperatingPoint
from mechprobe.stats.rates import named
from mechprobe.stats.whole_map import flipped_p

# With fewer distinct rows, repeats are the values of a discrete feature.
_LEAST_DISTINCT = 5


@dataclass(frozen=True, eq=False)
class Estimate:
    """Bits per cell, as tensors on the CPU.

    Attributes:
        low: With `high`, it bounds a 95% interval.
        accuracy: NaN for numbers.
        auroc: For classes, like `recall`. Each has a `_low` and a `_high`.
        p_value: It holds over all the cells together.
        pointwise: Each held-out example's own bits, and NaN for one that was only trained on.
        predicted: Each held-out example's predicted numbers, or its likeliest label's place in
            `labels`. NaN or -1 for one that was only trained on.
        r2: For numbers, the share of each target's variance that `predicted` explains.
        labels: The classes in order of appearance, or the names of the targets.
        estimator: The name of what made the bits.
        warnings: Reasons to doubt them.
    """

    bits: PerCell
    low: PerCell
    high: PerCell
    accuracy: PerCell
    p_value: PerCell
    pointwise: Float[Tensor, "example *cell"]
    predicted: Float[Tensor, "example *cell target"] | Int[Tensor, "example *cell"] | None = None
    r2: Float[Tensor, "*cell target"] | None = None
    labels: tuple[Any, ...] = ()
    estimator: str = ""
    warnings: tuple[str, ...] = ()
    auroc: PerCell | None = None
    auroc_low: PerCell | None = None
    auroc_high: PerCell | None = None
    recall: PerCell | None = None
    recall_low: PerCell | None = None
    recall_high: PerCell | None = None

    def measures(self) -> dict[str, np.ndarray]:
        """The values per cell, by name. Numbers have `r2` in place of `accuracy` and the rates."""
        names = ["bits", "low", "high", "accuracy" if self.r2 is None else "r2", "p_value"]
        if self.auroc is not None:
            names += [f"{rate}{end}" for rate in RATES for end in ("", "_low", "_high")]
        return {name: getattr(self, name).numpy() for name in names}


class _Measured(NamedTuple):
    """What a protocol gives: the scored rows, their values, and bits, low, high and p_value."""

    rows: Int[Tensor, " scored"]
    pointwise: Float[Tensor, "scored cell"]
    predicted: Float[Tensor, "scored cell target"] | Int[Tensor, "scored cell"]
    per_cell: tuple[PerCell, ...]
    rates: Float[Tensor, "cell rate 3"]


def v_information(
    x: Any,
    y: Any,
    protocol: str = "calibrated",
    groups: Any = None,
    seed: int = 0,
    *,
    numeric: bool = False,
    test: Any = None,
    baseline: Any = None,
    fpr: float = DEFAULT_FPR,
    positive: Any = None,
    device: str | torch.device | None = None,
    progress: bool = False,
) -> Estimate:
    """Estimate the bits of `y` that a linear probe can read from each cell of `x`.

    Args:
        x: Features shaped [example, ..., d], as a tensor, an array or a list. It is read a few
            cells at a time, so it may lie on disk.
        y: A label per example, as text or numbers.
        protocol: `calibrated`, or Ju et al.'s as they describe it (`paper`) or ran it
            (`paper-code`).
        groups: A group per example. No group straddles a split. By default, examples that share
            an exact value of a continuous target form one.
        seed: With `y` and `groups`, it fixes the splits, so that two estimates can be paired.
        numeric: `y` holds quantities, shaped [example] or [example, target]. The bits are those of
            a Gaussian prediction of all targets together, against the best constant one.
        test: True for each example to score. Probes are trained and tuned on the others alone.
        baseline: Features shaped [example, k]. The bits are then those that a cell adds to them.
        fpr: The share of false positives at which `recall` is measured.
        positive: The label whose `auroc` and `recall` are given. Of two, the default is the second
            in sorted order. Of more, it is the mean over all.
        device: Where to compute. By default, where `x` is.
        progress: Show progress on standard error.

    Returns:
        The `bits` of each cell, with `low`, `high`, `p_value` and each example's `pointwise`.

    Raises:
        MechprobeError: There are too few examples or groups, or `x` and `y` differ in length.

    Example:
        import numpy as np
        x = np.random.default_rng(0).normal(size=(100, 8))
        mp.v_information(x, x[:, 0] > 0).bits
    """
    check_protocol(protocol, numeric)
    if baseline is not None and protocol.startswith("paper"):
        raise MechprobeError(f'A baseline needs protocol="calibrated", not "{protocol}".')
    targets = read_targets(y, groups, numeric, test)
    features = as_features("x", x, len(targets.codes))
    place = choose_device(device, features)
    rates = partial(Rates, targets, OperatingPoint(fpr, positive))
    if protocol.startswith("paper"):
        measured = _paper(features, targets, rates, seed, place, progress, protocol == "paper-code")
    else:
        cv = cross_validation(targets, seed, place)
        own = None if numeric else rates(cv.order[cv.testing].cpu(), cv.scorers)
        measured = _calibrated(features, cv, own, seed, progress, baseline)
    cautions = _find_warnings(features, targets)
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    return _assemble(
        measured, targets, tuple(features.shape[1:-1]), estimator_name(protocol), cautions
    )


def _calibrated(
    x: Features, cv: CrossValidation, rates: Rates | None, seed: int, progress: bool, baseline: Any
) -> _Measured:
    device = cv.order.device
    null = fitting.constant_null(cv)
    if baseline is not None:
        matrix = as_features("baseline", baseline, len(x))
        if matrix.ndim != 2:
            raise MechprobeError(
                f"baseline has the shape {tuple(matrix.shape)}. Give (examples, k)."
            )
        with torch.autocast(device.type, enabled=False):
            null = fitting.baseline_null(cv, read_cells("baseline", matrix, range(1), device))
    size, permutations = fitting.bytes_per_cell(cv, x.shape[-1]), None
    if cv.fold_probes and not cv.numeric:
        labels, groups = cv.targets.argmax(1).cpu().numpy(), cv.groups.cpu().numpy()
        permutations = inference.permute(labels, groups, seed, device)
    if permutations:
        size += 64 * len(permutations.pooling) ** 2 + 32000
    work = partial(inference.score, cv, null, permutations, rates)
    scored = inference.Scored(*map_cells(work, x, size, device, progress))
    bits, low, high, p_value = inference.conclude(cv, null, scored, seed)
    rows, predicted = cv.order[cv.testing].cpu(), scored.predicted.movedim(-1, 0)
    return _Measured(rows, scored.pointwise.T, predicted, (bits, low, high, p_value), scored.rates)


def _paper(
    x: Features,
    targets: Targets,
    rates_of: Callable[[Tensor, Tensor], Rates],
    seed: int,
    device: torch.device,
    progress: bool,
    softmax_twice: bool,
) -> _Measured:
    d = x.shape[-1]
    schedule = paper.make_schedule(
        targets.codes, targets.groups, d, seed, softmax_twice, device, targets.test
    )
    test = schedule.test.cpu()
    truth, groups = torch.from_numpy(targets.codes)[test], targets.groups[test.numpy()]

    rates = rates_of(test, torch.zeros_like(test))

    def run(chunk: Chunk) -> tuple[Tensor, ...]:
        p = paper.predict(schedule, chunk).cpu()
        bits = (p[:, torch.arange(len(test)), truth] + paper.SMOOTHING).log2()
        return bits, p.argmax(-1), rates(p.mT)

    size = paper.bytes_per_cell(schedule, d)
    null = map_cells(run, schedule.weights.new_zeros(len(x), d), size, device, False)[0].T
    *by_example, ranked = map_cells(run, x, size, device, progress)
    probe, predicted = (values.T for values in by_example)
    # The null is trained on zeros, and learns too slowly to find skewed shares: any constant
    # features beat it. So a cell must also beat the best constant guess, smoothed in the same way.
    shares = (
        truth.bincount()[truth, None] / len(test) * (1 + len(schedule.weights) * paper.SMOOTHING)
    )
    p_value = torch.maximum(
        *(flipped_p(probe - rival, groups, seed) for rival in (null, shares.log2()))
    )
    return _Measured(
        test, probe - null, predicted, (*interval(probe - null, groups), p_value), ranked
    )


def _assemble(
    measured: _Measured,
    targets: Targets,
    shape: tuple[int, ...],
    name: str,
    cautions: tuple[str, ...],
) -> Estimate:
    """Put the examples back in their own order, and the cells in their own shape."""

    def in_place(values: Tensor) -> Tensor:
        gap, kind = (math.nan, torch.float32) if values.is_floating_point() else (-1, torch.int64)
        whole = torch.full((len(targets.codes), *values.shape[1:]), gap, dtype=kind)
        whole[measured.rows] = values.to(kind)
        return whole.view(len(whole), *shape, *values.shape[2:])

    bits, low, high, p_value = (values.reshape(shape) for values in measured.per_cell)
    accuracy, r2 = torch.full_like(bits, math.nan), None
    if targets.numeric:
        truth = torch.from_numpy(targets.values)[measured.rows, None]
        unexplained = (measured.predicted - truth).square().mean(0) / truth.var(0, correction=0)
        r2 = (1 - unexplained).where(unexplained.isfinite(), math.nan).reshape(*shape, -1)
    else:
        right = measured.predicted == torch.from_numpy(targets.codes)[measured.rows, None]
        accuracy = right.double().mean(0).reshape(shape)
    pointwise, predicted = in_place(measured.pointwise), in_place(measured.predicted)
    rates: dict[str, Any] = {}
    for rate, values in zip(RATES, measured.rates.movedim(0, -1), strict=False):
        rates |= named(rate, values.reshape(3, *shape))
    return Estimate(
        bits,
        low,
        high,
        accuracy,
        p_value,
        pointwise,
        predicted,
        r2,
        targets.names,
        name,
        cautions,
        **rates,
    )


def _find_warnings(x: Features, targets: Targets) -> tuple[str, ...]:
    """Whatever in the examples or their split could make the bits mislead."""
    found = []
    if not targets.numeric and looks_continuous(targets.names):
        found.append(
            f"The labels are {len(targets.names)} different numbers, and were probed as classes "
            f"with no order. {NUMERIC_REMEDY}"
        )
    if targets.test is not None:
        shared = np.intersect1d(targets.groups[targets.test], targets.groups[~targets.test])
        if len(shared):
            found.append(
                f"{len(shared)} of the groups have both training and test rows, which can inflate "
                "the bits. Keep each group on one side of the split."
            )
    if repeats := _repeated_rows(x, targets):
        first, *others = repeats[0]
        second = next(row for row in others if targets.groups[row] != targets.groups[first])
        found.append(
            f"{sum(map(len, repeats))} examples have repeated features in different groups, such "
            f"as examples {first} and {second}. A probe can learn one copy and be scored on its "
            "duplicate, which invents bits and significance. Give copies one group, or drop them."
        )
    return (*found, *drift_warning(x, targets))


def _repeated_rows(x: Features, targets: Targets) -> list[list[int]]:
    """Sets of rows that are equal in every cell, and lie in several groups.

    Counts and other discrete features repeat without being copies, so they give no sets.
    """
    tied, whole = [list(range(len(x)))], True
    for values in _columns(x):
        whole = whole and bool((values == values.round()).all())
        raw = values.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        rows, sets = raw.view(len(x), -1).numpy(), defaultdict(list)
        for number, members in enumerate(tied):
            for row in members:
                sets[number, rows[row].tobytes()].append(row)
        tied = [own for own in sets.values() if len(own) > 1 and np.ptp(targets.groups[own])]
        if not tied:
            return []
    distinct = len(x) - sum(len(members) - 1 for members in tied)
    return [] if whole or distinct < _LEAST_DISTINCT else tied


def _columns(x: Features) -> Iterator[Float[Tensor, "example feature"]]:
    """Each cell's first few features and then all, since a few usually tell the rows apart."""
    for cell in range(math.prod(x.shape[1:-1])):
        values = read_cells("x", x, range(cell, cell + 1), torch.device("cpu"))[0]
        yield values[:, :8]
        yield values
