"""Reading tasks, from wherever a user keeps them."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechprobe.datasets.authors import read_authors_folder
from mechprobe.datasets.bundled import BUNDLED
from mechprobe.datasets.conflictqa import passage_rows
from mechprobe.errors import MechprobeError
from mechprobe.storage.files import PathLike
from mechprobe.tasks.build import build_tasks
from mechprobe.tasks.options import CONFLICTS, ReadOptions
from mechprobe.tasks.tables import read_table, rows_of
from mechprobe.tasks.tables.formats import is_frame
from mechprobe.tasks.tables.grid import reading, unzipped_name
from mechprobe.tasks.task import Task
from mechprobe.tasks.write import task_records

if TYPE_CHECKING:
    import pandas as pd

_Questions = str | Sequence[str] | Mapping[int, str] | None


def read_tasks(
    source: "PathLike | pd.DataFrame",
    *,
    prompt: str | Sequence[str] | None = None,
    label: str | None = None,
    target: str | Sequence[str] | None = None,
    answer: str | None = None,
    rival: str | None = None,
    spans: str | Sequence[str] | None = None,
    group: str | None = None,
    split: str | None = None,
    chat: bool = False,
    drop_unmatched: bool = False,
    corrupted: str | None = None,
    answer_ids: str | None = None,
    rival_ids: str | None = None,
    bos: bool = False,
    space: bool | None = None,
    separator: str | None = None,
    reply: str | Sequence[str] | None = None,
    messages: str | None = None,
    system: str | None = None,
    chat_options: Mapping[str, Any] | str | None = None,
    questions: _Questions = None,
    answers: Sequence[str] | None = None,
    encoding: str | None = None,
) -> list[Task]:
    """Read tasks, in the order of their first rows.

    A table has a question and evidence on each row, a prompt, or a conversation. A table of prompts
    is one task, named after its file, unless it has a "task" column. `label`, `answer`, `rival` and
    `group` default to the columns of those names, and "" leaves such a column unread. A dotted
    name reaches into nested JSON.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, xlsx, Parquet or CoNLL-U file, gzipped or not; a
            DataFrame or a `datasets.Dataset`; a folder of Ju et al.'s `fact_0.txt`, `fact_1.txt`,
            ...; or, where no such file exists, a bundled name: "passwords", "binding" or "facts".
        prompt: The column of prompts, or text with `{column}` fields, each of which is a span.
            A prompt reaches the tokenizer as it is. A list of columns gives an example for each,
            labelled by the column's name and grouped by row.
        label: The column of classes.
        target: In place of `label`: one or more columns of numbers.
        answer: The column of what the model should say.
        rival: The column of the answer that it competes with.
        spans: Columns whose text stands in the prompt. Its last place is the span. The first
            column fills a bare `{}` in a prompt.
        group: The column whose equal values never straddle a train/test split.
        split: The column that fixes the test rows: true or false, 1 or 0, test or train.
        chat: Put each prompt through the model's chat template.
        drop_unmatched: Leave out the rows that lack a span, and say so in the task's `notes`.
        corrupted: As `prompt`: what patching pairs with each row's prompt.
        answer_ids: In place of `answer`: a column of token ids. Several in a cell are aliases.
        rival_ids: The same, in place of `rival`.
        bos: Put the tokenizer's BOS first, as TransformerLens does.
        space: Whether a space stands between a prompt and its answer. None leaves it to the model.
        separator: What splits an answer into aliases: "|", or ";" where most cells have that.
        reply: The column of a text that follows each prompt, or a list of them as for `prompt`.
        messages: The column of conversations, as lists or JSON, if it isn't named "messages".
        system: A system prompt that opens every conversation, or the column that holds one.
        chat_options: Variables for the chat template, such as `{"enable_thinking": False}`.
        questions: For such a folder, which holds no questions: one per fact, in order, or a
            mapping from a fact's number to its question, which also picks the facts.
        answers: For such a folder with one fact: the answer that each file supports, in order.
        encoding: The file's encoding, if it is neither Unicode nor Windows-1252.

    Returns:
        A list of tasks, also where there is only one.

    Raises:
        MechprobeError: A column is unknown or a cell is unusable. It names the row and the remedy.

    Example:
        (passwords,) = mp.read_tasks("passwords")
        (cities,) = mp.read_tasks("cities.csv", prompt="statement", spans=["city"], group="city")
    """
    given = {name: value for name, value in locals().items() if name in ReadOptions.__annotations__}
    given |= {name: _names(given[name]) for name in ("prompt", "target", "spans", "reply")}
    options = ReadOptions(**given)
    found = _open(source, questions, answers, encoding)
    if not isinstance(found, list):
        layout, rows = read_table(found, options.layouts(), encoding)
    elif options == ReadOptions(drop_unmatched=drop_unmatched):
        return found
    else:  # The options apply to the table that these tasks would be written as.
        grid = [row for t in found for row in zip(t.rows or (), task_records(t), strict=True)]
        layout, rows = rows_of(found[0].source, grid, options.layouts())
    name = unzipped_name(found).stem if isinstance(found, Path) else ""
    notes: list[str] = []
    if layout.kind == CONFLICTS:
        rows, notes = passage_rows(rows, name or "conflictqa")
    tasks = build_tasks(rows, layout, options, name)
    return [dataclasses.replace(t, notes=[*notes, *t.notes]) if notes else t for t in tasks]


def _names(given: Any) -> tuple[str, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return () if given is None else (given,)
    return tuple(given)


def _open(
    source: "PathLike | pd.DataFrame",
    questions: _Questions,
    answers: Sequence[str] | None,
    encoding: str | None,
) -> "list[Task] | Path | pd.DataFrame":
    """The tasks of a folder or a bundled name, or else the table to read."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        with reading(path):
            bundled = str(source) in BUNDLED and not path.is_file()
            if bundled and questions is None and answers is None:
                return BUNDLED[str(source)]()
            if path.is_dir():
                return read_authors_folder(path, questions, answers, encoding)
            if not bundled and not path.exists():
                raise MechprobeError(
                    f"{path} doesn't exist. "
                    f"Give a task file, or a bundled name: {', '.join(BUNDLED)}."
                )
        source = path
    elif not is_frame(source):
        raise MechprobeError(
            f"Can't read tasks from a {type(source).__name__}. "
            "Give a path, a bundled name, a pandas DataFrame or one split of a data set."
        )
    if questions is not None or answers is not None:
        raise MechprobeError(
            "Questions and answers are only given for a folder of fact_0.txt, fact_1.txt, ... "
            "A table or a bundled task holds its own: leave them out. To name the column of "
            "answers, use --answer (answer=...)."
        )
    return source
