"""The prefix cache: a beginning that several prompts share goes through the model once."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mechprobe.engine.batches import Batch, Batching, in_batches, make_batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.memory import working_bytes
from mechprobe.engine.prefixes import Prefix, plan_prefixes, tokens_to_keep, waves
from mechprobe.models.cache import Cache
from mechprobe.models.model import Model
from mechprobe.progress import progress_bar

_MEMORY_OF_A_CPU = 2**33
_SHARE_OF_MEMORY = 1 / 4


class Pass(NamedTuple):
    """Some examples of one task, and the `work` that runs a batch of them on top of a cache.

    A pass that isn't `wanted` is run only if one that is needs its prefixes. A token that comes
    from the cache never runs, so `first_read` gives, per example, the first that `work` must see;
    by default that is the last. Each prompt is followed by its entry in `appended`.
    """

    executor: Executor
    examples: Sequence[int]
    work: Callable[[Batch, Cache], None]
    wanted: bool = True
    first_read: Sequence[int] | None = None
    appended: Mapping[int, Sequence[int]] = {}

    def shareable(self, example: int) -> list[int]:
        """The tokens of an example that may come from the cache."""
        limit = self.executor.shareable[example]
        limit = limit if self.first_read is None else min(limit, self.first_read[example])
        return self.executor.prompts.input_ids[example][:limit]


def run_with_prefix_cache(passes: Sequence[Pass], description: str, scale: int = 1) -> None:
    """Hand each pass its examples in right-padded batches, less the tokens that are in the cache.

    The passes must have one model, stop at one layer, and be under edits that are the same across
    their tasks.
    """
    members = [(each, example) for each in passes for example in each.examples]
    prompts = [each.executor.prompts.input_ids[example] for each, example in members]
    model, batching = passes[0].executor.model, passes[0].executor.batching
    owners = [number for number, each in enumerate(passes) for _ in each.examples]
    # Shorter tasks are the parents of longer ones, so that a child costs little more than itself.
    sizes = [sum(each.executor.prompts.lengths) for each in passes]
    prefixes = plan_prefixes(
        [each.shareable(example) for each, example in members],
        [(sizes[owner], owner) for owner in owners],
    )
    needed = _needed([each.wanted for each in passes], owners, prefixes)
    taken = {number: prefix for number, prefix in prefixes.items() if owners[number] in needed}
    stored = _PrefixCache(taken)
    total = sum(len(ids) for ids, owner in zip(prompts, owners, strict=True) if owner in needed)
    total += sum(len(more) for owner in needed for more in passes[owner].appended.values())
    total -= sum(prefix.tokens for prefix in taken.values())

    def run(each: Pass, numbers: dict[int, int], advance: Callable[[int], None]) -> None:
        nonlocal batching
        cached = {example: prefixes[n].tokens for example, n in numbers.items() if n in prefixes}

        def work(examples: list[int]) -> None:
            chosen = [numbers[example] for example in examples]
            batch = make_batch(
                each.executor.prompts, examples, appended=each.appended, cached=cached
            )
            cache = stored.fetch(chosen)
            each.work(batch, cache)
            stored.store(chosen, cache)

        batching = in_batches(
            each.executor.prompts, numbers, batching, work, advance, scale, cached, each.appended
        )

    with progress_bar(description, total, batching.progress) as advance:
        for wave in waves(
            len(members), prefixes, _room(model, batching, max(map(len, prompts), default=0))
        ):
            # A batch holds one task's prompts, since an edit is bound to its task.
            for owner, numbers in itertools.groupby(sorted(wave), owners.__getitem__):
                if owner in needed:
                    run(passes[owner], {members[n][1]: n for n in numbers}, advance)


def fitting_tokens(model: Model) -> int:
    """For how many tokens a cache has room."""
    cfg, memory = model.cfg, int(_SHARE_OF_MEMORY * working_bytes(model, _MEMORY_OF_A_CPU))
    heads = cfg.n_key_value_heads or cfg.n_heads
    return memory // (2 * cfg.n_layers * heads * cfg.d_head * cfg.dtype.itemsize)


def _room(model: Model, batching: Batching, longest: int) -> int:
    """How many tokens the parents may keep. A `batch_size` is a wish to save memory here too."""
    fitting = fitting_tokens(model)
    return min(fitting, batching.keys, 2 * batching.size * longest if batching.size else fitting)


def _needed(wanted: Sequence[bool], owners: Sequence[int], prefixes: dict[int, Prefix]) -> set[int]:
    """The passes that are wanted, or hold a prefix of one that is needed."""
    links = {(owners[number], owners[prefix.parent]) for number, prefix in prefixes.items()}
    needed = set(itertools.compress(range(len(wanted)), wanted))
    while more := {parent for child, parent in links if child in needed} - needed:
        needed |= more
    return needed


class _PrefixCache:
    """Parent prompts' keys and values, each kept until its last child has run.

    They are kept in pieces, so that what a parent has itself inherited is not held twice.
    """

    def __init__(self, prefixes: dict[int, Prefix]) -> None:
        self._loans, self._keeps = prefixes, tokens_to_keep(prefixes)
        self._waiting = Counter(prefix.parent for prefix in prefixes.values())
        self._kept: dict[int, list[Cache]] = {}

    def fetch(self, numbers: Sequence[int]) -> Cache:
        """The cache that these prompts start from."""
        return Cache.stack([Cache.join(self._inherited(number)) for number in numbers])

    def store(self, numbers: Sequence[int], cache: Cache) -> None:
        """Take in the cache that they left."""
        # These copies come first, so that running out of memory leaves the prefixes as they were.
        self._kept |= {
            number: [*self._inherited(number), cache.row(row, self._own(number)).copy()]
            for row, number in enumerate(numbers)
            if self._keeps[number]
        }
        for parent, _ in filter(None, map(self._loans.get, numbers)):
            self._waiting[parent] -= 1
            if not self._waiting[parent]:
                del self._kept[parent]

    def _own(self, parent: int) -> slice:
        """The tokens that it keeps for its children, and didn't inherit."""
        return slice(
            self._loans[parent].tokens if parent in self._loans else 0, self._keeps[parent]
        )

    def _inherited(self, number: int) -> list[Cache]:
        """Every prefix ends within its parent's own piece."""
        if number not in self._loans:
            return []
        parent, tokens = self._loans[number]
        *earlier, own = self._kept[parent]
        return [*earlier, own.row(0, slice(tokens - self._own(parent).start))]
