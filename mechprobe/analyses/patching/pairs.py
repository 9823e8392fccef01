"""Pairs: which example gives its activations, and which receives them."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mechprobe.analyses.study import Setup
from mechprobe.errors import MechprobeError
from mechprobe.prompts.answers import Contrast, answer_ids, contrast
from mechprobe.stats.seeds import generator
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import twin_keys

Pair = tuple[int, int]

# A two-sided test on fewer groups can't reach 0.05.
FEWEST_GROUPS = 6
# All pairs are taken in a group of up to this many examples.
_SMALL_GROUP = 8
_UNRELATED = (
    "No two examples are twins or share a group while their answers differ, so examples with "
    "different answers were paired as they came. Those prompts differ in more than the answer, "
    "and a patch carries all of those differences."
)


@dataclass(frozen=True)
class Pairs:
    """Per pair: its examples, the donor's answer against the recipient's, and its sampled unit."""

    donors: list[int]
    recipients: list[int]
    contrasts: list[Contrast]
    groups: list[str]
    notes: list[str]
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.donors)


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


def make_pairs(setup: Setup, given: Sequence[Pair] | None, most: int | None, seed: int) -> Pairs:
    """The pairs that are given or else found, and at most `most` of them."""
    task, random = setup.task, generator(seed, "pairs")
    answers = [tuple(ids) for ids in answer_ids(setup.prompts, setup.tokenizer, setup.cfg)]
    keys: Sequence[Hashable] = task.groups or _twins(task)
    notes, warnings = [], []
    if given is not None:
        _check_numbers(task, given)
        keys, bunches = task.groups or range(len(task)), [[pair] for pair in given]
    else:
        sets = [own for own in _members(keys) if len({answers[i] for i in own}) > 1]
        if not sets:
            couples, warnings = _across(setup, _members(keys), answers), [_UNRELATED]
        elif task.groups is None and len(sets) < FEWEST_GROUPS and _any_large(sets):
            # One wording with many answers: it is the couples that vary.
            keys = range(len(task))
            couples = [c for own in sets for c in _neighbours(setup, own, answers)]
            notes.append("The task has no groups, so each example was paired with a close twin.")
        else:
            couples = [c for own in sets for c in _within(own, answers, random)]
            if task.groups is None:
                notes.append("The task has no groups, so its twins were found and paired.")
            if _any_large(sets):
                notes.append(f"In groups of over {_SMALL_GROUP} examples, the pairs are a sample.")
        bunches = [[couple, couple[::-1]] for couple in couples]
        if unpaired := len(task) - len({example for couple in couples for example in couple}):
            notes.append(f"Examples with no partner: {unpaired:,} of {len(task):,}.")
    _check_answers(setup, [bunch[0] for bunch in bunches], answers)
    if most is not None and (count := sum(map(len, bunches))) > most:
        bunches = _spread(bunches, keys, most, random)
        taken = min(most, sum(map(len, bunches)))
        notes.append(f"{taken:,} of {count:,} pairs were patched, spread over the groups.")
    pairs = [pair for bunch in bunches for pair in bunch][:most]
    groups = _units(pairs, keys)
    contrasts = [c for d, r in pairs if (c := contrast(answers[d], answers[r]))]
    if (units := len(set(groups))) < FEWEST_GROUPS:
        warnings.append(
            f"The pairs make {units} independent group{'s' * (units > 1)}, and no cell can pass "
            f"the whole-map test with fewer than {FEWEST_GROUPS}. Pairs that share an example or "
            "a group count as one. Add examples in other words."
        )
    if later := sum(bool(each.shared) for each in contrasts):
        notes.append(
            f"In {later:,} of {len(pairs):,} pairs both answers begin with the same token. It is "
            "appended and the answer is read after it, so the prompt's last token may carry little."
        )
    return Pairs([d for d, _ in pairs], [r for _, r in pairs], contrasts, groups, notes, warnings)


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


def _within(own: list[int], answers: Sequence[Any], random: np.random.Generator) -> list[Pair]:
    """Every couple with different answers. In a large group, one for each example."""
    if len(own) <= _SMALL_GROUP:
        return [(a, b) for a, b in itertools.combinations(own, 2) if answers[a] != answers[b]]
    ring, couples = random.permutation(own).tolist(), set()
    partner = next(i for i in ring if answers[i] != answers[ring[0]])
    for example, following in zip(ring[::-1], [ring[0], *ring[:0:-1]], strict=True):
        # The next in the ring that has another answer.
        partner = following if answers[following] != answers[example] else partner
        couples.add((min(example, partner), max(example, partner)))
    return sorted(couples)


def _neighbours(setup: Setup, own: Iterable[int], answers: Sequence[Any]) -> list[Pair]:
    """Couples that share no example, of prompts that are as long and begin alike."""
    ids, labels = setup.prompts.input_ids, setup.task.labels
    by_label = len(set(labels)) > 1
    waiting: list[int] = []
    couples = []
    for example in sorted(own, key=lambda example: (len(ids[example]), ids[example])):
        other = waiting[-1] if waiting else example
        differ = not by_label or labels[other] != labels[example]
        if differ and contrast(answers[other], answers[example]):
            couples.append((waiting.pop(), example))
        else:
            waiting.append(example)
    return couples


def _across(setup: Setup, sets: list[list[int]], answers: Sequence[Any]) -> list[Pair]:
    """Each set has one answer. Whole sets are coupled, so that the couples stay independent."""
    by_first = {own[0]: own for own in sets}
    couples = [
        couple
        for one, other in _neighbours(setup, by_first, answers)
        for couple in zip(by_first[one], by_first[other], strict=False)
    ]
    if couples:
        return couples
    other = next((i for i, answer in enumerate(answers) if answer != answers[0]), None)
    if other is None:
        raise MechprobeError(
            f"{setup.task.where_all(range(len(answers)))}: every example has the same answer, so "
            "there is no pair to patch. Add twins: the same prompts, changed so that the answer "
            "is another. Or use lens, which needs none."
        )
    return [(0, other)]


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


def _check_answers(setup: Setup, pairs: Sequence[Pair], answers: Sequence[Any]) -> None:
    if bad := [pair for pair in pairs if not contrast(answers[pair[0]], answers[pair[1]])]:
        rows = setup.task.where_all(sorted({example for pair in bad for example in pair}))
        raise MechprobeError(f"{rows}: {never_part(setup, *(answers[i] for i in bad[0]))}")


def never_part(setup: Setup, one: Sequence[int], other: Sequence[int]) -> str:
    """Why two answers have no logit difference, and what to do about it."""
    short, long = (
        repr(setup.tokenizer.decode(ids).strip()) if setup.task.has_text else ids[0]
        for ids in sorted((one, other), key=len)
    )
    if len(one) == len(other):
        return (
            f"the two answers that are weighed against each other are the same, {short}, so there "
            "is no logit difference. Choose two that differ."
        )
    return (
        f"the answer {short} is the start of {long}, so no token tells them apart. "
        "Put another alias first, or end each answer with a full stop."
    )
