"""Which pairs take part, which of them are held out, and what they cost. It needs no weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.circuits.alignment import counterparts
from mechprobe.analyses.circuits.graph import Graph
from mechprobe.analyses.patching.pairs import Pairs, pair_axis
from mechprobe.analyses.patching.shares import distinguishes
from mechprobe.errors import MechprobeError
from mechprobe.results.schema import Axis
from mechprobe.stats.seeds import generator
from mechprobe.text import common_start, plural

_HELD_OUT = 0.4
# It takes two groups to make two halves, and two to give an interval.
_FEWEST_GROUPS = 2


class Plan:
    """The pairs, of which the donor is the clean prompt and the recipient the corrupted one.

    `usable` are those whose tokens can be lined up. A pair's `window` is its tokens from the first
    that differs: no earlier one ever changes, so only those run under a mask.
    """

    def __init__(self, paired: Pairs) -> None:
        self.paired, self.setup, self.metric = paired, paired.setup, paired.metric
        self.graph, ids = Graph(self.setup.cfg), self.setup.prompts.input_ids
        both = [(ids[d], ids[r]) for d, r in zip(paired.donors, paired.recipients, strict=True)]
        lined_up = (counterparts(*pair) for pair in both)
        self.counterparts = {pair: found for pair, found in enumerate(lined_up) if found}
        self.usable = list(self.counterparts)
        if not self.usable:
            raise MechprobeError(
                f"{self.setup.task.where(paired.donors[0])}: the pair's prompts have "
                f"{len(both[0][0])} and {len(both[0][1])} tokens, and can't be lined up, nor can "
                "any other pair's. Make each pair end alike, and differ only by words that "
                "replace each other."
            )
        self.unequal = {pair for pair in self.usable if len(both[pair][0]) != len(both[pair][1])}
        self.shared = [common_start(*pair) for pair in both]
        self.runs: list[list[int]] = [[] for _ in both]
        for run, pair in enumerate(self.metric.rows):
            self.runs[int(pair)].append(run)
        self.lengths = [
            max(map(len, pair)) + max(len(self.metric.appended[run]) for run in runs)
            for pair, runs in zip(both, self.runs, strict=True)
        ]
        self.share([length - 1 for length in self.setup.prompts.lengths])

    def share(self, most: Sequence[int]) -> None:
        """Begin each window no later than this many tokens into either of its examples."""
        ends = zip(self.shared, self.paired.donors, self.paired.recipients, strict=True)
        self.shared = [min(same, most[clean], most[corrupted]) for same, clean, corrupted in ends]
        self.windows = [n - same for n, same in zip(self.lengths, self.shared, strict=True)]

    def groups(self, pairs: Sequence[int]) -> list[str]:
        """Each of these pairs' group."""
        return [self.paired.groups[pair] for pair in pairs]

    def axis(self, pairs: Sequence[int], examples: int) -> Axis:
        """The result's axis for these pairs, of a task with so many examples."""
        every = pair_axis(self.paired, examples)
        more = {name: [column[pair] for pair in pairs] for name, column in every.more.items()}
        excerpts = self.setup.excerpts
        more["excerpt"] = [excerpts[self.paired.donors[pair]] for pair in pairs]
        return every._replace(steps=pairs, more=more)

    def tells_apart(self, pairs: Sequence[int], total: Float[Tensor, " pair"]) -> bool:
        """Whether the metric clearly differs between the two prompts of these pairs, either way."""
        sign = 1 if total.mean() > 0 else -1
        return distinguishes(total, replace(self.paired, groups=self.groups(pairs), sign=sign))

    def split(self, seed: int) -> tuple[list[int], list[int], list[int]]:
        """Two halves to find a circuit on, and the pairs to score it on. No group is in two."""
        names = list(dict.fromkeys(self.groups(self.usable)))
        names = [names[n] for n in generator(seed, "held out").permutation(len(names))]
        held, paired = set(names[: round(_HELD_OUT * len(names))]), self.paired
        if marked := self.setup.is_test:
            ends = {p: (paired.donors[p], paired.recipients[p]) for p in self.usable}
            held = {paired.groups[p] for p, (d, r) in ends.items() if marked[d] or marked[r]}
        rest = [name for name in names if name not in held]
        if min(len(held), len(rest)) < _FEWEST_GROUPS:
            raise MechprobeError(
                f'Task "{self.setup.task.name}" gives {plural(len(rest), "group")} of pairs to '
                f"find a circuit on, and {len(held)} to score it on. Each takes at least "
                f"{_FEWEST_GROUPS}. Add examples in other words, or raise max_pairs."
            )
        parts = set(rest[::2]), set(rest[1::2]), held
        one, other, scored = ([p for p in self.usable if paired.groups[p] in own] for own in parts)
        return one, other, scored

    def notes(self) -> list[str]:
        """What the reader must know of the pairs."""
        notes, count = list(self.paired.notes), len(self.runs)
        if self.unequal:
            notes.append(
                f"In {len(self.unequal):,} of {count:,} pairs the prompts have different numbers "
                "of tokens. The stretches that differ were lined up at their ends."
            )
        if left := count - len(self.usable):
            notes.append(
                f"{left:,} of {count:,} pairs were left out: their prompts have different numbers "
                "of tokens, and can't be lined up."
            )
        return notes

    def recorded_tokens(self, pairs: Sequence[int]) -> int:
        """The work of recording these pairs, in tokens through the whole model."""
        return sum((self.lengths[p] + self.windows[p]) * len(self.runs[p]) for p in pairs)

    def masked_tokens(self, pairs: Sequence[int]) -> float:
        """The work of one pass under a mask. It forms queries, keys, values and outputs twice."""
        cfg = self.setup.cfg
        attention = 4 * cfg.n_heads * cfg.d_head
        usual = attention + (2 + bool(cfg.gated_mlp)) * self._neurons
        tokens = sum(self.windows[pair] * len(self.runs[pair]) for pair in pairs)
        return tokens * (1 + (attention + self.graph.size / cfg.n_layers) / usual)

    def recorded_bytes(self, pairs: Sequence[int]) -> int:
        """What a recording of these pairs holds."""
        cfg, (rows, window, length) = self.setup.cfg, self._shape(pairs)
        heads = cfg.n_heads * cfg.d_head
        numbers = cfg.n_layers * (window * (3 * cfg.d_model + heads) + 2 * length * heads)
        return rows * (numbers * cfg.dtype.itemsize + 4 * cfg.d_vocab_out)

    def running_bytes(self, pairs: Sequence[int]) -> int:
        """About what a pass over these pairs takes, with its gradients and their recording."""
        cfg, (rows, window, length) = self.setup.cfg, self._shape(pairs)
        receivers = sum(len(stage.receivers) for stage in self.graph.stages)
        mixing = 3 * len(self.graph.senders) + 2 * receivers + 12 * cfg.n_heads
        layer = 12 * cfg.d_model + 6 * self._neurons + 2 * cfg.n_heads * length
        token = 4 * (mixing * cfg.d_model + cfg.n_layers * layer)
        return rows * window * token + 3 * self.recorded_bytes(pairs)

    @property
    def _neurons(self) -> int:
        return self.setup.cfg.d_mlp if self.graph.has_mlps else 0

    def _shape(self, pairs: Sequence[int]) -> tuple[int, int, int]:
        widths = np.array([(self.windows[pair], self.lengths[pair]) for pair in pairs])
        window, length = widths.max(0).tolist()
        return sum(len(self.runs[pair]) for pair in pairs), window, length
