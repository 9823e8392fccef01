"""`mechprobe lens`."""

from pathlib import Path

from mechprobe.cli import flags
from mechprobe.cli.reading import Reading, ReadingFlags
from mechprobe.cli.running import read_chosen, run_sweep, typed_template


def lens(
    tasks: tuple[str, ...],
    /,
    out: Path,
    task: tuple[str, ...] = (),
    template: str | None = None,
    seed: int = 0,
    reading: ReadingFlags = Reading(),
    where: flags.WhereFlags = flags.Where(),
    models: flags.ModelFlags = flags.Models(),
    editing: flags.EditFlags = flags.Editing(),
    sweeping: flags.SweepFlags = flags.Sweeping(),
) -> int:
    """Read the answer off each layer, or find what each component adds to it directly.

    By default it reads resid_post at the last token. Other --sites give direct contributions.

    Args:
        tasks: Task files with answers, or bundled names: passwords, binding or facts.
        out: Gets a folder per run, table.csv and report.html.
        task: Only the tasks with these names.
        template: For a question and evidence: the prompt, with {evidence} and then {question}.
        seed: Fixes the whole-map test.
    """
    given, cells = flags.given_flags(lens, locals()), where.cells()
    read = read_chosen(tasks, task, reading)

    from mechprobe.analyses.lens.lens import Lens

    analysis = Lens(
        **vars(cells),
        template=typed_template(template),
        drop_unmatched=reading.drop_unmatched,
        seed=seed,
    )
    return run_sweep("lens", given, read, [analysis], out, models, editing, sweeping)
