"""The sites of Hugging Face's own model, found by following its residual stream."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechprobe.locations.sites import hook_name
from mechprobe.models.devices import InFloat32
from mechprobe.models.spread import layers_of

Rows = Float[Tensor, "token d_model"]

_TEXT = "The lighthouse keeper counted 17 ships, then wrote to her brother in Lisbon. Answer:"
_ATTENTION = ("self_attn", "self_attention", "attn", "attention")
_MLP = ("mlp", "fc1", "ffn", "feed_forward", "block_sparse_moe")


@dataclass(frozen=True)
class Observed:
    """What Hugging Face's model gave on one short text, computing in float32 or better."""

    tokens: Int[Tensor, "1 token"]
    sites: dict[str, Rows]
    logits: Float[Tensor, "1 token d_vocab"]


class _Call(NamedTuple):
    name: str
    given: Rows
    returned: Rows


def sample_tokens(tokenizer: Any, cfg: Any) -> Int[Tensor, "1 token"]:
    """One short text. A model without a tokenizer gets any ids."""
    ids = range(0, 84, 7) if tokenizer is None else tokenizer(_TEXT)["input_ids"]
    return torch.tensor([list(ids)[: cfg.n_ctx]]) % cfg.d_vocab


@torch.no_grad()
def observe(reference: Any, tokenizer: Any, cfg: Any) -> Observed:
    """Run Hugging Face's model. A bridge rewires the one that it wraps, so this comes first."""
    tokens = sample_tokens(tokenizer, cfg)
    blocks = layers_of(reference)
    calls: list[list[_Call]] = [[] for _ in blocks]
    with ExitStack() as stack, InFloat32():
        for block, made in zip(blocks, calls, strict=True):
            for name, part in [*block.named_children(), ("", block)]:
                record = partial(_record, made, name, (tokens.shape[1], cfg.d_model))
                stack.enter_context(part.register_forward_hook(record, with_kwargs=True))
        logits = reference(tokens.to(reference.device)).logits.float().cpu()
    sites = {
        hook_name(site, layer): rows
        for layer, made in enumerate(calls)
        for site, rows in _sites(made).items()
    }
    return Observed(tokens, sites, logits)


def _record(
    calls: list[_Call],
    name: str,
    shape: tuple[int, int],
    part: nn.Module,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    output: Any,
) -> None:
    def rows(value: Any) -> Rows:
        if isinstance(value, Tensor) and value.numel() == shape[0] * shape[1]:
            return value.reshape(shape).to("cpu", torch.float32, copy=True)
        return torch.full(shape, torch.nan)  # Not of the stream's shape, so it matches nothing.

    given = arguments[0] if arguments else options.get("hidden_states")
    returned = output[0] if isinstance(output, tuple | list) else output
    calls.append(_Call(name, rows(given), rows(returned)))


def _sites(calls: list[_Call]) -> dict[str, Rows]:
    """A sublayer's own output may yet be normed or scaled, or may already hold the residual.

    So its site is the difference that it makes to the stream.
    """
    *parts, (_, before, after) = calls
    attention = next((call for call in parts if call.name in _ATTENTION), None)
    mlp = next((call for call in parts if call.name in _MLP), None)
    if attention is None or mlp is None:
        return {"resid_post": after}
    # The stream between the two is what the MLP is given, or else what its norm is.
    norms = (call for call in parts if call is not mlp and torch.equal(call.returned, mlp.given))
    middle = next(norms, mlp).given
    if torch.equal(middle, before):  # They run side by side.
        middle = before + attention.returned
    return {
        "resid_post": after,
        "mlp_out": _added(middle, after, parts),
        "attn_out": _added(before, middle, parts),
    }


def _added(before: Rows, after: Rows, parts: list[_Call]) -> Rows:
    """`after - before`, or a part's output if it equals that: subtracting loses digits."""
    rounding = 4 * torch.finfo(after.dtype).eps * torch.maximum(before.abs(), after.abs()).amax(1)
    for part in parts:
        if ((before + part.returned - after).abs().amax(1) <= rounding).all():
            return part.returned
    return after - before
