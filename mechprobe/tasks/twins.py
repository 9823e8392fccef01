"""Twins: examples that differ only in their answer.

A probe that is trained on one twin and tested on another knows the wording already, and its bits
are not those of new text. So where a task has no groups, its twins and repeats become groups,
and so do examples that share an exact value of a continuous target.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from mechprobe.stats.shared_values import value_keys
from mechprobe.tasks.findings import count, members
from mechprobe.tasks.matching import WORD, is_verdict, plain, spans
from mechprobe.tasks.task import Task

_FEWEST_GROUPS, _FEWEST_GROUPS_FOR_TARGETS = 3, 5  # A probe can't be tested on fewer.
_MOST_CANDIDATES = 64
_BY_DESIGN = 1.1  # Different examples per prompt. Fewer may share theirs by accident.
_MASK = "\0"
# "an actor" and "a dancer" are as alike as "actor" and "dancer".
_MASKED = re.compile(r" ?(?:\b[Aa]n? )?\0[\0 ]*")


def _once_a_task(find: Callable[[Task], list[int]]) -> Callable[[Task], list[int]]:
    """The audit asks several times, so the answer is kept on the task, as by `cached_property`."""

    @functools.wraps(find)
    def kept(task: Task) -> list[int]:
        if find.__name__ not in vars(task):
            vars(task)[find.__name__] = find(task)
        return list(vars(task)[find.__name__])

    return kept


def effective_groups(task: Task) -> tuple[list[str] | None, list[str]]:
    """The groups that splits should use, and notes on them. The task itself doesn't change.

    They are the task's own if it has any. Otherwise each set of twins or exact repeats is a group,
    and the result is None where there are none.
    """
    if task.groups is not None:
        return list(task.groups), []
    if shares_prompts(task):  # That needs no note.
        keys = twin_keys(task) if task.replies else []
        return _named(task, keys if keys and can_split(task, keys) else repeat_keys(task))
    repeats = repeat_keys(task)
    twins, notes = twin_keys(task), list[str]()
    if task.targets and task.is_test is None:
        alike = value_keys(zip(*task.targets.values(), strict=True), twins)
        if alike != twins and can_split(task, alike):
            first = next(own for own in members(alike).values() if len(own) > 1)
            note = (
                f"grouped examples that share an exact target (such as {task.numbered(first)}), "
                f"as no groups are given. That makes {count(set(alike), 'group')}. To choose them "
                'yourself, give a "group" column.'
            )
            return _named(task, alike)[0], [note]
    for keys in (twins, repeats) if twins != repeats else (repeats,):
        if not (sets := [own for own in members(keys).values() if len(own) > 1]):
            break
        kind = "exact repeats" if keys is repeats else "twins that differ only in their answer"
        found = f"{count(sets, 'set')} of {kind} (the first is {task.numbered(sets[0])})"
        if can_split(task, keys):
            groups, crossing = _named(task, keys)
            note = (
                f"grouped {found}, as no groups are given. That makes "
                f'{count(set(groups), "group")}. To choose them yourself, give a "group" column.'
            )
            return groups, [*notes, note, *crossing]
        notes = [
            f"found {found}, but grouping them would leave too few groups to split. A probe is "
            "then tested on wording that it was trained on: add examples in other words."
        ]
    return None, notes


@_once_a_task
def repeat_keys(task: Task) -> list[int]:
    """For each example, the first one that shows the model the same prompt."""
    return _firsts(plain(task.prompt_of(example)) for example in range(len(task)))


@_once_a_task
def copy_keys(task: Task) -> list[int]:
    """For each example, the first one with the same prompt, reply and system prompt, and spans."""
    texts = (plain(task.text_of(example)) for example in range(len(task)))
    # A space before a prompt makes no other example, so offsets count without white space.
    places = [
        [
            tuple(len("".join(task.text_of(example)[:edge].split())) for edge in place)
            for example, place in enumerate(task.locate(name))
        ]
        for name in task.spans
    ]
    return _firsts(zip(texts, *places, strict=True))


def shares_prompts(task: Task) -> bool:
    """Whether examples share prompts by design, as a sentence's words or several replies do."""
    fewest = _BY_DESIGN * len(set(repeat_keys(task)))
    return len(task) > fewest and len(set(copy_keys(task))) > fewest


def twin_keys(task: Task) -> list[int]:
    """For each example, the first one that is the same but for its answer."""
    masked = _masked_texts(task) if task.has_text else _masked_ids(task)
    return _firsts(masked[first] for first in repeat_keys(task))


def can_split(task: Task, keys: Sequence[int]) -> bool:
    """Whether these groups leave a probe enough to split, in each label that has the examples."""
    if task.targets:
        return len(set(keys)) >= min(len(task), _FEWEST_GROUPS_FOR_TARGETS)
    return all(
        len({keys[example] for example in own}) >= min(len(own), _FEWEST_GROUPS)
        for own in members(task.labels).values()
    )


def _firsts(values: Iterable[Hashable]) -> list[int]:
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(value, example) for example, value in enumerate(values)]


def _named(task: Task, keys: list[int]) -> tuple[list[str], list[str]]:
    """The groups' names, and a note on any that the user's own split cuts in two."""
    if task.is_test is None:
        return [f"like-{key}" for key in keys], []
    sides = list(zip(keys, task.is_test, strict=True))
    trained = {key for key, test in sides if not test}
    leaked = [example for example, (key, test) in enumerate(sides) if test and key in trained]
    note = (
        f"the training rows hold a twin or repeat of {count(leaked, f'test {task.passage_noun}')} "
        f"({task.numbered(leaked)}). Move each to the same side of the split."
    )
    names = [f"like-{key}-test" if test else f"like-{key}" for key, test in sides]
    return names, [note] if leaked else []


def _masked_ids(task: Task) -> Sequence[Hashable]:
    pairs = list(zip(task.input_ids, task.answer_ids, strict=True))
    # In a task such as addition, an answer that equals an input does so by chance.
    copied = all(answer in ids for ids, answer in pairs)
    return [tuple(-1 if copied and t == answer else t for t in ids) for ids, answer in pairs]


def _masked_texts(task: Task) -> Sequence[Hashable]:
    """Each example's question, and its passage with the answer taken out."""
    passages = list(map(plain, task.passages))
    own = [set() if is_verdict(a) else set(map(plain, a)) for a in task.answers or ()]
    if not any(own):
        own = _words_of_labels(task.labels, passages)
    candidates = defaultdict[str, set[str]](set)
    for example, aliases in enumerate(own):
        candidates[task.question_of(example)] |= aliases
    masked = []
    for example, passage in enumerate(passages):
        question = task.question_of(example)
        # Twins may also swap their answers: "Rome, not Milan" and "Milan, not Rome".
        others = candidates[question] if len(candidates[question]) <= _MOST_CANDIDATES else set()
        if places := _occurrences(passage, own[example]):
            rivals = task.rivals[example] if task.rivals else ()
            places += _occurrences(passage, others.union(map(plain, rivals)) - own[example])
        masked.append((question, _without(passage, places)))
    return masked


def _words_of_labels(labels: Sequence[str], passages: list[str]) -> list[set[str]]:
    """In place of answers: the label, and words that most of its passages have and no others."""
    if not labels:
        return [set()] * len(passages)
    everywhere, within = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for label, passage in zip(labels, passages, strict=True):
        everywhere.update(words := set(WORD.findall(passage)))
        within[label].update(words)
    found = {
        label: {
            word for word, n in within[label].items() if everywhere[word] == n > max(size / 2, 2)
        }
        for label, size in Counter(labels).items()
    }
    for label, words in found.items():
        if len(words) > _MOST_CANDIDATES:  # No answer is that long.
            words.clear()
        if not label.isdigit() and len(label) > 1:  # A code such as 0 or b is no word of the text.
            words.add(plain(label))
    return [found[label] for label in labels]


def _occurrences(passage: str, aliases: set[str]) -> list[tuple[int, int]]:
    folded = passage.casefold()
    return [s for alias in aliases if alias.casefold() in folded for s in spans(passage, alias)]


def _without(passage: str, places: list[tuple[int, int]]) -> str:
    pieces, end = [], 0
    for start, stop in sorted(places):
        pieces.append(passage[end:start])
        end = max(end, stop)
    return _MASKED.sub(_MASK, _MASK.join([*pieces, passage[end:]])) if pieces else passage
