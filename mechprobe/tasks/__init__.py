"""Tasks: their one form, and their files, audit and variants. Nothing here imports torch."""

from mechprobe.tasks.audit import audit
from mechprobe.tasks.swapping import with_false_answer
from mechprobe.tasks.task import ProbeTask, TokenTask
from mechprobe.tasks.variants import irrelevant_passages, with_irrelevant, with_newlines
from mechprobe.tasks.write import write_tasks

__all__ = [
    "ProbeTask",
    "TokenTask",
    "audit",
    "irrelevant_passages",
    "with_false_answer",
    "with_irrelevant",
    "with_newlines",
    "write_tasks",
]
