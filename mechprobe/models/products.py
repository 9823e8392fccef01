"""Large matrix products on a CPU, through oneDNN.

In float32 torch calls MKL, which takes about twice as long on an AMD processor with AVX-512.
On Intel's it is the faster of the two, so nothing changes there.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


def gains_on(processor: Mapping[str, Any]) -> bool:
    """Whether oneDNN beats MKL, given torch's description of the processor."""
    return "AMD" in processor.get("cpu_name", "") and bool(processor.get("avx512_f"))


# An older torch doesn't describe the processor, and keeps its own products.
_FASTER = torch.backends.mkldnn.is_available() and gains_on(
    getattr(torch.cpu, "get_capabilities", dict)()
)
# With less, copying to oneDNN's layout and back costs more than it saves.
_FEWEST_TOKENS, _LEAST_WIDTH = 128, 256


def faster_products(device: torch.device, tokens: int, width: int) -> AbstractContextManager[Any]:
    """A context for a pass over this many tokens, in a model whose stream has this width."""
    gains = _FASTER and tokens >= _FEWEST_TOKENS and width >= _LEAST_WIDTH
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return _ThroughOneDNN() if gains and plain and device.type == "cpu" else nullcontext()


class _ThroughOneDNN(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is linear and not kwargs and _suits(*args):
            x, *weights = args
            return linear(x.to_mkldnn(), *weights).to_dense()
        return func(*args, **kwargs or {})


def _suits(
    x: Float[Tensor, "*token d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> bool:
    """An expert may get few of the tokens, and a user's hook may multiply anything."""
    large = x.shape[:-1].numel() >= _FEWEST_TOKENS and weight.ndim == 2
    dense = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    return large and dense and x.is_cpu and x.dtype == weight.dtype == torch.float32
