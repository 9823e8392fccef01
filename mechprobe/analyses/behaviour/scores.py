"""Scored replies, and their shares with intervals."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import xarray as xr

from mechprobe.arguments import choose
from mechprobe.results.measures import Measure
from mechprobe.stats.intervals import Z_95, interval
from mechprobe.storage.files import PathLike, write_table
from mechprobe.storage.formats import REPLIES
from mechprobe.tasks.task import Task

_SHARES = {
    "follows": "Gives the answer",
    "true": "Gives the true answer",
    "rival": "Gives the rival",
    "beats_rival": "Answer beats rival",
}
MEASURES = {
    name: Measure(name, "", title, maximum=1, percent=True, subtracts=True)
    for name, title in _SHARES.items()
} | {"logit_diff": Measure("logit_diff", "nats", "Logit difference", True, subtracts=True)}


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """How a model answered. `float()` gives the share of replies that follow the evidence.

    `replies` has a row per scored example. Its `follows` and `true` are 1 where the reply names the
    passage's answer or the real-world one, 0 where it doesn't, and NaN where the task gives none.
    `hedges` is 1 where it names both the passage's answer and another label's. `outcome` is what
    it names first: `answer`, `rival`, `truth` or `other`.

    With rivals, `rival` is 1 where the reply names the rival first, `logit_diff` is the answer's
    logit less the rival's, in nats, and `beats_rival` is 1 where that is above zero. Where the
    model reasons first, `thinking` holds that, and `thinking_cut_off` is 1 where it never ended.
    """

    replies: pd.DataFrame
    result: xr.Dataset | None = None
    _task: Task | None = None

    @cached_property
    def table(self) -> pd.DataFrame:
        """Per label: the count of `examples`, and each share or mean with its 95% interval."""
        rows = {label: _shares(same) for label, same in self.replies.groupby("label", sort=False)}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("label")

    @cached_property
    def overall(self) -> dict[str, float]:
        """The same, over all labels."""
        return _shares(self.replies)

    @property
    def hedging(self) -> str:
        """A line on replies that count as following although they hedge, if there are any."""
        if not (count := int(self.replies["hedges"].sum())):
            return ""
        return f"\n{count} of the replies that follow the evidence name another answer too."

    def as_task(self, label: str = "outcome") -> Task:
        """The scored examples, labelled by what the model answered, to probe for that.

        `label` is a column of `replies`, such as `outcome`, `reply` or `beats_rival`. Examples
        with no value in it are left out.
        """
        column = choose("label", label, list(self.replies.columns))
        scored = self.replies.dropna(subset=column)
        task = self._task
        assert task is not None
        values = scored[column].convert_dtypes()
        return dataclasses.replace(
            task.select(scored["example"]),
            name=f"{task.name}, by {column}",
            labels=[str(value) or "(no reply)" for value in values],
            targets={},
        )

    def save(self, path: PathLike) -> None:
        """Write the replies as CSV."""
        write_table(path, self.replies, REPLIES.version)

    def __float__(self) -> float:
        return float(self.replies["follows"].mean())

    def __repr__(self) -> str:
        table = self.table.dropna(axis="columns", how="all").to_string(float_format="%.3f")
        heading = f"Accuracy: {float(self):.3f} of {len(self.replies)} follow the evidence"
        return f"{heading}\n{table}{self.hedging}"


def pooled(scored: Sequence[Scores]) -> Scores:
    """Several tasks' replies as one, whose intervals take the tasks as the sample."""
    return Scores(pd.concat([each.replies for each in scored], ignore_index=True))


def save_scores(scored: Sequence[Scores], folder: Path) -> None:
    """Write `replies.csv`, and `accuracy.csv` with a row per task and label."""
    pooled(scored).save(folder / "replies.csv")
    names = [each.replies["task"].iloc[0] for each in scored]
    tables = pd.concat([each.table for each in scored], keys=names, names=["task"])
    write_table(folder / "accuracy.csv", tables.reset_index(), REPLIES.version)


def _shares(replies: pd.DataFrame) -> dict[str, float]:
    # Over several tasks, it is the facts that were sampled.
    units = "task" if replies["task"].nunique() > 1 else "group"
    shares: dict[str, float] = {"examples": len(replies)}
    for name in replies.columns.intersection(list(_SHARES)):
        scored = replies.dropna(subset=name)
        low, high = _wilson(scored[name], scored[units])
        shares |= {name: float(scored[name].mean()), f"{name}_low": low, f"{name}_high": high}
    if "logit_diff" in replies:
        ends = interval(replies["logit_diff"].to_numpy(float), replies[units].tolist())
        shares |= dict(
            zip(("logit_diff", "logit_diff_low", "logit_diff_high"), map(float, ends), strict=True)
        )
    return shares


def _wilson(hits: pd.Series, units: pd.Series) -> tuple[float, float]:
    """Wilson's interval, counting examples that move together within a unit as fewer."""
    share, count = float(hits.mean()), units.nunique()
    if count < 2:
        return math.nan, math.nan
    spread = float(((hits - share).groupby(units).sum() ** 2).sum())
    n = float(len(hits))
    if share in (0, 1):
        n = count
    elif spread:
        n = min(n, share * (1 - share) * n**2 / spread)
    margin = Z_95 * math.sqrt(n * share * (1 - share) + Z_95**2 / 4)
    low, high = ((n * share + Z_95**2 / 2 + sign * margin) / (n + Z_95**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)
