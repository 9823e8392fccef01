"""What can be read off a `TransformerBridge`."""

from collections.abc import Iterator
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.model_bridge import JointQKVAttentionBridge, TransformerBridge
from transformer_lens.model_bridge.generalized_components import PositionEmbeddingsAttentionBridge
from transformers import PreTrainedModel

from mechprobe.models.backend import Linear, Weights

# Other attention bridges call Hugging Face's code, and fire hook_pattern after it has been used.
_EDITABLE_ATTENTION = (JointQKVAttentionBridge, PositionEmbeddingsAttentionBridge)


def weights(bridge: TransformerBridge) -> Weights:
    """The weights of a standard transformer. Experts and post-norms are left out."""
    found = {"embed.W_E": bridge.embed.original_component.weight}
    if bridge.cfg.positional_embedding_type != "rotary" and (pos := _part(bridge, "pos_embed")):
        found["pos_embed.W_pos"] = pos.weight
    for layer, block in enumerate(bridge.blocks):
        found |= {f"blocks.{layer}.{name}": w for name, w in _block(block, bridge.cfg.d_head)}
    found |= _norm(bridge, "ln_final")
    found["unembed.W_U"], found["unembed.b_U"] = unembedding(bridge)
    return {name: weight for name, weight in found.items() if weight is not None}


def unembedding(bridge: TransformerBridge) -> Linear:
    head = _part(bridge, "unembed")
    return _matrix(head), head.bias


def _block(block: nn.Module, d_head: int) -> Iterator[tuple[str, Float[Tensor, "..."] | None]]:
    for name in ("ln1", "ln2"):
        yield from _norm(block, name).items()
    for letter in "QOKV":
        if not (linear := _part(block, f"attn.{letter.lower()}")):
            continue
        matrix, bias = _matrix(linear), linear.bias
        if letter == "O":
            matrix = matrix.unflatten(0, (-1, d_head))
        else:
            matrix = matrix.unflatten(1, (-1, d_head)).movedim(1, 0)
            bias = None if bias is None else bias.view(-1, d_head)
        yield from ((f"attn.W_{letter}", matrix), (f"attn.b_{letter}", bias))
    for name in ("in", "out", "gate"):
        if linear := _part(block, f"mlp.{name}"):
            yield f"mlp.W_{name}", _matrix(linear)
            yield f"mlp.b_{name}", getattr(linear, "bias", None)


def _part(owner: nn.Module, path: str) -> Any:
    """The module that holds the weight behind a part of the bridge, if there is one."""
    part: Any = owner
    for name in (*path.split("."), "original_component"):
        part = getattr(part, name, None)
    return part if getattr(part, "weight", None) is not None else None


def _norm(owner: nn.Module, name: str) -> dict[str, Float[Tensor, "d_model"] | None]:
    norm = _part(owner, name)
    return {f"{name}.w": norm.weight, f"{name}.b": getattr(norm, "bias", None)} if norm else {}


def _matrix(linear: nn.Module) -> Float[Tensor, "d_in d_out"]:
    """GPT-2's `Conv1D` is stored this way round already."""
    weight: Any = linear.weight
    return weight if type(linear).__name__ == "Conv1D" else weight.T


def identity(bridge: TransformerBridge) -> tuple[dict[str, Any], Weights]:
    settings = {k: v for k, v in bridge.cfg.to_dict().items() if not k.startswith("_")}
    if (reference := wrapped(bridge)) is not None:
        settings["hugging_face"] = reference.config.to_json_string()
    inner = bridge.original_model
    return settings, dict(inner.named_parameters()) | dict(inner.named_buffers())


def wrapped(bridge: TransformerBridge) -> PreTrainedModel | None:
    inner = bridge.original_model
    return inner if isinstance(inner, PreTrainedModel) else None


def is_folded(bridge: TransformerBridge) -> bool:
    return bridge._weights_processed or str(bridge.cfg.normalization_type).endswith("Pre")


def is_read_only(bridge: TransformerBridge, point: str) -> bool:
    if wrapped(bridge) is None or not point.endswith(("hook_pattern", "hook_attn_scores")):
        return False
    return not isinstance(bridge.blocks[int(point.split(".")[1])].attn, _EDITABLE_ATTENTION)
