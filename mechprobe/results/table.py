"""One table for many tasks, whose questions differ in length."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from mechprobe.results.cells import position_groups
from mechprobe.results.reading import check_result, score_of, scores
from mechprobe.storage.files import PathLike, write_table
from mechprobe.storage.formats import SWEEP_TABLE


class Setting(NamedTuple):
    """What results must share to be averaged."""

    model: str
    edits: str
    protocol: str


def combine(results: Iterable[tuple[Setting, xr.Dataset]]) -> pd.DataFrame:
    """The mean score over tasks: at the last token, at each named position and over each role.

    A task's tokens are averaged first, so each task counts once. `low` and `high` bound Student's
    95% interval across tasks, and are NaN for a single task. The mean's column has the score's
    name, and bits come with the mean of `max_bits`. Every other axis has a column of its own.
    """
    frames = [_rows(setting, check_result(result)) for setting, result in results]
    if not frames:
        return pd.DataFrame(columns=[*Setting._fields, "tasks", "low", "high"])
    rows = pd.concat(frames, ignore_index=True)
    keys = [name for name in rows if name not in ("score", "value", "max_bits")]
    keys.sort(key=lambda name: name == "tokens")
    cells = rows.groupby(["score", *keys], sort=False, dropna=False)
    found = cells.value.agg(["count", "mean", "sem"]).join(cells.max_bits.mean()).reset_index()
    table = found[keys].assign(tasks=found["count"])
    for name in found.score.unique():
        table[name] = found["mean"].where(found.score == name)
    margin = found["sem"] * stdtrit(found["count"] - 1, 0.975)
    table = table.assign(low=found["mean"] - margin, high=found["mean"] + margin)
    return table.assign(max_bits=found.max_bits) if "bits" in table else table


def save_table(table: pd.DataFrame, path: PathLike) -> None:
    """Write the table as CSV, with an empty cell where there is no interval."""
    write_table(path, table, SWEEP_TABLE.version)


def _rows(setting: Setting, result: xr.Dataset) -> pd.DataFrame:
    score = scores(result).reset_coords(drop=True)
    if "position" in score.dims:
        groups = position_groups(result)
        means = [score.isel(position=at).mean("position", skipna=False) for at in groups.values()]
        score = xr.concat(means, pd.Index(groups, name="tokens")).transpose(..., "tokens")
    rows = score.to_dataframe("value").dropna().reset_index()
    # Whole numbers stay whole where another result lacks their axis.
    rows = rows.astype(dict.fromkeys(rows.select_dtypes("integer").columns, "Int64"))
    possible = result.attrs.get("max_bits", np.nan)
    rows = rows.assign(**setting._asdict(), score=score_of(result).name, max_bits=possible)
    return rows[list(dict.fromkeys([*Setting._fields, *rows]))]
