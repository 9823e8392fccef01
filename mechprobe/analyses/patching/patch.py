"""`patch`: does the answer depend on this place? A pair's score is a change in logit difference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
import xarray as xr

from mechprobe.analyses.analysis import Analysis, Cost, result_bytes
from mechprobe.analyses.attention import with_patterns
from mechprobe.analyses.patching.alignment import Alignment, Together
from mechprobe.analyses.patching.attribution import Screened, screen, screening_tokens
from mechprobe.analyses.patching.pairs import Pair, as_pairs, make_pairs
from mechprobe.analyses.patching.patcher import BATCH, RECORDING, Patcher
from mechprobe.analyses.patching.shares import distinguishes
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.arguments import as_indices, choose
from mechprobe.engine.metrics import LogitDiff
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import PositionsLike, as_positions, each_position
from mechprobe.models.loading.load import ModelSource
from mechprobe.results.measures import Measure
from mechprobe.results.schema import Axis, unit_axis
from mechprobe.stats.intervals import ratio_interval
from mechprobe.tasks.task import Task

METHODS = ("exact", "screened")

CHANGE = Measure(
    "logit_diff",
    "nats",
    "Change in logit difference",
    two_sided=True,
    definition="The recipient runs with one cell's activation taken from the donor. The score is "
    "how far that raises the logit of the donor's answer over that of the recipient's.",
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
    together: bool | Mapping[str, PositionsLike] = False,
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
    is the change in logit(donor's answer) - logit(recipient's answer), in nats, at the first token
    where the two answers differ.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task, with answers.
        sites: As in `capture`, like `layers`, `edits`, `template`, `drop_unmatched` and
            `batch_size`. A patch comes after the edits.
        positions: As in `capture`, but all of a span's tokens are patched. A pair whose spans
            differ in length is left out of that position.
        pairs: A list of `(donor, recipient)`, as example numbers. By default, examples of one
            group with different answers are paired, in both directions.
        method: `exact`, or `screened`: estimate every cell by gradient, and measure exactly those
            that could matter.
        together: Patch all the positions at once, as one. With `"all"`, that is every token.
            Or, in place of `positions`, several such sets by name:
            `{"names": ["first", "second"], "last": "last"}`.
        max_pairs: Take at most this many pairs, spread over the groups.
        seed: Fixes any sample of pairs or cells, and the whole-map test.
        memory_gb: The memory for recorded activations and for batches.
        progress: Show progress on standard error.

    Returns:
        A dataset with `logit_diff`, `low`, `high`, `p_value`, `share` and `measured` for each
        cell, and `pointwise` and `total` for each pair. `total` is the change when the whole
        prompt is the donor's, and `share` is the mean score over the mean total.

    Raises:
        MechprobeError: An example has no answer, or a pair's answers are equal, or one starts the
            other.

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
        together=cast(Together, together),
        max_pairs=max_pairs,
        seed=seed,
    )
    return analysis(model, task, edits, batch_size, memory_gb, progress)


@dataclass(frozen=True, kw_only=True)
class Patch(Analysis):
    """`patch` as a value, with that function's options."""

    pairs: tuple[Pair, ...] | None = None
    method: str = "exact"
    together: Together = False
    max_pairs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        choose("method", self.method, METHODS)
        if isinstance(self.together, Mapping):
            self._take_sets(self.together)
        else:
            vars(self).update(together=bool(self.together))
        if self.max_pairs is not None:
            (most,) = as_indices("max_pairs", [self.max_pairs])
            vars(self).update(max_pairs=most)
            if most < 1:
                raise MechprobeError(f"max_pairs can't be {most}. Give 1 or more.")
        if self.pairs is not None:
            vars(self).update(pairs=as_pairs(self.pairs))
            if self.drop_unmatched:
                raise MechprobeError(
                    "Leaving out unmatched examples would change the numbers that pairs go by. "
                    "Leave them out of the task first, or let the pairs be made from its groups."
                )

    def _take_sets(self, given: Mapping[str, PositionsLike]) -> None:
        sets = {str(name): as_positions(positions) for name, positions in given.items()}
        if not sets or None in sets.values():
            raise MechprobeError('Give each set of together its positions: {"name": ["last"]}.')
        every = as_positions([one for each in sets.values() for one in each_position(each)])
        if self.positions not in (None, every):
            raise MechprobeError("The sets of together name the positions. Leave positions out.")
        vars(self).update(together=sets, positions=every)

    def align(self, setup: Setup) -> Alignment:
        """The pairs and their tokens."""
        pairs = make_pairs(setup, self.pairs, self.max_pairs, self.seed)
        return Alignment(setup, pairs, LogitDiff(pairs.contrasts), self.together)

    def check(self, setup: Setup) -> None:
        self.align(setup)

    def cost(self, setup: Setup) -> Cost:
        aligned, everything = self.align(setup), slice(None)
        exact = self.method == "exact"
        tokens = (
            aligned.total_tokens(torch.arange(aligned.size)) if exact else screening_tokens(aligned)
        )
        recorded = len(aligned.texts(everything)) * aligned.text_bytes
        usual = min(recorded, max(2 * aligned.text_bytes, RECORDING * DEFAULT_MEMORY_GB * 1e9))
        return Cost(
            tokens=round(tokens) + aligned.recorded_tokens(everything),
            memory=round(usual * (1 + BATCH / RECORDING)),
            disk=result_bytes(aligned.size, len(aligned.pairs)),
        )

    def run(self, study: Study) -> xr.Dataset:
        patcher, screened = self.measure(study)
        result = self.mapped(patcher, screened)
        return with_patterns(
            result, study, patcher.aligned.located, patcher.aligned.pairs.recipients
        )

    @torch.inference_mode(False)  # Screening takes gradients, whatever mode the caller is in.
    def measure(self, study: Study) -> tuple[Patcher, Screened]:
        """A patcher with every cell's scores."""
        patcher = Patcher(study, self.align(study))
        if self.method == "screened":
            return patcher, screen(patcher, self.seed)
        patcher.measure(torch.arange(patcher.aligned.size))
        return patcher, Screened(torch.ones(patcher.aligned.size, dtype=torch.bool))

    def mapped(self, patcher: Patcher, screened: Screened) -> xr.Dataset:
        """What those scores say of each cell."""
        study, aligned, pairs = patcher.study, patcher.aligned, patcher.aligned.pairs
        shares = ratio_interval(patcher.scores, patcher.total, pairs.groups)
        values = dict(zip(("share", "share_low", "share_high"), shares, strict=True))
        values["measured"] = screened.measured
        about = study.at_positions(aligned.located) | {
            "prompt": "".join(study.prompts.pieces[pairs.recipients[0]]),
            "warnings": pairs.warnings,
            "method": self.method,
            "distinguishes": int(distinguishes(patcher.total, pairs.groups)),
            "notes": aligned.notes(),
        }
        if self.method == "screened":
            about["notes"].append(screened.note())
            about |= {"screening_error": screened.error, "screening_sample": screened.sample}
        result = self.result(
            study,
            CHANGE,
            patcher.scores.view(len(pairs), *aligned.shape),
            aligned.axes,
            units=_pair_axis(aligned),
            values={name: column.reshape(aligned.shape) for name, column in values.items()},
            **about,
        )
        return result.assign(
            total=("pair", patcher.total.double().numpy()),
            pairs_left_out=("position", (~aligned.equal_width).sum(0).numpy()),
        )


def _pair_axis(aligned: Alignment) -> Axis:
    """Each pair has its recipient's row and excerpt, and its two answers as its label."""
    task, pairs, excerpts = aligned.setup.task, aligned.pairs, aligned.setup.excerpts
    both = zip(pairs.donors, pairs.recipients, strict=True)
    return unit_axis(
        [" → ".join(task.answer_of(i)[0].strip() for i in pair) for pair in both],
        pairs.groups,
        task.rows and [task.rows[i] for i in pairs.recipients],
        [excerpts[i] for i in pairs.recipients],
        "pair",
        donor=pairs.donors,
        recipient=pairs.recipients,
    )
