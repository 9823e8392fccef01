"""Scoring circuits, and testing their edges, on pairs that they were not found on."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.circuits.forward import Mask
from mechprobe.analyses.circuits.measures import BY_SIZE, RANDOM
from mechprobe.analyses.circuits.recording import PerPair
from mechprobe.analyses.circuits.runner import Runner
from mechprobe.analyses.circuits.search import Kept, as_kept
from mechprobe.analyses.patching.pairs import FEWEST_GROUPS
from mechprobe.analyses.patching.shares import pointwise_shares
from mechprobe.stats.intervals import interval
from mechprobe.stats.seeds import generator
from mechprobe.stats.whole_map import whole_map_p

RANDOM_DRAWS = 3
MOST_TESTED = 2000

BySize = Float[Tensor, "pair size"]


class HeldOut:
    """Some pairs, with the whole model's metric on their `clean` and `corrupted` prompts."""

    def __init__(
        self, runner: Runner, pairs: Sequence[int], clean: PerPair, corrupted: PerPair, seed: int
    ) -> None:
        self.clean, self.corrupted, self._total = clean, corrupted, clean - corrupted
        self._runner, self._pairs, self._seed = runner, pairs, seed
        self._groups = runner.plan.groups(pairs)

    def by_size(self, circuits: Sequence[Kept]) -> tuple[BySize, BySize, dict[str, Tensor]]:
        """Each pair's metric and its part in faithfulness; and the other measures by name."""
        edges, each = self._runner.graph.size, 1 + RANDOM_DRAWS
        masks = []
        for kept in circuits:
            size = int(kept.sum())
            random = generator(self._seed, f"random circuits of {size}")
            draws = (random.choice(edges, size, replace=False) for _ in range(RANDOM_DRAWS))
            masks += [kept, *(as_kept(draw, edges) for draw in draws)]
        metric, kl = self._runner.score(
            "Scoring circuits", self._pairs, len(masks), lambda number: masks[number].float()
        )
        error = (metric - self.clean[:, None]).abs() * self._total.mean().sign()
        shares = (
            pointwise_shares(x, self._total) for x in (metric - self.corrupted[:, None], error)
        )
        found = torch.stack([*shares, kl]).unflatten(2, (-1, each))
        own, random_means = found[..., 0], found[..., 1:].mean(-1)
        values: dict[str, Tensor] = {}
        for measure, column in zip((*BY_SIZE[1:], *RANDOM), (*own[1:], *random_means), strict=True):
            values |= self._with_interval(measure.name, column)
        return metric[:, ::each], own[0], values

    def effects(self, kept: Kept, metric: PerPair) -> dict[str, Mask]:
        """The faithfulness that is lost with each edge of a circuit, whose `metric` is given.

        The p-values allow for all of its edges. Those outside it have NaN.
        """
        edges = kept.nonzero()[:, 0]

        def without(number: int) -> Mask:
            return kept.float().index_fill_(0, edges[number], 0)

        scores = self._runner.score("Testing edges", self._pairs, len(edges), without, kl=False)
        lost = metric[:, None] - scores.metric
        # An edge that carries nothing moves the metric by rounding alone, which must not pass.
        lost *= (lost.abs() > 1e-5 * self._total.abs().mean()).any(0)
        found = self._with_interval("effect", pointwise_shares(lost, self._total))
        found["effect_p_value"] = whole_map_p(lost, self._groups, self._seed, two_sided=True)
        blank = torch.full(kept.shape, torch.nan, dtype=torch.float64)
        return {name: blank.index_put([edges], column) for name, column in found.items()}

    def warnings(self) -> list[str]:
        """What makes these pairs a poor test."""
        found, mean = [], float(self._total.mean())
        if (groups := len(set(self._groups))) < FEWEST_GROUPS:
            found.append(
                f"The circuit is scored on {groups} groups of pairs, and no edge can pass the test "
                f"with fewer than {FEWEST_GROUPS}. Add examples in other words."
            )
        if not self._runner.plan.tells_apart(self._pairs, self._total):
            found.append(
                "On the held-out pairs alone, the difference between the two prompts could be "
                "chance. Faithfulness is a share of it, so don't rely on its interval. Add pairs."
            )
        elif mean < 0:
            found.append(
                "The metric is lower on the clean prompts than on the corrupted ones. Check that "
                "neither they nor the answers and rivals are the wrong way round."
            )
        return found

    def _with_interval(self, name: str, pointwise: Tensor) -> dict[str, Tensor]:
        names = name, f"{name}_low", f"{name}_high"
        return dict(zip(names, interval(pointwise, self._groups), strict=True))
