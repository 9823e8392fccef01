"""Writing task files that read back unchanged."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.storage.files import PathLike, atomic_path, write_csv
from mechprobe.storage.formats import TASKS, VERSION_COLUMN
from mechprobe.tasks.options import SPAN, SPLIT, TARGET
from mechprobe.tasks.tables.columns import OFFSETS, column_name
from mechprobe.tasks.task import Task

_Record = dict[str, Any]
_COLUMNS = (
    *("task", "question", "evidence", "prompt", "label", "answer", "rival", "truth", "entities"),
    *("corrupted", "answer_ids", "rival_ids", "group", "chat", "bos", "space", VERSION_COLUMN),
    *("messages", "system", "chat_options", "reply", "reply_ids"),
)
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def write_tasks(
    tasks: Task | Sequence[Task], path: PathLike, *, writer: str | Sequence[str] = ""
) -> None:
    """Write tasks as CSV, TSV, JSON or JSON Lines, as the path's suffix says.

    `writer`, if given, is recorded as what wrote the passages: one text for all, or one each.

    Raises:
        MechprobeError: The suffix is unknown, or the file can't be written.

    Example:
        mp.tasks.write_tasks(task, "passwords.jsonl")
    """
    tasks = list(tasks) if isinstance(tasks, Iterable) else [tasks]
    if not all(isinstance(task, Task) and task.has_text for task in tasks):
        raise MechprobeError("A task file holds text. Give tasks of text, and then the path.")
    if not tasks:
        raise MechprobeError(f"There are no tasks to write to {path}. Give at least one.")
    ((name, count),) = Counter(task.name for task in tasks).most_common(1)
    if count > 1:
        raise MechprobeError(
            f'{count} tasks are named "{name}", and would read back as one. Name each differently.'
        )
    records = [record for task in tasks for record in task_records(task)]
    writers = [writer] * len(records) if isinstance(writer, str) else writer
    if len(writers) != len(records):
        raise MechprobeError(
            f"There are {len(writers)} writers for {len(records)} passages. Give one, or one each."
        )
    for record, name in zip(records, writers, strict=True):
        record["writer"] = name or record.get("writer", "")
    write_records(records, path)


def write_records(records: list[_Record], path: PathLike) -> None:
    """Write a table in the format that the suffix says, leaving out its empty columns."""
    suffix = _suffix(path)
    keys = dict.fromkeys(key for record in records for key in record)
    filled = {key for record in records for key, cell in record.items() if cell not in ("", [])}
    columns = sorted(filter(filled.__contains__, keys), key=VERSION_COLUMN.__eq__)
    try:
        if suffix in _DELIMITERS:
            rows = ([_cell(key, record.get(key, "")) for key in columns] for record in records)
            write_csv(path, columns, rows, _DELIMITERS[suffix])
            return
        lines = (
            _json({key: record[key] for key in columns if key in record}) for record in records
        )
        text = "\n".join(lines) if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
        with atomic_path(path) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise MechprobeError(
            f"Can't write {path}: {near!a} ends in half of a Unicode character. Retype it."
        ) from error


def check_new(path: Path) -> None:
    """Check, before any work, that a task file can go here and would replace nothing."""
    _suffix(path)
    if os.path.lexists(path):
        raise MechprobeError(f"{path} already exists. Give another --out, or delete it first.")


def _suffix(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (*_DELIMITERS, ".json", ".jsonl"):
        raise MechprobeError(f"Can't write tasks to {path}. End it in .csv, .tsv, .json or .jsonl.")
    return suffix


def task_records(task: Task) -> Iterator[_Record]:
    """A task's rows in a task file."""
    for example in range(len(task)):
        if task.labels and not task.labels[example].strip():
            raise MechprobeError(f"{task.where(example)}: the label is empty. Give it text.")
        record: _Record = {
            "task": task.name,
            "question": task.question_of(example),
            "evidence": task.evidence[example] if task.evidence else "",
            "prompt": task.prompts[example] if task.prompts and not task.messages else "",
            "messages": list(task.messages[example]) if task.messages else [],
            "system": task.system_of(example),
            "reply": task.replies[example] if task.replies else "",
            "corrupted": task.corrupted[example] if task.corrupted else "",
            "label": task.labels[example] if task.labels else "",
            **{TARGET + name: values[example] for name, values in task.targets.items()},
            "answer": list(task.answers[example]) if task.answers else [],
            "rival": list(task.rivals[example]) if task.rivals else [],
            "answer_ids": task.answer_ids_of(example),
            "rival_ids": task.rival_ids_of(example),
            "truth": list(task.truth_of(example)),
            "entities": list(task.entities_of(example)),
            "group": task.groups[example] if task.groups else "",
            SPLIT: task.is_test[example] if task.is_test else "",
            "chat": task.chat or "",
            "chat_options": _json(task.chat_options) if task.chat_options else "",
            "bos": task.bos or "",
            "space": "" if task.space is None else task.space,
            "reply_ids": _json(task.reply_ids[example]) if task.reply_ids else "",
            VERSION_COLUMN: TASKS.version,
        }
        for name, spans in task.spans.items():
            if isinstance(span := spans[example], str):
                record[SPAN + name] = span
            else:
                record[OFFSETS + name] = _json(span)
        for name, cell in (task.other_columns[example] if task.other_columns else {}).items():
            # Under one of our own names, the column would be misread.
            taken = column_name(name) in _COLUMNS or name.startswith((TARGET, SPAN, OFFSETS, SPLIT))
            record[f"original_{name}" if taken else name] = cell
        yield record


def _cell(column: str, value: Any) -> Any:
    """Aliases are joined by "|", unless that would read back as something else."""
    if not isinstance(value, list | dict):
        return value
    plain = (isinstance(item, str) and "|" not in item and item[:1] != "[" for item in value)
    if column not in _COLUMNS or not all(plain):
        return _json(value)
    return "|".join(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
