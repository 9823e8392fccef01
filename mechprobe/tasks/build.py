"""Turning a table's rows into tasks."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mechprobe.locations.spans import ANSWER, EVIDENCE, QUESTION, RIVAL, USER
from mechprobe.storage.formats import VERSION_COLUMN
from mechprobe.tasks.conversations import is_conversation
from mechprobe.tasks.matching import plain_label
from mechprobe.tasks.options import CHATS, PROMPTS, SPAN, SPLIT, TARGET, ReadOptions
from mechprobe.tasks.partition import questions_of, rows_by_name, rows_by_task, shared_list
from mechprobe.tasks.patterns import Filled
from mechprobe.tasks.tables.columns import OFFSETS, Header, Layout, column_name, lacking_columns
from mechprobe.tasks.tables.grid import Shown, Unusable
from mechprobe.tasks.tables.nested import as_json, leaves, opened
from mechprobe.tasks.tables.rows import Row, numbers
from mechprobe.tasks.task import Task
from mechprobe.tasks.values import is_id

_Spans = dict[str, list[str | tuple[int, int]]]
_SIDES = dict.fromkeys(("true", "1", "1.0", "yes", "test"), True)
_SIDES |= dict.fromkeys(("false", "0", "0.0", "no", "train"), False)
_NAMES_IDS = re.compile(r"(?:\b|_)(?:idx|ids?|index|tok|tokens?)(?:\b|_)", re.IGNORECASE)
_MOST_CHOICES = 100  # Smaller numbers are more likely those of choices than of tokens.


def build_tasks(rows: Sequence[Row], layout: Layout, options: ReadOptions, name: str) -> list[Task]:
    """The tasks in a table. `name` is for a table of prompts that names none."""

    def is_prompt(row: Row) -> bool:
        if row.stored and layout.needed:  # `write_tasks` may put all kinds in one file.
            own = (row.cell("prompt"), row.cell("messages"))
            return not row.text("question") and own != (None, None)
        return layout.kind in (PROMPTS, CHATS)

    if layout.kind == CHATS:
        options = dataclasses.replace(options, messages=layout.needed[0])
    parts = [*rows_by_task([row for row in rows if not is_prompt(row)]).items()]
    if prompts := list(filter(is_prompt, rows)):
        parts += rows_by_name(prompts, name).items()
    return [
        _Builder(own, options, is_prompt(own[0])).task(title)
        for title, own in sorted(parts, key=lambda part: part[1][0].number)
    ]


class _Builder:
    """Reads one task's rows column by column, and remembers which columns it has used."""

    def __init__(self, rows: list[Row], options: ReadOptions, prompts: bool) -> None:
        self.options, self.prompts = options, prompts
        self.width = len(options.alternatives) or 1
        self.rows = [row for row in rows for _ in range(self.width)]  # One for each example.
        self.header = rows[0].header or Header(rows[0].cells)
        # Columns such as "chat" and "span:city" are ours only in a file that mechprobe wrote.
        self.stored = any(row.stored for row in rows)
        self.used = {"task", VERSION_COLUMN}
        self.notes: list[str] = []

    def task(self, name: str) -> Task:
        options = self.options
        texts, spans = self._prompts() if self.prompts else (self._questions(), {})
        targets = self._targets()
        rival = options.column("rival") if self.prompts or self.stored else options.rival
        answers, rivals = self._answers(options.column("answer"), rival or "")
        spans, built_in = self._spans(spans)
        answer_ids, rival_ids = self._ids("answer"), self._ids("rival")
        task = Task(
            **texts,
            **self._settings(),
            **self._replies(),
            labels=[] if targets else self._labels(has_answers=bool(answers or answer_ids)),
            name=name,
            answers=answers,
            groups=self._groups(),
            source=self.rows[0].source,
            rows=[row.number for row in self.rows],
            answer_ids=answer_ids,
            rival_ids=rival_ids,
            corrupted=self._corrupted(),
            rivals=rivals,
            targets=targets,
            notes=self.notes,
            is_test=self._split(),
            other_columns=self._unused(),
        ).with_spans(spans, drop_unmatched=options.drop_unmatched)
        self._check_offsets(task)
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
        since = 2 if name == "chat" else 3  # In earlier versions, it was one of the user's.
        cells = (row.cell(name) for row in self.rows if row.stored >= since)
        return self._use(name) if any(cell not in (None, "", []) for cell in cells) else ""

    def _settings(self) -> dict[str, Any]:
        """How the model is to read the prompts: as the options say, or else as was stored."""
        options, first = self.options, self.rows[0]
        chat, bos, space = (
            _SIDES.get(first.text(self._own(name)).casefold()) for name in ("chat", "bos", "space")
        )
        variables, system = first.text(self._own("chat_options")), self._own("system")
        system = system if options.system is None else options.system
        return {
            "chat": options.chat or bool(chat),
            "bos": options.bos or bool(bos),
            "space": space if options.space is None else options.space,
            "chat_options": options.chat_options or variables or {},
            "system": [row.verbatim(self._use(system)) for row in self.rows]
            if self.header.find(system)
            else system,
        }

    def _filled(self, texts: Sequence[str]) -> list[Filled]:
        """Each example's prompt. Several patterns take turns, as a row's examples do."""
        patterns = list(map(self.options.pattern, texts))
        self.used.update(column for pattern in patterns for column in pattern.columns)
        each = [pattern.fill(self.rows[:: len(texts)]) for pattern in patterns]
        return [filled for of_row in zip(*each, strict=True) for filled in of_row]

    def _corrupted(self) -> list[str]:
        given = self.options.corrupted
        text = self._own("corrupted") if given is None else given
        return [filled.prompt for filled in self._filled([text])] if text else []

    def _replies(self) -> dict[str, Any]:
        columns = self.options.reply or tuple(filter(None, [self._own("reply")]))
        kept = self._own("reply_ids") if columns == ("reply",) or not columns else ""
        if not (columns or kept):  # With ids alone, the model said nothing at all.
            return {}
        taken = zip(self.rows, itertools.cycle(map(self._use, columns or ["reply"])))
        return {
            "replies": [row.verbatim(column) for row, column in taken],
            "reply_ids": self._token_ids(kept, "delete the column") if kept else (),
        }

    def _ids(self, role: str) -> list[list[str]]:
        column = getattr(self.options, f"{role}_ids")
        if column is None and not getattr(self.options, role):
            column = self._own(f"{role}_ids")
        return self._token_ids(column, f"name a column of text with --{role}") if column else []

    def _token_ids(self, column: str, remedy: str) -> list[list[str]]:
        lists = [row.texts(self._use(column)) for row in self.rows]
        for row, ids in zip(self.rows, lists, strict=True):
            if wrong := [token for token in ids if not is_id(token)]:
                raise row.error(
                    f'"{column}" holds {wrong[0][:30]!r}, which is no token id. Give whole '
                    f"numbers, or {remedy}."
                )
        return lists

    def _prefixed(self, prefix: str) -> list[str]:
        """The columns with this prefix that the task fills in. Offsets count in any file."""
        ours = self.stored or prefix == OFFSETS
        columns = [key for key in self.header.keys if ours and key.lower().startswith(prefix)]
        self.used.update(columns)
        self.header.spell_exactly(columns)
        return [c for c in columns if any(row.cell(c) not in (None, "") for row in self.rows)]

    def _prompts(self) -> tuple[dict[str, Any], _Spans]:
        known = {"truths": self._aliases("truth"), "own_entities": self._aliases("entities")}
        if conversations := self._conversations():
            return known | {"messages": conversations}, {}
        filled = self._filled(self.options.prompt or ["prompt"])
        fields: _Spans = {}
        for column in dict.fromkeys(column for _, places in filled for column in places):
            pairs = zip(self.rows, filled, strict=True)
            fields[column] = [places.get(column, row.text(column)) for row, (_, places) in pairs]
        return known | {"prompts": [prompt for prompt, _ in filled]}, fields

    def _conversations(self) -> list[Any]:
        """Each example's messages, if the table has any. A column of prompts may hold them too."""
        options = self.options
        named = options.messages or (not options.prompt and self._own("messages"))
        columns = [named] if named else options.prompt or ["prompt"]
        cells = [row.cell(c) for row, c in zip(self.rows, itertools.cycle(columns))]
        # Without chat, text reaches the model as it is, even where it is JSON.
        opens = named or (not self.stored and (options.chat or options.system))
        values = list(map(opened, cells)) if opens else cells
        if not named and not any(map(is_conversation, values)):
            return []
        self.used.update(columns)
        return [
            as_json(value) if named or is_conversation(value) else [{"role": USER, "content": cell}]
            for cell, value in zip(cells, values, strict=True)
        ]

    def _questions(self) -> dict[str, Any]:
        self.used.update(("question", "evidence", "truth", "entities"))
        questions, asked = questions_of(self.rows), defaultdict(list)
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
        if self.width > 1 and self.options.label is None:
            return list(self.options.alternatives) * (len(self.rows) // self.width)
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

    def _answers(self, *columns: str) -> list[list[list[str]] | None]:
        """The aliases in the columns of the answer and of its rival."""
        separator = self.options.separator
        if separator is None:
            separator = ";" if any(map(self._lists_with_semicolons, columns)) else "|"
        found = [self._aliases(column, separator) for column in columns]
        for role, column, aliases in zip((ANSWER, RIVAL), columns, found, strict=True):
            ids = [alias for each in aliases or () for alias in each]
            suspect = _NAMES_IDS.search(column) and all(map(is_id, ids))
            if suspect and max(map(float, ids), default=0) > _MOST_CHOICES:
                raise self.rows[0].error(
                    f'"{column}" seems to hold token ids, such as {ids[0]}, which --{role} would '
                    f'score as numerals. Read them with --{role}-ids ({role}_ids="{column}"). If '
                    "the model should say these numbers, rename the column."
                )
        return found

    def _lists_with_semicolons(self, column: str) -> bool:
        """Whether half of a column's cells do, and none uses "|". One at a cell's end is code's."""
        cells = [c.strip() for row in self.rows if isinstance(c := row.cell(column), str)]
        listing = [
            cell for cell in cells if ";" in cell and cell[0] not in "[{" and cell[-1] != ";"
        ]
        if self.stored or len(listing) < len(self.rows) / 2 or "|" in "".join(cells):
            return False
        self.notes.append(
            f'split "{column}" into aliases at its semicolons, as in {listing[0][:60]!r}. To keep '
            "each cell whole, give --separator '|'."
        )
        return True

    def _aliases(self, column: str, separator: str = "|") -> list[list[str]] | None:
        aliases = [row.texts(self._use(column), separator) for row in self.rows]
        return aliases if any(aliases) else None

    def _groups(self) -> list[str] | None:
        """A row with no group is a group of its own."""
        groups = [row.text(self._use(self.options.column("group"))) for row in self.rows]
        if self.width > 1:
            return [own or f"row {row.number}" for own, row in zip(groups, self.rows, strict=True)]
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
        options, spans, built_in = self.options, dict(fields), []
        listed = set(self._prefixed(SPAN))
        # Stored offsets count in the stored prompt alone.
        if not self.stored or options.prompt in ((), ("prompt",)):
            listed.update(self._prefixed(OFFSETS))
        for column in filter(listed.__contains__, self.header.keys):
            name = column.partition(":")[2]
            asked = (span for span in options.spans if column_name(span) == column_name(name))
            spans.setdefault(next(asked, name), self._listed_span(name, listed))
        own = {role: column_name(options.column(role)) for role in (ANSWER, RIVAL)}
        for column in options.spans:
            name = column_name(column)
            if column in fields or column in listed:
                self._use(column)
            elif column in spans and not (self.stored and self.header.find(column)):
                continue  # It has offsets.
            elif not self.prompts and name in (EVIDENCE, QUESTION):
                continue
            elif own.get(name) == name and (name == ANSWER or self.prompts or options.rival):
                built_in.append(name)  # Its cells hold aliases, any of which may be the span.
            else:
                spans[column] = [row.text(self._use(column)) for row in self.rows]
        # A nested column's span is named by its last part, unless that would name two.
        short = [c if self.header.find(c) or self.stored else c.rpartition(".")[2] for c in spans]
        names = [
            new if short.count(new) == 1 else old for old, new in zip(spans, short, strict=True)
        ]
        return dict(zip(names, spans.values(), strict=True)), built_in

    def _listed_span(self, name: str, listed: set[str]) -> list[str | tuple[int, int]]:
        """Each row's offsets, or where it has none, its text."""
        named = (column for column in listed if column.partition(":")[2] == name)
        offsets = next((column for column in named if column.lower().startswith(OFFSETS)), "")
        text = SPAN + name if self.stored else self._use(name)
        # Under a pattern of one field, offsets count in that field's cell.
        pattern = self.options.pattern(next(iter(self.options.prompt), "prompt"))
        shift = len(pattern.texts[0]) if len(pattern.columns) == 1 else 0
        return [_offsets(row, offsets, shift) or row.text(text) for row in self.rows]

    def _check_offsets(self, task: Task) -> None:
        """Where a span has both offsets and a column of text, they must agree."""
        rows = {row.number: row for row in self.rows}
        for name in task.spans if not self.stored else ():
            if name in (ANSWER, RIVAL) or not self.header.find(OFFSETS + name):
                continue
            for example, place in enumerate(task.locate(name)):
                row, found = rows[(task.rows or ())[example]], task.text_of(example)[slice(*place)]
                if (wanted := row.text(name)) and plain_label(wanted) != plain_label(found):
                    raise row.error(
                        f'"{OFFSETS}{name}" marks {found[:40]!r}, and "{name}" is {wanted[:40]!r}. '
                        "Count characters from 0, with the stop one past the last."
                    )

    def _unused(self) -> list[dict[str, Any]] | None:
        used = {"", *self.used, *(key for column in self.used for key in self.header.find(column))}
        entered = {column.partition(".")[0] for column in self.used if "." in column}

        def unused(row: Row) -> dict[str, Any]:
            cells = {key: cell for key, cell in row.cells.items() if key not in used}
            cells |= leaves({key: cells.pop(key) for key in entered.intersection(cells)})
            return {
                k: _storable(v) for k, v in cells.items() if k not in used and v not in (None, "")
            }

        found = list(map(unused, self.rows))
        return found if any(found) else None


def _offsets(row: Row, column: str, shift: int) -> tuple[int, int] | None:
    cell = row.cell(column)
    text = " ".join(map(str, cell)) if isinstance(cell, list | tuple) else row.text(column).strip()
    if not text:
        return None
    if not (found := re.fullmatch(r"[\[(]?\s*([0-9]{1,10})[-,;:\s]+([0-9]{1,10})\s*[\])]?", text)):
        raise row.error(f'"{column}" is {text[:40]!r}. Give [start, stop], in characters.')
    return int(found[1]) + shift, int(found[2]) + shift


def _storable(cell: Any) -> Any:
    if isinstance(cell, Shown | Unusable):
        return cell.value if isinstance(cell, Shown) else ""
    return cell if isinstance(cell, int | float | list | dict) else str(cell)
