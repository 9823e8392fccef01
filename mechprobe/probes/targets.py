"""What a probe predicts: a class per example, or one or several numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.probes.splits import MIN_EXAMPLES, MIN_PER_LABEL, check_labels
from mechprobe.stats.groups import Codes, encode, encode_groups
from mechprobe.stats.shared_values import value_keys

# The covariance of several targets needs a few examples for each.
_EXAMPLES_PER_TARGET = 5

Numbers = Float[np.ndarray, "example target"]


@dataclass(frozen=True, eq=False)
class Targets:
    """Checked labels or numbers, with their groups.

    `values` has a column for each of `names`, and is one-hot for classes. Examples with equal
    values have equal `codes`. `test` marks the user's own test rows, if any.
    """

    values: Numbers
    codes: Codes
    names: tuple[Any, ...]
    numeric: bool
    groups: Codes
    test: Bool[np.ndarray, " example"] | None


def read_targets(y: Any, groups: Any = None, numeric: bool = False, test: Any = None) -> Targets:
    """Refuse whatever no probe can be trained, tuned and scored on."""
    if numeric:
        values = read_numbers(y)
        codes = np.unique(values, axis=0, return_inverse=True)[1].reshape(-1)
        names = list(getattr(y, "columns", range(values.shape[1])))
        if groups is None and test is None:
            groups = value_keys(values.tolist())
        members = encode_groups(groups, len(codes))
        _check_numbers(values, members, names)
    else:
        check_labels(y, groups)
        codes, names = encode("y", y)
        members = encode_groups(groups, len(codes))
        values = np.eye(len(names))[codes]
    mask = None if test is None else _read_mask(test, len(codes))
    targets = Targets(values, codes, tuple(names), bool(numeric), members, mask)
    if mask is not None:
        try:
            _check_training(targets, ~mask)
        except MechprobeError as error:
            raise MechprobeError(f"Among the training rows: {error}") from None
    return targets


def read_numbers(y: Any) -> Numbers:
    """Finite numbers, with a column per target."""
    if isinstance(y, Tensor):
        y = y.detach().cpu().double()
    try:
        cells = np.asarray(y)
    except (ValueError, TypeError, RuntimeError):
        cells = np.empty(())
    if cells.ndim not in (1, 2) or not cells.size:
        raise MechprobeError("y must be shaped (examples,) or (examples, targets).")
    values = np.array([_number(cell) for cell in cells.ravel().tolist()]).reshape(cells.shape)
    for place in np.argwhere(~np.isfinite(values))[:1].tolist():
        raise MechprobeError(
            f"y{place} is {cells.item(*place)!r}, and a target must be a finite number. Correct it "
            "or drop that example."
        )
    return values.reshape(len(values), -1)


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _check_numbers(values: Numbers, groups: Codes, names: Any) -> None:
    least = max(MIN_EXAMPLES, _EXAMPLES_PER_TARGET * values.shape[1])
    if len(values) < least:
        raise MechprobeError(
            f"Too few examples: there are {len(values)}, and a probe needs at least {least} "
            f"({MIN_EXAMPLES}, and {_EXAMPLES_PER_TARGET} for each target). Add more."
        )
    if (count := len(np.unique(groups))) < MIN_PER_LABEL:
        raise MechprobeError(
            f"Too few groups to split: there are {count}, and a probe needs at least "
            f"{MIN_PER_LABEL}, because a group is held out whole. Use smaller groups, or add more."
        )
    for name, column in zip(names, values.T, strict=True):
        if (column == column[0]).all():
            raise MechprobeError(
                f"The target {name!r} is {column[0]:g} in every example, so there is nothing to "
                "predict. Leave it out."
            )
    if np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(values.T)))[0] < 1e-8:
        raise MechprobeError(
            "One target is a linear function of the others, so their joint bits are undefined. "
            "Leave it out."
        )


def _read_mask(test: Any, examples: int) -> Bool[np.ndarray, " example"]:
    codes, kinds = encode("test", test)
    if len(codes) != examples or not set(kinds) <= {False, True}:
        raise MechprobeError(
            f"test must hold True or False for each of the {examples} examples: True to score it, "
            "and False to train on it."
        )
    if len(kinds) < 2:
        raise MechprobeError(f"test is {kinds[0]} for every example. Mark some of each kind.")
    return np.array(kinds, dtype=bool)[codes]


def _check_training(targets: Targets, train: Bool[np.ndarray, " example"]) -> None:
    if targets.numeric:
        return _check_numbers(targets.values[train], targets.groups[train], targets.names)
    for code in np.setdiff1d(targets.codes, targets.codes[train])[:1]:
        raise MechprobeError(
            f"No example has the label {targets.names[code]!r}. Train on some, or drop that label."
        )
    check_labels([targets.names[code] for code in targets.codes[train]], targets.groups[train])
