"""Which of a sweep's tasks have passages that begin alike, and so are worth running together.

A family is found among all the tasks, whichever of them a shard or a resumed sweep has to do. So
each prompt always gets the same cached prefix, and a run's numbers agree to the last digit.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from mechprobe.engine.prefixes import plan_prefixes
from mechprobe.tasks.task import Task

# Tasks that are captured together are all lost to an interruption, so they must save this much.
_LEAST_SHARE = 1 / 3
# Every capture of a member tokenises the whole family.
_LARGEST = 16


def find_families(
    tasks: Sequence[Task], heads: Sequence[int], sizes: Sequence[int], memory_gb: float
) -> list[tuple[Task, ...]]:
    """Each task's family: those under one head, as many as have room for activations of `sizes`."""
    growing: dict[int, list[int]] = {}
    members = []
    for number, head in enumerate(heads):
        others = growing.setdefault(head, [])
        if len(others) == _LARGEST or sum(sizes[n] for n in [*others, number]) > memory_gb * 1e9:
            others = growing[head] = []
        others.append(number)
        members.append(others)
    return [tuple(tasks[number] for number in numbers) for numbers in members]


def find_heads(tasks: Sequence[Task]) -> list[int]:
    """For each task, the number of the one that stands for all that are related to it.

    Characters stand in for tokens here, so that the prompts need not all be held at once.
    """
    passages = [task.passages if task.has_text else [] for task in tasks]
    owners = [(n, example) for n, texts in enumerate(passages) for example in range(len(texts))]
    alone = [
        Counter({example: prefix.tokens for example, prefix in plan_prefixes(texts).items()})
        for texts in passages
    ]
    saved = Counter[tuple[int, int]]()
    for place, prefix in plan_prefixes(list(itertools.chain(*passages))).items():
        number, example = owners[place]
        saved[number, owners[prefix.parent][0]] += max(prefix.tokens - alone[number][example], 0)
    costs = [sum(map(len, texts)) - own.total() for texts, own in zip(passages, alone, strict=True)]
    heads = list(range(len(passages)))
    for (child, parent), saving in saved.items():
        if saving >= _LEAST_SHARE * costs[child]:
            heads = [heads[parent] if head == heads[child] else head for head in heads]
    return heads
