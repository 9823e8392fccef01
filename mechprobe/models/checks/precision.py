"""What half precision costs: how far it moves a model's activations from float32's."""

import torch
from jaxtyping import Int
from torch import Tensor

from mechprobe.arguments import format_indices
from mechprobe.errors import MechprobeError
from mechprobe.locations.sites import SITES, hook_name
from mechprobe.models.checks.reference import Rows, sample_tokens
from mechprobe.models.checks.refusals import refusing
from mechprobe.models.checks.trial import FAILED_RUN, in_float32, record, without_user_hooks
from mechprobe.models.devices import HALF, dtype_name
from mechprobe.models.model import Model

LARGE_COST = 0.1


@torch.no_grad()
def large_cost(model: Model) -> str:
    """Run one short text in the model's dtype and in float32, and say if the two are far apart."""
    if model.cfg.dtype not in HALF:
        return ""
    tokens, dtype = sample_tokens(model.tokenizer, model.cfg), dtype_name(model.cfg.dtype)
    points = {hook_name(site, n) for site in SITES for n in range(model.cfg.n_layers)}
    with refusing(model.name, FAILED_RUN), without_user_hooks(model):
        with in_float32(model) as wide:
            exact, _ = record(wide, tokens, points.intersection(model.hook_points))
        try:
            costs = rounding_costs(model, tokens, exact)
        except MechprobeError:
            return f"{dtype} overflows on a short test text"
    large = {cell: cost for cell, cost in costs.items() if cost > LARGE_COST}
    if not large:
        return ""
    layers = sorted({layer for _, layer in large})
    noun = "layer" if len(layers) == 1 else "layers"
    return (
        f"{dtype} changes the activations by up to {max(large.values()):.0%} on a short test text, "
        f"and by over {LARGE_COST:.0%} in {noun} {format_indices(layers)}"
    )


@torch.no_grad()
def rounding_costs(
    model: Model, tokens: Int[Tensor, "1 token"], exact: dict[str, Rows]
) -> dict[tuple[str, int], float]:
    """By site and layer, the median token's distance from `exact`, as a share of its length.

    The median, since the first token is many times longer than the others.
    """
    rounded, _ = record(model, tokens, exact)
    costs = {}
    for site in SITES:
        for layer in range(model.cfg.n_layers):
            if (name := hook_name(site, layer)) in rounded:
                length = exact[name].norm(dim=1).clamp_min(1e-30)
                shares = (rounded[name] - exact[name]).norm(dim=1) / length
                costs[site, layer] = float(torch.where(shares.isnan(), torch.inf, shares).median())
    return costs
