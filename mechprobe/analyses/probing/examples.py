"""What a probe predicts, and which examples it can use."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mechprobe.analyses.study import Setup
from mechprobe.errors import MechprobeError
from mechprobe.probes.splits import MIN_PER_LABEL, rare_labels
from mechprobe.probes.targets import read_targets
from mechprobe.results.activations import Activations
from mechprobe.stats.operating_point import OperatingPoint
from mechprobe.tasks.audit.labels import check_classes
from mechprobe.text import joined, plural, visible

_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Examples:
    """The `rows` that a probe may use, with their `y`, groups and sides of the user's split.

    `rare` counts the examples of each label that is left out, since it is too rare to probe.
    """

    rows: list[int]
    y: Any
    groups: list[str] | None
    is_test: list[bool] | None
    rare: dict[str, int]

    @property
    def numeric(self) -> bool:
        """Whether `y` is a table of numbers, and not a list of labels."""
        return isinstance(self.y, pd.DataFrame)

    @property
    def notes(self) -> list[str]:
        """What was left out."""
        return rare_notes(self.rare)

    def check(self, point: OperatingPoint) -> None:
        """Refuse a positive label that the probe won't have."""
        if not self.numeric:
            point.positives(self.y)
        elif point.positive is not None:
            raise MechprobeError("positive names a label, and a target has none. Leave it out.")


def examples_of(source: Setup | Activations, training: bool = False) -> Examples:
    """The examples that no erasure was fitted on, or with `training` those that aren't test rows.

    Raises:
        MechprobeError: No probe can be fitted on them.
    """
    if isinstance(source, Activations):
        name, labels, rows = source.attributes["task"], source.labels, source.held_out
    else:
        check_classes(source.task)
        name, labels, rows = source.task.name, list(source.task.labels), [*range(len(source.task))]
    targets, groups, sides = source.targets, source.groups, source.is_test
    if not (targets or labels):
        raise MechprobeError(
            f'Task "{name}" has no labels, so a probe has nothing to predict. Name a column of '
            "classes with --label (label=), or of numbers with --target (target=)."
        )
    if training and sides:
        rows, sides = [row for row in rows if not sides[row]], None

    def taken(column: Sequence[Any] | None) -> Any:
        return [column[row] for row in rows] if column else None

    left_out = set() if targets else set(rare_labels(taken(labels), taken(groups), taken(sides)))
    rare = Counter(labels[row] for row in rows if left_out and labels[row] in left_out)
    rows = [row for row in rows if not rare or labels[row] not in rare]
    y = (
        pd.DataFrame({n: taken(values) for n, values in targets.items()})
        if targets
        else taken(labels)
    )
    try:
        read_targets(y, taken(groups), bool(targets), taken(sides))
    except MechprobeError as error:
        raise MechprobeError(f'Task "{name}": {error}') from None
    return Examples(rows, y, taken(groups), taken(sides), dict(rare))


def rare_notes(rare: Mapping[str, int]) -> list[str]:
    """A sentence that counts the examples of rare labels, if there are any."""
    named = [f'"{visible(label)}" ({count:,})' for label, count in rare.items()]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"{len(named) - _MOST_NAMED:,} more"]
    note = (
        f"Left out {plural(sum(rare.values()), 'example')} of {plural(len(rare), 'label')} too "
        f"rare to probe: {joined(named)}. A label needs {MIN_PER_LABEL} groups to train on."
    )
    return [note] if rare else []
