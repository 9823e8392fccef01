"""How closely a model's hook points agree with Hugging Face's own modules."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechprobe.models.model import Model
from mechprobe.sites import SITES, hook_name

_TEXT = "The lighthouse keeper counted 17 ships, then wrote to her brother in Lisbon. Answer:"
# A design with a norm after each sublayer adds that norm's output to the residual stream.
_POST_NORMS = {"attn_out": ["post_attention_layernorm"], "mlp_out": ["post_feedforward_layernorm"]}
_SUBLAYERS = {"attn_out": ["self_attn", "attn", "attention"], "mlp_out": ["mlp", "fc2"]}


def tolerance(dtype: torch.dtype) -> float:
    """The largest error that rounding explains. Pythia's huge attention scores reach 1e-3."""
    return 5e-3 if dtype in (torch.float32, torch.float64) else 0.1


@torch.no_grad()
def disagreement(model: Model, reference: Any) -> dict[str, float]:
    """The worst error over layers, as a share of the largest value, by site and for the logits."""
    tokens = torch.tensor([model.tokenizer(_TEXT)["input_ids"][: model.cfg.n_ctx]])
    theirs: dict[str, Float[Tensor, "token d_model"]] = {}
    ours: dict[str, Float[Tensor, "token d_model"]] = {}
    with ExitStack() as stack:
        for name, module in _modules(reference, model.cfg.n_layers).items():
            stack.enter_context(module.register_forward_hook(_recorder(theirs, name)))
        logits = reference(tokens).logits
    residual = model.run(tokens, [(name, _recorder(ours, name)) for name in theirs])
    errors = {}
    for site in SITES:
        if names := [name for name in theirs if name.endswith(site)]:
            errors[site] = _worst([(ours[name], theirs[name]) for name in names])
    return errors | {"logits": _worst([(model.logits(residual).cpu(), logits.float())])}


def _modules(reference: Any, n_layers: int) -> dict[str, nn.Module]:
    stacks = (m for m in reference.modules() if isinstance(m, nn.ModuleList) and len(m) == n_layers)
    found = {}
    for layer, block in enumerate(next(stacks, [])):
        found[hook_name("resid_post", layer)] = block
        parts = _POST_NORMS if hasattr(block, "post_feedforward_layernorm") else _SUBLAYERS
        for site, names in parts.items():
            if present := [name for name in names if hasattr(block, name)]:
                found[hook_name(site, layer)] = getattr(block, present[0])
    return found


def _recorder(store: dict[str, Float[Tensor, "token d_model"]], name: str) -> Callable[..., None]:
    """A hook for either library: both pass the output as their last positional argument."""

    def record(*arguments: Any, hook: Any = None) -> None:
        output = arguments[-1][0] if isinstance(arguments[-1], tuple) else arguments[-1]
        store[name] = output.flatten(0, -2).to("cpu", torch.float32, copy=True)

    return record


def _worst(pairs: Sequence[tuple[Float[Tensor, "*shape"], Float[Tensor, "*shape"]]]) -> float:
    errors = [(a - b).abs().max() / b.abs().max().clamp_min(1e-30) for a, b in pairs]
    return float(torch.stack(errors).nan_to_num(nan=torch.inf).max())
