"""Patching by source: a head sees the donor's keys and values at one span, and its own elsewhere.

Nothing before that head changes, so its output can be worked out for all heads and layers in one
pass. That output is then patched in like any donor's.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.alignment import Alignment, Numbers, Together
from mechprobe.analyses.patching.pairs import Pairs
from mechprobe.analyses.patching.recording import Activation, Recording
from mechprobe.analyses.patching.swaps import Swaps
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, format_positions
from mechprobe.locations.sites import hook_name
from mechprobe.prompts.sources import check_sight, in_sight, locate_sources, source_names
from mechprobe.results.schema import Axis
from mechprobe.text import common_start

SOURCE_SITES = ("head_out", "attn_out")


class SourceAlignment(Alignment):
    """Each position comes once for each source.

    It is the source that must have as many tokens in both prompts. The position is the recipient's.
    """

    def __init__(self, pairs: Pairs, together: Together, sources: Positions) -> None:
        super().__init__(replace(pairs, donors=pairs.recipients), together)
        self.pairs, self.names, prompts = pairs, source_names(sources), pairs.setup.prompts
        self.donors = pairs.texts(pairs.donors)
        ranges, count = locate_sources(prompts, sources), len(self.names)
        at = self.located.ranges[pairs.recipients]
        self._notes = check_sight(seen := in_sight(at, ranges[pairs.recipients]), sources)
        widths = ranges.diff()[..., 0]
        self._equal = widths[pairs.donors] == widths[pairs.recipients]
        if not self._equal.any():
            raise MechprobeError(
                f'Task "{prompts.task.name}": in no pair do both prompts have as many tokens at '
                f"the sources {format_positions(sources)}. Choose one token: a span's :last."
            )
        self.axes = [*self.axes[:3], Axis("source", self.names), *self.axes[3:]]
        self.equal_width = self._equal.repeat(1, at.shape[1])
        self.starts = self.sources = self.starts.repeat_interleave(count, 1)
        patched = (self.equal_width & seen.flatten(1))[self.metric.rows, :, None]
        self.widths = self.widths.repeat_interleave(count, 1) * patched
        self._tokens = [self._changed(run, ranges) for run in range(len(self.lengths))]
        self.common = torch.tensor(
            [
                min((into.start for _, into in own if into), default=length)
                for own, length in zip(self._tokens, self.lengths.tolist(), strict=True)
            ]
        )

    def _changed(self, run: int, ranges: Tensor) -> list[tuple[range, range]]:
        """For each source, the donor's tokens and the recipient's, less those that are the same."""
        (donor, more), (recipient, _) = self.donors[run], self.recipients[run]
        ids, found = self.setup.prompts.input_ids, []
        common = 0 if self.setup.edits else common_start(ids[donor], ids[recipient])
        for (start, stop), (first, end) in zip(*ranges[[donor, recipient]].tolist(), strict=True):
            at_end = (stop, end) == (len(ids[donor]), len(ids[recipient]))
            width = (stop - start + at_end * len(more)) * (stop - start == end - first)
            same = max(common - start, 0) * (start == first)
            found.append((range(start + same, start + width), range(first + same, first + width)))
        return found

    def swaps(self, runs: Numbers, cells: Numbers, donors: Numbers) -> Swaps:
        swaps = super().swaps(runs, cells, donors)
        return swaps._replace(donor=swaps.donor + self.unravel(swaps.cell)[2] % len(self.names))

    def donated(
        self,
        recording: Recording,
        runs: Numbers,
        donors: Numbers,
        recipients: Numbers,
        advance: Callable[[float], None],
    ) -> Numbers:
        """Add a changed copy of each recipient for each source. Gives each run's first copy."""
        copied, (site,) = recipients.repeat_interleave(len(self.names)), recording.sites
        added = len(recording.lengths) + torch.arange(len(copied)).view(len(runs), -1)
        every = torch.cat([torch.arange(len(recording.lengths)), copied])
        recording.lengths = recording.lengths[every]
        for layer in self.layers:
            recording.values[site, layer] = recording.values[site, layer][every]
        for run, donor, own, copies in zip(runs.tolist(), donors, recipients, added, strict=True):
            for at, change in self._changes(recording, run, donor, own).items():
                recording.values[at][copies, -change.shape[1] :] += change
            advance(self._mixing_tokens(run))
        return added[:, 0]

    def _changes(
        self, recording: Recording, run: int, donor: Tensor, recipient: Tensor
    ) -> dict[tuple[str, int], Float[Tensor, "source token *feature"]]:
        """By how much each source changes the site's activation in each layer.

        The recipient runs once as it is, and once for each source. After each attention, all rows
        go on from the first one's output, so that no change reaches the next layer.
        """
        executor, (site,), stop = recording.executor, recording.sites, max(self.layers) + 1
        points = [f"blocks.{layer}.attn.hook_{kind}" for layer in self.layers for kind in "kv"]
        given: dict[str, Activation] = {}
        changes = {}

        def keep(point: str, x: Activation, hook: Any) -> None:
            given[point] = x[0]

        def swap(point: str, x: Activation, hook: Any) -> Activation:
            x = x.clone()
            for row, (taken, into) in enumerate(self._tokens[run], 1):
                x[row, into.start : into.stop] = given[point][taken.start : taken.stop]
            return x

        def undo(layer: int, x: Activation, hook: Any) -> Activation:
            changes[site, layer] = (x[1:] - x[:1])[:, -recording.window :]
            return x[:1].expand_as(x).contiguous()

        batch = recording.batch(donor[None], int(recording.lengths[donor]))
        executor.run(batch, [(point, partial(keep, point)) for point in points], stop=stop)
        if silent := set(points) - set(given):
            raise MechprobeError(
                f"{min(silent)} never fires in {executor.model.name}, so its keys and values can't "
                "be patched. Leave sources out, or use knockout."
            )
        hooks = [(point, partial(swap, point)) for point in points]
        hooks += [(hook_name(site, layer), partial(undo, layer)) for layer in self.layers]
        rows = recipient.repeat(1 + len(self.names))
        executor.run(recording.batch(rows, int(recording.lengths[recipient])), hooks, stop=stop)
        return changes

    def _mixing_tokens(self, run: int) -> int:
        donor, more = self.donors[run]
        own = (1 + len(self.names)) * int(self.lengths[run])
        return len(self.setup.prompts.input_ids[donor]) + len(more) + own

    def recorded_tokens(self, pairs: slice) -> int:
        runs = range(len(self.lengths))[self.runs(pairs)]
        return super().recorded_tokens(pairs) + sum(map(self._mixing_tokens, runs))

    @property
    def text_bytes(self) -> int:
        """With the copies of its activations, one for each source."""
        cfg, copies = self.setup.cfg, len(self.names) * len(self.layers) * int(self.windows.max())
        return super().text_bytes + copies * cfg.n_heads * cfg.d_head * cfg.dtype.itemsize

    def left_out(self) -> tuple[str, list[str], Numbers]:
        return "source", self.names, (~self._equal).sum(0)

    def notes(self) -> list[str]:
        note = "At each source, attention sees the donor's keys and values at those tokens alone."
        return [note, *super().notes(), *self._notes]
