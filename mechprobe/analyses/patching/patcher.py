"""The patcher: some pairs through the model, as many at a time as fit in memory."""

import copy
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.alignment import Alignment, Numbers
from mechprobe.analyses.patching.recording import Recording, Text, in_slices
from mechprobe.analyses.patching.reruns import Reruns
from mechprobe.analyses.patching.swaps import Write, overwrite
from mechprobe.analyses.study import Study
from mechprobe.engine.memory import allocate, working_bytes
from mechprobe.engine.metrics import Rows
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError, within_memory
from mechprobe.progress import progress_bar

# For the recording and for a batch: of a GPU's free memory, or else of `memory_gb`, as for scores.
RECORDING, BATCH, SCORES = 0.4, 0.3, 0.1
_SWAPS_AT_ONCE = 2**16

Advance = Callable[[float], None]


class Recorded(NamedTuple):
    """Some pairs' recording. By run: its texts in that, and the recipient's and donor's metric."""

    pairs: slice
    recording: Recording
    donors: Rows
    recipients: Rows
    before: Float[Tensor, " run"]
    after: Float[Tensor, " run"]


class Patcher:
    """Fills in `scores`, and `total`: each pair's change when the whole prompt is the donor's."""

    def __init__(self, aligned: Alignment, write: Write = overwrite) -> None:
        study = cast(Study, aligned.setup)
        self.study, self.aligned, self.metric, self.write = study, aligned, aligned.metric, write
        self._memory = working_bytes(study.model, study.runtime.memory_gb * 1e9)
        self.scores = self.blank()
        self.total = torch.zeros(len(aligned.pairs))
        self._unembedding = Unembedding(study.executor)
        self._latest: Recorded | None = None

    def blank(self) -> Float[Tensor, "pair cell"]:
        """Room for a number per pair and cell."""
        shape = len(self.aligned.pairs), self.aligned.size
        return allocate(shape, torch.float32, SCORES * self.study.runtime.memory_gb)

    def writing(self, write: Write) -> "Patcher":
        """One with another write and no scores yet, which starts from the same recording."""
        other = copy.copy(self)
        other.write, other.scores = write, self.blank()
        if self._latest and self._latest.pairs != slice(0, len(self.total)):
            self._latest = other._latest = None  # Only one part at a time fits in memory.
        return other

    def measure(self, cells: Numbers, description: str = "Patching") -> None:
        """Patch each of these cells in each pair."""

        def work(recorded: Recorded, pairs: Numbers, runs: Numbers, advance: Advance) -> None:
            tokens, before = self.aligned.tokens(runs, cells).flatten(), recorded.before[runs]
            reruns = self.reruns(recorded, runs, cells, tokens, advance)
            changes = reruns.exact(before.repeat_interleave(len(cells))).view(len(runs), -1)
            self._keep(pairs, cells, self._finite(pairs, self.metric.change(before, changes, runs)))

        if len(cells):
            self.each_part(description, cells, self.aligned.total_tokens(cells), work)

    def measure_together(self, cells: Numbers) -> Float[Tensor, " pair"]:
        """Patch all these cells at once. It is NaN for a pair that is left out of them all."""
        aligned, changes = self.aligned, torch.zeros(len(self.total))

        def work(recorded: Recorded, pairs: Numbers, runs: Numbers, advance: Advance) -> None:
            before = recorded.before[runs]
            found = self.reruns(recorded, runs, cells, aligned.windows[runs], advance).exact(before)
            changes[pairs] = self._finite(pairs, self.metric.change(before, found, runs))

        self.each_part("Patching cells together", cells, float(aligned.windows.sum()), work)
        return changes.where(
            aligned.equal_width[:, aligned.unravel(cells)[2].unique()].any(1), torch.nan
        )

    def estimate(self) -> None:
        """Give every cell its effect to first order, from one gradient for each pair."""
        aligned, cells = self.aligned, torch.arange(self.aligned.size)

        def work(recorded: Recorded, pairs: Numbers, runs: Numbers, advance: Advance) -> None:
            reruns = self.reruns(recorded, runs, cells, 3 * aligned.windows[runs], advance)
            rows = aligned.swaps(runs, cells, recorded.donors[runs]).row
            effects = torch.zeros(len(runs) * len(cells)).index_add(0, rows, reruns.first_order())
            changes = self.metric.change(recorded.before[runs], effects.view(len(runs), -1), runs)
            self._keep(pairs, cells, changes)

        self.each_part("Screening", cells, 3 * float(aligned.windows.sum()), work)

    def reruns(
        self,
        recorded: Recorded,
        runs: Numbers,
        cells: Numbers,
        work: Tensor,
        advance: Advance,
        write: Write | None = None,
    ) -> Reruns:
        """Rows to run. `work` has an entry for each: for each run and cell, or for each run."""
        aligned, each = self.aligned, len(work) // len(runs)
        swaps = aligned.swaps(runs, cells, recorded.donors[runs])
        runs = runs.repeat_interleave(each)
        return Reruns(
            recorded.recording,
            self._unembedding,
            self.metric,
            write or self.write,
            runs,
            recorded.recipients[runs],
            (aligned.common - aligned.lengths)[runs],
            swaps._replace(row=swaps.row // (len(cells) // each)),
            BATCH * self._memory,
            lambda rows: advance(float(work[rows].sum())),
        )

    def _keep(self, pairs: Numbers, cells: Numbers, scores: Float[Tensor, "pair cell"]) -> None:
        scored = self.aligned.equal_width[pairs][:, self.aligned.unravel(cells)[2]]
        self.scores[pairs[:, None], cells] = scores.where(scored, torch.nan)

    def each_part(
        self,
        description: str,
        cells: Numbers,
        tokens: float,
        work: Callable[[Recorded, Numbers, Numbers, Advance], None],
    ) -> None:
        """Call `work` on a few pairs at a time, with their runs."""
        aligned, everything = self.aligned, slice(0, len(self.total))
        room = max(2, int(RECORDING * self._memory / aligned.text_bytes))
        widest = aligned.widths.sum(2).max().clamp(min=1) * aligned.window
        few = self.study.model.device.type == "cpu" and not self.study.runtime.batch_size
        at_once = max(1, _SWAPS_AT_ONCE * (1 if few else 32) // (len(cells) * int(widest)))
        if not (self._latest and self._latest.pairs == everything):
            tokens += aligned.recorded_tokens(everything)

        def size(start: int) -> int:
            texts = set[Text]()
            for pair in range(start, everything.stop):
                texts.update(aligned.texts(slice(pair, pair + 1)))
                if len(texts) > room:
                    return pair - start
            return everything.stop

        with progress_bar(description, tokens, self.study.runtime.progress) as advance:

            def part(pairs: slice) -> None:
                recorded = self._record(pairs, advance)
                for some in torch.arange(pairs.start, pairs.stop).split(at_once):
                    work(recorded, some, self.metric.runs(some), advance)

            remedy = "Use more gpus, a smaller dtype, fewer layers or the method exact"
            with within_memory(f'patch one pair of "{self.study.task.name}"', remedy):
                in_slices(everything.stop, size, part)

    @torch.no_grad()
    def _record(self, pairs: slice, advance: Advance) -> Recorded:
        if self._latest and self._latest.pairs == pairs:
            return self._latest
        self._latest = None  # Its memory is needed for the next.
        aligned, study, texts = self.aligned, self.study, self.aligned.texts(pairs)
        metric, runs = self.metric, torch.arange(len(aligned.lengths))[aligned.runs(pairs)]
        window, memory = int(aligned.windows[runs].max()), RECORDING * self._memory
        recording = Recording(
            study.executor, texts, study.sites, aligned.layers, window, memory, advance
        )
        numbers = {text: number for number, text in enumerate(texts)}
        donors, recipients = (
            torch.tensor([numbers.get(text, -1) for text in side])
            for side in (aligned.donors, aligned.recipients)
        )
        final, (after, before) = recording.final[:, -metric.width :], torch.zeros(2, len(donors))
        metric.refer(runs, final[donors[runs]])
        for scores, side in ((after, donors[runs]), (before, recipients[runs])):
            scores[runs] = metric(self._unembedding, final[side], recording.batch(side, 1), runs)
        total = metric.change(before[runs], (after - before)[runs], runs)
        self.total[pairs] = self._finite(torch.arange(pairs.start, pairs.stop), total)
        donors[runs] = aligned.donated(recording, runs, donors[runs], recipients[runs], advance)
        self._latest = Recorded(pairs, recording, donors, recipients, before, after)
        return self._latest

    def _finite(self, pairs: Numbers, changes: Tensor) -> Float[Tensor, "pair *cell"]:
        if len(broken := (~changes.isfinite()).nonzero()):
            recipient = self.aligned.pairs.recipients[int(pairs[broken[0, 0]])]
            raise MechprobeError(
                f"{self.study.task.where(recipient)}: the logits are not finite, here or in the "
                "example that it is paired with. Check the edits, or set a wider dtype."
            )
        return changes
