"""Verdicts: is the label held in a cell, and does the answer depend on the label there?"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float

from mechprobe.analyses.patching.alignment import Alignment, Numbers
from mechprobe.analyses.patching.means import Means, label_codes
from mechprobe.analyses.patching.pairs import every_couple, pair_up
from mechprobe.analyses.patching.patch import Patch
from mechprobe.analyses.patching.patcher import Patcher
from mechprobe.analyses.patching.shares import (
    TESTED,
    Scores,
    distinguishes,
    pointwise_shares,
    tested_shares,
)
from mechprobe.analyses.patching.subspaces import Places
from mechprobe.analyses.patching.swaps import Write
from mechprobe.analyses.study import Study
from mechprobe.results.measures import LABEL_SHARE, USED_SHARE
from mechprobe.results.reading import measure_of, score_of
from mechprobe.results.schema import (
    SIGNIFICANCE_LEVEL,
    attribute,
    with_attributes,
    with_measures,
    with_sentences,
)
from mechprobe.stats.groups import encode
from mechprobe.stats.intervals import group_sums, ratio_interval
from mechprobe.stats.whole_map import whole_map_interval

# In both directions, these make 30 groups of twins.
_MOST_PAIRS = 60
# With fewer, an effect in one group of ten would go unseen in over 5% of runs.
GROUPS_FOR_UNUSED = math.ceil(math.log(SIGNIFICANCE_LEVEL) / math.log(0.9))
# One pair's effect is large from this share of the mean total.
_LARGE = 0.2

Mask = Bool[np.ndarray, " cell"]


class _Label(NamedTuple):
    """What swapping the label's own subspace does. `values` are NaN where it wasn't swapped."""

    values: Float[np.ndarray, "4 cell"]
    used: Mask
    unused: Mask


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
    dims, labels = patched.low.dims, label_codes(study)
    couples = every_couple(study, None, seed)[0]
    differ = [labels[a] != labels[b % len(labels)] for a, b in couples]
    attributes: dict[str, object] = {"labels_differ": int(any(differ))}
    found = {"verdict": np.full(patched.low.shape, "")}
    if patched.attrs["distinguishes"] and any(differ):
        held = (result.p_value <= SIGNIFICANCE_LEVEL).transpose(*dims).values.ravel()
        large = abs(patched.share) >= USED_SHARE
        used = (large & (patched.p_value <= SIGNIFICANCE_LEVEL)).values.ravel()
        slack = screened.error * ~screened.measured.numpy()
        doubts = why_not_unused(patcher.scores, patcher.total, pairs.groups, seed, slack)
        unused = ~used & (doubts == "")
        label = _swap_label(study, analysis, patcher if all(differ) else None, held & used)
        verdict = np.select(
            [label.used, label.unused | (unused & held), used & ~held, unused],
            ["held_and_used", "held_only", "used_only", "neither"],
            "unclear",
        )
        why = np.where(verdict == "unclear", np.where(used, "direction", doubts), "")
        names = (f"label_share{end}" for end in TESTED)
        found = {"verdict": verdict, "why_unclear": why} | dict(
            zip(names, label.values, strict=True)
        )
        attributes |= _together(patcher, np.flatnonzero(unused & held))
        attributes["groups_for_unused"] = GROUPS_FOR_UNUSED
        result = with_measures(result, [LABEL_SHARE])
    shown = [score_of(patched), measure_of(patched, "share"), measure_of(patched, "measured")]
    copied = [
        *(measure.name for measure in shown),
        "low",
        "high",
        "p_value",
        "share_low",
        "share_high",
    ]
    result = result.assign({f"patch_{name}": (dims, patched[name].values) for name in copied})
    result = with_measures(
        result, [replace(m, name=f"patch_{m.name}", interval=f"patch_{m.interval}") for m in shown]
    )
    result = with_sentences(result, **{n: attribute(patched, n) for n in ("notes", "warnings")})
    return with_attributes(
        result.assign({name: (dims, x.reshape(patched.low.shape)) for name, x in found.items()}),
        distinguishes=patched.attrs["distinguishes"],
        patch_method=method,
        patch_pairs=len(pairs),
        patch_total=float(patched.total.mean()),
        **attributes,
    )


def why_not_unused(
    scores: Scores, total: torch.Tensor, groups: list[str], seed: int, slack: np.ndarray | float = 0
) -> np.ndarray:
    """For each cell, nothing if its effects are shown to be small pair by pair; or else why not.

    `slack` is how far each cell's share may be off, where it was only estimated.
    """
    scale = total.mean().abs()
    sizes = scores.abs().div_(scale)
    size, net = sizes.nanmean(0).numpy(), (scores.nanmean(0).abs() / scale).numpy()
    peak = sizes.nan_to_num(0).amax(0).numpy()
    counts = group_sums(sizes, encode("groups", groups)[0])
    scored = torch.cat([(own > 0).sum(0) for _, own in counts]).numpy()
    pointwise_shares(sizes, total / total.mean(), sizes)
    most = whole_map_interval(sizes, groups, seed)[1].numpy() + slack
    usual = (scores.abs().nanmedian(0).values / scale).numpy()
    return np.select(
        [
            (peak >= _LARGE) & (usual < USED_SHARE / 2),
            (size >= USED_SHARE) & (net < size / 2),
            (size < USED_SHARE) & (peak < _LARGE) & (scored < GROUPS_FOR_UNUSED),
            (most < USED_SHARE) & (peak < _LARGE),
        ],
        ["rare", "cancel", "few_groups", ""],
        "uncertain",
    )


def _swap_label(study: Study, analysis: Patch, patcher: Patcher | None, chosen: Mask) -> _Label:
    """Swap it at the chosen cells. Without a patcher, in pairs of its own whose labels differ."""
    found = _Label(np.full((4, len(chosen)), np.nan), *np.zeros((2, len(chosen)), bool))
    if not chosen.any():
        return found
    labels, seed = label_codes(study), analysis.seed
    if patcher is None:
        pairs = pair_up(
            study, max_pairs=analysis.max_pairs, seed=seed, only=lambda a, b: labels[a] != labels[b]
        )
        patcher = Patcher(Alignment(pairs, False))
    answers, pairs = encode("y", map(frozenset, study.answers.own))[0], patcher.aligned.pairs
    cells = torch.from_numpy(np.flatnonzero(chosen))
    means = Means(Places(study, patcher.aligned, cells), seed, answers)
    swapped = _patched(patcher, means.swap, cells)
    if not distinguishes(swapped.total, pairs):
        return found
    found.values[:, chosen], found.used[chosen] = _shares(swapped, cells, seed)
    # Where the label settles the answer, all that moves the answer is about the label.
    if len(set(zip(labels, answers, strict=True))) == len(set(labels)) <= len(labels) / 2:
        return found
    doubts = why_not_unused(swapped.scores[:, cells], swapped.total, pairs.groups, seed)
    found.unused[chosen] = (doubts == "") & ~found.used[chosen]
    if len(cells := torch.from_numpy(np.flatnonzero(found.used))):
        # Means overlap by chance with what else varies, and a swap carries that along.
        found.used[cells.numpy()] = _shares(_patched(swapped, means.shift, cells), cells, seed)[1]
    return found


def _patched(patcher: Patcher, write: Write, cells: Numbers) -> Patcher:
    other = patcher.writing(write)
    other.measure(cells, "Swapping the label's direction")
    return other


def _shares(patcher: Patcher, cells: Numbers, seed: int) -> tuple[np.ndarray, Mask]:
    """These cells' `tested_shares`, and which of them count as used."""
    found = tested_shares(patcher.scores[:, cells], patcher.total, patcher.aligned.pairs, seed)
    return found, (abs(found[0]) >= USED_SHARE) & (found[3] <= SIGNIFICANCE_LEVEL)


def _together(patcher: Patcher, cells: np.ndarray) -> dict[str, object]:
    """The share of the held-only cells at once: small effects add up, and paths can be spare."""
    if not len(cells):
        return {}
    changes = patcher.measure_together(torch.from_numpy(cells))
    found = map(float, ratio_interval(changes, patcher.total, patcher.aligned.pairs.groups))
    return dict(zip(("held_only_share", "held_only_low", "held_only_high"), found, strict=True))
