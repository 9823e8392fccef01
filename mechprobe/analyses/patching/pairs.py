"""Pairs: which example gives its activations, and which receives them."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mechprobe.analyses.patching.matching import most_alike
from mechprobe.analyses.patching.recording import Text
from mechprobe.analyses.scoring import (
    MetricLike,
    check_answered,
    make_metric,
    needs_answers,
    opening_notes,
)
from mechprobe.analyses.study import Setup
from mechprobe.engine.metrics import Metric
from mechprobe.errors import MechprobeError
from mechprobe.prompts.answers import contrast
from mechprobe.results.schema import Axis, unit_axis
from mechprobe.stats.seeds import generator
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import twin_keys

Pair = tuple[int, int]
# Whether two examples ask for different answers.
Differ = Callable[[int, int], bool]

MODES = ("denoising", "noising")
# A two-sided test on fewer groups can't reach 0.05.
FEWEST_GROUPS = 6
# All pairs are taken in a group of up to this many examples.
_SMALL_GROUP = 8
_UNRELATED = (
    "{} twins or share a group while their answers differ. Each example with no twin was paired "
    "with the prompt most like it. Those prompts differ in more than the answer, and a patch "
    "carries all of those differences."
)


@dataclass(frozen=True)
class Pairs:
    """Per pair: its examples, its sampled unit, and a row of the `metric`.

    The examples are those of `setup`, in whose task any corrupted prompts follow the clean ones.
    `sign` is that of the change which the donor's whole prompt should make in the metric.
    """

    setup: Setup
    donors: list[int]
    recipients: list[int]
    groups: list[str]
    metric: Metric
    sign: int
    notes: list[str]
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.donors)

    def texts(self, side: Sequence[int]) -> list[Text]:
        """What the donors or the recipients read, in each of the metric's runs."""
        examples = [side[pair] for pair in self.metric.rows.tolist()]
        return list(map(Text, examples, self.metric.appended))


def as_pairs(given: Any) -> tuple[Pair, ...]:
    """The user's pairs in their normal form, with no repeats."""
    try:
        pairs = [(operator.index(donor), operator.index(recipient)) for donor, recipient in given]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise MechprobeError(
            "pairs takes a list of (donor, recipient), as example numbers from 0, such as "
            "[(0, 1), (1, 0)]. Leave it out to pair the examples of each group."
        )
    return tuple(dict.fromkeys(pairs))


def pair_up(
    setup: Setup,
    metric: MetricLike = None,
    pairs: Sequence[Pair] | None = None,
    max_pairs: int | None = None,
    mode: str = "denoising",
    seed: int = 0,
    noised: bool = False,
    only: Differ | None = None,
) -> Pairs:
    """The pairs that are given, or those of the task's rows, or else those that can be found.

    Denoising scores the donor's answer, and noising the recipient's. With `noised`, each row is
    paired with a copy of itself, which `with_noise` then makes. `only` chooses among found pairs.
    """
    task, answers, random = setup.task, setup.answers, generator(seed, "pairs")
    notes, warnings, size = list(answers.notes), list[str](), len(task)
    in_rows, noising = bool(task.corrupted or noised) and pairs is None, mode == "noising"
    if needs_answers(metric):
        check_answered(setup, range(size), answers.own)
    keys: Sequence[Hashable] = task.groups or range(size)
    if pairs is not None:
        _check_numbers(task, pairs)
        bunches = [[pair] for pair in pairs]
    elif in_rows:
        keys = [*(setup.groups or range(size))] * 2
        bunches = [[(i + size, i) if noising else (i, i + size)] for i in range(size)]
    else:
        couples, keys = _couples(setup, random, notes, warnings)
        bunches = [[couple, couple[::-1]] for couple in couples if not only or only(*couple)]
    if max_pairs is not None and (count := sum(map(len, bunches))) > max_pairs:
        bunches = _spread(bunches, keys, max_pairs, random)
        taken = min(max_pairs, sum(map(len, bunches)))
        notes.append(f"{taken:,} of {count:,} pairs were patched, spread over the groups.")
    chosen = [pair for bunch in bunches for pair in bunch][:max_pairs]
    donors, recipients = (list(side) for side in zip(*chosen, strict=True))
    if (took_part := len({example % size for example in (*donors, *recipients)})) < size:
        notes.append(f"{took_part:,} of the {size:,} examples took part.")
    groups = _units(chosen, keys)
    if (units := len(set(groups))) < FEWEST_GROUPS:
        warnings.append(
            f"The pairs make {units} independent group{'s' * (units > 1)}, and no cell can pass "
            f"the whole-map test with fewer than {FEWEST_GROUPS}. Pairs that share an example or "
            "a group count as one. Add examples in other words."
        )
    scored, others = (recipients, donors) if noising else (donors, recipients)
    own, against = [answers.own[i] for i in scored], None if in_rows else others
    rivals = [answers.own[i] for i in against] if against else [answers.rivals[i] for i in scored]
    made = make_metric(metric, setup, scored, own, rivals, against)
    notes += opening_notes(made, "pairs")
    sign = -1 if noising and metric != "kl" else 1
    setup = setup.of_task(task.with_corrupted_examples()) if in_rows and not noised else setup
    return Pairs(setup, donors, recipients, groups, made, sign, notes, warnings)


def every_couple(setup: Setup, pairs: Sequence[Pair] | None, seed: int) -> tuple[list[Pair], bool]:
    """The couples that `pair_up` chooses from, and whether they are all twins."""
    size, warnings = len(setup.task), list[str]()
    if pairs is not None:
        _check_numbers(setup.task, pairs)
        return list(pairs), True
    if setup.task.corrupted:
        return [(example, example + size) for example in range(size)], True
    return _couples(setup, generator(seed, "pairs"), [], warnings)[0], not warnings


def pair_axis(pairs: Pairs, examples: int) -> Axis:
    """Each pair has its recipient's row and excerpt, and its two answers as its label.

    A corrupted prompt has the number of its row, which is one of so many `examples`.
    """
    task, excerpts = pairs.setup.task, pairs.setup.excerpts
    answers = [(*task.answer_of(i), "")[0].strip() for i in range(len(task))]
    both = zip(pairs.donors, pairs.recipients, strict=True)
    return unit_axis(
        [" → ".join(dict.fromkeys(answers[i] for i in pair)) for pair in both],
        pairs.groups,
        task.rows and [task.rows[i] for i in pairs.recipients],
        [excerpts[i] for i in pairs.recipients],
        "pair",
        donor=[i % examples for i in pairs.donors],
        recipient=[i % examples for i in pairs.recipients],
    )


def _couples(
    setup: Setup, random: np.random.Generator, notes: list[str], warnings: list[str]
) -> tuple[list[Pair], Sequence[Hashable]]:
    """Examples to pair both ways, and each one's group. It adds to `notes` and `warnings`."""
    task, differ = setup.task, _differ(setup)
    keys: Sequence[Hashable] = task.groups or _twins(task)
    sets = [own for own in _members(keys) if any(differ(own[0], other) for other in own)]
    if task.groups is None and 0 < len(sets) < FEWEST_GROUPS and _any_large(sets):
        # One wording with many answers: it is the couples that vary.
        keys = range(len(task))
        couples = [couple for own in sets for couple in _closest(setup, own, differ)]
        notes.append("The task has no groups, so each example was paired with a close twin.")
    else:
        couples = [couple for own in sets for couple in _within(own, differ, random)]
        if sets and task.groups is None:
            notes.append("The task has no groups, so its twins were found and paired.")
        if sets and _any_large(sets):
            notes.append(f"In groups of over {_SMALL_GROUP} examples, the pairs are a sample.")
    paired = {example for couple in couples for example in couple}
    # Twins that leave out most rows are an accident. The user's groups are not.
    if not couples or (task.groups is None and 2 * len(paired) < len(task)):
        rest = [own for own in _members(keys) if paired.isdisjoint(own)]
        if more := _across(setup, rest, differ):
            few = f"Only {len(paired):,} of the {len(task):,} examples are"
            warnings.append(_UNRELATED.format(few if couples else "No two examples are"))
        couples += more
    if not couples:
        raise MechprobeError(
            f"{task.where_all(range(len(task)))}: every example has the same answer, so there is "
            "no pair to patch. Add twins: the same prompts, changed so that the answer is "
            "another. Or give corrupted, or use lens, which needs no pairs."
        )
    return couples, keys


def _differ(setup: Setup) -> Differ:
    """By their answers; or where some have none, by their labels, or else by their prompts."""
    task, answers = setup.task, list(map(set, setup.answers.own))
    if all(answers):
        return lambda a, b: not (answers[a] <= answers[b] or answers[b] <= answers[a])
    keys = task.labels if len(set(task.labels)) > 1 else setup.prompts.input_ids
    return lambda a, b: keys[a] != keys[b]


def _twins(task: Task) -> Sequence[Hashable]:
    """Where twins name each other's answers as rivals, those are the closer ones."""
    keys = twin_keys(task)
    if not (task.rivals and task.answers):
        return keys
    contests = [
        (key, *sorted(alias.strip() for alias in (*answer[:1], *rival[:1])))
        for key, answer, rival in zip(keys, task.answers, task.rivals, strict=True)
    ]
    opposed = any(len({task.answers[i][0] for i in own}) > 1 for own in _members(contests))
    return contests if opposed else keys


def _members(keys: Iterable[Hashable]) -> list[list[int]]:
    members: dict[Hashable, list[int]] = {}
    for number, key in enumerate(keys):
        members.setdefault(key, []).append(number)
    return list(members.values())


def _any_large(sets: list[list[int]]) -> bool:
    return max(map(len, sets)) > _SMALL_GROUP


def _within(own: list[int], differ: Differ, random: np.random.Generator) -> list[Pair]:
    """Every couple with different answers. In a large group, one for each example."""
    if len(own) <= _SMALL_GROUP:
        return [(a, b) for a, b in itertools.combinations(own, 2) if differ(a, b)]
    ring, couples = random.permutation(own).tolist(), set()
    partner = next((i for i in ring if differ(i, ring[0])), own[0])
    for example, following in zip(ring[::-1], [ring[0], *ring[:0:-1]], strict=True):
        # The next in the ring that has another answer.
        partner = following if differ(following, example) else partner
        couples.add((min(example, partner), max(example, partner)))
    return sorted(couple for couple in couples if differ(*couple))


def _closest(setup: Setup, examples: Iterable[int], differ: Differ) -> list[Pair]:
    """Couples of the prompts that are most alike, whose answers part and whose labels differ."""
    labels, answers = setup.task.labels, setup.answers.own
    by_label = len(set(labels)) > 1

    def allowed(a: int, b: int) -> bool:
        if not differ(a, b) or (by_label and labels[a] == labels[b]):
            return False
        return not (answers[a] and answers[b]) or contrast(answers[a], answers[b]) is not None

    return most_alike(setup.prompts.input_ids, examples, allowed)


def _across(setup: Setup, sets: list[list[int]], differ: Differ) -> list[Pair]:
    """Each set has one answer. Whole sets are coupled, so that the couples stay independent."""
    by_first = {own[0]: own for own in sets}
    couples = [
        couple
        for one, other in _closest(setup, by_first, differ)
        for couple in zip(by_first[one], by_first[other], strict=False)
    ]
    # If no answers part, one pair is left for the metric to refuse, with the reason.
    return couples or [(sets[0][0], i) for i in by_first if differ(sets[0][0], i)][:1]


def _spread(
    bunches: list[list[Pair]], keys: Sequence[Hashable], most: int, random: np.random.Generator
) -> list[list[Pair]]:
    """One from each group in turn, since it is the number of groups that narrows an interval."""
    shuffled = random.permutation(len(bunches)).tolist()
    groups = _members(keys[bunches[number][0][1]] for number in shuffled)
    turns = (place for turn in itertools.zip_longest(*groups) for place in turn)
    chosen = [shuffled[place] for place in turns if place is not None]
    return [bunches[number] for number in sorted(chosen[: max(1, most // len(bunches[0]))])]


def _units(pairs: Sequence[Pair], keys: Sequence[Hashable]) -> list[str]:
    """Pairs that share an example or a group, even through other pairs, are not independent."""
    linked = DisjointSet(keys)
    for donor, recipient in pairs:
        linked.merge(keys[donor], keys[recipient])
    names: dict[Hashable, str] = {}
    return [
        names.setdefault(linked[key], key if isinstance(key, str) else f"like-{recipient}")
        for recipient, key in ((recipient, keys[recipient]) for _, recipient in pairs)
    ]


def _check_numbers(task: Task, pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        if not all(0 <= example < len(task) for example in pair):
            raise MechprobeError(
                f'pairs has {pair}, and task "{task.name}" has the examples 0 to {len(task) - 1}. '
                "Give example numbers, which count from 0, and not the rows of a file."
            )
