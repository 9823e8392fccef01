"""A loaded model, and the one way that mechprobe runs it."""

import hashlib
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from mechprobe.errors import MechprobeError
from mechprobe.models import bridge
from mechprobe.models.backend import Backend, Hooks, Weights
from mechprobe.models.cache import Cache, Heads
from mechprobe.models.checks.refusals import LENS_VERSION
from mechprobe.models.devices import HALF, InFloat32
from mechprobe.models.fused import chosen_kernels
from mechprobe.models.head import unembed_in_float32
from mechprobe.models.products import faster_products

# The backend of the installed TransformerLens, which builds models from checkpoints and weights.
backend: Backend
if LENS_VERSION < (4, 0):
    from mechprobe.models import hooked

    backend = hooked
else:
    backend = bridge


def backend_of(model: Any) -> Backend:
    """The backend that runs this model. 3.9 has a bridge too, which a user may bring."""
    return bridge if isinstance(model, TransformerBridge) else backend


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """TransformerLens's model, with what identifies it. `load_model` makes one.

    `hooked` is a `HookedTransformer` on TransformerLens 3.9, and a `TransformerBridge` on 4.
    `warnings` are those that every result from this model should carry.
    """

    hooked: Any
    name: str
    revision: str
    stop_ids: frozenset[int] = frozenset()
    warnings: tuple[str, ...] = ()

    @property
    def backend(self) -> Backend:
        """The functions that know this kind of TransformerLens model."""
        return backend_of(self.hooked)

    @property
    def tokenizer(self) -> Any:
        """Hugging Face's tokenizer, or None for a model that takes only token ids."""
        return self.hooked.tokenizer

    @property
    def cfg(self) -> Any:
        """TransformerLens's configuration: `n_layers`, `n_heads`, `d_model`, `n_ctx` and so on."""
        return self.hooked.cfg

    @property
    def device(self) -> torch.device:
        """Where the first layer is."""
        return self.hooked.W_E.device

    @property
    def left_hooks(self) -> list[str]:
        """The hook points at which the user has left hooks of their own."""
        # A bridge lists a point under several names, with the usual one last.
        names = {point: name for name, point in self.hooked.hook_dict.items() if point.fwd_hooks}
        return list(names.values())

    @property
    def hook_points(self) -> list[str]:
        """The name of every hook point."""
        return list(self.hooked.hook_dict)

    @property
    def is_folded(self) -> bool:
        """Whether TransformerLens has rewritten the weights, which changes the activations."""
        return self.backend.is_folded(self.hooked)

    @property
    def parameters(self) -> int:
        """How many numbers the weights hold."""
        return sum(weight.numel() for weight in self.hooked.parameters())

    @property
    def caps_logits(self) -> bool:
        """Whether a soft cap bends the logits, so that contributions don't add up to them."""
        return self._finish_factor(2.0**20) != self._finish_factor(2.0**-40)

    def is_read_only(self, point: str) -> bool:
        """Whether what a hook returns at this point is thrown away."""
        return self.backend.is_read_only(self.hooked, point)

    def weights(self) -> Weights:
        """Views of the weights, under a `HookedTransformer`'s names on either TransformerLens."""
        return self.backend.weights(self.hooked)

    def projection(
        self, sublayer: Literal["attn", "mlp"], layer: int
    ) -> tuple[Float[Tensor, "*unit d_model"], Float[Tensor, " d_model"]] | None:
        """The float32 matrix and bias that take a layer's heads or neurons into the stream.

        They hold any residual multiplier, but no norm that follows the sublayer. The matrix is
        [head, d_head, d_model] or [d_mlp, d_model]. A mixture of experts has none for its MLP.
        """
        weights, suffix = self.weights(), "O" if sublayer == "attn" else "out"
        matrix, bias = (weights.get(f"blocks.{layer}.{sublayer}.{kind}_{suffix}") for kind in "Wb")
        if matrix is None:
            return None
        bias = matrix.new_zeros(self.cfg.d_model) if bias is None else bias
        scale = getattr(self.cfg, "residual_multiplier", None) or 1
        return scale * matrix.detach().float(), scale * bias.detach().float()

    def check_neurons(self, layer: int) -> None:
        """Refuse a layer whose `mlp.hook_post` is not the input of one output projection.

        On a mixture of experts, a bridge gives that name to the MLP's output.
        """
        if (shape := self._shapes.get(f"blocks.{layer}.mlp.W_out")) is None:
            raise MechprobeError(
                f"{self.name} has no neurons in layer {layer} that every token goes through: its "
                "MLP is a mixture of experts, or it has none. Choose another site, such as mlp_out."
            )
        if shape[0] != self.cfg.d_mlp:
            raise MechprobeError(
                f"{self.name} has {shape[0]} neurons in layer {layer}, but its cfg.d_mlp says "
                f"{self.cfg.d_mlp}. Set model.cfg.d_mlp to {shape[0]}."
            )

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in self.weights().items()}

    def fingerprint(self) -> str:
        """A hash of the weights, configuration and tokenizer, as they are now."""
        settings, tensors = self.backend.identity(self.hooked)
        listed = sorted((k, repr(v)) for k, v in settings.items() if k != "device")
        digest = hashlib.sha256(repr(listed).encode())
        if self.tokenizer is not None:
            words = sorted(self.tokenizer.get_vocab().items())
            digest.update(repr((words, self.tokenizer.chat_template)).encode())
        for name, weight in tensors.items():
            digest.update(name.encode())
            flat = weight.detach().cpu().contiguous().view(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
        return f"sha256:{digest.hexdigest()}"

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.cfg.n_layers} layers, {self.cfg.dtype}, {self.device})"

    def run(
        self,
        inputs: Int[Tensor, "batch token"] | Float[Tensor, "batch token d_model"],
        hooks: Hooks = (),
        *,
        start: int | None = None,
        stop: int | None = None,
        cache: Cache | None = None,
        mask: Bool[Tensor, "batch token"] | None = None,
        keys_only: bool = False,
    ) -> Float[Tensor, "batch token d_model"]:
        """The residual stream that enters layer `stop`, or leaves the last layer.

        `inputs` are token ids, or with `start` the stream that enters that layer. They continue
        what is in `cache`, and are added to it. `mask` marks the real tokens, and is needed only
        with a cache: right padding can't reach back through causal attention. With `keys_only`, the
        last layer only adds to the cache, and what is returned means nothing.
        """
        if start is not None and self.cfg.positional_embedding_type == "shortformer":
            raise MechprobeError(
                f"{self.name} adds positions inside every layer, so it can't be run from the "
                "middle, as adapters and erasure need. Build it with standard or rotary positions."
            )
        layers = range(start or 0, self.cfg.n_layers if stop is None else stop)
        for point, _ in hooks:
            if point.endswith(".mlp.hook_post"):
                self.check_neurons(int(point.split(".")[1]))
        overflows: dict[str, Bool[Tensor, "batch query"]] = {}
        if self.cfg.dtype == torch.float16:
            points = (f"blocks.{layer}.attn.hook_attn_scores" for layer in layers)
            hooks = [*((point, partial(_note_overflow, overflows)) for point in points), *hooks]
        tokens = inputs.shape[:2].numel()
        with chosen_kernels(), faster_products(self.device, tokens, self.cfg.d_model):
            stream = self.backend.forward(
                self.hooked, inputs.to(self.device), hooks, layers, cache, mask, keys_only
            )
        if overflows:
            _refuse_overflow(overflows, mask)
        if cache is not None and mask is not None:
            cache.mask = torch.cat([cache.mask, mask], 1)
        return stream

    def logits(
        self, residual: Float[Tensor, "batch token d_model"], hooks: Hooks = ()
    ) -> Float[Tensor, "batch token d_vocab"]:
        """The head alone, in float32, so that callers pay only for the tokens that they score."""
        matrix, bias = self.backend.unembedding(self.hooked)
        with self.backend.hooking(self.hooked, hooks):
            head, normed = self.hooked.unembed, self.final_norm(residual)
            is_half = matrix.dtype in HALF
            logits = unembed_in_float32(head, normed, matrix, bias) if is_half else head(normed)
        return self.backend.finish_logits(self.hooked, logits.float())

    def final_norm(self, stream: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
        """The final norm's output, on the unembedding's device and in float32 or better."""
        matrix, _ = self.backend.unembedding(self.hooked)
        stream = stream.to(matrix.device, torch.promote_types(matrix.dtype, torch.float32))
        if self.cfg.normalization_type is None:
            return stream
        # TransformerLens takes [batch, token, d_model] alone.
        as_batch = stream if stream.ndim == 3 else stream.reshape(-1, 1, stream.shape[-1])
        with InFloat32() if matrix.dtype in HALF else nullcontext():
            return self.hooked.ln_final(as_batch).view(stream.shape)

    def logits_at(
        self, stream: Float[Tensor, "row *cell d_model"], tokens: Int[Tensor, "row token"]
    ) -> Float[Tensor, "row *cell token"]:
        """`logits` at a few tokens for each row, in float32, without the whole vocabulary."""
        rows, bias = self._unembedding_rows(tokens)
        logits = torch.einsum("r...d,rtd->r...t", self.final_norm(stream).float(), rows)
        logits = logits + bias.view(len(bias), *[1] * (logits.ndim - 2), -1)
        return self.backend.finish_logits(self.hooked, logits)

    def unembedding(
        self, tokens: Int[Tensor, "*token"] | None = None
    ) -> tuple[Float[Tensor, "*token d_model"], Float[Tensor, "*token"]]:
        """Float32 rows and bias, such that `final_norm(x) @ row + bias` is a token's logit.

        They hold the design's logit scale, and leave out its soft cap. With no `tokens`, they give
        the mean of all logits.
        """
        rows, bias = self._unembedding_rows(tokens)
        scale = self._finish_factor(2.0**-40)  # Too small a logit for a cap to bend.
        return scale * rows, scale * bias

    def _unembedding_rows(self, tokens: Int[Tensor, "*token"] | None) -> tuple[Tensor, Tensor]:
        matrix, bias = self.backend.unembedding(self.hooked)
        rows = matrix.detach().T
        bias = rows.new_zeros(len(rows)) if bias is None else bias.detach()
        if tokens is None:
            return rows.mean(0, dtype=torch.float32), bias.mean(dtype=torch.float32)
        return rows[tokens].float(), bias[tokens].float()

    def _finish_factor(self, logit: float) -> float:
        """What the design multiplies this output of the unembedding by."""
        given = torch.tensor([logit], dtype=torch.float64)
        return round(float(self.backend.finish_logits(self.hooked, given) / given), 12)

    def rotate(self, heads: Heads, layer: int, steps: Int[Tensor, "batch token"]) -> Heads:
        """Rotate a layer's queries or keys further, as if each token stood `steps` later."""
        return self.backend.rotate(self.hooked, heads, layer, steps)


def _note_overflow(
    overflows: dict[str, Bool[Tensor, "batch query"]],
    scores: Float[Tensor, "batch head query key"],
    hook: Any,
) -> Float[Tensor, "batch head query key"]:
    """TransformerLens 3.9 would silently zero the attention of a token whose scores overflowed."""
    broken = overflows[hook.name] = ~scores.amax(-1).isfinite().all(1)
    # On the bridge, padding would turn to NaN, which no later mask could hide.
    return scores.masked_fill(broken[:, None, :, None], 0)


def _refuse_overflow(
    overflows: dict[str, Bool[Tensor, "batch query"]], mask: Bool[Tensor, "batch query"] | None
) -> None:
    """It looks at all layers at once, since each look waits for the device."""
    device = next(iter(overflows.values())).device
    layers = torch.stack([broken.to(device) for broken in overflows.values()]).cpu()
    for point, broken in zip(overflows, layers, strict=True):
        if (broken if mask is None else broken & mask).any():
            raise MechprobeError(
                f"{point} is not finite: float16 overflowed. Set dtype to float32."
            )
