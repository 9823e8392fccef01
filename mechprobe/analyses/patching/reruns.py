"""Running a recorded prompt again with some activations swapped: exactly, or to first order.

Nothing before a swap's layer or token can change, so a row runs from there on, over its own
recorded keys and values. Those are only ever read, so no patch can reach another row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.analyses.patching.recording import Activation, Recording, in_slices
from mechprobe.analyses.patching.swaps import Features, Point, Swaps, Write
from mechprobe.engine.batches import Batching
from mechprobe.engine.executor import Stream
from mechprobe.engine.metrics import Ends, Metric, Rows
from mechprobe.engine.unembedding import Unembedding
from mechprobe.locations.sites import SITE_TABLE, STREAM, hook_name

# Two prompts that begin alike, but run in different batches, agree to about this share.
_ROUNDING = 1e-5
# A call to the model costs about as much as this share of a full batch.
_CALL = 1 / 16
_SWAPS_AT_ONCE = 4096


@dataclass(frozen=True)
class Reruns:
    """Rows to run. Each has its `run` of the metric, a `recipient` text, and entries in `swaps`.

    A row's donor has the same tokens as its recipient up to the column `differs_at`. `memory` is
    the bytes that a batch may take, and `done` is told of the rows that are finished.
    """

    recording: Recording
    unembedding: Unembedding
    metric: Metric
    write: Write
    run: Rows
    recipient: Rows
    differs_at: Rows
    swaps: Swaps
    memory: float
    done: Callable[[Rows], None]

    @torch.no_grad()
    def exact(self, before: Float[Tensor, " row"]) -> Float[Tensor, " row"]:
        """Each row's metric, less what it was `before`."""
        changes = torch.zeros(len(self.recipient))

        def keep(rows: Rows, after: Float[Tensor, " row"]) -> None:
            changes[rows] = after - before[rows]

        self.each_batch(keep)
        return changes

    def each_batch(self, use: Callable[[Rows, Float[Tensor, " row"]], None]) -> None:
        """Hand `use` the rows that change, with their metric. It is differentiable in the write."""
        recording, swaps, count = self.recording, self.swaps, len(self.recipient)
        depth, lengths = recording.cfg.n_layers, recording.lengths[self.recipient]
        live = swaps.take(self.matter())
        is_stream = torch.tensor([site == STREAM for site in recording.sites])
        tokens = torch.zeros_like(lengths).scatter_reduce(0, live.row, -live.token, "amax")
        first = torch.full_like(lengths, depth)
        first = first.scatter_reduce(0, live.row, live.layer + is_stream[live.site], "amin")
        if recording.whole:
            tokens, first = lengths * (tokens > 0), torch.zeros_like(first)
        self.done((tokens == 0).nonzero()[:, 0])
        order = (first - tokens * (depth + 1)).argsort(stable=True)[: int((tokens > 0).sum())]
        # An entry that changes nothing itself still undoes what an earlier one would do there.
        swaps = swaps.take(swaps.layer + is_stream[swaps.site] >= first[swaps.row])

        def work(part: slice) -> None:
            rows = order[part][first[order[part]].argsort(stable=True)]
            width, texts = int(tokens[rows].max()), self.recipient[rows]
            final = self._run(texts, width, first[rows], _of_rows(swaps, rows, count, width))
            after = self.metric(self.unembedding, final, recording.batch(texts, 1), self.run[rows])
            use(rows, after)
            self.done(rows)

        def size(start: int) -> int:
            rows = order[start:]
            held = depth + 1 - int(first[rows].min()) if torch.is_grad_enabled() else 1
            return self._fitting(lengths[rows], tokens[rows], 1 - first[rows] / depth, held)

        in_slices(len(order), size, work)

    def first_order(self) -> Float[Tensor, " swap"]:
        """Each swap's effect on its row, as the gradient times the change in the activation.

        It is NaN where an edit cuts the gradient off.
        """
        effects = torch.zeros(len(self.swaps.row))

        def keep(point: Point, entries: Rows, own: Features, gradient: Features | None) -> None:
            change = self.write(own, point.donated().float(), point.swaps) - own
            effects[entries] = torch.nan if gradient is None else (gradient * change).sum(1).cpu()

        self.each_gradient(keep)
        return effects

    def each_gradient(self, use: Callable[[Point, Rows, Features, Features | None], None]) -> None:
        """Hand `use` the swaps that matter, their entries, what they replace and its gradient."""
        recording, count = self.recording, len(self.recipient)
        lengths, live = recording.lengths[self.recipient], self.matter()
        swaps = self.swaps.take(live)
        tokens = torch.zeros_like(lengths).scatter_reduce(0, swaps.row, -swaps.token, "amax")
        tokens = lengths * (tokens > 0) if recording.whole else tokens
        self.done((tokens == 0).nonzero()[:, 0])
        order = (-tokens).argsort(stable=True)[: int((tokens > 0).sum())]
        numbers = live.nonzero()[:, 0]

        def work(part: slice) -> None:
            rows = order[part]
            width, texts = int(tokens[rows].max()), self.recipient[rows]
            gradients = self._gradients(texts, width, self.run[rows])
            own = numbers[torch.isin(swaps.row, rows)]
            for point, entries in _of_rows(swaps, rows, count, width).by_point(recording):
                if (gradient := gradients[point.site, point.layer]) is not None:
                    gradient = point.read(gradient, point.swaps.row).float()
                use(point, own[entries], point.own(texts).float(), gradient)
            self.done(rows)

        def size(start: int) -> int:
            rows, depth = order[start:], recording.cfg.n_layers
            return self._fitting(lengths[rows], tokens[rows], torch.ones(len(rows)), depth)

        in_slices(len(order), size, work)

    def matter(self) -> Bool[Tensor, " swap"]:
        """The swaps that change an activation, at a place from which the answer can be reached."""
        recording, swaps = self.recording, self.swaps
        matter = torch.ones_like(swaps.row, dtype=torch.bool)
        early = swaps.token < self.differs_at[swaps.row]
        lengths = recording.lengths
        early &= swaps.token + lengths[self.recipient[swaps.row]] == (
            swaps.source + lengths[swaps.donor]
        )
        # An edit may treat equal tokens differently in two examples, and so may a user's hook.
        edited = bool(recording.executor.bindings) or recording.whole
        for point, entries in swaps.by_point(recording):
            for some in torch.arange(len(entries)).split(_SWAPS_AT_ONCE):
                part, at = point._replace(swaps=point.swaps.take(some)), entries[some]
                own = part.own(self.recipient)
                change = (part.donated() - own).abs().amax(1).cpu()
                rounding = _ROUNDING * own.abs().amax(1).cpu() if edited else torch.inf
                matter[at] = ~(change <= torch.where(early[at], rounding, 0))
            ends = (
                point.layer == recording.cfg.n_layers - 1
                and not SITE_TABLE[point.site].reaches_later_tokens
            )
            if ends and not recording.whole:
                matter[entries] &= point.swaps.token >= -self.metric.width
        return matter

    def _run(self, texts: Rows, width: int, first: Rows, swaps: Swaps) -> Ends:
        """The final stream that the metric reads. Rows are in the order of their `first` layers.

        Each joins the batch at that layer, so that all of a map's layers share one pass.
        """
        recording = self.recording
        executor, batch = recording.executor, recording.batch(texts, width)
        top, read = recording.cfg.n_layers - 1, self.metric.width
        # Unless a swap there reaches later tokens, the last layer needs only keys from the unread.
        reaching = torch.tensor([SITE_TABLE[site].reaches_later_tokens for site in recording.sites])
        at_top = swaps.layer == top
        trims = width > read and not (recording.whole or (at_top & reaching[swaps.site]).any())
        swaps = swaps.take(~at_top | (swaps.token >= -read)) if trims else swaps
        hooks = {
            (point.site, point.layer): partial(point.patched, self.write)
            for point, _ in swaps.by_point(recording)
        }
        if recording.whole:
            stream = executor.run(batch, [(hook_name(*at), hook) for at, hook in hooks.items()])
            return stream[:, -self.metric.width :]
        joined: list[Stream] = []
        for layer in range(int(first[0]), recording.cfg.n_layers + 1):
            if (joining := first == layer).any():
                kept = read if trims and layer > top else width
                joined.append(recording.values[STREAM, layer - 1][texts[joining], -kept:])
            stream = torch.cat(joined) if joined[1:] else joined[0]
            if hook := hooks.pop((STREAM, layer - 1), None):
                stream = hook(stream)
            if layer <= top:
                rows = batch.rows(list(range(len(stream))))
                cache = recording.cache(texts[: len(stream)], width, [layer])
                if trims and layer == top:
                    executor.keep_keys(rows.columns(slice(-read)), top, stream[:, :-read], cache)
                    rows, stream = rows.columns(slice(-read, None)), stream[:, -read:].contiguous()
                inside = [(site, layer) for site in recording.sites if site != STREAM]
                watchers = [(hook_name(*at), hooks[at]) for at in inside if at in hooks]
                stream = executor.run(
                    rows, watchers, entering=(layer, stream), stop=layer + 1, cache=cache
                )
            joined = [stream]
        return stream[:, -self.metric.width :]

    @torch.enable_grad()
    def _gradients(
        self, texts: Rows, width: int, runs: Rows
    ) -> dict[tuple[str, int], Activation | None]:
        recording, first = self.recording, min(self.recording.layers)
        batch, nudges = recording.batch(texts, width), {}

        def nudge(at: tuple[str, int], x: Activation, hook: Any) -> Activation:
            nudges[at] = torch.zeros_like(x, requires_grad=True)
            return x + nudges[at]

        places = [(site, layer) for site in recording.sites for layer in recording.layers]
        hooks = [(hook_name(*at), partial(nudge, at)) for at in places]
        if recording.whole:
            stream = recording.executor.run(batch, hooks)
        else:
            entering = first, recording.values[STREAM, first - 1][texts, -width:]
            cache = recording.cache(texts, width, range(first, recording.cfg.n_layers))
            stream = recording.executor.run(batch, hooks, entering=entering, cache=cache)
        total = self.metric(self.unembedding, stream[:, -self.metric.width :], batch, runs).sum()
        found = torch.autograd.grad(total, list(nudges.values()), allow_unused=True)
        return dict(zip(nudges, found, strict=True))

    def _fitting(
        self, lengths: Rows, tokens: Rows, depths: Float[Tensor, " row"], layers_held: int
    ) -> int:
        cfg, batching = self.recording.cfg, self.recording.executor.batching
        return batch_rows(cfg, batching, self.memory / layers_held, lengths, tokens, depths)


def batch_rows(
    cfg: Any,
    batching: Batching,
    memory: float,
    lengths: Rows,
    tokens: Rows,
    depths: Float[Tensor, " row"],
) -> int:
    """How many of these rows go in one batch, with `memory` bytes for a layer.

    The first has the most `tokens` to run, and the batch runs that many for every row. Unless the
    user gave a size, a row joins only while the tokens so wasted cost less than another call.
    """
    width = int(tokens[0])
    most = batching.size or max(1, 2 * batching.tokens // width)
    lengths, tokens, depths = lengths[:most], tokens[:most], depths[:most]
    fits, counts = lengths >= width, torch.arange(1, len(lengths) + 1)
    if batching.size is None:
        keys = lengths.cummax(0).values * counts
        per_key = cfg.n_heads * (8 * cfg.d_head + 4 * width)
        per_row = width * (16 * cfg.d_model + 6 * (cfg.d_mlp or 0))
        fits &= cfg.dtype.itemsize * (keys * per_key + per_row * counts) <= memory
        fits &= ((width - tokens) * depths).cumsum(0) <= _CALL * batching.tokens
        fits &= (keys <= 2 * batching.keys) | (batching.device.type != "cpu")
    return int(fits.cumprod(0).sum())


def _of_rows(swaps: Swaps, rows: Int[Tensor, " batch"], count: int, width: int) -> Swaps:
    """The swaps of these rows in their last `width` tokens, with rows numbered as in the batch."""
    place = torch.full((count,), -1).index_put((rows,), torch.arange(len(rows)))
    swaps = swaps._replace(row=place[swaps.row])
    return swaps.take((swaps.row >= 0) & (swaps.token >= -width))
