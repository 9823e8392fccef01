"""The audit: warnings of faults in a task that would make its results mislead."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from mechprobe.tasks.audit.labels import label_findings
from mechprobe.tasks.audit.texts import text_findings
from mechprobe.tasks.findings import Finding, count, some
from mechprobe.tasks.matching import plain_name
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import effective_groups
from mechprobe.text import listed

# The kinds of finding that bear on what a probe learns, and on no other analysis.
_OF_PROBES = frozenset(
    {"continuous", "one label", "tiny classes", "skew", "constant target", "total", "few groups"}
    | {"length", "found", "duplicate", "near-duplicate", "parted twins", "recurring span"}
)


def audit(task: Task) -> list[str]:
    """Warnings about a task, with counts and row numbers, after its notes. It needs no model.

    Returns:
        A sentence for each warning. A sound task has none.

    Example:
        print(mp.tasks.audit(task))
    """
    return audit_all([task])


def audit_all(tasks: Iterable[Task], probes: bool = True) -> list[str]:
    """As `audit`, for several tasks. A warning that recurs is given once, with a count.

    Without `probes`, it leaves out those that bear on probes alone.
    """

    def find(task: Task) -> list[Finding]:
        return [each for each in _findings(task) if probes or each.kind not in _OF_PROBES]

    tasks = list(tasks)
    return [*_lookalike_tasks(tasks), *_told_once(tasks, find)]


def notes_of(tasks: Iterable[Task]) -> list[str]:
    """Only what was done to the tasks as they were read."""
    return _told_once(tasks, _notes)


def _notes(task: Task) -> list[Finding]:
    # Each note is its own kind: a count of dropped rows must never be hidden behind another.
    return [Finding(note, note) for note in task.notes]


def _findings(task: Task) -> list[Finding]:
    groups, notes = effective_groups(task)
    found = [*_notes(task), *(Finding(note.split(" ")[0], note) for note in notes)]
    if task.has_text:
        found += [*text_findings(task, groups), *label_findings(task)]
    return found


def _lookalike_tasks(tasks: list[Task]) -> list[str]:
    """Reading refuses these, but not in a file that mechprobe wrote, which may have been edited."""
    firsts: dict[tuple[str, ...], str] = {}
    told = []
    for task in tasks:
        key = (task.source, plain_name(task.name), plain_name(task.shared_question))
        if (first := firsts.setdefault(key, task.name)) != task.name:
            told.append(f"{task.name!r} ({task.numbered(range(len(task)))}) from {first!r}")
    warning = (
        f"Lookalike tasks differ only in case, spacing or punctuation: {some(told, '; ')}. "
        "If they are one, spell them alike."
    )
    return [warning] if told else []


def _told_once(tasks: Iterable[Task], find: Callable[[Task], list[Finding]]) -> list[str]:
    kinds = defaultdict(list)
    for task in tasks:
        for finding in find(task):
            kinds[finding.kind].append((task, finding))
    return [
        f'Task "{task.name}": {finding.text}{_likewise(others)}'
        for (task, finding), *others in kinds.values()
    ]


def _likewise(others: list[tuple[Task, Finding]]) -> str:
    if not others:
        return ""
    names = some([f'"{task.name}"' for task, _ in others], most=3)
    files = defaultdict[str, set[int]](set)
    for task, finding in others:
        if task.rows:
            files[task.source].update(task.rows[example] for example in finding.examples)
    where = [f"{file}, {listed('row', sorted(rows))}" for file, rows in files.items() if rows]
    found = f" ({some(where, '; ', most=3)})" if where else ""
    return f" The same goes for {count(others, 'more task')}: {names}{found}."
