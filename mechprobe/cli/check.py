"""`mechprobe check`: read and audit a task file, with no model."""

from collections import Counter
from json import dumps
from typing import TYPE_CHECKING, Any

from mechprobe.cli.reading import Reading, ReadingFlags
from mechprobe.locations.spans import ASSISTANT, REPLY, SYSTEM, THINKING, USER
from mechprobe.text import visible

if TYPE_CHECKING:
    from mechprobe.tasks.task import Task

_MOST_TOLD_IN_FULL, _MOST_LISTED = 5, 60
_SPAN_LENGTH = 80


def check(tasks: str, /, json: bool = False, reading: ReadingFlags = Reading()) -> None:
    """Read a task file and warn of faults in it. Needs no model.

    Args:
        tasks: A task file, or a bundled name: passwords, binding or facts.
        json: Print the tasks and warnings as JSON.
    """
    from mechprobe.tasks.audit import audit_all

    read = reading.read(tasks)
    warnings = audit_all(read)
    columns = (name for task in read for cells in task.other_columns or () for name in cells)
    ignored = [name for name in dict.fromkeys(columns) if name != "writer"]
    if json:
        unread = {"ignored_columns": ignored} if ignored else {}
        print(dumps({"tasks": list(map(_summary, read)), "warnings": warnings} | unread, indent=2))
        return
    lines = [read[0].source]
    if len(read) <= _MOST_TOLD_IN_FULL:
        lines += [line for task in read for line in ("", *_in_full(task))]
    else:
        shown = read if len(read) <= _MOST_LISTED else read[:_MOST_TOLD_IN_FULL]
        lines += ["", f"{len(read)} tasks:", *(f"  {_in_brief(task)}" for task in shown)]
        if len(shown) < len(read):
            lines.append(f"  and {len(read) - len(shown)} more, which --json lists.")
    if ignored:
        lines += ["", f"Ignored columns: {', '.join(ignored)}"]
    lines += ["", *([f"Warning: {warning}" for warning in warnings] or ["No warnings."])]
    print("\n".join(map(visible, lines)))


def _summary(task: "Task") -> dict[str, Any]:
    summary = {
        "name": task.name,
        "question": task.shared_question,
        "examples": len(task),
        "labels": Counter(task.labels),
    }
    given = {"groups": _groups(task), "targets": list(task.targets), "spans": list(task.spans)}
    return summary | {key: names for key, names in given.items() if names}


def _in_brief(task: "Task") -> str:
    groups = _groups(task) or len(task)
    return f"{task.name}: {len(task)} examples; groups: {groups}; {_predicted(task)}"


def _in_full(task: "Task") -> list[str]:
    if task.messages:
        roles = ", ".join(turn.message["role"] for turn in task.turns_of(0))
        asked = f"first conversation: {roles}"
    elif task.prompts:
        asked = f'first prompt: "{task.prompts[0]}"' + ", in the chat template" * task.chat
    elif task.shared_question:
        asked = f"question: {task.question}"
    else:
        asked = f"questions: {len(set(task.question))}, such as {task.question[0]}"
    groups = _groups(task)
    how = "" if task.groups else ", from its twins and repeats" if groups else ", one per example"
    lines = [asked, _predicted(task), f"groups: {groups or len(task)}{how}"]
    if task.is_test:
        lines.append(f"split: {len(task) - sum(task.is_test)} training, {sum(task.is_test)} test")
    if task.corrupted:
        lines.insert(1, f'first corrupted: "{task.corrupted[0]}"')
    for name in task.span_names:
        shown = name in task.spans or name in (SYSTEM, ASSISTANT, REPLY, THINKING)
        if shown or (name == USER and task.messages):
            found = ((task.text_of(i), place) for i, place in enumerate(task.find(name)))
            text = next((text[slice(*place)] for text, place in found if place), "")
            lines.append(
                f'span {name}: first "{text[:_SPAN_LENGTH]}{"…" * bool(text[_SPAN_LENGTH:])}"'
            )
    if task.answer_ids:
        rival = f", against {task.rival_ids_of(0)}" if task.rival_ids else ""
        lines.append(f"first answer's ids: {task.answer_ids_of(0)}{rival}")
    if task.prompts and task.answers:
        rival = f", against {' or '.join(task.rivals[0])}" if task.rivals else ""
        lines.append(f"first answer: {' or '.join(task.answers[0])}{rival}")
    return [f"{task.name}: {len(task)} examples", *(f"  {line}" for line in lines)]


def _groups(task: "Task") -> int:
    """How many groups a probe would use. It is 0 where each example is on its own."""
    from mechprobe.tasks.twins import effective_groups

    return len(set(effective_groups(task)[0] or ()))


def _predicted(task: "Task") -> str:
    from mechprobe.tasks.findings import some

    if task.targets:
        ranges = (f"{name} ({min(v):g} to {max(v):g})" for name, v in task.targets.items())
        return f"targets: {', '.join(ranges)}"
    if not task.labels:
        return "no labels: to probe it, give --label or --target"
    return f"labels: {some([f'{label} ({n})' for label, n in Counter(task.labels).items()])}"
