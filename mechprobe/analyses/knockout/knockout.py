"""`knockout`: what does an example's metric lose when a position can't attend to a source?"""

from collections.abc import Iterable
from dataclasses import dataclass

import xarray as xr

from mechprobe.analyses.analysis import Analysis, Cost, result_bytes
from mechprobe.analyses.knockout.routes import Routes, knock_out
from mechprobe.analyses.patching.patcher import BATCH, RECORDING
from mechprobe.analyses.scoring import MetricLike, change_in, check_metric, opening_notes
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST, Positions, PositionsLike, as_positions
from mechprobe.locations.windows import as_window, window_notes
from mechprobe.models.loading.load import ModelSource
from mechprobe.prompts.sources import source_names
from mechprobe.results.schema import Axis
from mechprobe.tasks.task import Task

_DEFINITION = (
    "In every head of a window of layers, the position is kept from attending to the source. The "
    "score is how far that moves the metric of each example's own answer."
)


def knockout(
    model: ModelSource,
    task: Task,
    layers: int | str | Iterable[int] | None = None,
    positions: PositionsLike = LAST,
    sources: PositionsLike = None,
    window: int = 1,
    *,
    metric: MetricLike = None,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Map how much the answer depends on attention from each position to each source, by layer.

    At each cell, the attention scores from the position to the source are -∞ in every head. The
    score is the change in each example's own metric, so it needs no pairs.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task, with answers.
        layers: As in `capture`, like `edits`, `template`, `drop_unmatched` and `batch_size`.
        positions: The tokens that attend. All of a span's are blocked at once.
        sources: The tokens that they attend to: spans, `"question"`, `"last"` or tokens' numbers.
            The default is each span that every example has.
        window: Block this many layers at once, centred on each of `layers`.
        metric: As in `patch`. `kl` is minus the divergence from the unblocked prediction.
        seed: Fixes the whole-map test.
        memory_gb: The memory for recorded activations and for batches.
        progress: Show progress on standard error.

    Returns:
        A dataset with the metric's change, `low`, `high` and `p_value` by layer, position and
        source; `pointwise` for each example; and `intact`, its metric with nothing blocked.

    Raises:
        MechprobeError: An example has no answer, a source comes after the positions, or a token
            would have nothing left to attend to.

    Example:
        mp.knockout(model, task, sources=["answer"], window=5)
    """
    analysis = KnockoutMap(
        None,
        layers,
        positions,
        template=template,
        drop_unmatched=drop_unmatched,
        sources=sources,
        window=window,
        metric=metric,
        seed=seed,
    )
    return analysis(model, task, edits, batch_size, memory_gb, progress)


@dataclass(frozen=True, kw_only=True)
class KnockoutMap(Analysis):
    """`knockout` as a value, with that function's options. `Knockout` is the edit."""

    sources: PositionsLike = None
    window: int = 1
    metric: MetricLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sites:
            raise MechprobeError(
                "A knockout acts on attention, and takes no sites. Leave them out."
            )
        check_metric(self.metric)
        vars(self).update(
            positions=self.positions or LAST,
            sources=as_positions(self.sources, "sources"),
            window=as_window(self.window),
        )

    @property
    def name(self) -> str:
        return "knockout"

    def positions_used(self) -> list[Positions]:
        return [self.positions, as_positions(self.sources)]

    def routes(self, setup: Setup) -> Routes:
        """What is blocked at each cell."""
        return Routes(setup, as_positions(self.sources), self.window, self.metric)

    def check(self, setup: Setup) -> None:
        self.routes(setup)

    def cost(self, setup: Setup) -> Cost:
        routes = self.routes(setup)
        recorded = min(len(routes.texts) * routes.text_bytes, RECORDING * DEFAULT_MEMORY_GB * 1e9)
        return Cost(
            tokens=round(routes.total_tokens),
            memory=round(max(recorded, routes.text_bytes) * (1 + BATCH / RECORDING)),
            disk=result_bytes(routes.shape.numel(), len(setup.task)),
        )

    def run(self, study: Study) -> xr.Dataset:
        routes = self.routes(study)
        intact, changes = knock_out(study, routes)
        notes = [*study.answers.notes, *opening_notes(routes.metric, "examples"), *routes.notes]
        result = self.result(
            study,
            change_in(routes.metric, _DEFINITION),
            changes,
            [*study.axes()[1:], Axis("source", source_names(routes.sources))],
            window=self.window,
            join=study.answers.join,
            notes=[*window_notes(self.window), *notes],
            **study.at_positions(study.located),
        )
        return result.assign(intact=("example", intact.double().numpy()))
