"""Probing kept activations again, with no model."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mechprobe.analyses.probing.estimates import Estimates
from mechprobe.analyses.probing.probe import Probe
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.results.activations import Activations, load_activations
from mechprobe.sweeps.folders import check_writable, finish, resume
from mechprobe.sweeps.outcome import Sweep, conclude
from mechprobe.sweeps.runs import Run, edits_name, new_run, told_apart

_log = logging.getLogger(__name__)


def probe_saved(
    files: Sequence[Path], out: Path, analyses: Sequence[Probe], runtime: Runtime, command: str
) -> Sweep:
    """A run per file and protocol, keyed by the file's content."""
    runs: dict[str, Run] = {}
    settings: dict[tuple[str, str], list[Any]] = {}
    for file in files:
        try:
            acts = load_activations(file)
        except MechprobeError as error:
            _log.error("mechprobe: %s", error)
            runs[str(file)] = Run(str(file), "", "", "", "", file, "failed", str(error))
            continue
        check_writable(out)
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        about = acts.attributes
        label = (about["task"], about["model"], edits_name(about["edits"]))
        estimates = None
        for analysis in analyses:
            run = new_run(out, *label, analysis.name, {"activations": digest} | analysis.options())
            run.model = _model_name(acts, settings)
            if runs.setdefault(run.key, run) is not run or resume(run):
                continue
            try:
                estimates = estimates or Estimates(acts, analysis.seed, runtime, analysis.point)
                result = analysis.of_activations(estimates)
            except MechprobeError as error:
                _log.error("mechprobe: %s: %s", file, error)
                run.status, run.error = "failed", str(error)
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
