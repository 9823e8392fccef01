"""Planning a sweep: every run with its key, and every check that needs no weights."""

import dataclasses
import uuid
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.analyses.capture import activation_bytes, attention_weights
from mechprobe.analyses.study import Scope, Setup
from mechprobe.edits.edit import Edit, as_edits
from mechprobe.errors import MechprobeError
from mechprobe.sweeps.families import find_families, find_heads
from mechprobe.sweeps.job import Job
from mechprobe.sweeps.runs import edits_name, file_name, grouped, key_of, new_run, told_apart
from mechprobe.sweeps.sources import Source
from mechprobe.tasks.task import Task


def plan(
    tasks: Sequence[Task],
    sources: Sequence[Source],
    edit_sets: Sequence[Any],
    analyses: Sequence[Analysis],
    out: Path,
    keep_activations: bool,
    memory_gb: float,
) -> list[Job]:
    """The jobs, model by model. A fault in an option is raised; one in a task is its run's own."""
    if keep_activations and not any(analysis.reads_activations for analysis in analyses):
        raise MechprobeError("This analysis captures no activations to keep. Leave that out.")
    tasks = _distinct(tasks, Task.digest)
    sources = _distinct(sources, lambda source: (source.identity(), source.asked))
    analyses = _distinct(analyses, lambda each: (_scope(each), key_of(each.options())))
    # Names are made distinct, so that the table averages over nothing but tasks.
    protocols = dict(zip(map(id, analyses), told_apart([a.name for a in analyses]), strict=True))
    heads, jobs = find_heads(tasks), list[Job]()
    # Reading the next token may turn a chat's thinking off, which gives other prompts.
    chats = any(task.chat for task in tasks)
    sharing = list(grouped(analyses, lambda each: (_scope(each), chats and each.reads_next_token)))
    for source, model in zip(sources, told_apart([s.label for s in sources]), strict=True):
        for analysis in analyses:
            analysis.check_model(source.cfg)
        checked = _distinct([as_edits(edits, source.cfg) for edits in edit_sets], _edits_identity)
        names = told_apart([edits_name([edit.describe() for edit in edits]) for edits in checked])
        for together in sharing:
            by_task = [_jobs(source, task, checked, together, out) for task in tasks]
            for name, same_edits in zip(names, zip(*by_task, strict=True), strict=True):
                _join_families(same_edits, heads, memory_gb)
                for job in same_edits:
                    job.keep = job.keep if keep_activations else None
                    for run, analysis in zip(job.runs, together, strict=True):
                        run.model, run.edits, run.protocol = model, name, protocols[id(analysis)]
                        run.revision = source.asked
            jobs += [job for own in by_task for job in own]
    return jobs


def _jobs(
    source: Source, task: Task, edit_sets: Sequence[Any], analyses: Sequence[Analysis], out: Path
) -> list[Job]:
    """One for each set of edits. All get the same examples, so that their runs can be paired."""

    @cache
    def intact() -> Setup:
        matched = analyses[0].matched(task, (edit for edits in edit_sets for edit in edits))
        return Setup(source.cfg, source.tokenizer, matched, (), analyses[0])

    jobs = [Job(source, task, edits, analyses) for edits in edit_sets]
    for job, analysis in product(jobs, analyses):
        described = [edit.describe() for edit in job.edits]
        label = (task.name, source.name, edits_name(described))
        inputs = {"model": source.identity(), "task": task.digest(), "edits": described}
        if not (source.reproducible and all(edit.reproducible for edit in job.edits)):
            inputs["once"] = uuid.uuid4().hex
        try:
            analysis.check(setup := intact().under(job.edits))
            job.task, cost = setup.task, analysis.cost(setup)
            run = new_run(out, *label, analysis.name, inputs | analysis.inputs(setup))
            if analysis.reads_activations and not job.keep:
                size, tokens = activation_bytes(setup), sum(setup.prompts.lengths)
                job.capture = Cost(0, size, size + 2 * attention_weights(setup), captured=tokens)
                job.keep = out / f"{file_name(key_of(inputs | setup.inputs()), *label)}.safetensors"
        except MechprobeError as error:
            run, cost = new_run(out, *label, analysis.name, inputs | analysis.options()), Cost()
            run.status, run.error = "failed", str(error)
        job.runs.append(run)
        job.costs.append(cost)
    return jobs


def _join_families(jobs: Sequence[Job], heads: Sequence[int], memory_gb: float) -> None:
    """The jobs differ in their task alone."""
    shares = [j.capture.captured and all(edit.same_across_tasks for edit in j.edits) for j in jobs]
    heads = [head if shares[number] else -1 - number for number, head in enumerate(heads)]
    sizes = [job.capture.memory for job in jobs]
    families = find_families([job.task for job in jobs], heads, sizes, memory_gb)
    for job, family in zip(jobs, families, strict=True):
        job.family = family


def _scope(analysis: Analysis) -> str:
    """Analyses with one scope have the same examples, prompts and cells, and so share a job."""
    scope = [getattr(analysis, field.name) for field in dataclasses.fields(Scope)]
    scope.append(analysis.twins)
    return repr([scope, analysis.drop_unmatched and list(filter(None, analysis.positions_used()))])


def _edits_identity(edits: Sequence[Edit]) -> str:
    return key_of({"edits": [edit.describe() if edit.reproducible else id(edit) for edit in edits]})


def _distinct(items: Iterable[Any], identity: Callable[[Any], Hashable]) -> list[Any]:
    return [same[0] for same in grouped(items, identity)]
