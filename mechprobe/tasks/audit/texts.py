"""The audit's checks of the text: what it lacks, and what a probe or a reply could exploit."""

import re
from collections.abc import Iterator, Sequence

from mechprobe.tasks.audit.duplicates import NEAR, PassageIndex
from mechprobe.tasks.findings import Finding, count, members, pairs, some
from mechprobe.tasks.matching import is_verdict, mentions, plain, plain_label
from mechprobe.tasks.places import candidates
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import can_split, copy_keys, repeat_keys, shares_prompts, twin_keys

_BY_DESIGN = 0.9  # A span that holds the answer so often is there to state it.
_FEWEST_TEXTS = 10  # A span with fewer different texts is part of a template, and may recur.
_GROUP_LIKE = re.compile(r"group|twin|pair|cluster", re.IGNORECASE)

_Groups = Sequence[str] | None


def text_findings(task: Task, groups: _Groups) -> Iterator[Finding]:
    """All such findings, under the groups that a probe would use."""
    texts = {
        name: [task.text_of(i)[start:stop] for i, (start, stop) in enumerate(task.locate(name))]
        for name in task.spans
    }
    for check in (_answers, _entities, _stray_spaces, _unread_groups, _ambiguous, _semicolons):
        yield from check(task)
    of_words = not task.replies and shares_prompts(task)  # Words and short phrases recur by nature.
    yield from _repeats(task, groups, exact=of_words)
    yield from _copyable_answers(task, texts)
    if not of_words:
        yield from _recurring(task, groups, texts)


def _answers(task: Task) -> Iterator[Finding]:
    noun = task.passage_noun
    columns = {"answer": task.answers or task.answer_ids, "rival": task.rivals or task.rival_ids}
    for role, given in columns.items():
        if blank := [i for i, aliases in enumerate(given) if aliases == []]:
            yield Finding(
                f"no {role}",
                f"no {role} is given for {count(blank, noun)} ({task.numbered(blank)}). "
                "Fill it in, so that accuracy can be scored.",
                blank,
            )
    # Evidence is there to state the answer. A prompt may well leave it to the model's memory.
    silent = [
        i
        for i, (passage, aliases) in enumerate(zip(task.evidence, task.answers or (), strict=False))
        if aliases and not is_verdict(aliases) and not mentions(passage, aliases)
    ]
    if silent:
        yield Finding(
            "answer missing",
            f"the answer is missing from {count(silent, noun)} ({task.numbered(silent)}). "
            "Rewrite or delete them, or add the wording that they use as an alias.",
            silent,
        )


def _entities(task: Task) -> Iterator[Finding]:
    asked: dict[tuple[str, str], list[int]] = {}
    for example in range(len(task)):
        for entity in task.entities_of(example):
            question = task.question_of(example) or task.text_of(example)
            asked.setdefault((entity, question), []).append(example)
    if absent := [(entity, text) for entity, text in asked if not mentions(text, [entity])]:
        (entity, question), *others = absent
        more = sorted({example for other in others for example in asked[other]})
        yield Finding(
            "entity",
            f'the entity "{entity}" ({task.numbered(asked[absent[0]])}) is not in the '
            f'{"prompt" if task.prompts else "question"} "{question}"'
            + (f", and so for {len(others)} more ({task.numbered(more)})" if others else "")
            + ". Spell it as it stands there.",
            [*asked[absent[0]], *more],
        )


def _stray_spaces(task: Task) -> Iterator[Finding]:
    """Where most prompts have such a space it is meant, and the stray ones are those without."""
    edges = [(text.startswith(" "), text.endswith(" ")) for text in task.prompts or ()]
    usual = max(sorted(set(edges)), key=edges.count, default=None)
    if odd := [example for example, edge in enumerate(edges) if edge != usual]:
        yield Finding(
            "spaces",
            f"a space at the start or end sets {count(odd, 'prompt')} apart from the others "
            f"({task.numbered(odd)}). Prompts reach the model as they are, and such a space "
            "changes their tokens: make them alike, unless it is meant.",
            odd,
        )


def _ambiguous(task: Task) -> Iterator[Finding]:
    for name in task.spans:
        if rows := [i for i in range(len(task)) if len(candidates(task, name, i)) > 1]:
            yield Finding(
                f"ambiguous {name}",
                f'the text of the span "{name}" stands more than once in '
                f"{count(rows, task.passage_noun)} ({task.numbered(rows)}). The last place is "
                "taken, and spans of one text take the last places in their order. To choose, give "
                f'a column "offsets:{name}" of [start, stop], or a pattern with {{{name}}} in it.',
                rows,
            )


def _semicolons(task: Task) -> Iterator[Finding]:
    if rows := [i for i, own in enumerate(task.answers or ()) if len(own) == 1 and "; " in own[0]]:
        yield Finding(
            "semicolons",
            f"{count(rows, 'answer')} with semicolons ({task.numbered(rows)}) must be said whole. "
            "If they list aliases, give --separator ';'.",
            rows,
        )


def _unread_groups(task: Task) -> Iterator[Finding]:
    names = dict.fromkeys(name for cells in task.other_columns or () for name in cells)
    if task.groups is None and (name := next(filter(_GROUP_LIKE.search, names), None)):
        yield Finding(
            "unread groups",
            f'the column "{name}" is ignored. If it holds the groups, name it with --group '
            f'(group="{name}").',
        )


def _repeats(task: Task, groups: _Groups, exact: bool) -> Iterator[Finding]:
    columns: list[Sequence[object]] = [task.labels] if task.labels else list(task.targets.values())
    outcomes = [[column[example] for column in columns] for example in range(len(task))]
    twins = twin_keys(task) if task.groups and not exact else []
    twins = twins if twins and can_split(task, twins) else []
    index, indexed = PassageIndex(task.prompts or ()), []
    clashes, copies, near, parted = {}, {}, {}, {}
    for example, (opener, first) in enumerate(zip(repeat_keys(task), copy_keys(task), strict=True)):
        group = groups[example] if groups else None
        if opener == example and not exact:
            indexed.append(example)
            text = task.passages[example] if task.shared_question else task.prompt_of(example)
            if (earlier := index.add(text, group)) is not None:
                near[example] = indexed[earlier]
            elif groups and twins and groups[twins[example]] != group:
                parted[example] = twins[example]
        elif first == example:
            continue
        elif outcomes[first] != outcomes[example]:
            clashes[example] = first
        elif not groups or groups[first] != group:
            copies[example] = first
    noun, outcome = task.passage_noun, "target" if task.targets else "label"
    remedy = "A probe is then tested on what it was trained on: delete them, or give each"
    if clashes:
        yield Finding(
            "clash",
            f"{count(clashes, f'duplicate {noun}')} under another {outcome} "
            f"({pairs(task, clashes, 'repeats')}). Correct the {outcome}, or delete the row.",
            clashes,
        )
    if copies:
        yield Finding(
            "duplicate",
            f"{count(copies, f'duplicate {noun}')} ({pairs(task, copies, 'repeats')}). "
            f'{remedy} the same "group" as its original.',
            copies,
        )
    if near:
        yield Finding(
            "near-duplicate",
            f"{count(near, f'near-duplicate {noun}')}, sharing at least {NEAR:.0%} of word pairs "
            f'({pairs(task, near, "is like")}). {remedy} the same "group" as its twin.',
            near,
        )
    if parted:
        yield Finding(
            "parted twins",
            f"{count(parted, noun)} with a twin in another group, which differs only in its answer "
            f'({pairs(task, parted, "is like")}). {remedy} the same "group" as its twin.',
            parted,
        )


def _copyable_answers(task: Task, texts: dict[str, list[str]]) -> Iterator[Finding]:
    everything = range(len(task))
    within = {} if task.prompts else {"the question": list(map(task.question_of, everything))}
    if task.prompts and (task.entities or task.own_entities):
        within["an entity"] = ["\n".join(task.entities_of(example)) for example in everything]
    within |= {f'the span "{name}"': own for name, own in texts.items()}
    told, examples = [], set[int]()
    for role, given in (("answer", task.answers), ("rival", task.rivals)):
        for place, own in within.items() if given else ():
            pairing = enumerate(zip(own, given or (), strict=True))
            copyable = [i for i, (text, a) in pairing if not is_verdict(a) and mentions(text, a)]
            always = re.search("question|subject|entity", place, re.IGNORECASE)
            if copyable and (always or len(copyable) < _BY_DESIGN * len(task)):
                found = f"{count(copyable, 'example')} ({task.numbered(copyable)})"
                told.append(f"the {role} stands in {place} in {found}")
                examples.update(copyable)
    if told:
        yield Finding(
            "copyable",
            f"{some(told, '; ')}. A model can copy it from there without knowing it: leave those "
            "rows out, or report them apart.",
            examples,
        )


def _recurring(task: Task, groups: _Groups, texts: dict[str, list[str]]) -> Iterator[Finding]:
    """A span whose text comes in several groups, unless the groups follow some other span."""
    crossing = {}
    for name, own in texts.items():
        same = members(map(plain_label, own))
        repeated = [examples for examples in same.values() if len(examples) > 1]
        crossed = [e for e in repeated if not groups or len({groups[i] for i in e}) > 1]
        if task.groups and repeated and not crossed:
            return
        if crossed and len(same) >= _FEWEST_TEXTS and not _is_outcome(task, own):
            crossing[name] = crossed
    if crossing:
        # The span with the most different texts is the likeliest subject.
        name = max(crossing, key=lambda name: len(set(texts[name])))
        first, examples = crossing[name][0], [i for own in crossing[name] for i in own]
        yield Finding(
            "recurring span",
            f'the span "{name}" has the same text in different groups in {len(examples)} examples, '
            f'such as "{texts[name][first[0]]}" ({task.numbered(first)}). A probe can learn that '
            f'text by heart: group by it, with --group (group="{name}").',
            examples,
        )


def _is_outcome(task: Task, texts: list[str]) -> bool:
    """Whether a span is just the label or an answer, which must recur."""
    columns = ([[label] for label in task.labels], task.answers, task.rivals)
    return any(
        all(plain(text) in map(plain, given) for text, given in zip(texts, column, strict=True))
        for column in columns
        if column
    )
