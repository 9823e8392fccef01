"""`mechprobe patch`."""

import re
from pathlib import Path
from typing import Literal

from mechprobe.cli.flags import (
    EditFlags,
    Editing,
    ModelFlags,
    Models,
    SweepFlags,
    Sweeping,
    Where,
    WhereFlags,
    given_flags,
)
from mechprobe.cli.reading import Reading, ReadingFlags
from mechprobe.cli.running import read_chosen, run_sweep, typed_template
from mechprobe.errors import MechprobeError


def patch(
    tasks: tuple[str, ...],
    /,
    out: Path,
    task: tuple[str, ...] = (),
    method: Literal["exact", "screened"] = "exact",
    pairs: str | None = None,
    max_pairs: int | None = None,
    together: bool = False,
    template: str | None = None,
    seed: int = 0,
    reading: ReadingFlags = Reading(),
    where: WhereFlags = Where(),
    models: ModelFlags = Models(),
    editing: EditFlags = Editing(),
    sweeping: SweepFlags = Sweeping(),
) -> int:
    """Map how much the answer depends on each site, layer and token, by swapping in a twin's.

    Args:
        tasks: Task files with answers, or bundled names: passwords, binding or facts.
        out: Gets a folder per run, table.csv and report.html.
        task: Only the tasks with these names.
        method: screened estimates every cell by gradient, and measures those that could matter.
        pairs: Such as 0:1,1:0, each a donor and a recipient by example number from 0. By default,
            examples of one group with different answers are paired, in both directions.
        max_pairs: Take at most this many pairs, spread over the groups.
        together: Patch all the positions at once. With --positions all, that is every token.
        template: For a question and evidence: the prompt, with {evidence} and then {question}.
        seed: Fixes any sample of pairs or cells, and the whole-map test.
    """
    given, cells = given_flags(patch, locals()), where.cells()
    numbers = None if pairs is None else _read_pairs(pairs)
    read = read_chosen(tasks, task, reading)

    from mechprobe.analyses.patching.patch import Patch

    analysis = Patch(
        **vars(cells),
        template=typed_template(template),
        drop_unmatched=reading.drop_unmatched,
        pairs=numbers,
        method=method,
        together=together,
        max_pairs=max_pairs,
        seed=seed,
    )
    return run_sweep("patch", given, read, [analysis], out, models, editing, sweeping)


def _read_pairs(text: str) -> tuple[tuple[int, int], ...]:
    found = [re.fullmatch(r"\s*(\d{1,9}):(\d{1,9})\s*", part) for part in text.split(",")]
    if not all(found):
        raise MechprobeError(
            f"--pairs can't be {text!r}. Give DONOR:RECIPIENT as example numbers from 0, joined "
            "by commas: 0:1,1:0."
        )
    return tuple((int(pair[1]), int(pair[2])) for pair in found if pair)
