"""`patch`: does the answer depend on this place? A pair's score is a change in logit difference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import xarray as xr

from mechprobe.analyses.analysis import Analysis, Cost, result_bytes
from mechprobe.analyses.patching.pairs import Pair, as_pairs, make_pairs
from mechprobe.analyses.patching.patcher import BATCH, RECORDING, Patcher
from mechprobe.analyses.patching.plan import Plan, Together
from mechprobe.analyses.patching.screening import Screened, screen, screening_tokens
from mechprobe.analyses.patching.shares import distinguishes, pointwise_shares
from mechprobe.analyses.patterns import with_patterns
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.arguments import as_indices, choose
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import Cells
from mechprobe.locations.positions import PositionsLike, as_positions, each_position
from mechprobe.models.load import ModelSource, load_model
from mechprobe.results.metric import Metric
from mechprobe.results.schema import build_result
from mechprobe.stats.intervals import interval
from mechprobe.stats.whole_map import summarize_scores
from mechprobe.tasks.task import ProbeTask, Task

METHODS = ("exact", "screened")

CHANGE = Metric(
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
        cells=Cells(sites, layers, positions),
        template=template,
        drop_unmatched=drop_unmatched,
        pairs=None if pairs is None else as_pairs(pairs),
        method=method,
        together=cast(Together, together),
        max_pairs=max_pairs,
        seed=seed,
    )
    runtime = Runtime(batch_size, memory_gb, progress)
    return analysis.on(Study(load_model(model), task, edits, analysis, runtime))


@dataclass(frozen=True, kw_only=True)
class Patch(Analysis):
    """The options of `patch`."""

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
        if self.cells.positions not in (None, every):
            raise MechprobeError("The sets of together name the positions. Leave positions out.")
        vars(self).update(together=sets, cells=Cells(self.cells.sites, self.cells.layers, every))

    def plan(self, setup: Setup) -> Plan:
        """The pairs and their tokens."""
        return Plan(setup, make_pairs(setup, self.pairs, self.max_pairs, self.seed), self.together)

    def check(self, setup: Setup) -> None:
        self.plan(setup)

    def cost(self, setup: Setup) -> Cost:
        plan, everything = self.plan(setup), slice(None)
        exact = self.method == "exact"
        tokens = plan.total_tokens(torch.arange(plan.size)) if exact else screening_tokens(plan)
        recorded = len(plan.texts(everything)) * plan.text_bytes
        usual = min(recorded, max(2 * plan.text_bytes, RECORDING * DEFAULT_MEMORY_GB * 1e9))
        return Cost(
            tokens=round(tokens) + plan.recorded_tokens(everything),
            memory=round(usual * (1 + BATCH / RECORDING)),
            disk=result_bytes(plan.size, len(plan.pairs)),
        )

    def run(self, study: Study) -> xr.Dataset:
        patcher, screened = self.measure(study)
        result = self.result(patcher, screened)
        return with_patterns(result, study, patcher.plan.located, patcher.plan.pairs.recipients)

    @torch.inference_mode(False)  # Screening takes gradients, whatever mode the caller is in.
    def measure(self, study: Study) -> tuple[Patcher, Screened]:
        """A patcher with every cell's scores."""
        patcher = Patcher(study, self.plan(study))
        if self.method == "screened":
            return patcher, screen(patcher, self.seed)
        patcher.measure(torch.arange(patcher.plan.size))
        return patcher, Screened(torch.ones(patcher.plan.size, dtype=torch.bool))

    def result(self, patcher: Patcher, screened: Screened) -> xr.Dataset:
        """What those scores say of each cell."""
        study, plan, pairs = patcher.study, patcher.plan, patcher.plan.pairs
        summary = summarize_scores(patcher.scores, pairs.groups, self.seed, two_sided=True)
        shares = pointwise_shares(patcher.scores, patcher.total, patcher.blank())
        names = (CHANGE.name, "low", "high", "p_value", "share", "share_low", "share_high")
        measures = dict(zip(names, (*summary, *interval(shares, pairs.groups)), strict=True))
        measures["measured"] = screened.measured
        attributes = study.attributes(pairs.recipients[0])
        attributes["warnings"] += pairs.warnings
        attributes |= {
            "protocol": self.name,
            "analysis": self.name,
            "method": self.method,
            "seed": self.seed,
            "last_position": plan.located.last,
            "distinguishes": int(distinguishes(patcher.total, pairs.groups)),
            "notes": plan.notes(),
        }
        if self.method == "screened":
            attributes["notes"].append(screened.note())
            attributes |= {"screening_error": screened.error, "screening_sample": screened.sample}
        result = build_result(
            {name: values.reshape(plan.shape) for name, values in measures.items()},
            patcher.scores.view(len(pairs), *plan.shape).numpy(),
            metric=CHANGE,
            unit="pair",
            sites=study.sites,
            layers=study.layers,
            positions=plan.located.numbers,
            tokens=plan.located.tokens,
            roles=plan.located.roles,
            heads=study.heads,
            attributes=attributes,
            **_described(plan),
        )
        result = result.assign_coords(
            donor=("pair", pairs.donors), recipient=("pair", pairs.recipients)
        )
        return result.assign(
            total=("pair", patcher.total.double().numpy()),
            pairs_left_out=("position", (~plan.aligned).sum(0).numpy()),
        )


def _described(plan: Plan) -> dict[str, Any]:
    """The pairs, as `build_result` takes examples. Each has its recipient's row and excerpt."""
    task, pairs, examples = plan.setup.task, plan.pairs, plan.setup.examples()
    if isinstance(task, ProbeTask):
        answers = [aliases[0].strip() for aliases in task.answers or ()]
    else:
        answers = list(map(str, task.answer_ids))
    both = zip(pairs.donors, pairs.recipients, strict=True)
    return {
        "labels": [f"{answers[d]} \N{RIGHTWARDS ARROW} {answers[r]}" for d, r in both],
        "groups": pairs.groups,
        "rows": examples["rows"] and [examples["rows"][i] for i in pairs.recipients],
        "excerpts": [examples["excerpts"][i] for i in pairs.recipients],
    }
