"""Find where in a language model a piece of knowledge is held, and where it is used.

The names in `__all__` are the public surface. They load on first use, because importing torch and
TransformerLens takes seconds. Each one's example follows on from this one.

Example:
    import mechprobe as mp
    model = mp.load_model()
    (task,) = mp.read_tasks("passwords")
    result = mp.probe(model, task, positions="last")
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mechprobe import plot, tasks, toy
    from mechprobe.analyses.accuracy import accuracy
    from mechprobe.analyses.arrays import as_activations
    from mechprobe.analyses.capture import capture
    from mechprobe.analyses.compare import compare
    from mechprobe.analyses.lens import lens
    from mechprobe.analyses.patch import patch
    from mechprobe.analyses.probe import probe
    from mechprobe.analyses.repair import fit_adapter
    from mechprobe.analyses.steering import dose_response
    from mechprobe.analyses.transfer.fit import fit_probes
    from mechprobe.analyses.transfer.frozen import load_probes
    from mechprobe.analyses.transfer.matrices import transfer_by_layer, transfer_by_task
    from mechprobe.analyses.transfer.transfer import transfer
    from mechprobe.edits.adapter import load_adapter
    from mechprobe.edits.erase import Erase
    from mechprobe.edits.gap import Gap
    from mechprobe.edits.hook import Hook
    from mechprobe.edits.skip import Skip
    from mechprobe.edits.steer import Steer
    from mechprobe.errors import MechprobeError
    from mechprobe.generation.generate import generate
    from mechprobe.models.load import load_model
    from mechprobe.probes.estimate import v_information
    from mechprobe.reports.build import report
    from mechprobe.results.activations import load_activations
    from mechprobe.results.store import load_result, save_result
    from mechprobe.results.summary import hardest
    from mechprobe.sweeps.sweep import sweep
    from mechprobe.tasks.read import read_tasks
    from mechprobe.tasks.task import ProbeTask
    from mechprobe.toy.train import train_toy

_HOMES = {
    "Erase": "edits.erase",
    "Gap": "edits.gap",
    "Hook": "edits.hook",
    "MechprobeError": "errors",
    "ProbeTask": "tasks.task",
    "Skip": "edits.skip",
    "Steer": "edits.steer",
    "accuracy": "analyses.accuracy",
    "as_activations": "analyses.arrays",
    "capture": "analyses.capture",
    "compare": "analyses.compare",
    "dose_response": "analyses.steering",
    "fit_adapter": "analyses.repair",
    "fit_probes": "analyses.transfer.fit",
    "generate": "generation.generate",
    "hardest": "results.summary",
    "lens": "analyses.lens",
    "load_activations": "results.activations",
    "load_adapter": "edits.adapter",
    "load_model": "models.load",
    "load_probes": "analyses.transfer.frozen",
    "load_result": "results.store",
    "patch": "analyses.patch",
    "probe": "analyses.probe",
    "read_tasks": "tasks.read",
    "report": "reports.build",
    "save_result": "results.store",
    "sweep": "sweeps.sweep",
    "train_toy": "toy.train",
    "transfer": "analyses.transfer.transfer",
    "transfer_by_layer": "analyses.transfer.matrices",
    "transfer_by_task": "analyses.transfer.matrices",
    "v_information": "probes.estimate",
}

__all__ = [
    "Erase",
    "Gap",
    "Hook",
    "MechprobeError",
    "ProbeTask",
    "Skip",
    "Steer",
    "accuracy",
    "as_activations",
    "capture",
    "compare",
    "dose_response",
    "fit_adapter",
    "fit_probes",
    "generate",
    "hardest",
    "lens",
    "load_activations",
    "load_adapter",
    "load_model",
    "load_probes",
    "load_result",
    "patch",
    "plot",
    "probe",
    "read_tasks",
    "report",
    "save_result",
    "sweep",
    "tasks",
    "toy",
    "train_toy",
    "transfer",
    "transfer_by_layer",
    "transfer_by_task",
    "v_information",
]


def __getattr__(name: str) -> Any:
    from importlib import import_module, metadata

    if name in _HOMES:
        return getattr(import_module(f"mechprobe.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"mechprobe.{name}")
    if name == "__version__":
        return metadata.version("mechprobe")
    raise AttributeError(f"module 'mechprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
