"""Turning a table's rows into tasks."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mechprobe.locations.spans import ANSWER, EVIDENCE, QUESTION, RIVAL
from mechprobe.storage.formats import VERSION_COLUMN
from mechprobe.tasks.matching import INVISIBLE, plain, plain_name
from mechprobe.tasks.options import OFFSETS, PROMPTS, SPAN, SPLIT, TARGET, Pattern, ReadOptions
from mechprobe.tasks.tables.columns import Header, Layout, column_name, lacking_columns
from mechprobe.tasks.tables.grid import Shown, Unusable
from mechprobe.tasks.tables.rows import Row, numbers
from mechprobe.tasks.task import Task
from mechprobe.tasks.values import is_id

_Spans = dict[str, list[str | tuple[int, int]]]
_SIDES = dict.fromkeys(("true", "1", "1.0", "yes", "test"), True)
_SIDES |= dict.fromkeys(("false", "0", "0.0", "no", "train"), False)


def build_tasks(rows: Sequence[Row], layout: Layout, options: ReadOptions, name: str) -> list[Task]:
    """The tasks in a table. `name` is for a table of prompts that names none."""

    def is_prompt(row: Row) -> bool:
        if row.stored and options.prompt is None:  # `write_tasks` may put both kinds in one file.
            return not row.text("question") and row.cell("prompt") is not None
        return layout.kind == PROMPTS

    parts = [*rows_by_task([row for row in rows if not is_prompt(row)]).items()]
    if prompts := list(filter(is_prompt, rows)):
        parts += _rows_by_name(prompts, name).items()
    return [
        _Builder(own, options, is_prompt(own[0])).task(title)
        for title, own in sorted(parts, key=lambda part: part[1][0].number)
    ]


class _Builder:
    """Reads one task's rows column by column, and remembers which columns it has used."""

    def __init__(self, rows: list[Row], options: ReadOptions, prompts: bool) -> None:
        self.rows, self.options, self.prompts = rows, options, prompts
        self.header = rows[0].header or Header(rows[0].cells)
        # Columns such as "chat" and "span:city" are ours only in a file that mechprobe wrote.
        self.stored = any(row.stored for row in rows)
        self.used = {"task", VERSION_COLUMN}
        self.notes: list[str] = []

    def task(self, name: str) -> Task:
        options = self.options
        texts, spans = self._prompts() if self.prompts else (self._questions(), {})
        targets = self._targets()
        answers = self._aliases(options.column("answer"))
        rival = options.column("rival") if self.prompts or self.stored else options.rival
        spans, built_in = self._spans(spans)
        answer_ids, rival_ids = self._ids("answer"), self._ids("rival")
        task = Task(
            **texts,
            labels=[] if targets else self._labels(has_answers=bool(answers or answer_ids)),
            name=name,
            answers=answers,
            groups=self._groups(),
            source=self.rows[0].source,
            rows=[row.number for row in self.rows],
            chat=options.chat or bool(self._setting("chat")),
            bos=options.bos or bool(self._setting("bos")),
            space=self._setting("space") if options.space is None else options.space,
            answer_ids=answer_ids,
            rival_ids=rival_ids,
            corrupted=self._corrupted(),
            rivals=self._aliases(rival or ""),
            targets=targets,
            notes=self.notes,
            is_test=self._split(),
            other_columns=self._unused(),
        ).with_spans(spans, drop_unmatched=options.drop_unmatched)
        if options.drop_unmatched:
            return task.without_unmatched(built_in)
        for span in built_in:
            task.locate(span)
        return task

    def _use(self, column: str) -> str:
        self.used.add(column)
        return column

    def _own(self, name: str) -> str:
        """A column that is ours only in a file that mechprobe wrote, if the task fills it in."""
        ours = self.stored and any(row.text(name) for row in self.rows)
        return self._use(name) if ours else ""

    def _setting(self, name: str) -> bool | None:
        return _SIDES.get(self.rows[0].text(self._own(name)).casefold())

    def _corrupted(self) -> list[str]:
        given = self.options.corrupted
        if not (text := self._own("corrupted") if given is None else given):
            return []
        pattern = Pattern.parse(text)
        self.used.update(pattern.columns)
        return [pattern.fill(row)[0] for row in self.rows]

    def _ids(self, role: str) -> list[list[str]]:
        column = getattr(self.options, f"{role}_ids")
        if column is None and not getattr(self.options, role):
            column = self._own(f"{role}_ids")
        if not column:
            return []
        lists = [row.texts(self._use(column)) for row in self.rows]
        for row, ids in zip(self.rows, lists, strict=True):
            if wrong := [token for token in ids if not is_id(token)]:
                raise row.error(
                    f'"{column}" holds {wrong[0][:30]!r}, which is no token id. Give whole '
                    f"numbers, or name a column of text with --{role}."
                )
        return lists

    def _prefixed(self, prefix: str) -> list[str]:
        """The columns with this prefix that the task fills in."""
        columns = [key for key in self.header.keys if self.stored and key.startswith(prefix)]
        self.used.update(columns)
        self.header.spell_exactly(columns)
        return [column for column in columns if any(row.text(column) for row in self.rows)]

    def _prompts(self) -> tuple[dict[str, Any], _Spans]:
        pattern = self.options.pattern
        self.used.update(pattern.columns)
        filled = [pattern.fill(row) for row in self.rows]
        texts = {
            "prompts": [prompt for prompt, _ in filled],
            "truths": self._aliases("truth"),
            "own_entities": self._aliases("entities"),
        }
        return texts, {name: [places[name] for _, places in filled] for name in filled[0][1]}

    def _questions(self) -> dict[str, Any]:
        self.used.update(("question", "evidence", "truth", "entities"))
        questions, asked = _questions_of(self.rows), defaultdict(list)
        for question, row in zip(questions, self.rows, strict=True):
            asked[question].append(row)
        entities = {question: shared_list(rows, "entities") for question, rows in asked.items()}
        # One row may give the truth for all that ask its question, unless another contradicts it.
        truths = [row.texts("truth") for row in self.rows]
        agreed: dict[str, list[str]] = {}
        for question, truth in zip(questions, truths, strict=True):
            if truth and set(agreed.setdefault(question, truth)) != set(truth):
                agreed[question] = []
        return {
            "question": questions,
            "evidence": [row.needed("evidence") for row in self.rows],
            "truths": [agreed.get(q) or truth for q, truth in zip(questions, truths, strict=True)],
            "own_entities": [entities[question] for question in questions],
        }

    def _labels(self, has_answers: bool) -> list[str]:
        column = self._use(self.options.column("label"))
        if not self.options.label and not any(row.text(column) for row in self.rows):
            if self.prompts or self.stored or not column:
                return []
            if not self.header.find(column):
                if has_answers:
                    return []
                advice = "Name the column of classes with --label, or of numbers with --target."
                raise lacking_columns(self.rows[0].source, [column], self.header.keys, advice)
        return [row.needed(column) for row in self.rows]

    def _targets(self) -> dict[str, list[float]]:
        columns = self.options.target or ([] if self.options.label else self._prefixed(TARGET))
        targets = {}
        for name in columns:
            targets[name.removeprefix(TARGET)], notes = numbers(self.rows, self._use(name))
            self.notes += notes
        return targets

    def _aliases(self, column: str) -> list[list[str]] | None:
        aliases = [row.texts(self._use(column)) for row in self.rows]
        return aliases if any(aliases) else None

    def _groups(self) -> list[str] | None:
        """A row with no group is a group of its own."""
        groups = [row.text(self._use(self.options.column("group"))) for row in self.rows]
        if not any(groups):
            return None
        return [group or f"(example {example} alone)" for example, group in enumerate(groups)]

    def _split(self) -> list[bool] | None:
        stored = next(iter(self._prefixed(SPLIT)), "")
        if not (column := stored if self.options.split is None else self.options.split):
            return None
        sides = []
        for row in self.rows:
            if (side := row.needed(self._use(column)).strip().casefold()) not in _SIDES:
                raise row.error(
                    f'"{column}" is {row.text(column)[:30]!r}. A split is true or false, 1 or 0, '
                    "or test or train: give one of those, or delete the row."
                )
            sides.append(_SIDES[side])
        if self.options.split and len(set(sides)) == 1:
            raise self.rows[0].error(
                f'"{column}" makes every row of this task a {"test" if sides[0] else "training"} '
                "row. Give it some of each, or leave out --split."
            )
        return sides

    def _spans(self, fields: _Spans) -> tuple[_Spans, list[str]]:
        """The spans by name, and those that were asked for but that the task has anyway."""
        spans, built_in = dict(fields), []
        stored = set(self._prefixed(SPAN))
        if self.options.prompt in (None, "prompt"):  # Offsets count in that column's text alone.
            stored.update(self._prefixed(OFFSETS))
        for column in filter(stored.__contains__, self.header.keys):
            name = column.partition(":")[2]
            spans.setdefault(name, [_stored_span(row, name, stored) for row in self.rows])
        own = {role: column_name(self.options.column(role)) for role in (ANSWER, RIVAL)}
        for column in self.options.spans:
            name = column_name(column)
            if column in fields or (not self.prompts and name in (EVIDENCE, QUESTION)):
                continue
            if own.get(name) == name and (name == ANSWER or self.prompts or self.options.rival):
                built_in.append(name)  # Its cells hold aliases, any of which may be the span.
            else:
                spans[column] = [row.text(self._use(column)) for row in self.rows]
        return spans, built_in

    def _unused(self) -> list[dict[str, Any]] | None:
        used = {"", *(key for column in self.used for key in self.header.find(column))}
        unused = [
            {k: _storable(v) for k, v in row.cells.items() if k not in used and v not in (None, "")}
            for row in self.rows
        ]
        return unused if any(unused) else None


def _stored_span(row: Row, name: str, stored: set[str]) -> str | tuple[int, int]:
    if OFFSETS + name not in stored or not (offsets := row.text(OFFSETS + name)):
        return row.text(SPAN + name)
    if not re.fullmatch(r"\[(0|[1-9][0-9]{0,9}), ?[1-9][0-9]{0,9}\]", offsets):
        raise row.error(
            f'"{OFFSETS}{name}" is {offsets[:40]!r}. Give [start, stop], in characters.'
        )
    start, stop = json.loads(offsets)
    return start, stop


def _storable(cell: Any) -> Any:
    if isinstance(cell, Shown | Unusable):
        return cell.value if isinstance(cell, Shown) else ""
    return cell if isinstance(cell, str | int | float | list | dict) else str(cell)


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


def _rows_by_name(rows: Sequence[Row], default: str) -> dict[str, list[Row]]:
    """The rows of each task, by its name. Where no row gives one, all are one task."""
    if not any(row.text("task") for row in rows):
        return {default: list(rows)}
    tasks: dict[str, list[Row]] = {}
    for row in rows:
        tasks.setdefault(row.needed("task"), []).append(row)
    _refuse_lookalikes(tasks, "task")
    return tasks


def _questions_of(rows: Sequence[Row]) -> list[str]:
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
