"""Find where in a language model a piece of knowledge is held.

The names in `__all__` are the public surface. They load on first use, because importing torch and
TransformerLens takes seconds.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mechprobe import plot, tasks, toy
    from mechprobe.errors import MechprobeError
    from mechprobe.plot.report import report
    from mechprobe.probes.estimate import v_information
    from mechprobe.results.store import load_result
    from mechprobe.results.summary import hardest
    from mechprobe.tasks.read import read_tasks
    from mechprobe.tasks.task import ProbeTask
    from mechprobe.toy.train import train_toy

_HOMES = {
    "MechprobeError": "errors",
    "ProbeTask": "tasks.task",
    "hardest": "results.summary",
    "load_result": "results.store",
    "read_tasks": "tasks.read",
    "report": "plot.report",
    "train_toy": "toy.train",
    "v_information": "probes.estimate",
}

__all__ = [
    "MechprobeError",
    "ProbeTask",
    "hardest",
    "load_result",
    "plot",
    "read_tasks",
    "report",
    "tasks",
    "toy",
    "train_toy",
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
