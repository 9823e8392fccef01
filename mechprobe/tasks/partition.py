"""Which of a table's rows belong to one task, and which ask one question."""

import unicodedata
from collections.abc import Sequence

from mechprobe.tasks.matching import INVISIBLE, plain, plain_name
from mechprobe.tasks.tables.rows import Row


def rows_by_task(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each task, by its name, or by its question where it has none."""
    tasks: dict[str, list[Row]] = {}
    named = {row.text("question"): name for row in rows if (name := row.text("task"))}
    for row in rows:
        question, name = row.needed("question"), row.text("task")
        if not name and question in named:
            raise row.error(
                f'"task" is empty, but other rows with this question are in "{named[question]}". '
                "Fill in the task's name on every row."
            )
        tasks.setdefault(name or question, []).append(row)
    _refuse_lookalikes(tasks, "question")
    return tasks


def rows_by_name(rows: Sequence[Row], default: str) -> dict[str, list[Row]]:
    """The rows of each task, by its name. Where no row gives one, all are one task."""
    if not any(row.text("task") for row in rows):
        return {default: list(rows)}
    tasks: dict[str, list[Row]] = {}
    for row in rows:
        tasks.setdefault(row.needed("task"), []).append(row)
    _refuse_lookalikes(tasks, "task")
    return tasks


def questions_of(rows: Sequence[Row]) -> list[str]:
    """Each row's question. Those that differ only in typography take their first spelling."""
    firsts: dict[str, str] = {}
    questions = [row.needed("question") for row in rows]
    spelling = {
        q: firsts.setdefault(plain(INVISIBLE.sub("", q)), q) for q in dict.fromkeys(questions)
    }
    return [
        question if row.exact else spelling[question]
        for row, question in zip(rows, questions, strict=True)
    ]


def shared_list(rows: Sequence[Row], column: str) -> list[str]:
    """A list that these rows share. One may give it, and the others must not differ."""
    given = [(row, texts) for row in rows if (texts := row.texts(column))]
    for row, texts in given:
        if set(texts) != set(given[0][1]):
            raise row.error(
                f'"{column}" differs from that of row {given[0][0].number}, for the same question. '
                "Make them the same, or fill it in only once."
            )
    return given[0][1] if given else []


def _refuse_lookalikes(tasks: dict[str, list[Row]], column: str) -> None:
    """A slip in a task's name or question would quietly split its rows between two tasks."""
    firsts: dict[tuple[str, ...], str] = {}
    for name, (row, *_) in tasks.items():
        first = firsts.setdefault((plain_name(name), plain_name(row.text(column))), name)
        if first != name and not (row.exact and tasks[first][0].exact):
            slip = "case, spacing or punctuation"
            if unseen := INVISIBLE.search(name + first):
                slip += f", or the unseen U+{ord(unseen[0]):04X} ({unicodedata.name(unseen[0])})"
            raise row.error(
                f'"{name}" differs from "{first}" in row {tasks[first][0].number} only in {slip}. '
                'Spell them alike, or give each a distinct "task".'
            )
