"""Whether the user's own Hugging Face model computes what transformers' stock one does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechprobe.errors import MechprobeError, is_out_of_memory
from mechprobe.models.checks.trial import relative_error
from mechprobe.models.devices import InFloat32

# Both run the same code on the same weights in float32, but for a faster kernel of the user's.
_ROUNDING = 2e-4
_AS_EDIT = (
    "Give the model without that change, and the change as an edit, such as "
    'edits=mp.Hook("blocks.1.hook_mlp_out", function). Another activation function goes in the '
    "configuration that the model is loaded with."
)


@torch.no_grad()
def check_unchanged(name: str, theirs: Any, stock: Any, tokens: Int[Tensor, "1 token"]) -> None:
    """Refuse a model whose hooks or replaced parts change any module's output on these tokens."""
    buffers = dict(theirs.named_buffers())
    for key, buffer in stock.named_buffers():  # `.to(dtype)` rounds the rotary frequencies too.
        buffer.data = buffer.to(buffers.get(key, buffer).dtype)
    expected = _outputs(stock, tokens)
    try:
        with _plain(theirs):
            found = _outputs(theirs, tokens)
    except Exception as error:  # The user's own code may fail in any way.
        if is_out_of_memory(error):
            raise
        raise MechprobeError(
            f"{name} fails on a short text, where the stock {type(stock).__name__} doesn't, so it "
            f"has a hook or a replaced part. {_AS_EDIT}"
        ) from error
    for part, output in expected.items():
        if part in found and found[part].shape == output.shape:
            share = relative_error([(found[part], output)])
        else:
            share = 0 if part else torch.inf  # A replaced `forward` may pass over inner modules.
        if share > _ROUNDING and not torch.equal(found.get(part, output[:0]), output):
            raise MechprobeError(
                f"{name} differs from the stock {type(stock).__name__}, which is what mechprobe "
                f"would measure: first at {part or 'the logits'}, by {share:.2%}. It has a hook or "
                f"a replaced part. {_AS_EDIT}"
            )


def hook_warnings(theirs: nn.Module) -> tuple[str, ...]:
    """A hook that passed the check may act on other texts. transformers' own only collect."""
    for name, part in theirs.named_modules():
        hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            return (
                f"The Hugging Face model has hooks, the first on {name or 'itself'}. They change "
                "nothing on a short test text, and play no part in this result. If they act on "
                "other texts, give them as Hook edits.",
            )
    return ()


@contextmanager
def _plain(model: Any) -> Iterator[None]:
    """With no dropout, and with eager attention: other kernels drop a soft cap."""
    training = {part: part.training for part in model.modules()}
    kernel = model.config._attn_implementation
    try:
        model.eval().config._attn_implementation = "eager"
        yield
    finally:
        model.config._attn_implementation = kernel
        for part, was in training.items():
            part.training = was


def _outputs(model: Any, tokens: Int[Tensor, "1 token"]) -> dict[str, Float[Tensor, "..."]]:
    """Each module's output in the order in which they finish, and last the logits, as `""`."""
    seen: dict[str, Float[Tensor, "..."]] = {}

    def keep(name: str, part: nn.Module, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
            seen[name] = first.to("cpu", torch.float32, copy=True)

    with ExitStack() as stack, InFloat32():
        for name, part in list(model.named_modules())[1:]:
            stack.enter_context(part.register_forward_hook(partial(keep, name)))
        given = tokens.to(model.get_input_embeddings().weight.device)
        keep("", model, given, model(input_ids=given).logits)
    return seen
