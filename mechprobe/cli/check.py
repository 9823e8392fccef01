"""`mechprobe check`: read and audit a task file, with no model."""

from collections import Counter
from json import dumps

from mechprobe.text import visible


def check(tasks: str, /, json: bool = False) -> None:
    """Read a task file and warn of faults in it. Needs no model.

    Args:
        tasks: A task file, or a bundled name: passwords, binding or facts.
        json: Print the tasks and warnings as JSON.
    """
    from mechprobe.tasks.audit import audit
    from mechprobe.tasks.read import read_tasks

    read = read_tasks(tasks)
    warnings = [warning for task in read for warning in audit(task)]
    if json:
        summaries = [
            {
                "name": t.name,
                "question": t.question,
                "examples": len(t),
                "labels": Counter(t.labels),
            }
            for t in read
        ]
        print(dumps({"tasks": summaries, "warnings": warnings}, indent=2))
        return
    lines = [read[0].source]
    for task in read:
        labels = ", ".join(f"{label} ({count})" for label, count in Counter(task.labels).items())
        lines += ["", f"{task.name}: {len(task)} examples"]
        lines += [f"  question: {task.question}", f"  labels: {labels}"]
    lines += ["", *([f"Warning: {warning}" for warning in warnings] or ["No warnings."])]
    print("\n".join(map(visible, lines)))
