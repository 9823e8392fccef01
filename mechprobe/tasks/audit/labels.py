"""The audit's checks of what a probe is to predict, and of the groups that it is tested on."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator

import numpy as np

from mechprobe.errors import MechprobeError
from mechprobe.tasks.findings import Finding, count, members, some
from mechprobe.tasks.matching import plain_label
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import shares_prompts

# Examples per label. A probe refuses fewer than 3, and 10 give each of five folds two to hold out.
_FEWEST, _RELIABLE = 3, 10
_SEVERAL, _MANY = 10, 20  # Counts of different labels.
_NUMBER = re.compile(r"[-+−]?(?:0|[1-9]\d*|(?=[.,]\d))(?:[.,]\d+)*(?:[eE][-+]?\d+)?")
_SKEW = 2
_LENGTH_AUC, _LENGTH_P = 0.7, 0.0027  # Three standard errors.
_LENGTH_LABELS = 100  # Each test sorts all the lengths, so only the largest labels get one.


def label_findings(task: Task) -> Iterator[Finding]:
    """All such findings. Labels that are a quantity would trip every check, so they get one."""
    if warning := _quantity_warning(task):
        yield Finding("continuous", warning)
        return
    for check in (_classes, _targets, _total_row, _lookalikes, _groups, _lengths):
        yield from check(task)


def _classes(task: Task) -> Iterator[Finding]:
    if not (classes := members(task.labels)):
        return
    everything = range(len(task))
    if len(classes) == 1:
        yield Finding(
            "one label",
            f'there is only one label, "{task.labels[0]}" ({task.numbered(everything)}), so a '
            f"probe has nothing to predict. Add {task.passage_noun}s with another label"
            f"{_or_join(task)}.",
            everything,
        )
        return
    if tiny := {label: own for label, own in classes.items() if len(own) < _RELIABLE}:
        sizes = [f'"{label}" has {len(own)} ({task.numbered(own)})' for label, own in tiny.items()]
        yield Finding(
            "tiny classes",
            f"tiny classes, with fewer than {_RELIABLE} examples: {some(sizes, '; ')}. Bits from "
            f"so few examples are unreliable: add more, or mend a misspelt label{_or_join(task)}.",
            [example for own in tiny.values() for example in own],
        )
    (largest, most), *_, (smallest, fewest) = Counter(task.labels).most_common()
    if most > _SKEW * fewest:
        entropy = sum(len(e) / len(task) * math.log2(len(task) / len(e)) for e in classes.values())
        yield Finding(
            "skew",
            f'the classes are skewed: "{largest}" has {most} examples and "{smallest}" has '
            f"{fewest} ({task.numbered(classes[smallest])}), so a probe can reach {entropy:.2f} "
            f"bits, not {math.log2(len(classes)):.2f}. Balance them to compare with other tasks.",
            classes[smallest],
        )


def _or_join(task: Task) -> str:
    """A further remedy, where a table with no task column was split into a task per question."""
    alone = task.name == task.shared_question and task.rows is not None and len(task) < _RELIABLE
    return ', or make one task of many questions by giving them one "task"' if alone else ""


def _targets(task: Task) -> Iterator[Finding]:
    if flat := [f'"{name}"' for name, values in task.targets.items() if len(set(values)) == 1]:
        yield Finding(
            "constant target",
            f"the target {some(flat)} is the same in every example, so a probe has nothing to "
            "predict. Name another column.",
        )


def _total_row(task: Task) -> Iterator[Finding]:
    last = len(task) - 1
    sums = [(values[last], math.fsum(values[:last])) for values in task.targets.values()]
    # In a column of zeros and ones, the last value can equal the sum by chance.
    if last > 2 and any(
        abs(own) > 1 and math.isclose(own, rest, rel_tol=1e-6) for own, rest in sums
    ):
        yield Finding(
            "total",
            f"the last example's target is the sum of all the others ({task.numbered([last])}). "
            "If that row is a total, delete it.",
            [last],
        )


def _lookalikes(task: Task) -> Iterator[Finding]:
    for noun, other, values in (("label", "class", task.labels), ("group", "group", task.groups)):
        own, firsts = members(values or ()), dict[str, str]()
        alike = {value: firsts.setdefault(plain_label(value), value) for value in own}
        if odd := [value for value, first in alike.items() if first != value]:
            told = [f"{o!r} ({task.numbered(own[o])}) differs from {alike[o]!r}" for o in odd]
            yield Finding(
                f"lookalike {noun}s",
                f"lookalike {noun}s: {some(told, '; ')} only in case, spacing, a full stop or a "
                f'final ".0", and is another {other}. If they are one, spell them alike.',
                [example for value in odd for example in own[value]],
            )


def _groups(task: Task) -> Iterator[Finding]:
    if task.groups is None or not (task.labels or task.targets):
        return
    few = [
        f"{name} has {len(examples)} examples in {count(groups, 'group')}"
        for name, examples in members([f'"{x}"' for x in task.labels] or ["it"] * len(task)).items()
        if len(groups := {task.groups[i] for i in examples}) < _RELIABLE // 2
        and len(examples) >= _RELIABLE
    ]
    if few:
        yield Finding(
            "few groups",
            f"too few groups: {some(few, '; ')}. A group is held out whole, so some folds will "
            f"lack {'the label' if task.labels else 'examples'}. Group only {task.passage_noun}s "
            "that are variants of each other.",
        )


def _lengths(task: Task) -> Iterator[Finding]:
    """A Mann-Whitney test of each label's lengths against the rest; only the worst is named."""
    lengths, classes = np.array([len(passage) for passage in task.passages]), members(task.labels)
    lengths += np.array(list(map(len, task.replies))) if task.replies else 0
    if len(classes) < 2 or len(task) < _RELIABLE or np.ptp(lengths) == 0:
        return
    if not task.replies and shares_prompts(task):  # A sentence's words are no sample of lengths.
        return
    from scipy.stats import mannwhitneyu  # Slow to import.

    leaking = {}
    for label, _ in Counter(task.labels).most_common(_LENGTH_LABELS):
        own, rest = lengths[classes[label]], np.delete(lengths, classes[label])
        test = mannwhitneyu(own, rest, use_continuity=False, method="asymptotic")
        auc = float(test.statistic) / (own.size * rest.size)
        if max(auc, 1 - auc) >= _LENGTH_AUC and test.pvalue <= _LENGTH_P:
            leaking[label] = (round(max(auc, 1 - auc), 9), auc, np.median(own), np.median(rest))
    if leaking:
        label = max(leaking, key=lambda label: leaking[label][:2])
        share, auc, inside, outside = leaking[label]
        way = "longer" if auc > 0.5 else "shorter"
        yield Finding(
            "length",
            f"length gives the label away: the {count(classes[label], task.passage_noun)} of "
            f'"{label}" ({task.numbered(classes[label])}) are {way} than the others in '
            f"{share:.0%} of pairs, with a median of {inside:.0f} characters "
            f"against {outside:.0f}. A probe can read length: even it out.",
            classes[label],
        )


def check_classes(task: Task) -> None:
    """Refuse labels that are quantities, where a probe of classes would fail or mislead.

    Raises:
        MechprobeError: The labels are numbers, and many are rare. It names `--target`.
    """
    if task.has_text and (warning := _quantity_warning(task)):
        sizes = list(Counter(task.labels).values())
        thin = len(sizes) > _MANY and statistics.median(sizes) < _RELIABLE
        if min(sizes) < _FEWEST or thin:
            raise MechprobeError(f'Task "{task.name}": {warning}')


def _quantity_warning(task: Task) -> str | None:
    """A warning if the labels look like a quantity. Classes numbered from 0 or 1 don't."""
    sizes = Counter(task.labels)
    if len(sizes) < _SEVERAL or not all(map(_NUMBER.fullmatch, sizes)):
        return None
    codes = set(sizes) <= set(map(str, range(len(sizes) + 1)))
    if min(sizes.values()) >= _FEWEST and (codes or len(sizes) <= _MANY):
        return None
    return (
        f"the labels look like a quantity: {len(sizes):,} different numbers in {len(task):,} "
        f"examples, such as {', '.join(list(sizes)[:3])}. As classes they have no order, and a "
        "probe would miss what the model knows. Name their column with --target (target=...) in "
        f"place of --label. If they are classes, give each at least {_RELIABLE} examples."
    )
