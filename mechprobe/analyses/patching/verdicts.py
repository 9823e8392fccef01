"""Verdicts: is the label held in a cell, and does the answer depend on that cell?"""

from dataclasses import replace

import numpy as np
import torch
import xarray as xr

from mechprobe.analyses.patching.patch import Patch
from mechprobe.analyses.patching.patcher import Patcher
from mechprobe.analyses.patching.shares import pointwise_shares
from mechprobe.analyses.study import Study
from mechprobe.results.measures import USED_SHARE
from mechprobe.results.reading import measure_of, score_of
from mechprobe.results.schema import (
    SIGNIFICANCE_LEVEL,
    attribute,
    with_attributes,
    with_measures,
    with_sentences,
)
from mechprobe.stats.intervals import ratio_interval
from mechprobe.stats.whole_map import whole_map_interval

# Enough to tell a share of 5% from none on a task of twins, in about the time that a probe takes.
_MOST_PAIRS = 60


def patch_for_verdicts(seed: int, method: str = "screened", max_pairs: int | None = None) -> Patch:
    """The patching that verdicts rest on. Its `check` and `cost` need no weights."""
    return Patch(
        seed=seed, method=method, max_pairs=_MOST_PAIRS if max_pairs is None else max_pairs
    )


def with_verdicts(
    result: xr.Dataset,
    study: Study,
    seed: int,
    method: str = "screened",
    max_pairs: int | None = None,
) -> xr.Dataset:
    """Patch the cells of a probe's map, and add each one's `verdict` and `patch_` measures."""
    analysis = patch_for_verdicts(seed, method, max_pairs)
    patcher, screened = analysis.measure(study)
    patched, pairs = analysis.mapped(study, patcher, screened), patcher.aligned.pairs
    dims, attributes = patched.low.dims, {}
    verdicts = np.full(patched.low.shape, "")
    if patched.attrs["distinguishes"]:
        shares = pointwise_shares(patcher.scores, patcher.total, patcher.blank())
        ends = torch.stack(whole_map_interval(shares, pairs.groups, seed))
        reach = ends.abs().amax(0) + screened.error * ~screened.measured
        unused = (reach < USED_SHARE).reshape(verdicts.shape).numpy()
        large = abs(patched.share) >= USED_SHARE
        used = (large & (patched.p_value <= SIGNIFICANCE_LEVEL)).values
        held = (result.p_value <= SIGNIFICANCE_LEVEL).transpose(*dims).values
        verdicts = np.select(
            [used & held, used, unused & held, unused],
            ["held_and_used", "used_only", "held_only", "neither"],
            "unclear",
        )
        attributes = _together(patcher, np.flatnonzero(verdicts == "held_only"))
    shown = [score_of(patched), measure_of(patched, "share"), measure_of(patched, "measured")]
    copied = [*(measure.name for measure in shown), "low", "high", "p_value"]
    result = result.assign({f"patch_{name}": (dims, patched[name].values) for name in copied})
    result = with_measures(
        result, [replace(m, name=f"patch_{m.name}", interval=f"patch_{m.interval}") for m in shown]
    )
    result = with_sentences(result, **{n: attribute(patched, n) for n in ("notes", "warnings")})
    return with_attributes(
        result.assign(verdict=(dims, verdicts)),
        distinguishes=patched.attrs["distinguishes"],
        patch_method=method,
        patch_pairs=len(pairs),
        patch_total=float(patched.total.mean()),
        **attributes,
    )


def _together(patcher: Patcher, cells: np.ndarray) -> dict[str, object]:
    """The share of the held-only cells at once: small effects add up, and paths can be spare."""
    if not len(cells):
        return {}
    changes = patcher.measure_together(torch.from_numpy(cells))
    found = map(float, ratio_interval(changes, patcher.total, patcher.aligned.pairs.groups))
    return dict(zip(("held_only_share", "held_only_low", "held_only_high"), found, strict=True))
