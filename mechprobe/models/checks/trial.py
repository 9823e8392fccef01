"""The trial that a model passes as it loads, and its agreement with Hugging Face's own."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.locations.sites import SITES, hook_name
from mechprobe.models.backend import Stream
from mechprobe.models.cache import Cache
from mechprobe.models.checks.reference import Observed, Rows
from mechprobe.models.checks.refusals import refusal, refusing
from mechprobe.models.devices import HALF, InFloat32
from mechprobe.models.model import Model
from mechprobe.models.patches import hooks_suspended

# These designs skip the trial: both backends handle or refuse every one of their settings.
TRUSTED = ("llama", "gpt2", "gpt_neox")
FAILED_RUN = "it fails on a few tokens under this TransformerLens"
_STREAM = ("resid_pre", "attn_out", "mlp_out", "resid_post")
_LENGTH = 12
_PADDING = 3


@torch.no_grad()
def validate(model: Model, expected: Observed | None = None) -> None:
    """Refuse a model that differs from Hugging Face's, or that breaks what mechprobe assumes."""

    def check(fault: str, error: float, dtype: torch.dtype) -> None:
        if error > tolerance(dtype):
            raise refusal(model.name, f"{fault} by {error:.1%}")

    with refusing(model.name, FAILED_RUN), without_user_hooks(model):
        with in_float32(model) as wide:
            for fault, error in _errors(wide):
                check(fault, error, torch.float32)
        for part, error in (disagreement(model, expected) if expected else {}).items():
            check(f"it differs from Hugging Face's model at {part}", error, model.cfg.dtype)


def _errors(model: Model) -> Iterator[tuple[str, float]]:
    tokens = torch.arange(min(_LENGTH, model.cfg.n_ctx - _PADDING))[None] * 7 % model.cfg.d_vocab
    seen, whole = _watch(model, tokens)
    logits = model.hooked(tokens.to(model.device)).float().cpu()
    yield (
        "its logits differ from its head's output",
        relative_error([(model.logits(whole).cpu(), logits)]),
    )
    for layer in range(model.cfg.n_layers):
        before, attention, mlp, after = (seen[hook_name(site, layer)] for site in _STREAM)
        fault = f"in layer {layer}, attn_out and mlp_out miss what is added to the residual stream"
        yield fault, relative_error([(before + attention + mlp, after)])
    error = relative_error([(_in_pieces(model, tokens), whole.float().cpu())])
    yield "running it in pieces, with padding, changes its output", error


def _watch(model: Model, tokens: Int[Tensor, "1 token"]) -> tuple[dict[str, Rows], Stream]:
    """Every point that a capture or a `Skip` uses must fire."""
    points = [*(f"hook_{site}" for site in _STREAM), "attn.hook_z"]
    names = [f"blocks.{layer}.{point}" for layer in range(model.cfg.n_layers) for point in points]
    patterns = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    if absent := sorted({*names, *patterns} - {*model.hook_points}):
        raise refusal(model.name, f"it has no {absent[0]}")
    seen, whole = record(model, tokens, names + patterns)
    if silent := [name for name in names + patterns if name not in seen]:
        raise refusal(model.name, f"{silent[0]} never fires")
    for name in patterns + [name for name in names if name.endswith("hook_z")]:
        if len(seen[name]) != tokens.shape[1] * model.cfg.n_heads:
            raise refusal(model.name, f"{name} is not split into its {model.cfg.n_heads} heads")
    return seen, whole


def _in_pieces(model: Model, tokens: Int[Tensor, "1 token"]) -> Stream:
    """The first half padded on the left, and then the rest from a cache, in two runs of layers."""
    half, middle = tokens.shape[1] // 2, model.cfg.n_layers // 2
    padded = torch.cat([tokens[:, :_PADDING], tokens[:, :half]], 1)
    cache, mask = Cache.empty(1), torch.arange(padded.shape[1])[None] >= _PADDING
    first = model.run(padded, cache=cache, mask=mask)[:, _PADDING:]
    rest = tokens[:, half:]
    mask = torch.ones_like(rest, dtype=torch.bool)
    stream = model.run(rest, stop=middle, cache=cache.fork(), mask=mask)
    second = model.run(stream, start=middle, cache=cache, mask=mask)
    return torch.cat([first, second], 1).float().cpu()


def tolerance(dtype: torch.dtype) -> float:
    """The largest error that rounding explains. Pythia's huge attention scores reach 1e-3.

    In half precision, TransformerLens 3.9 rounds weights that it derives, such as Gemma's norms.
    """
    return 0.1 if dtype in HALF else 5e-3


@contextmanager
def without_user_hooks(model: Model) -> Iterator[None]:
    """Pause the hooks that the user has left, which would pass for faults of the model."""
    with hooks_suspended([model.hooked.hook_dict[name] for name in model.left_hooks]):
        yield


@contextmanager
def in_float32(model: Model) -> Iterator[Model]:
    """The model on the same weights, computing in float32 or better while the context lasts.

    Rounding would hide a wrong design, or pass for one: it sends a token to other experts.
    """
    if model.cfg.dtype not in HALF:
        yield model
        return
    wide = dataclasses.replace(model, hooked=model.backend.widened(model.hooked))
    with InFloat32():
        yield wide


@torch.no_grad()
def disagreement(model: Model, theirs: Observed) -> dict[str, float]:
    """The worst error over layers, as a share of the largest value, by site and for the logits."""
    with in_float32(model) as wide:
        ours, residual = record(wide, theirs.tokens, theirs.sites)
        logits = wide.logits(residual).cpu()
    errors = {}
    for site in SITES:
        if names := [name for name in theirs.sites if name.endswith(site)]:
            errors[site] = relative_error([(ours[name], theirs.sites[name]) for name in names])
    return errors | {"logits": relative_error([(logits, theirs.logits)])}


def record(
    model: Model, tokens: Int[Tensor, "1 token"], points: Iterable[str]
) -> tuple[dict[str, Rows], Stream]:
    """What passes those hook points that fire, and the stream after the last layer."""
    seen: dict[str, Rows] = {}

    def recorder(name: str) -> Callable[..., None]:
        def keep(activation: Float[Tensor, "..."], hook: Any) -> None:
            seen[name] = activation.flatten(0, -2).to("cpu", torch.float32, copy=True)

        return keep

    return seen, model.run(tokens, [(name, recorder(name)) for name in points])


def relative_error(
    pairs: Sequence[tuple[Float[Tensor, "*shape"], Float[Tensor, "*shape"]]],
) -> float:
    """The largest difference in any pair, as a share of its second's largest value."""
    errors = [(a - b).abs().max() / b.abs().max().clamp_min(1e-30) for a, b in pairs]
    return float(torch.stack(errors).nan_to_num(nan=torch.inf).max())
