"""Coupling the prompts that are most alike, where nothing else says which belong together."""

from collections.abc import Callable, Hashable, Iterable, Sequence

Couple = tuple[int, int]

# Each prompt is first compared with this many that follow it, in each of two orders.
_NEAR = 16


def most_alike(
    prompts: Sequence[list[int]], examples: Iterable[int], allowed: Callable[[int, int], bool]
) -> list[Couple]:
    """Couples that share no example, taken greedily by the share of features that they share."""
    features = {example: _features(prompts[example]) for example in examples}
    couples: list[Couple] = []

    def likeness(couple: Couple) -> float:
        one, other = (features[example] for example in couple)
        return (both := len(one & other)) / (len(one) + len(other) - both)

    while candidates := _candidates(prompts, list(features), allowed):
        for one, other in sorted(candidates, key=likeness, reverse=True):
            if one in features and other in features:
                couples.append((one, other))
                del features[one], features[other]
    return sorted(couples)


def _features(ids: Sequence[int]) -> set[Hashable]:
    """Its tokens, and each with its distance from either end, and its length."""
    from_end = ((n - len(ids), token) for n, token in enumerate(ids))
    return {*ids, *enumerate(ids), *from_end, ("length", len(ids))}


def _candidates(
    prompts: Sequence[list[int]], left: list[int], allowed: Callable[[int, int], bool]
) -> list[Couple]:
    """Prompts that end alike, or are as long and begin alike. If none may pair, look further."""
    orders = (
        sorted(left, key=lambda example: prompts[example][::-1]),
        sorted(left, key=lambda example: (len(prompts[example]), prompts[example])),
    )
    far = [_NEAR << doublings for doublings in range(1, len(left).bit_length())]
    for steps in (range(1, _NEAR + 1), far, range(_NEAR, len(left) if len(left) < 1000 else 0)):
        found = {
            (min(couple), max(couple))
            for order in orders
            for step in steps
            for couple in zip(order, order[step:], strict=False)
            if allowed(*couple)
        }
        if found:
            return sorted(found)
    return []
