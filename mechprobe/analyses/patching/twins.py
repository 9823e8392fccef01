"""The place where twins differ, as a position."""

from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from mechprobe.analyses.patching.pairs import Pair, every_couple
from mechprobe.analyses.study import Setup
from mechprobe.locations.spans import Span
from mechprobe.text import common_start


def where_twins_differ(pairs: Sequence[Pair] | None, seed: int, setup: Setup) -> list[Span] | None:
    """Each prompt's tokens between the start and the end that it shares with all its twins.

    Corrupted prompts follow the task's own. A prompt in no pair is set against all the others.
    It is None where the pairs are not twins.
    """
    couples, are_twins = every_couple(setup, pairs, seed)
    if not are_twins:
        return None
    ids = setup.prompts.input_ids
    if setup.task.corrupted and pairs is None:
        ids = setup.encode(setup.task.with_corrupted_examples()).input_ids
    linked = DisjointSet(range(len(ids)))
    for couple in couples:
        linked.merge(*couple)
    shared = [_shared(ids)] * len(ids)
    for twins in (own for own in linked.subsets() if len(own) > 1):
        ends = _shared([ids[example] for example in twins])
        for example in twins:
            shared[example] = ends
    return [Span(start, len(own) - end) for own, (start, end) in zip(ids, shared, strict=True)]


def _shared(prompts: Sequence[Sequence[int]]) -> tuple[int, int]:
    """How many tokens are shared at the start and at the end. Each prompt keeps one between."""
    most = min(map(len, prompts)) - 1
    start = min(common_start(*prompts), most)
    return start, min(common_start(*(own[::-1] for own in prompts)), most - start)
