"""Rows that share an exact value of a continuous target are about one thing, and form a group.

A probe that has seen one of them can recall the value from whatever else they share.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

# Up to this many round numbers are a scale, such as a rating, which unrelated rows share.
_LONGEST_SCALE = 11
_FEWEST_VALUES = 5


def value_keys(rows: Iterable[Sequence[float]], keys: Sequence[int] | None = None) -> list[int]:
    """For each row of targets, the first row of its group. Rows with equal `keys` stay together.

    A value that over a fifth of the rows have, such as a floor of 0, joins none of them.
    """
    values = list(map(tuple, rows))
    counts, links = Counter(values), list(range(len(values)))
    rounded = all(math.isclose(float(f"{n:.3g}"), n, rel_tol=1e-6) for row in counts for n in row)
    continuous = len(counts) > _LONGEST_SCALE or (len(counts) >= _FEWEST_VALUES and not rounded)

    def first(row: int) -> int:
        while links[row] != row:
            row = links[row]
        return row

    shared = [
        value if continuous and counts[value] <= len(values) / _FEWEST_VALUES else row
        for row, value in enumerate(values)
    ]
    for column in (shared, keys or ()):
        firsts: dict[object, int] = {}
        for row, key in enumerate(column):
            early, late = sorted((first(firsts.setdefault(key, row)), first(row)))
            links[late] = early
    return list(map(first, range(len(values))))
