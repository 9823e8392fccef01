"""Attention patterns for a map of heads, so that a report can show where each head looks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.study import Study
from mechprobe.engine.batches import make_batch
from mechprobe.engine.reading import batch_columns, read_positions
from mechprobe.prompts.positions import Located
from mechprobe.results.schema import with_attention

_MOST_SHOWN = 4


@torch.no_grad()
def with_patterns(
    result: xr.Dataset, study: Study, located: Located, examples: Sequence[int]
) -> xr.Dataset:
    """Add the attention of the first few of these examples, if the result is a map of heads."""
    if "head" not in result.dims:
        return result
    shown = list(dict.fromkeys(examples))[:_MOST_SHOWN]
    patterns = [_patterns(study, located, example).numpy() for example in shown]
    tokens = [study.prompts.pieces[example] for example in shown]
    return with_attention(
        result, shown, patterns, tokens, (located.ranges[shown, :, 1] - 1).tolist()
    )


def _patterns(
    study: Study, located: Located, example: int
) -> Float[Tensor, "layer head position key"]:
    batch, kept = make_batch(study.prompts, [example]), {}

    def keep(layer: int, pattern: Float[Tensor, "1 head query key"], hook: Any) -> None:
        rows = read_positions(pattern.transpose(1, 2), batch_columns(located, batch))
        kept[layer] = rows[0].transpose(0, 1).float().cpu()

    watchers = [(f"blocks.{n}.attn.hook_pattern", partial(keep, n)) for n in study.layers]
    study.executor.run(batch, watchers, stop=max(study.layers) + 1)
    return torch.stack([kept[layer] for layer in study.layers])
