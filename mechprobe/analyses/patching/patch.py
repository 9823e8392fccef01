"""`patch`: does the answer depend on this place? A pair's score is a change in a metric."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import xarray as xr

from mechprobe.analyses.analysis import Cost, result_bytes
from mechprobe.analyses.attention import with_patterns
from mechprobe.analyses.patching.alignment import Alignment, Together
from mechprobe.analyses.patching.along import (
    LEARNED,
    MEAN,
    PROBE,
    as_along,
    check_along,
    name_of,
    with_shares,
    write_along,
)
from mechprobe.analyses.patching.attribution import Screened, screen, screening_tokens
from mechprobe.analyses.patching.learned import learning_tokens
from mechprobe.analyses.patching.noise import DRAWS, with_noise
from mechprobe.analyses.patching.pairing import Pairing
from mechprobe.analyses.patching.pairs import MODES, Pair, as_pairs, pair_axis, pair_up
from mechprobe.analyses.patching.patcher import BATCH, RECORDING, Patcher
from mechprobe.analyses.patching.shares import distinguishes
from mechprobe.analyses.patching.sources import SOURCE_SITES, SourceAlignment
from mechprobe.analyses.patching.twins import where_twins_differ
from mechprobe.analyses.scoring import MetricLike, change_in
from mechprobe.analyses.study import Edits, Setup, Study, Twins
from mechprobe.arguments import as_indices, choose
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import (
    TWINS_DIFFER,
    Positions,
    PositionsLike,
    as_positions,
    each_position,
    format_positions,
    spans_in,
)
from mechprobe.locations.sites import site_axis
from mechprobe.locations.windows import as_window
from mechprobe.models.loading.load import ModelSource
from mechprobe.progress import stage
from mechprobe.results.measures import DIRECTIONS
from mechprobe.stats.intervals import ratio_interval
from mechprobe.tasks.task import Task

METHODS = ("exact", "screened")

_DEFINITION = (
    "The recipient runs with one cell's activation taken from the donor. The score is how far "
    "that moves the metric, which is of the {} answer."
)


def patch(
    model: ModelSource,
    task: Task,
    sites: str | Iterable[str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    positions: PositionsLike = None,
    pairs: Iterable[Pair] | None = None,
    method: str = "exact",
    *,
    metric: MetricLike = None,
    mode: str = "denoising",
    together: bool | Mapping[str, PositionsLike] = False,
    along: Any = None,
    sources: PositionsLike = None,
    window: int = 1,
    noise: PositionsLike = None,
    draws: int = DRAWS,
    max_pairs: int | None = None,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Map how much the answer depends on each site, layer and position.

    In each pair, the *recipient* runs with one cell's activation taken from the *donor*. The score
    is the change in a metric of the donor's answer, weighed against the recipient's. In a task with
    `corrupted` prompts each row is a pair: its clean prompt is the donor, and its answer is weighed
    against its rival.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task, with answers.
        sites: As in `capture`, like `layers`, `edits`, `template`, `drop_unmatched` and
            `batch_size`. A patch comes after the edits.
        positions: As in `capture`, but all of a span's tokens are patched. A pair whose spans
            differ in length is left out of that position. The default adds `twins_differ`, the
            place where they do, which is patched whatever its lengths.
        pairs: A list of `(donor, recipient)`, as example numbers. By default, examples of one
            group with different answers are paired, in both directions.
        method: `exact`, or `screened`: estimate every cell by gradient, and measure exactly those
            that could matter.
        metric: `logit_diff` or `prob_diff`, of any of the answer's aliases against any of the
            rival's, at the token where they part; `log_prob`, of the whole answer; `kl`, minus the
            divergence from the donor's prediction; or a function from float32 logits
            `[row, vocab]` and each row's example number to a score for each row. The default is
            `logit_diff`, or `log_prob` where the answer has nothing to be weighed against.
        mode: `denoising`; or `noising`, which scores the recipient's answer, and so makes a
            corrupted prompt the donor.
        together: Patch all the positions at once, as one. With `"all"`, that is every token.
            Or, in place of `positions`, several such sets by name:
            `{"names": ["first", "second"], "last": "last"}`.
        along: Swap only a subspace: that of the labels' means, `"mean"`; of the probe's weights,
            `"probe"`; one that is `"learned"` by distributed alignment search; a `"random"` one; or
            the span of a vector or an array `[k, d]`. None is fitted on a pair's own group. Given a
            list, the score is the first's, and each has its share, such as `probe_share`.
        sources: Spans, `"question"`, `"last"` or tokens' numbers. At each, the head sees the
            donor's keys and values at that source alone. It adds the dimension `source`. The site
            is `head_out`, or `attn_out` for all of a layer's heads at once.
        window: Patch this many layers at once, centred on each of `layers`.
        noise: A span, or any positions. In place of pairs, each prompt is the donor for itself
            with noise on those tokens' embeddings, of 3 times their standard deviation.
        draws: A score is the mean over this many draws of the noise.
        max_pairs: Take at most this many pairs, spread over the groups.
        seed: Fixes any sample of pairs or cells, the noise, and the whole-map test.
        memory_gb: The memory for recorded activations and for batches.
        progress: Show progress on standard error.

    Returns:
        A dataset with the metric, `low`, `high`, `p_value`, `share` and `measured` for each
        cell, and `pointwise` and `total` for each pair. `total` is the change when the whole
        prompt is the donor's, and `share` is the mean score over the mean total. With `along`,
        `whole_share` is the whole cell's.

    Raises:
        MechprobeError: An example has no answer, or a pair's answers are equal, or one starts the
            other; or a source comes after the positions.

    Example:
        mp.patch(model, task, "attn_out", positions="last", max_pairs=12).share
    """
    analysis = Patch(
        sites,
        layers,
        positions,
        template=template,
        drop_unmatched=drop_unmatched,
        pairs=None if pairs is None else as_pairs(pairs),
        method=method,
        metric=metric,
        mode=mode,
        together=cast(Together, together),
        along=along,
        sources=sources,
        window=window,
        noise=noise,
        draws=draws,
        max_pairs=max_pairs,
        seed=seed,
    )
    return analysis(model, task, edits, batch_size, memory_gb, progress)


@dataclass(frozen=True, kw_only=True)
class Patch(Pairing):
    """`patch` as a value, with that function's options."""

    method: str = "exact"
    mode: str = "denoising"
    together: Together = False
    along: Any = None
    sources: Any = None
    window: int = 1
    noise: Any = None
    draws: int = DRAWS

    def __post_init__(self) -> None:
        super().__post_init__()
        choose("method", self.method, METHODS)
        choose("mode", self.mode, MODES)
        self._take_routes()
        vars(self).update(along=as_along(self.along))
        if self.along and (self.sources or self.noise or self.window > 1):
            raise MechprobeError(
                "along swaps a subspace of one cell between two prompts. Leave out sources, window "
                "and noise."
            )
        if isinstance(self.together, Mapping):
            self._take_sets(self.together)
        else:
            vars(self).update(together=bool(self.together))

    def _take_routes(self) -> None:
        (draws,) = as_indices("draws", [self.draws])
        sources, noise = as_positions(self.sources, "sources"), as_positions(self.noise, "noise")
        sites: Any = self.sites or (SOURCE_SITES[:1] if sources else None)
        window = as_window(self.window)
        vars(self).update(sites=sites, sources=sources, window=window, noise=noise, draws=draws)
        if draws < 1:
            raise MechprobeError(f"draws can't be {draws}. Give 1 or more.")
        if draws != DRAWS and not noise:
            raise MechprobeError("draws counts the draws of the noise. Give noise too.")
        if noise and self.pairs is not None:
            raise MechprobeError("With noise, each prompt is paired with itself. Leave pairs out.")
        if sources and (len(sites) > 1 or sites[0] not in SOURCE_SITES or window > 1):
            raise MechprobeError(
                "sources are what one layer's attention reads. Choose head_out or attn_out as the "
                "site, with no window."
            )
        if window > 1 and sites and (part := site_axis(sites[0])):
            raise MechprobeError(
                f"A {part} is in one layer, so {sites[0]} takes no window. "
                "Choose attn_out or mlp_out."
            )

    def _take_sets(self, given: Mapping[str, PositionsLike]) -> None:
        sets = {str(name): as_positions(positions) for name, positions in given.items()}
        if not sets or None in sets.values():
            raise MechprobeError('Give each set of together its positions: {"name": ["last"]}.')
        every = as_positions([one for each in sets.values() for one in each_position(each)])
        if self.positions not in (None, every):
            raise MechprobeError("The sets of together name the positions. Leave positions out.")
        vars(self).update(together=sets, positions=every)

    def positions_used(self) -> list[Positions]:
        return [self.positions, self.sources, self.noise]

    @property
    def twins(self) -> Twins | None:
        usual = not (self.positions or self.together or self.sources)
        if self.noise or not (usual or TWINS_DIFFER in spans_in(self.positions)):
            return None
        return partial(where_twins_differ, self.pairs, self.seed)

    @property
    def screens(self) -> bool:
        """Under noise or in a window, every cell changes too much for a gradient to estimate."""
        return self.method == "screened" and self.window == 1 and not self.noise

    def align(self, setup: Setup) -> Alignment:
        """The pairs and their tokens."""
        metric, seed, noised = self.metric, self.seed, bool(self.noise)
        pairs = pair_up(setup, metric, self.pairs, self.max_pairs, self.mode, seed, noised)
        if noised:
            pairs = with_noise(pairs, metric, self.noise, self.draws, seed)
        if self.sources:
            return SourceAlignment(pairs, self.together, self.sources)
        return Alignment(pairs, self.together, self.window)

    def check(self, setup: Setup) -> None:
        aligned = self.align(setup)
        if self.along:
            check_along(self.along, setup, aligned)

    def cost(self, setup: Setup) -> Cost:
        aligned, everything = self.align(setup), slice(None)
        exact = not self.screens
        tokens = (
            aligned.total_tokens(torch.arange(aligned.size)) if exact else screening_tokens(aligned)
        )
        along = self.along or ()
        tokens += len(along) * tokens + (learning_tokens(aligned) if LEARNED in along else 0)
        tokens += sum(setup.prompts.lengths) * (MEAN in along or PROBE in along)
        recorded = len(aligned.texts(everything)) * aligned.text_bytes
        usual = min(recorded, max(2 * aligned.text_bytes, RECORDING * DEFAULT_MEMORY_GB * 1e9))
        return Cost(
            tokens=round(tokens) + aligned.recorded_tokens(everything),
            memory=round(usual * (1 + BATCH / RECORDING)),
            disk=result_bytes(aligned.size, len(aligned.pairs)),
        )

    @torch.inference_mode(False)  # Learning takes gradients, whatever mode the caller is in.
    def run(self, study: Study) -> xr.Dataset:
        patcher, screened = self.measure(study)
        result = (
            self._along(study, patcher) if self.along else self.mapped(study, patcher, screened)
        )
        aligned = patcher.aligned
        return with_patterns(result, patcher.study, aligned.located, aligned.pairs.recipients)

    @torch.inference_mode(False)  # So does screening.
    def measure(self, study: Study) -> tuple[Patcher, Screened]:
        """A patcher with every whole cell's scores."""
        return self._filled(Patcher(self.align(study)))

    def _filled(self, patcher: Patcher) -> tuple[Patcher, Screened]:
        if self.screens:
            return patcher, screen(patcher, self.seed)
        patcher.measure(torch.arange(patcher.aligned.size))
        return patcher, Screened(torch.ones(patcher.aligned.size, dtype=torch.bool))

    def _along(self, study: Study, whole: Patcher) -> xr.Dataset:
        """The first direction's map, with the shares of all of them and of the whole cell."""
        patchers, result = {"whole": whole}, None
        for direction in self.along:
            with stage(f"Along {DIRECTIONS[name_of(direction)]}"):
                write = write_along(direction, study, whole, self.seed)
                patcher, screened = self._filled(whole.writing(write))
            result = self.mapped(study, patcher, screened) if result is None else result
            patchers[name_of(direction)] = patcher
        assert result is not None
        return with_shares(result, patchers, self.seed)

    def mapped(self, study: Study, patcher: Patcher, screened: Screened) -> xr.Dataset:
        """What those scores say of each cell."""
        aligned, pairs = patcher.aligned, patcher.aligned.pairs
        shares = ratio_interval(patcher.scores, patcher.total, pairs.groups)
        values = dict(zip(("share", "share_low", "share_high"), shares, strict=True))
        values["measured"] = screened.measured
        edited = patcher.study.under(study.edits)  # Noise is no edit of the user's.
        about: dict[str, Any] = edited.at_positions(aligned.located) | {
            "prompt": "".join(patcher.study.prompts.pieces[pairs.recipients[0]]),
            "warnings": pairs.warnings,
            "method": self.method,
            "mode": self.mode,
            "join": study.answers.join,
            "distinguishes": int(distinguishes(patcher.total, pairs)),
            "notes": aligned.notes(),
        }
        about |= {"window": self.window} if self.window > 1 else {}
        about |= {"noise": format_positions(self.noise), "draws": self.draws} if self.noise else {}
        if self.method == "screened":
            about["notes"].append(screened.note())
            about |= {"screening_error": screened.error, "screening_sample": screened.sample}
        whose = "recipient's" if self.mode == "noising" else "donor's"
        result = self.result(
            study,
            change_in(pairs.metric, _DEFINITION.format(whose)),
            patcher.scores.view(len(pairs), *aligned.shape),
            aligned.axes,
            units=pair_axis(pairs, len(study.task)),
            values={name: column.reshape(aligned.shape) for name, column in values.items()},
            **about,
        )
        axis, _, left_out = aligned.left_out()
        return result.assign(
            total=("pair", patcher.total.double().numpy()),
            pairs_left_out=(axis, left_out.numpy()),
        )
