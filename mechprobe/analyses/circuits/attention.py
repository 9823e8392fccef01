"""Where each head attends on a few clean prompts, so that a report can show it."""

from collections.abc import Sequence
from typing import cast

import torch
import xarray as xr

from mechprobe.analyses.attention import with_patterns
from mechprobe.analyses.circuits.plan import Plan
from mechprobe.analyses.study import Study
from mechprobe.prompts.positions import Located


def with_head_patterns(result: xr.Dataset, plan: Plan, pairs: Sequence[int]) -> xr.Dataset:
    """From two tokens: the last that differs between a pair's prompts, and the last of all."""
    study, paired = cast(Study, plan.setup), plan.paired
    ids = study.prompts.input_ids
    tokens = (torch.tensor(study.prompts.lengths)[:, None] - 1).repeat(1, 2)
    for pair in reversed(pairs):
        clean, corrupted = ids[paired.donors[pair]], ids[paired.recipients[pair]]
        differing = (n for n, m in enumerate(plan.counterparts[pair]) if clean[n] != corrupted[m])
        tokens[paired.donors[pair], 0] = max(differing, default=0)
    ranges = torch.stack([tokens, tokens + 1], -1)
    located = Located([0, 1], ["difference:last", "last"], ["span", "last"], ranges, last=1)
    result = result.assign_coords(
        layer=list(study.layers),
        head=range(study.cfg.n_heads),
        position=located.numbers,
        token=("position", located.tokens),
        role=("position", located.roles),
    )
    return with_patterns(result, study, located, [paired.donors[pair] for pair in pairs])
