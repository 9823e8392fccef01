"""Task files, bundled data and task transformations. Nothing here imports torch."""

from mechprobe.tasks.audit import audit
from mechprobe.tasks.bundled import irrelevant_passages
from mechprobe.tasks.task import ProbeTask, TokenTask
from mechprobe.tasks.write import write_tasks

__all__ = ["ProbeTask", "TokenTask", "audit", "irrelevant_passages", "write_tasks"]
