"""`mechprobe convert`: anything that can be read as tasks, written as a clean task file."""

import sys
from pathlib import Path

from mechprobe.cli.reading import Reading, ReadingFlags
from mechprobe.errors import MechprobeError
from mechprobe.text import visible


def convert(
    source: str,
    /,
    out: Path,
    questions: tuple[str, ...] = (),
    questions_file: Path | None = None,
    answers: tuple[str, ...] = (),
    reading: ReadingFlags = Reading(),
) -> None:
    """Write a clean task file from another, from bundled data or from Ju et al.'s folders.

    Args:
        source: A task file, a bundled name, or a folder of fact_0.txt, fact_1.txt, ...
        out: The new task file: .csv, .tsv, .json or .jsonl.
        questions: For a folder: each fact's question, in order.
        questions_file: For a folder: a text file with each fact's question on a line, in order.
        answers: For a folder with one fact: the answer that each file supports, in order.
    """
    from mechprobe.datasets.bundled import BUNDLED_WRITER
    from mechprobe.tasks.audit import notes_of
    from mechprobe.tasks.tables.grid import read_lines
    from mechprobe.tasks.write import check_new, write_tasks

    check_new(out)
    if questions_file is not None:
        if questions:
            raise MechprobeError("Give either --questions or --questions-file, not both.")
        lines = read_lines(questions_file, reading.encoding)
        questions = tuple(line.strip() for line in lines if line.strip())
    tasks = reading.read(source, questions=questions or None, answers=answers or None)
    write_tasks(tasks, out, writer=BUNDLED_WRITER if BUNDLED_WRITER in tasks[0].source else "")
    for warning in notes_of(tasks):
        print(f"Warning: {visible(warning)}", file=sys.stderr)
    print(f"Wrote {sum(map(len, tasks))} examples to {out}.")
