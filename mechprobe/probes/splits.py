"""Which examples are held out. Splits depend on the labels, the groups and the seed alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.stats.groups import Codes, encode, encode_groups
from mechprobe.stats.seeds import generator

FOLDS = 5
MIN_EXAMPLES = 10
# One to score, one to tune on and one to train on.
MIN_PER_LABEL = 3
MAX_LABELS = 1000
NUMERIC_REMEDY = "If they are quantities, give them as --target, target= or numeric=True."

# Classes are often numbered, as the ten digits are.
_NUMBERED_CLASSES = 10


def looks_continuous(names: Sequence[Any]) -> bool:
    """Whether distinct labels, as numbers or as text, are more likely values of a quantity."""
    try:
        numbers = [float(name) for name in names]
    except (TypeError, ValueError, OverflowError):
        return False
    whole = all(number.is_integer() for number in numbers)
    return len(numbers) > (_NUMBERED_CLASSES if whole else 3)


def check_labels(y: Any, groups: Any = None) -> None:
    """Refuse labels and groups on which no probe can be trained, tuned and scored."""
    labels, names = encode("y", y)
    rare = len(labels) >= MIN_EXAMPLES and np.bincount(labels).min() < MIN_PER_LABEL
    if (rare or len(names) > MAX_LABELS) and looks_continuous(names):
        raise MechprobeError(
            f"The labels are {len(names):,} different numbers, too many to be classes of "
            f"{len(labels):,} examples. {NUMERIC_REMEDY} Otherwise give each of at most "
            f"{MAX_LABELS:,} labels at least {MIN_PER_LABEL} examples."
        )
    if len(names) > MAX_LABELS:
        raise MechprobeError(
            f"Too many labels: there are {len(names):,}, and a probe takes at most "
            f"{MAX_LABELS:,} classes. Merge some, or check that this is the column of labels."
        )
    members = encode_groups(groups, len(labels))
    if len(names) == 1:
        raise MechprobeError(
            f"Every example has the label {names[0]!r}. A probe needs at least two labels."
        )
    if len(labels) < MIN_EXAMPLES:
        raise MechprobeError(
            f"Too few examples: there are {len(labels)}, and a probe needs at least "
            f"{MIN_EXAMPLES}. Add more."
        )
    counts = np.bincount(labels)
    if counts.min() < MIN_PER_LABEL:
        raise MechprobeError(
            f"Too few examples of the label {names[counts.argmin()]!r}: it has {counts.min()}, "
            f"and each label needs at least {MIN_PER_LABEL}. Add more, or drop that label."
        )
    spread = (_tally(labels, members) > 0).sum(0)
    if spread.min() < MIN_PER_LABEL:
        raise MechprobeError(
            f"Too few groups to split: the label {names[spread.argmin()]!r} occurs in "
            f"{spread.min()}, and each label needs at least {MIN_PER_LABEL}, because a group is "
            "held out whole. Use smaller groups, or add more."
        )


def rare_labels(y: Any, groups: Any = None, test: Any = None) -> list[Any]:
    """The labels with too few training groups to probe, if the others make a task without them.

    They don't if the rare ones hold most of the examples, or are the values of a quantity.
    `check_labels` then refuses them.
    """
    labels, names = encode("y", y)
    members = encode_groups(groups, len(labels))
    train = np.ones(len(labels), dtype=bool) if test is None else ~np.asarray(test, dtype=bool)
    met = np.unique(np.stack([labels, members])[:, train], axis=1)[0]
    rare = np.bincount(met, minlength=len(names)) < MIN_PER_LABEL
    if (~rare).sum() < 2 or rare[labels].mean() > 0.5 or looks_continuous(names):
        return []
    return [names[code] for code in np.flatnonzero(rare)]


def assign_folds(labels: Codes, groups: Codes, seed: int) -> Codes:
    """Deal whole groups into folds that each get a like share of every label."""
    tally = _tally(labels, groups)
    shares = tally / tally.sum(0)
    held = np.zeros((min(FOLDS, len(tally)), tally.shape[1]))
    sizes = np.zeros(len(held))
    folds = np.empty(len(tally), dtype=np.int64)
    for group in _largest_first(shares, generator(seed, "folds")):
        # The fold with least of this group's labels; among equals, the smallest.
        fold = folds[group] = np.lexsort((sizes, held @ shares[group]))[0]
        held[fold] += shares[group]
        sizes[fold] += tally[group].sum()
    return folds[groups]


def holdout(
    y: Any, groups: Any = None, seed: int = 0, fraction: float = 0.2
) -> tuple[Int[Tensor, " train"], Int[Tensor, " test"]]:
    """Hold out whole groups, with about `fraction` of each label. Every label stays in training."""
    if not 0 < fraction < 1:
        raise MechprobeError(f"The fraction to hold out must lie between 0 and 1, not {fraction}.")
    labels, _ = encode("y", y)
    members = encode_groups(groups, len(labels))
    tally = _tally(labels, members)
    totals = tally.sum(0)
    # Each label's quota is at least one example, so that a rare label is scored too.
    wanted = np.maximum(fraction * totals, 1)
    taken = np.zeros_like(totals)
    held = np.zeros(len(tally), dtype=bool)
    for group in generator(seed, "holdout").permutation(len(tally)):
        after = taken + tally[group]
        closer = (((after - wanted) ** 2 - (taken - wanted) ** 2) / totals).sum() < 0
        if closer and (after < totals).all():
            held[group], taken = True, after
    # Large groups overshoot any quota, which must not leave a label unscored.
    for group in np.argsort(tally.sum(1), kind="stable"):
        after = taken + tally[group]
        if tally[group, taken == 0].any() and (after < totals).all():
            held[group], taken = True, after
    if not held.any():
        raise MechprobeError(
            "Too few examples or groups to split: holding any out would leave a label with "
            "nothing to train on. Add examples, or use smaller groups."
        )
    test = held[members]
    return torch.from_numpy(np.flatnonzero(~test)), torch.from_numpy(np.flatnonzero(test))


def shuffle_labels(
    y: Any, groups: Any = None, seed: int = 0, *, numeric: bool = False
) -> list[Any]:
    """Permute the labels so that they say nothing of the examples, yet sit in groups as before.

    Whole groups' labels are dealt out again, each group's in a new order. Where groups are equally
    large, one with a single label keeps a single one, and twins keep different labels. Sizes play
    no part in the deal, since a probe could read them. If `numeric`, targets move together.
    """
    if numeric and (values := np.asarray(y)).ndim == 2:
        y = [tuple(row) for row in values.tolist()]
    labels, names = encode("y", y)
    members = encode_groups(groups, len(labels))
    random = generator(seed, "shuffle")
    rows = np.split(np.argsort(members, kind="stable"), np.cumsum(np.bincount(members))[:-1])
    givers = [random.permutation(rows[i]) for i in random.permutation(len(rows))]
    takers = [rows[i] for i in random.permutation(len(rows))]
    shuffled = labels.copy()
    shuffled[np.concatenate(takers)] = labels[np.concatenate(givers)]
    return [names[code] for code in shuffled]


def _tally(labels: Codes, groups: Codes) -> Int[np.ndarray, "group label"]:
    tally = np.zeros((groups.max(initial=-1) + 1, labels.max(initial=-1) + 1), dtype=np.int64)
    np.add.at(tally, (groups, labels), 1)
    return tally


def _largest_first(shares: np.ndarray, random: np.random.Generator) -> Codes:
    order = random.permutation(len(shares))
    return order[np.argsort(-shares.max(1)[order], kind="stable")]
