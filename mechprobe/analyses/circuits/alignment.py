"""Lining up the tokens of a clean prompt with those of its corrupted one."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from mechprobe.text import common_start

# Fewer tokens in common than this, inside a stretch that differs, are taken for an accident.
_LEAST_MATCH = 3


def counterparts(clean: Sequence[int], corrupted: Sequence[int]) -> list[int] | None:
    """For each clean token, the corrupted token that stands for it; or None if some have none.

    Prompts of unequal length must end alike, and differ only by stretches that replace each other.
    Those are lined up at their ends, and a shorter one's first token is repeated.
    """
    if len(clean) == len(corrupted):
        return list(range(len(clean)))
    start = common_start(clean, corrupted)
    if not (ending := common_start(clean[start:][::-1], corrupted[start:][::-1])):
        return None
    middles = SequenceMatcher(None, clean[start:-ending], corrupted[start:-ending], autojunk=False)
    matches = [match for match in middles.get_matching_blocks() if match.size >= _LEAST_MATCH]
    alike = [(start + here, start + there, size) for here, there, size in matches]
    found, first = list(range(start)), start
    for here, there, size in [*alike, (len(clean) - ending, len(corrupted) - ending, ending)]:
        if (here == len(found)) != (there == first):
            return None
        found += [max(first, there + token - here) for token in range(len(found), here + size)]
        first = there + size
    return found
