"""Task files, bundled data and task transformations. Nothing here imports torch."""

from mechprobe.tasks.task import ProbeTask, TokenTask

__all__ = ["ProbeTask", "TokenTask"]
