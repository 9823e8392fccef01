"""Blocking each route in turn.

Nothing before a route's first layer or its position can change, so each runs from there on, over
the keys and values that were recorded with nothing blocked.
"""

import itertools

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.patcher import BATCH, RECORDING, SCORES, Advance
from mechprobe.analyses.patching.recording import (
    Recording,
    Text,
    in_slices,
    needs_whole_passes,
    recorded_bytes,
)
from mechprobe.analyses.patching.reruns import batch_rows
from mechprobe.analyses.scoring import MetricLike, make_metric
from mechprobe.analyses.study import Setup, Study
from mechprobe.edits.knockout import (
    blocking,
    check_can_block,
    check_something_left,
    through_opening,
)
from mechprobe.engine.memory import allocate, working_bytes
from mechprobe.engine.metrics import Rows
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError, within_memory
from mechprobe.locations.positions import Positions
from mechprobe.locations.sites import STREAM
from mechprobe.locations.windows import window_around
from mechprobe.progress import progress_bar
from mechprobe.prompts.sources import check_sight, in_sight, locate_sources


class Routes:
    """A route is a window of layers, a position and a source. This needs no weights.

    `queries` and `keys` are the tokens of each position and source, in each of the metric's runs.
    """

    def __init__(self, setup: Setup, sources: Positions, window: int, metric: MetricLike) -> None:
        prompts, answers, depth = setup.prompts, setup.answers, setup.cfg.n_layers
        self.sources = sources or tuple(name for name, own in prompts.spans.items() if all(own))
        if not self.sources:
            raise MechprobeError(
                f'Task "{setup.task.name}" has no span to block attention to. Make one of a column '
                "with --spans, or give sources as last or as tokens' numbers."
            )
        at, keys = setup.located.ranges, locate_sources(prompts, self.sources)
        self.notes = check_sight(seen := in_sight(at, keys), self.sources)
        for source in keys.split(1, 1):
            check_something_left(prompts, at[..., 0].amin(1), source)
        self.windows = [window_around(layer, window, depth) for layer in setup.layers]
        self.shape = torch.Size([len(self.windows), *seen.shape[1:]])

        self.metric = make_metric(metric, setup, range(len(at)), answers.own, answers.rivals)
        rows, ends = self.metric.rows, torch.tensor(prompts.lengths)[self.metric.rows]
        self.texts = list(map(Text, rows.tolist(), self.metric.appended))
        self.lengths = ends + torch.tensor([len(text.appended) for text in self.texts])
        self.queries, self.keys = (through_opening(x[rows], ends, torch.inf) for x in (at, keys))
        self.seen = seen[rows]

        whole = needs_whole_passes(setup.cfg, all(edit.accepts_padding for edit in setup.edits))
        # What must run again: of the tokens at each position, and of the layers at each window.
        self.widths = self.lengths[:, None] - at[rows, :, 0] * (not whole)
        self.depths = [1 - layers.start / depth * (not whole) for layers in self.windows]
        again = float((self.widths * self.seen.sum(2)).sum()) * sum(self.depths)
        self.total_tokens = again + int(self.lengths.sum())
        longest, widest = int(self.lengths.max()), int(self.widths.max())
        self.text_bytes = recorded_bytes(setup.cfg, (), 0, longest, widest)


@torch.no_grad()
def knock_out(
    study: Study, routes: Routes
) -> tuple[Float[Tensor, " example"], Float[Tensor, "example layer position source"]]:
    """Each example's metric with nothing blocked, and its change at each route."""
    check_can_block(study.model, set().union(*routes.windows))
    metric, count, memory_gb = routes.metric, len(study.task), study.runtime.memory_gb
    intact = torch.zeros(count)
    changes = allocate((count, *routes.shape), torch.float32, SCORES * memory_gb)
    memory = working_bytes(study.model, memory_gb * 1e9)
    room = RECORDING * memory / routes.text_bytes * count / len(routes.texts)

    def part(examples: slice) -> None:
        runs = metric.runs(torch.arange(count)[examples])
        before, found = _Blocker(study, routes, runs, memory, advance).measure()
        intact[examples] = metric.combine(before, runs)
        changes[examples] = metric.change(before, found, runs)
        for example, *_ in (~changes[examples].isfinite()).nonzero()[:1].tolist():
            raise MechprobeError(
                f"{study.task.where(examples.start + example)}: the logits are not finite. "
                "Check the edits, or set a wider dtype."
            )

    remedy = "Use more gpus or a smaller dtype"
    with (
        progress_bar("Knocking out", routes.total_tokens, study.runtime.progress) as advance,
        within_memory(f'run one example of "{study.task.name}"', remedy),
    ):
        in_slices(count, lambda start: int(room), part)
    return intact, changes


class _Blocker:
    """Some of the metric's runs, which are the `texts` of one recording in their order."""

    def __init__(
        self, study: Study, routes: Routes, runs: Rows, memory: float, advance: Advance
    ) -> None:
        self.routes, self.runs, self.advance = routes, runs, advance
        self.executor, self.head = study.executor, Unembedding(study.executor)
        self.cfg, self.memory = study.cfg, BATCH * memory
        texts, widest = [routes.texts[run] for run in runs.tolist()], int(routes.widths[runs].max())
        firsts = sorted({layers.start for layers in routes.windows})
        self.recording = Recording(
            study.executor, texts, (), firsts, widest, RECORDING * memory, advance
        )

    def measure(self) -> tuple[Float[Tensor, " run"], Float[Tensor, "run layer position source"]]:
        """Each run's metric, and its changes."""
        routes, every = self.routes, torch.arange(len(self.runs))
        final = self.recording.final[:, -routes.metric.width :]
        routes.metric.refer(self.runs, final)
        before = routes.metric(self.head, final, self.recording.batch(every, 1), self.runs)
        after = before[:, None, None, None].repeat(1, *routes.shape)
        for window, position in itertools.product(*map(range, routes.shape[:2])):
            self._block_each(window, position, after[:, window, position])
        return before, after - before[:, None, None, None]

    def _block_each(self, window: int, position: int, into: Float[Tensor, "run source"]) -> None:
        routes, batching = self.routes, self.executor.batching
        texts, sources = routes.seen[self.runs, position].nonzero().T
        widths, order = routes.widths[self.runs[texts], position].sort(descending=True, stable=True)
        depths = torch.full(widths.shape, routes.depths[window])
        rows = self.recording.lengths[texts[order]], widths, depths

        def size(start: int) -> int:
            return batch_rows(self.cfg, batching, self.memory, *(each[start:] for each in rows))

        def work(part: slice) -> None:
            own, width = (texts[order[part]], sources[order[part]]), int(widths[part.start])
            into[own] = self._blocked(routes.windows[window], position, *own, width)
            self.advance(float((widths * depths)[part].sum()))

        in_slices(len(order), size, work)

    def _blocked(
        self, layers: range, position: int, texts: Rows, sources: Rows, width: int
    ) -> Float[Tensor, " row"]:
        routes, recording, runs = self.routes, self.recording, self.runs[texts]
        batch, (start, stop) = recording.batch(texts, width), routes.queries[runs, position].T
        queries = (start[:, None] <= batch.index) & (batch.index < stop[:, None])
        keys = routes.keys[runs, sources, None]
        if recording.whole:
            stream = self.executor.run(batch, blocking(batch, layers, queries, keys))
        else:
            stream = recording.values[STREAM, layers.start - 1][texts, -width:]
            for layer in range(layers.start, self.cfg.n_layers):
                stream = self.executor.run(
                    batch,
                    blocking(batch, [layer] * (layer in layers), queries, keys),
                    entering=(layer, stream),
                    stop=layer + 1,
                    cache=recording.cache(texts, width, [layer]),
                )
        # A shorter run's first token stands in for those that only longer runs are scored at.
        last = torch.arange(width - routes.metric.width, width).clamp(min=0)
        return routes.metric(self.head, stream[:, last], batch, runs)
