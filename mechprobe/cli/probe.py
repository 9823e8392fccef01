"""`mechprobe probe`: the main job, for one run or a sweep of many."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mechprobe.cli.flags import (
    EditFlags,
    Editing,
    ModelFlags,
    Models,
    SweepFlags,
    Sweeping,
    Where,
    WhereFlags,
    command_line,
    flag,
    given_flags,
)
from mechprobe.cli.reading import Reading, ReadingFlags
from mechprobe.cli.running import read_chosen, run_sweep, typed_template, warn_of
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST
from mechprobe.locations.spans import QUESTION
from mechprobe.probes.protocols import check_protocol
from mechprobe.stats.operating_point import DEFAULT_FPR

if TYPE_CHECKING:
    from mechprobe.analyses.probing.probe import Probe
    from mechprobe.analyses.transfer.transfer import Transfer
    from mechprobe.tasks.task import Task

_SAVED = ".safetensors"
_WITHOUT_MODEL = (
    *("tasks", "out", "protocol", "seed", "controls", "only_controls"),
    *("fpr", "positive", "memory_gb"),
)


def probe(
    tasks: tuple[str, ...],
    /,
    out: Path,
    task: tuple[str, ...] = (),
    protocol: tuple[str, ...] = ("calibrated",),
    template: str | None = None,
    controls: bool = False,
    only_controls: tuple[str, ...] = (),
    false_answer: tuple[str, ...] = (),
    patch: bool = False,
    patch_method: Literal["screened", "exact"] | None = None,
    max_pairs: int | None = None,
    test: tuple[str, ...] = (),
    erase: bool = False,
    erase_layers: str | None = None,
    erase_onward: bool = False,
    erase_positions: str | None = None,
    fpr: float = DEFAULT_FPR,
    positive: str | None = None,
    seed: int = 0,
    keep_activations: bool = False,
    reading: ReadingFlags = Reading(),
    where: WhereFlags = Where(),
    models: ModelFlags = Models(),
    editing: EditFlags = Editing(),
    sweeping: SweepFlags = Sweeping(),
) -> int:
    """Map the bits of each task's label by site, layer and token. Does only what is missing.

    Args:
        tasks: Task files, or bundled names: passwords, binding or facts. Or kept activations
            (.safetensors), which are probed with no model.
        out: Gets a folder per run, table.csv and report.html.
        task: Only the tasks with these names.
        protocol: Any of calibrated, paper and paper-code. One capture serves them all.
        template: For a question and evidence: the prompt, with {evidence} and then {question}.
        controls: Add shuffled labels, random weights, a bag of tokens, prompt length and the
            token that is read.
        only_controls: Add just these: shuffled_labels, random_weights, beyond_tokens,
            bag_of_tokens, prompt_length or token_identity.
        false_answer: One for each task. Also map the task with this in place of its true answer.
            If that reads the same, the map shows which word was named, and not whether it is true.
        patch: Also patch each cell with its twin's activation, and say whether it is used.
        patch_method: screened, the default, measures the cells that a gradient says could matter.
            exact measures them all.
        max_pairs: Patch at most this many pairs, spread over the groups. The default is 60.
        test: Also freeze the probes, and test them on these files, read with the same options.
        erase: Test whether the model uses the label, by erasing it at six layers in turn.
        erase_layers: Erase at these layers instead, such as 4,8,12.
        erase_onward: Erase from each layer to the last.
        erase_positions: The tokens to erase at, as in --positions. The default is the question, or
            the last token where there is none. all takes in the evidence and the answer.
        fpr: The share of false positives at which recall is measured.
        positive: The label whose AUROC and recall are given. Of two, the default is the second in
            sorted order. Of more, it is the mean over all.
        seed: Fixes the splits and the controls.
        keep_activations: Save each capture in the output folder.
    """
    given, cells = given_flags(probe, locals()), where.cells()
    for name in protocol:
        check_protocol(name)
    saved = any(name.endswith(_SAVED) for name in tasks)
    if saved:
        _check_saved(given)
    read = [] if saved else read_chosen(tasks, task, reading)
    read += _both_false(read, false_answer)
    tested = [each for source in test for each in reading.read(source)]

    from mechprobe.analyses.probing.probe import Probe
    from mechprobe.cli.output import print_results
    from mechprobe.edits.erase import Erase
    from mechprobe.engine.runtime import Runtime
    from mechprobe.sweeps.saved_activations import probe_saved
    from mechprobe.sweeps.sweep import several

    erasing = (
        erase or erase_onward or erase_layers is not None or erase_positions not in (None, QUESTION)
    )
    erased = erase_positions or (LAST if any(each.prompts for each in read) else QUESTION)
    usage = Erase(layers=erase_layers, positions=erased, onward=erase_onward, seed=seed)
    analyses = [
        Probe(
            **vars(cells),
            template=typed_template(template),
            drop_unmatched=reading.drop_unmatched,
            protocol=name,
            controls=only_controls or controls,
            patch=patch_method or patch or max_pairs is not None,
            max_pairs=max_pairs,
            usage=usage if erasing else None,
            fpr=fpr,
            positive=positive,
            seed=seed,
        )
        for name in several("--protocol", protocol)
    ]
    if not saved:
        both = [*analyses, *_transfers(analyses, tested)]
        warn_of(tested)
        return run_sweep(
            "probe", given, read, both, out, models, editing, sweeping, keep_activations
        )
    runtime = Runtime(memory_gb=sweeping.memory_gb, progress=True)
    done = probe_saved(list(map(Path, tasks)), out, analyses, runtime, command_line("probe", given))
    print_results(done)
    return 2 if done.failures else 0


def _both_false(tasks: "Sequence[Task]", answers: Sequence[str]) -> "list[Task]":
    from mechprobe.tasks.swapping import with_false_answer

    if answers and len(answers) != len(tasks):
        raise MechprobeError(
            f"--false-answer takes one answer for each task, and got {len(answers)} for "
            f"{len(tasks)}. Give them in the tasks' order, or pick tasks with --task."
        )
    return list(map(with_false_answer, tasks, answers))


def _transfers(probes: "Sequence[Probe]", tested: "Sequence[Task]") -> "list[Transfer]":
    """A transfer to each tested task, under the protocol whose probes can be frozen."""
    from mechprobe.analyses.transfer.fit import PROTOCOL
    from mechprobe.analyses.transfer.transfer import Transfer
    from mechprobe.sweeps.runs import told_apart

    frozen = [each for each in probes if each.protocol == PROTOCOL]
    if tested and not frozen:
        raise MechprobeError(f"--test needs --protocol {PROTOCOL}.")
    names = told_apart([task.name for task in tested])
    return [
        Transfer(
            each.sites,
            each.layers,
            each.positions,
            template=each.template,
            drop_unmatched=each.drop_unmatched,
            fpr=each.fpr,
            positive=each.positive,
            seed=each.seed,
            test=dataclasses.replace(task, name=name),
        )
        for each in frozen
        for task, name in zip(tested, names, strict=True)
    ]


def _check_saved(given: Mapping[str, Any]) -> None:
    if not all(name.endswith(_SAVED) for name in given["tasks"]):
        raise MechprobeError("Give task files or kept activations, not both in one command.")
    for name in given.keys() - _WITHOUT_MODEL:
        if (name, given[name]) not in (("positions", QUESTION), ("erase_positions", QUESTION)):
            raise MechprobeError(
                f"Kept activations are probed as they were captured, so {flag(name)} doesn't "
                "apply. They take --protocol, --seed, --controls, --fpr, --positive and --memory-gb."
            )
