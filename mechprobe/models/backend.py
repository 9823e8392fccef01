"""What `hooked/` provides for a `HookedTransformer`, and `bridge/` for a `TransformerBridge`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechprobe.models.cache import Cache, Heads

Hooks = Sequence[tuple[str, Callable[..., Any]]]
Weights = dict[str, Float[Tensor, "..."]]
Stream = Float[Tensor, "batch token d_model"]
Logits = Float[Tensor, "*batch d_vocab"]
Inputs = Int[Tensor, "batch token"] | Stream
Linear = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, " d_out"] | None]
Draw = Callable[[torch.Size], Float[Tensor, "..."]]


class Backend(Protocol):
    """`hooked` is TransformerLens's model, and `reference` is Hugging Face's."""

    # The class of `hooked`.
    Transformer: Any

    def configure(self, name: str, config: Any) -> Any:
        """TransformerLens's configuration for Hugging Face's, with no folding or centring."""

    def convert(self, name: str, reference: Any, cfg: Any, tokenizer: Any) -> Any:
        """A model around `reference`'s weights. `reference` must not be used again."""

    def from_weights(self, settings: dict[str, Any], weights: Weights) -> Any:
        """A model of TransformerLens's own design on the CPU, with these weights."""

    def untrained(self, hooked: Any, draw: Draw, seed: int) -> Any:
        """The same design on the CPU, with its matrices drawn in the order of `weights`."""

    def widened(self, hooked: Any) -> Any:
        """The same half-precision weights, with rotary tables and the like in float32."""

    def weights(self, hooked: Any) -> Weights:
        """Views of the weights, with a `HookedTransformer`'s names, shapes and order."""

    def unembedding(self, hooked: Any) -> Linear:
        """The matrix `W_U`, and the bias if there is one."""

    def identity(self, hooked: Any) -> tuple[dict[str, Any], Weights]:
        """All the settings and tensors that decide what it computes."""

    def wrapped(self, hooked: Any) -> Any | None:
        """The Hugging Face model whose code it runs, if any."""

    def is_folded(self, hooked: Any) -> bool:
        """Whether TransformerLens has rewritten the weights."""

    def is_read_only(self, hooked: Any, point: str) -> bool:
        """Whether what a hook returns at this point is thrown away."""

    def forward(
        self,
        hooked: Any,
        inputs: Inputs,
        hooks: Hooks,
        layers: range,
        cache: Cache | None,
        mask: Bool[Tensor, "batch token"] | None,
        keys_only: bool = False,
    ) -> Stream:
        """Run `layers` on ids or on a stream. `cache.mask` covers the earlier tokens alone.

        The layers' keys and values in `cache` are replaced by longer ones. With `keys_only`, the
        last layer stops once they are, and the stream that is returned means nothing.
        """

    def finish_logits(self, hooked: Any, logits: Logits) -> Logits:
        """What the design does after the unembedding: a scale, a soft cap or nothing."""

    def hooking(self, hooked: Any, hooks: Hooks) -> Any:
        """A context in which these hooks are on, after any that the user has left."""

    def rotate(
        self, hooked: Any, heads: Heads, layer: int, steps: Int[Tensor, "batch token"]
    ) -> Heads:
        """Rotate a layer's queries or keys further, as if each token stood `steps` later."""
