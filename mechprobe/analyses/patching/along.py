"""`along`: the directions that a patch can be confined to, and the write of each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.patching.alignment import Alignment
from mechprobe.analyses.patching.learned import learn
from mechprobe.analyses.patching.means import Means, label_codes
from mechprobe.analyses.patching.patcher import Patcher
from mechprobe.analyses.patching.shares import TESTED, tested_shares
from mechprobe.analyses.patching.subspaces import (
    Places,
    Subspaces,
    cell_width,
    independent_sets,
    orthonormal,
    swap_along,
)
from mechprobe.analyses.patching.swaps import Write
from mechprobe.analyses.study import Setup, Study
from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError
from mechprobe.probes.linear import fit_linear_probes
from mechprobe.probes.targets import read_targets
from mechprobe.results.measures import DIRECTIONS, SHARE
from mechprobe.results.schema import with_attributes, with_measures
from mechprobe.stats.seeds import generator

MEAN, PROBE, LEARNED, RANDOM = NAMED = ("mean", "probe", "learned", "random")
GIVEN = "given"


class _Vectors(tuple[tuple[float, ...], ...]):
    """The user's own, as a value that can be compared and keyed."""


Direction = str | _Vectors
_REMEDY = f"Give {', '.join(NAMED)}, a vector, an array [k, d], or a list of names and one array."


def as_along(along: Any) -> tuple[Direction, ...] | None:
    """One direction or several, in their normal form."""
    if along is None:
        return None
    listed = isinstance(along, list | tuple) and any(isinstance(item, str) for item in along)
    listed |= isinstance(along, tuple) and len(along) == 1 and isinstance(along[0], _Vectors)
    items = along if listed else [along]
    found = [choose("along", x, NAMED) if isinstance(x, str) else _as_vectors(x) for x in items]
    if len(set(map(name_of, found))) < len(set(found)):
        raise MechprobeError(f"along has several arrays. {_REMEDY}")
    return tuple(dict.fromkeys(found))


def name_of(direction: Direction) -> str:
    """What a result calls it."""
    return direction if isinstance(direction, str) else GIVEN


def check_along(along: tuple[Direction, ...], setup: Setup, aligned: Alignment) -> None:
    """Refuse, with no weights, directions that can't be had."""
    task, width = setup.task, cell_width(setup)
    if width == 1:
        raise MechprobeError("A neuron is one direction already. Leave along out.")
    sets = independent_sets(aligned, setup.groups, len(task))
    for direction in along:
        if not isinstance(direction, str) and len(direction[0]) != width:
            raise MechprobeError(
                f"along is {len(direction[0])} wide, and {setup.sites[0]} of "
                f"{setup.cfg.model_name} is {width}. Take it from this site's activations."
            )
        where = f'along="{direction}" in task "{task.name}"'
        if direction in (MEAN, PROBE) and len(set(label_codes(setup))) < 2:
            raise MechprobeError(
                f"{where} needs labels that differ, or targets. Name a column with --label "
                f'(label=) or --target (target=), or choose "{LEARNED}", which needs none.'
            )
        patched = sets[np.array(aligned.pairs.recipients) % len(task)]
        if direction in (MEAN, LEARNED) and len(set(sets if direction == MEAN else patched)) < 2:
            raise MechprobeError(
                f"{where} is fitted on some groups and scored on others, and these pairs link "
                "all into one. Add groups, or pairs in other groups."
            )
        if direction == PROBE:
            try:
                read_targets(_predicted(setup), sets, bool(setup.targets))
            except MechprobeError as error:
                raise MechprobeError(f"{where}: {error}") from None


def write_along(direction: Direction, study: Study, patcher: Patcher, seed: int) -> Write:
    """The write that swaps this direction alone, at every cell."""
    if not isinstance(direction, str):
        basis = orthonormal(torch.tensor(direction, dtype=torch.float64))
        return lambda own, donor, swaps: swap_along(basis, own, donor)
    places = Places(study, patcher.aligned, torch.arange(patcher.aligned.size))
    if direction == MEAN:
        return Means(places, seed).swap
    if direction == PROBE:
        return _probes(places, seed).swap
    # As many directions as the labels' means span.
    rank = len(study.targets) or len(set(study.task.labels)) - 1
    rank = min(max(rank, 1), places.width)
    if direction == LEARNED:
        return learn(patcher, places, rank, seed).swap
    rows, random = places.blank(1, rank), generator(seed, "random directions")
    for some in rows[0].split(1024):
        some.copy_(orthonormal(torch.from_numpy(random.standard_normal(some.shape))))
    return Subspaces(places, rows, torch.zeros(1, dtype=torch.long)).swap


def with_shares(result: xr.Dataset, patchers: Mapping[str, Patcher], seed: int) -> xr.Dataset:
    """Add each patcher's shares, under its name. The first is the whole cell's."""
    for name, patcher in patchers.items():
        found = tested_shares(patcher.scores, patcher.total, patcher.aligned.pairs, seed)
        for end, values in zip(TESTED, found, strict=True):
            result[f"{name}_share{end}"] = (result.low.dims, values.reshape(result.low.shape))
        share = replace(SHARE, name=f"{name}_share", title=f"Share of {DIRECTIONS[name]}")
        result = with_measures(result, [share])
    return with_attributes(result, along=" ".join(list(patchers)[1:]))


def _probes(places: Places, seed: int) -> Subspaces:
    """The span of each fold's probe's weights. A probe that found nothing spans nothing."""
    study, rows = places.study, None
    y = _predicted(study)
    sets = independent_sets(places.aligned, study.groups, len(study.task))
    for some, x in places.activations():
        fitted = fit_linear_probes(
            x, y, sets, seed, numeric=bool(study.targets), by_fold=True, device=study.model.device
        )
        weights = torch.stack([probe.weight for probe in fitted.by_fold])
        rows = places.blank(len(weights), weights.shape[2]) if rows is None else rows
        rows[:, some] = orthonormal(weights)
    assert rows is not None
    return Subspaces(places, rows, fitted.folds)


def _predicted(setup: Setup) -> Any:
    return pd.DataFrame(setup.targets) if setup.targets else setup.task.labels


def _as_vectors(given: Any) -> _Vectors:
    try:
        parts = given if isinstance(given, list | tuple) else [given]
        rows: list[Float[Tensor, "*k d"]] = [
            torch.as_tensor(x if isinstance(x, Tensor) else np.array(x, float)) for x in parts
        ]
        values = torch.stack([row.detach().cpu().double() for row in rows])
    except (TypeError, ValueError, RuntimeError):
        raise MechprobeError(f"along can't be this {type(given).__name__}. {_REMEDY}") from None
    values = values if parts is given else values[0]
    if values.ndim not in (1, 2):
        raise MechprobeError(f"along has the shape {list(values.shape)}. {_REMEDY}")
    if not (values.isfinite().all() and values.any()):
        raise MechprobeError("along is all zero, or not finite. Give a direction.")
    return _Vectors(map(tuple, torch.atleast_2d(values).tolist()))
