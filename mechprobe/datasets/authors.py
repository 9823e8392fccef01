"""The evidence folders that Ju et al. released with their paper.

A folder has one file per label. A line is `fact------text`, or
`fact------dataset row------subject------relation------text`, with tabs for line breaks.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables.grid import check_size, read_lines
from mechprobe.tasks.task import Task

_FILE = re.compile(r"fact_(\d+)\.txt", re.IGNORECASE)
_LINE = re.compile(r"\s*(\d{1,9})------(?:\d+------(.*?)------(.*?)------)?(.*\S)\s*")


class _Line(NamedTuple):
    number: int
    fact: int
    label: str
    entities: list[str]
    passage: str


def read_authors_folder(
    folder: Path,
    questions: str | Sequence[str] | Mapping[int, str] | None,
    answers: Sequence[str] | None,
    encoding: str | None,
) -> list[Task]:
    """One task per fact. A label is its file's number, and rows count on through the files."""
    numbered = ((_FILE.fullmatch(path.name), path) for path in folder.iterdir())
    files = dict(sorted((int(match[1]), path) for match, path in numbered if match))
    if not files:
        raise MechprobeError(
            f"{folder} is a folder with no fact_0.txt, fact_1.txt, ... Give a task file."
        )
    check_size(folder, sum(path.stat().st_size for path in files.values()))
    facts = defaultdict(list)
    for line in _lines(files, encoding):
        facts[line.fact].append(line)
    asked = _questions(folder, questions, sorted(facts))
    answer_of = dict(zip(map(str, files), answers or (), strict=False))
    if answers is not None and (len(asked) > 1 or len(answers) != len(files)):
        raise MechprobeError(
            f"{folder} has {len(files)} files, and {len(asked)} of its facts are asked. Give one "
            'answer per file for a single fact, or convert it and add an "answer" column.'
        )
    return [
        Task(
            question,
            [line.passage for line in facts[fact]],
            [line.label for line in facts[fact]],
            name=f"{folder.resolve().name}-{fact}",
            answers=[answer_of[line.label].split("|") for line in facts[fact]] if answers else None,
            entities=facts[fact][0].entities,
            source=str(folder),
            rows=[line.number for line in facts[fact]],
        )
        for fact, question in asked.items()
    ]


def _lines(files: dict[int, Path], encoding: str | None) -> Iterator[_Line]:
    before = 0
    for label, path in files.items():
        lines = read_lines(path, encoding)
        for number, line in enumerate(lines, start=1):
            if match := _LINE.fullmatch(line):
                fact, subject, relation, text = match.groups()
                entities = [entity.strip() for entity in (subject, relation) if entity]
                passage = text.replace("\t", "\n").strip()
                yield _Line(before + number, int(fact), str(label), entities, passage)
            elif line.strip():
                raise MechprobeError(
                    f'{path}, line {number}: this is not a number, "------" and a passage. '
                    "Keep each passage on one line, with tabs for its line breaks."
                )
        before += len(lines)


def _questions(
    folder: Path, questions: str | Sequence[str] | Mapping[int, str] | None, facts: list[int]
) -> Mapping[int, str]:
    if isinstance(questions, Mapping):
        if unknown := [fact for fact in questions if fact not in facts]:
            raise MechprobeError(
                f"{folder} has no fact {unknown[0]!r}. Give numbers from {facts[0]} to {facts[-1]}."
            )
        return questions
    given = [questions] if isinstance(questions, str) else [] if questions is None else questions
    if len(given) != len(facts):
        raise MechprobeError(
            f"{folder} holds no questions, and {len(given)} were given for its {len(facts)} "
            "facts. Give one per fact, with `mechprobe convert FOLDER --questions ... --out FILE` "
            "or `read_tasks(folder, questions=...)`."
        )
    return dict(zip(facts, given, strict=True))
