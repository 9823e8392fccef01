"""`circuit`: which edges are enough for the behaviour? It is scored on held-out pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import xarray as xr

from mechprobe.analyses.analysis import Cost, result_bytes
from mechprobe.analyses.circuits.attention import with_head_patterns
from mechprobe.analyses.circuits.checks import check_contrast, check_design, check_exact
from mechprobe.analyses.circuits.graph import Graph
from mechprobe.analyses.circuits.measures import (
    BY_SIZE,
    FAITHFULNESS,
    RANDOM,
    leading,
    mib_sizes,
    model_distance,
)
from mechprobe.analyses.circuits.plan import Plan
from mechprobe.analyses.circuits.runner import CPU_TOKENS, KEPT, Runner
from mechprobe.analyses.circuits.scoring import MOST_TESTED, RANDOM_DRAWS, HeldOut
from mechprobe.analyses.circuits.search import GRADIENT_STEPS, Search, as_kept, search_passes
from mechprobe.analyses.circuits.stored import edges_in
from mechprobe.analyses.patching.pairing import Pairing
from mechprobe.analyses.patching.pairs import Pair, pair_up
from mechprobe.analyses.scoring import MetricLike
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.arguments import as_indices, choose
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB
from mechprobe.errors import MechprobeError
from mechprobe.models.loading.load import ModelSource
from mechprobe.results.schema import Axis
from mechprobe.storage.files import PathLike
from mechprobe.tasks.task import Task

METHODS = tuple(GRADIENT_STEPS)
# By default, the last four of these that the graph has room for.
_SIZES = (1, 2, 5, 10, 20, 50, 100, 200, 500)
# An edge's name and numbers in the result, and its entry in MIB's file.
_BYTES_PER_EDGE = 150


def circuit(
    model: ModelSource,
    task: Task,
    sizes: int | str | Iterable[int] | None = None,
    method: str = "learned",
    *,
    edges: Iterable[str] | PathLike | None = None,
    test_edges: bool = True,
    metric: MetricLike = None,
    pairs: Iterable[Pair] | None = None,
    max_pairs: int | None = None,
    edits: Edits = (),
    template: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Find the edges between heads and MLPs that are enough for the model's behaviour.

    The model runs on each pair's clean prompt, the donor. An edge outside the circuit carries what
    its sender gave on the corrupted one. Circuits are found on 60% of the groups, and scored on the
    others, or on the task's own test rows.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: Any task that `patch` takes.
        sizes: How many edges each circuit has: by default 50, 100, 200 and 500. `"mib"` gives the
            ten sizes of the Mechanistic Interpretability Benchmark, and so its score CMD.
        method: `learned` fits a mask over the edges. `eap-ig` and `eap` take those with the largest
            attribution, with and without integrated gradients.
        edges: A circuit of your own to score, on all pairs: names such as `"m0->a5.h5<q>"`, or a
            JSON file in MIB's format.
        test_edges: Take out each edge of the smallest faithful circuit, and test its effect.
        metric: As in `patch`, like `pairs`, `max_pairs`, `edits`, `template` and `batch_size`.
        seed: Fixes the held-out groups, the search, the random circuits and the tests.
        memory_gb: The memory for recorded activations and for batches.
        progress: Show progress on standard error.

    Returns:
        A dataset with `faithfulness`, `error` and `kl` by `size`, each with its interval, `kept` by
        size and `edge`, and `effect` by edge.

    Raises:
        MechprobeError: An edge is unknown, the model can't be split exactly into edges, or it
            doesn't tell the pairs apart.

    Example:
        mp.circuit(model, task, edges=["input->m0", "m0->logits"], max_pairs=12).faithfulness
    """
    options: dict[str, Any] = {"sizes": sizes, "edges": edges, "pairs": pairs}
    analysis = Circuit(
        template=template,
        method=method,
        test_edges=test_edges,
        metric=metric,
        max_pairs=max_pairs,
        seed=seed,
        **options,
    )
    return analysis(model, task, edits, batch_size, memory_gb, progress)


@dataclass(frozen=True, kw_only=True)
class Circuit(Pairing):
    """`circuit` as a value, with that function's options."""

    sizes: tuple[int, ...] | Literal["mib"] | None = None
    method: str = "learned"
    edges: tuple[str, ...] | None = None
    test_edges: bool = True

    maps_cells: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        choose("method", self.method, METHODS)
        if self.sizes is not None:
            vars(self).update(sizes=_as_sizes(self.sizes))
        if self.edges is not None:
            vars(self).update(edges=_as_edges(self.edges))
            if self.sizes is not None:
                raise MechprobeError("edges gives the circuit, and so its size. Leave sizes out.")

    def check_model(self, cfg: Any) -> None:
        super().check_model(cfg)
        check_design(cfg)
        self._sizes(Graph(cfg))

    def check(self, setup: Setup) -> None:
        self._split(self._plan(setup))

    def cost(self, setup: Setup) -> Cost:
        plan = self._plan(setup)
        (*halves, scored), sizes = self._split(plan), self._sizes(plan.graph)
        # At worst, the edges of the largest circuit are tested.
        tested = self.test_edges * max((n for n in sizes if n <= MOST_TESTED), default=0)
        passes = len(sizes) * (1 + RANDOM_DRAWS) + tested
        tokens: float = plan.recorded_tokens(plan.usable) + passes * plan.masked_tokens(scored)
        if finding := [pair for half in halves for pair in half]:
            searching = search_passes(self.method, len(sizes), len(finding))
            tokens += searching * plan.masked_tokens(finding) + 2 * plan.recorded_tokens(finding)
        widest, budget = max(plan.usable, key=plan.windows.__getitem__), DEFAULT_MEMORY_GB * 1e9
        one = plan.running_bytes([widest])
        running = min(one * CPU_TOKENS // plan.windows[widest], (1 - KEPT) * budget)
        memory = max(one, running) + min(plan.recorded_bytes(plan.usable), KEPT * budget)
        of_edges = plan.graph.size * _BYTES_PER_EDGE
        return Cost(
            round(tokens),
            round(memory) + of_edges,
            result_bytes(len(sizes), 2 * len(scored)) + of_edges,
        )

    @torch.inference_mode(False)  # The search takes gradients, whatever mode the caller is in.
    def run(self, study: Study) -> xr.Dataset:
        plan = self._plan(study)
        runner, graph = Runner(plan), plan.graph
        (*halves, scored), sizes = self._split(plan), self._sizes(graph)
        check_exact(runner, min(plan.usable, key=plan.unequal.__contains__))
        clean, corrupted = runner.ends([*halves, scored])
        check_contrast(runner, plan.usable, (clean - corrupted)[plan.usable])

        search = None
        if self.edges is None:
            search = Search(runner, halves, clean - corrupted, self.method, self.seed)
        circuits = (
            search.circuits(sizes)
            if search
            else [as_kept(graph.numbers(self.edges or ()), graph.size)]
        )
        held = HeldOut(runner, scored, clean[scored], corrupted[scored], self.seed)
        metric, pointwise, values = held.by_size(circuits)
        faithfulness = pointwise.double().mean(0).tolist()
        lead = leading(faithfulness)
        size, notes = sizes[lead], plan.notes()

        by_edge = {"attribution": search.attribution} if search else {}
        if self.test_edges and size > MOST_TESTED:
            notes.append(
                f"Each edge's test takes a pass over the pairs, so a circuit of over "
                f"{MOST_TESTED:,} edges gets none. Score a smaller one."
            )
        elif self.test_edges and size:
            by_edge |= held.effects(circuits[lead], metric[:, lead])
        if search:
            by_edge["halves"] = torch.stack(search.on_halves(size)).sum(0, dtype=torch.int8)

        about: dict[str, Any] = {
            "method": self.method if search else "given",
            "pair_metric": plan.metric.measure.name,
            "found_on": sum(map(len, halves)),
            "leading_size": size,
            "join": study.answers.join,
            "shown_as": "donor",
            "d_model": study.cfg.d_model,
            "prompt": "".join(plan.setup.prompts.pieces[plan.paired.donors[scored[0]]]),
        }
        if search and size:
            about["overlap"] = int((by_edge["halves"] == 2).sum()) / size
        if (cmd := model_distance(sizes, faithfulness, graph.size)) is not None:
            about["cmd"] = cmd
        result = self.result(
            study,
            FAITHFULNESS,
            pointwise,
            [Axis("size", sizes)],
            units=plan.axis(scored, len(study.task)),
            values=values,
            measures=(*BY_SIZE[1:], *RANDOM),
            notes=notes,
            warnings=[*plan.paired.warnings, *held.warnings()],
            **about,
        ).assign_coords(edge=graph.names())
        result = result.assign({name: ("edge", own.numpy()) for name, own in by_edge.items()})
        result = result.assign(
            kept=(("size", "edge"), torch.stack(circuits).numpy()),
            circuit_metric=(("pair", "size"), metric.numpy()),
            clean_metric=("pair", held.clean.numpy()),
            corrupted_metric=("pair", held.corrupted.numpy()),
        )
        return with_head_patterns(result, plan, scored)

    def _plan(self, setup: Setup) -> Plan:
        return Plan(pair_up(setup, self.metric, self.pairs, self.max_pairs, "denoising", self.seed))

    def _split(self, plan: Plan) -> Sequence[list[int]]:
        """The halves to find circuits on, if any are to be found; and then the pairs to score."""
        return plan.split(self.seed) if self.edges is None else [plan.usable]

    def _sizes(self, graph: Graph) -> list[int]:
        if self.edges is not None:
            return [len(set(graph.numbers(self.edges)))]
        if self.sizes is None:
            return sorted({min(size, graph.size) for size in _SIZES})[-4:]
        if self.sizes == "mib":
            return mib_sizes(graph.size)
        if wrong := [size for size in self.sizes if not 0 <= size <= graph.size]:
            raise MechprobeError(
                f"sizes can't hold {wrong[0]:,}: {graph.model} has {graph.size:,} edges. Give "
                f"numbers from 0 to {graph.size}."
            )
        return list(self.sizes)


def _as_sizes(given: Any) -> tuple[int, ...] | str:
    if isinstance(given, str):
        if given == "mib":
            return given
        given = [int(n) if n.strip().isdecimal() else n for n in given.split(",")]
    return tuple(sorted(as_indices("sizes", given)))


def _as_edges(given: Any) -> tuple[str, ...]:
    names: set[str] = set()
    for name in [given] if isinstance(given, str) or not isinstance(given, Iterable) else given:
        name = name.item() if isinstance(name, xr.DataArray) else name
        if not isinstance(name, str | Path):
            raise MechprobeError(f'edges can\'t hold {name!r}. Give names such as "m0->a5.h5<q>".')
        names.update(edges_in(name) if str(name).endswith(".json") else [str(name)])
    return tuple(sorted(names))
