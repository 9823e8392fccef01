"""Running pairs under masks, a few at a time and within the memory allowed."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.circuits.forward import Mask, MaskedModel
from mechprobe.analyses.circuits.plan import Plan
from mechprobe.analyses.circuits.recording import Recording
from mechprobe.analyses.patching.recording import in_slices
from mechprobe.analyses.study import Study
from mechprobe.progress import progress_bar

# The part of `memory_gb` that keeps recordings. The rest is for the pass in progress.
KEPT = 0.5
# On a CPU, more tokens at once than this are slower, since their changes outgrow its cache.
CPU_TOKENS = 160


class Scores(NamedTuple):
    """Under each of some masks: the metric, and the divergence from the whole model."""

    metric: Float[Tensor, "pair mask"]
    kl: Float[Tensor, "pair mask"]


class Runner:
    """A recording that doesn't fit is made again each time that it is needed."""

    def __init__(self, plan: Plan) -> None:
        study = cast(Study, plan.setup)
        self.study, self.plan, self.graph = study, plan, plan.graph
        plan.share(study.executor.shareable)
        self.model = MaskedModel(study.executor, plan.graph)
        self._kept: dict[tuple[int, ...], Recording] = {}
        self._room = KEPT * study.runtime.memory_gb * 1e9

    def bar(self, description: str, total: int) -> AbstractContextManager[Callable[[float], None]]:
        """A progress bar, if the user wants one."""
        return progress_bar(description, total, self.study.runtime.progress)

    def each(self, pairs: Sequence[int], work: Callable[[Recording], None]) -> None:
        """Call `work` on recordings that hold these pairs between them. It may be retried."""
        order = sorted(pairs, key=lambda pair: -self.plan.windows[pair])
        in_slices(
            len(order),
            lambda start: self._fitting(order[start:]),
            lambda part: work(self._recording(tuple(order[part]))),
        )

    def ends(self, parts: Sequence[Sequence[int]]) -> Float[Tensor, "2 pair"]:
        """By every pair's number, the whole model's metric on its clean and corrupted prompts."""
        found = torch.zeros(2, len(self.plan.runs))

        def work(recording: Recording) -> None:
            found[:, recording.pairs] = torch.stack([recording.clean, recording.corrupted])
            advance(len(recording.pairs))

        with self.bar("Recording pairs", sum(map(len, parts))) as advance:
            for pairs in parts:
                self.each(pairs, work)
        return found

    @torch.no_grad()
    def score(
        self,
        description: str,
        pairs: Sequence[int],
        count: int,
        mask: Callable[[int], Mask],
        kl: bool = True,
    ) -> Scores:
        """Score these pairs under `count` masks, each of which is made when it is needed."""
        found = torch.zeros(2, len(self.plan.runs), count)

        def work(recording: Recording) -> None:
            for number in range(count):
                final = recording.run(mask(number)).final
                found[0, recording.pairs, number] = recording.scores(final)
                if kl:
                    found[1, recording.pairs, number] = recording.divergence(final)
                advance(len(recording.pairs))

        with self.bar(description, len(pairs) * count) as advance:
            self.each(pairs, work)
        return Scores(*found[:, list(pairs)])

    def forget(self) -> None:
        """Make room for other recordings."""
        self._room += sum(map(self.plan.recorded_bytes, self._kept))
        self._kept.clear()

    def _recording(self, pairs: tuple[int, ...]) -> Recording:
        if (recording := self._kept.get(pairs)) is None:
            recording = Recording(self.model, self.plan, pairs)
            if (size := self.plan.recorded_bytes(pairs)) <= self._room:
                self._kept[pairs], self._room = recording, self._room - size
        return recording

    def _fitting(self, pairs: Sequence[int]) -> int:
        """How many of the first of these run at once."""
        batching, plan = self.study.executor.batching, self.plan
        if not batching.pad:
            return 1
        tokens = CPU_TOKENS if batching.device.type == "cpu" else batching.tokens
        most = batching.size or tokens // plan.windows[pairs[0]]
        room = (1 - KEPT) * self.study.runtime.memory_gb * 1e9
        counts = range(2, min(most, len(pairs)) + 1)
        return 1 + bisect_right(counts, room, key=lambda n: plan.running_bytes(pairs[:n]))
