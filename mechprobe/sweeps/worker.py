"""Doing jobs on one copy of a model, in this process or as a Ray actor."""

import gc
import logging
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import xarray as xr

from mechprobe.analyses.capture import activations_of, capture_together
from mechprobe.analyses.study import Study
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.models.model import Model
from mechprobe.results.activations import Activations
from mechprobe.sweeps.job import Job
from mechprobe.tasks.task import Task

# The numbers of some of a job's runs, with their activations, their result, or why they failed.
Outputs = Iterable[tuple[list[int], Activations | xr.Dataset | str]]


class Worker:
    """Loads its model for the first job, and keeps it for the others."""

    def __init__(self, load: Callable[[], Model], runtime: Runtime) -> None:
        self._load, self._runtime = load, runtime
        self._model: Model | str | None = None
        self._of_model: dict[Hashable, Any] = {}

    def do(self, jobs: Sequence[Job]) -> Iterator[Outputs]:
        """Each job's outputs, as they become ready. The jobs are of one family."""
        try:
            self._model = self._model or self._load()
        except Exception as error:
            self._model = _message(error)
        if isinstance(model := self._model, str):
            return ([(job.missing, model)] for job in jobs)
        studies = self._captured_together(model, jobs)
        return (self._outputs(model, job, studies) for job in jobs)

    def do_at_once(self, number: int, jobs: Sequence[Job]) -> tuple[int, list[Outputs]]:
        """The same, for a caller in another process, who knows the jobs by this number."""
        return number, [list(outputs) for outputs in self.do(jobs)]

    def release(self) -> None:
        """Make room for the next model. Hook points refer to each other, so they need the GC."""
        self._model, self._of_model = None, {}
        gc.collect()
        torch.cuda.empty_cache()

    def _study(self, model: Model, job: Job, task: Task) -> Study:
        return Study(model, task, job.edits, job.analyses[0], self._runtime, self._of_model)

    def _captured_together(self, model: Model, jobs: Sequence[Job]) -> dict[Job, Study]:
        family = jobs[0].family
        wanted = {job: family.index(job.task) for job in jobs if job.captures}
        if len(family) == 1 or not wanted:
            return {}
        try:
            studies = [self._study(model, jobs[0], task) for task in family]
            capture_together(studies, list(wanted.values()))
        except Exception as error:  # Alone, the task at fault will fail again, and only it.
            cause, log = _message(error).splitlines()[-1], logging.getLogger(__name__)
            log.warning("Capturing %d related tasks one by one: %s", len(wanted), cause)
            return {}
        return {job: studies[member] for job, member in wanted.items()}

    def _outputs(self, model: Model, job: Job, studies: dict[Job, Study]) -> Outputs:
        missing = job.missing
        try:
            study = studies.pop(job, None) or self._study(model, job, job.task)
            if job.keep:
                yield missing, activations_of(study)
        except Exception as error:  # Whatever one task or analysis raises, the next may be sound.
            yield missing, _message(error)
            return
        for number in missing:
            try:
                result: xr.Dataset | str = job.analyses[number].run(study)
            except Exception as error:
                result = _message(error)
            if number == missing[-1]:
                study.done.clear()  # Its activations make room for drawing the figures.
            yield [number], result


def _message(error: Exception) -> str:
    if isinstance(error, MechprobeError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()
