"""Probing kept activations again, with no model."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mechprobe.analyses.probing.estimates import Estimates
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.results.activations import Activations, load_activations
from mechprobe.sweeps.folders import check_writable, finish, is_done, restore
from mechprobe.sweeps.outcome import Sweep, conclude
from mechprobe.sweeps.runs import Run, edits_name, fail, new_run, told_apart


def probe_saved(
    files: Sequence[Path], out: Path, analyses: Sequence[Any], memory_gb: float, command: str
) -> Sweep:
    """A run per file and `Probe`, keyed by the file's content."""
    runs, runtime = dict[str, Run](), Runtime(memory_gb=memory_gb, progress=True)
    settings: dict[tuple[str, str], list[Any]] = {}
    for file in files:
        try:
            acts = load_activations(file)
        except MechprobeError as error:
            runs[str(file)] = Run(str(file), "", "", "", "", file)
            fail([runs[str(file)]], str(error))
            continue
        check_writable(out)
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        about = acts.attributes
        label = (about["task"], about["model"], edits_name(about["edits"]))
        estimates, model = None, _model_name(acts, settings)
        for analysis in analyses:
            run = new_run(out, *label, analysis.name, {"activations": digest} | analysis.options())
            run.model = model
            if runs.setdefault(run.key, run) is not run:
                continue
            if is_done(run):
                run.status = "reused"
                restore(run)
                continue
            try:
                estimates = estimates or Estimates(acts, analysis.seed, runtime, analysis.point)
                result = analysis.of_activations(estimates)
            except MechprobeError as error:
                fail([run], f"{file}: {error}")
            else:
                finish(run, result, command)
    return conclude(out, list(runs.values()), list(runs.values()))


def _model_name(acts: Activations, seen: dict[tuple[str, str], list[Any]]) -> str:
    """Captures that were made differently get different names, so that none are averaged."""
    about = acts.attributes
    names = ("model_revision", "dtype", "template", "positions", "edits")
    setting = [*(about[name] for name in names), acts.sites, acts.layers]
    namesakes = seen.setdefault((about["model"], edits_name(about["edits"])), [])
    if setting not in namesakes:
        namesakes.append(setting)
    return told_apart([about["model"]] * len(namesakes))[namesakes.index(setting)]
