"""Lining up each pair's tokens at each position, and counting the work. It needs no weights."""

import math
from collections.abc import Callable, Mapping

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.analyses.patching.pairs import Pairs
from mechprobe.analyses.patching.recording import (
    Recording,
    Text,
    needs_whole_passes,
    recorded_bytes,
)
from mechprobe.analyses.patching.slots import Slots, rescale
from mechprobe.analyses.patching.swaps import Swaps
from mechprobe.analyses.study import Setup
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import (
    ALL,
    TWINS_DIFFER,
    Positions,
    each_position,
    format_positions,
)
from mechprobe.locations.sites import STREAM
from mechprobe.locations.windows import window_around, window_notes
from mechprobe.prompts.positions import Located
from mechprobe.text import common_start

Numbers = Int[Tensor, " number"]
# Whether all positions are patched as one; or several such sets, by name.
Together = bool | Mapping[str, Positions]


class Alignment:
    """Cells go by their number in the flattened map.

    A position is made of *stretches* of tokens: one, or with `together` several. `starts` and
    `sources` are their first tokens in the recipient and the donor, for each of the metric's runs.
    A stretch has a width of 0 in a pair that is left out of its position. One that ends with both
    prompts goes on through the appended tokens, so that it covers those that are scored. A cell
    is patched in each layer of its `window`, and `layers` are all that any cell patches. No pair
    is left out where twins differ: the donor's tokens are stretched over the recipient's.
    """

    def __init__(self, pairs: Pairs, together: Together, window: int = 1) -> None:
        setup, metric = pairs.setup, pairs.metric
        self.setup, self.pairs, self.metric = setup, pairs, metric
        self.located, ranges = _located(setup, together)
        self.together, self.slots = bool(together), Slots(ranges)
        self.axes = setup.axes(self.located)
        every = range(setup.cfg.n_layers)
        around = [window_around(layer, window, len(every)) for layer in every]
        self.window, self.layers = window, sorted({n for at in setup.layers for n in around[at]})
        self._around = torch.tensor([[layer in own for layer in every] for own in around])
        widths = ranges.diff()[..., 0]
        self.equal_width: Bool[Tensor, "pair position"] = (
            widths[pairs.recipients] == widths[pairs.donors]
        ).all(2) | torch.tensor([token == TWINS_DIFFER for token in self.located.tokens])
        if not self.equal_width.any():
            raise MechprobeError(
                f'Task "{setup.task.name}": in no pair do both prompts have as many tokens at '
                f"{format_positions(setup.positions)}, so there is nothing to patch. Choose one "
                "token, such as a span's :last or the prompt's last."
            )
        self.donors, self.recipients = pairs.texts(pairs.donors), pairs.texts(pairs.recipients)
        donors, recipients = ([i for i, _ in side] for side in (self.donors, self.recipients))
        lengths, more = (
            torch.tensor(setup.prompts.lengths),
            torch.tensor([*map(len, metric.appended)]),
        )
        self.lengths, self.donor_lengths = lengths[recipients] + more, lengths[donors] + more
        self.starts, self.sources = ranges[recipients][..., 0], ranges[donors][..., 0]
        self._in_prompts = torch.stack([widths[recipients], widths[donors]], -1)
        at_end = ranges[..., 1] == lengths[:, None, None]
        widths = widths[recipients] + (at_end[recipients] & at_end[donors]) * more[:, None, None]
        self.widths: Int[Tensor, "run position stretch"] = (
            widths * self.equal_width[metric.rows, :, None]
        )
        ids = setup.prompts.input_ids
        self.common = torch.tensor(
            [common_start(ids[d], ids[r]) for d, r in zip(donors, recipients, strict=True)]
        )
        self.windows = torch.maximum(
            self.lengths - self.starts.amin((1, 2)), self.donor_lengths - self.sources.amin((1, 2))
        )
        self.whole = needs_whole_passes(setup.cfg, all(e.accepts_padding for e in setup.edits))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the map."""
        return tuple(len(axis.steps) for axis in self.axes)

    @property
    def size(self) -> int:
        """How many cells it has."""
        return math.prod(self.shape)

    def runs(self, pairs: slice) -> slice:
        """The runs of these pairs."""
        ends = torch.tensor(pairs.indices(len(self.pairs))[:2])
        return slice(*torch.searchsorted(self.metric.rows, ends).tolist())

    def unravel(self, cells: Numbers) -> tuple[Numbers, ...]:
        """Each cell's site and position by their places in the map, and its layer and part."""
        outer = (*self.shape[:2], self.widths.shape[1])
        site, layer, position, part = torch.unravel_index(
            cells, (*outer, self.size // math.prod(outer))
        )
        return site, torch.tensor(self.setup.layers)[layer], position, part

    def swaps(self, runs: Numbers, cells: Numbers, donors: Numbers) -> Swaps:
        """What patching each cell in each run replaces. Rows go through the cells first."""
        site, layer, position, part = self.unravel(cells)
        widths = self.widths[runs][:, position].flatten()
        owner = torch.repeat_interleave(widths)
        step = torch.arange(len(owner)) - (widths.cumsum(0) - widths)[owner]
        place, cell, piece = torch.unravel_index(
            owner, (len(runs), len(cells), self.widths.shape[2])
        )
        run = runs[place]
        stretch = run, position[cell], piece
        at = position[cell] * len(self.located.tokens) // self.widths.shape[1]  # Less any source.
        own, given = self._in_prompts[run, at, piece].unbind(-1)
        donated = rescale(step, own, given).where(step < own, step + given - own)
        swaps = Swaps(
            row=place * len(cells) + cell,
            pair=self.metric.rows[run],
            cell=cells[cell],
            site=site[cell],
            layer=layer[cell],
            part=part[cell],
            token=self.starts[stretch] + step - self.lengths[run],
            donor=donors[place],
            source=self.sources[stretch] + donated - self.donor_lengths[run],
            slot=self.slots.of(at, piece, step, own),
        )
        entries, layers = self._around[swaps.layer].nonzero().T
        return swaps.take(entries)._replace(layer=layers)

    def donated(
        self,
        recording: Recording,
        runs: Numbers,
        donors: Numbers,
        recipients: Numbers,
        advance: Callable[[float], None],
    ) -> Numbers:
        """The recorded texts whose activations these runs are given. Here, those of the donors."""
        return donors

    def differing(self) -> Bool[Tensor, " cell"]:
        """The cells at tokens that differ between the two prompts of some pair."""
        ids = self.setup.prompts.input_ids
        differs = torch.zeros(self.widths[0].numel(), dtype=torch.bool)
        for run, ((d, _), (r, _)) in enumerate(zip(self.donors, self.recipients, strict=True)):
            stretches = (
                x[run].flatten().tolist() for x in (self.sources, self.starts, self.widths)
            )
            differs |= torch.tensor(
                [ids[d][a : a + n] != ids[r][b : b + n] for a, b, n in zip(*stretches, strict=True)]
            )
        return differs.view_as(self.widths[0]).any(1)[self.unravel(torch.arange(self.size))[2]]

    def tokens(self, runs: Numbers, cells: Numbers) -> Float[Tensor, "run cell"]:
        """The work of patching each cell exactly, in tokens through the whole model."""
        lengths, starts = self.lengths[runs, None, None], self.starts[runs]
        changes = self.widths[runs] > 0
        if not self.setup.edits:
            common = self.common[runs, None, None]
            alike = starts == self.sources[runs]
            changes &= ~alike | (starts + self.widths[runs] > common)
            starts = starts.maximum(common * alike)
        tokens = (changes * (lengths if self.whole else lengths - starts)).amax(2)
        site, layer, position, _ = self.unravel(cells)
        layer = self._around.byte().argmax(1)[layer]
        after = torch.tensor([name == STREAM for name in self.setup.sites])[site]
        return tokens[:, position] * (
            1 - (layer + after) / self.setup.cfg.n_layers * (not self.whole)
        )

    def total_tokens(self, cells: Numbers) -> float:
        """That work over all pairs."""
        some = torch.arange(len(self.lengths)).split(max(1, 2**20 // max(1, len(cells))))
        return sum(float(self.tokens(runs, cells).sum()) for runs in some)

    def texts(self, pairs: slice) -> list[Text]:
        """What must be recorded for these pairs."""
        runs = self.runs(pairs)
        return list(dict.fromkeys([*self.recipients[runs], *self.donors[runs]]))

    def recorded_tokens(self, pairs: slice) -> int:
        """The tokens in those texts."""
        ids = self.setup.prompts.input_ids
        return sum(len(ids[example]) + len(more) for example, more in self.texts(pairs))

    @property
    def text_bytes(self) -> int:
        """At most what the recording of one text takes."""
        longest = int(max(self.lengths.max(), self.donor_lengths.max()))
        sites, layers = self.setup.sites, len(self.layers)
        return recorded_bytes(self.setup.cfg, sites, layers, longest, int(self.windows.max()))

    def left_out(self) -> tuple[str, list[str], Numbers]:
        """The axis along which pairs are left out, with each step's name and count."""
        return "position", self.located.tokens, (~self.equal_width).sum(0)

    def notes(self) -> list[str]:
        """What the reader must know of the pairs."""
        _, names, numbers = self.left_out()
        left = zip(names, numbers.tolist(), strict=True)
        counts = ", ".join(f'{count:,} at "{token}"' for token, count in left if count)
        note = (
            f"Of {len(self.pairs):,} pairs, some are left out where their prompts have different "
            f"numbers of tokens: {counts}."
        )
        return [*self.pairs.notes, *window_notes(self.window), *([note] if counts else [])]


def _located(
    setup: Setup, together: Together
) -> tuple[Located, Int[Tensor, "example position stretch 2"]]:
    """The map's positions, and the stretches that they are made of."""
    if not together:
        return setup.located, setup.located.ranges[:, :, None]
    whole = {format_positions(setup.positions): setup.positions}
    sets = together if isinstance(together, Mapping) else whole
    found = [_stretches(setup, positions) for positions in sets.values()]
    # A set with fewer stretches is filled up with empty ones, where its first begins.
    ranges = torch.stack([own[:, :1, :1] for own in found], 1)
    ranges = ranges.repeat(1, 1, max(own.shape[1] for own in found), 2)
    for position, own in enumerate(found):
        ranges[:, position, : own.shape[1]] = own
    stop = ranges[..., 1].amax(2)
    latest, count = torch.stack([stop - 1, stop], -1), len(sets)
    return Located(list(range(count)), list(sets), ["span"] * count, latest, last=-1), ranges


def _stretches(setup: Setup, positions: Positions) -> Int[Tensor, "example stretch 2"]:
    if ALL not in each_position(positions):
        return setup.locate(positions).ranges
    ends = torch.tensor(setup.prompts.lengths)[:, None]
    return torch.stack([0 * ends, ends], -1)  # Only the two prompts of a pair need be as long.
