"""`Erase`: remove the label's linear subspace."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from mechprobe.arguments import as_indices, choose
from mechprobe.edits.edit import PositionalEdit, layers_text
from mechprobe.edits.leace import erasing, fit_erasers
from mechprobe.edits.selection import edit_positions, positions_text
from mechprobe.engine.executor import Binding, Executor
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, PositionsLike
from mechprobe.locations.sites import SITES, check_site
from mechprobe.probes.splits import check_labels, holdout
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import effective_groups


@dataclass(frozen=True, init=False)
class Erase(PositionalEdit):
    """Remove what a linear probe could read of the label, with LEACE.

    The erasers are fitted on half of the task that the edit is used with. `probe` and `accuracy`
    then score the other half alone.

    Args:
        site: Where to erase.
        layers: A number, several, or text such as `"10-14"`. The default is every layer.
        positions: Spans, `"last"`, `"question"`, or tokens' numbers. The default is every token.
            Each position has its own eraser. By default so has each token of a shared question, or
            else the last, and all other tokens share one.
        onward: Erase in all later layers too, since they can read the evidence again.
        seed: Fixes the halves.

    Raises:
        MechprobeError: An option is wrong. When it is used: the task has too few examples to halve.

    Example:
        erase = mp.Erase(layers=[12], positions="last")
        mp.probe(model, task, edits=[erase], sites="resid_post", layers=[12], positions="last")
    """

    site: str
    layers: tuple[int, ...] | None
    positions: Positions
    onward: bool
    seed: int

    def __init__(
        self,
        site: str = "resid_post",
        layers: int | str | Iterable[int] | None = None,
        *,
        positions: PositionsLike = None,
        onward: bool = False,
        seed: int = 0,
    ) -> None:
        vars(self).update(
            site=choose("The site to erase", site, SITES),
            layers=None if layers is None else tuple(sorted(as_indices("layers", layers))),
            positions=edit_positions(positions),
            onward=bool(onward),
            seed=as_indices("seed", [seed])[0],
        )

    def held_out(self, task: Task) -> list[int]:
        """The examples that the erasers are not fitted on."""
        if not task.labels:
            raise MechprobeError(
                f'Erasure removes a label, and task "{task.name}" has none. Give it a label column.'
            )
        groups, _ = effective_groups(task)
        check_labels(task.labels, groups)
        test = holdout(task.labels, groups, self.seed, fraction=0.5)[1].tolist()
        try:
            check_labels([task.labels[i] for i in test], groups and [groups[i] for i in test])
        except MechprobeError as error:
            raise MechprobeError(
                f'Erasure is fitted on one half of "{task.name}" and scored on the other. '
                f"In that half: {error}"
            ) from None
        return test

    def fitted_on(self, task: Task) -> frozenset[int]:
        return frozenset(range(len(task))).difference(self.held_out(task))

    @property
    def fitted_at_positions(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        layers = layers_text(self.layers) + " onward" * self.onward
        name = f"erase {self.site} {layers}{positions_text(self.positions)}"
        return {"name": name, "kind": "erase"} | asdict(self)

    def check(self, cfg: Any) -> None:
        check_site(cfg, self.site, self.layers)

    def bind(self, executor: Executor) -> Binding:
        depth = executor.model.cfg.n_layers
        layers = self.layers or range(depth)
        chain = range(min(layers), depth) if self.onward else layers
        train = sorted(self.fitted_on(executor.prompts.task))
        (erasers,) = fit_erasers(executor, self.site, [chain], self.positions, train)
        return erasing(self.site, erasers)
