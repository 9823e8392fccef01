"""Errors for models that mechprobe can't run correctly, each with what the user can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from mechprobe.errors import MechprobeError, is_out_of_memory

LENS_VERSION = tuple(int(part) for part in version("transformer-lens").split(".")[:2])

_UPGRADE = 'TransformerLens 4.5 runs more designs: pip install "transformer-lens>=4.5,<5".'
_BY_HAND = "You can still probe activations that you record yourself, through mp.as_activations."


def refusal(name: str, reason: str, remedy: str | None = None) -> MechprobeError:
    """The error for a model whose sites we can't give. Without a remedy, its design is at fault."""
    remedy = remedy or (f"{_UPGRADE} {_BY_HAND}" if LENS_VERSION < (4, 5) else _BY_HAND)
    return MechprobeError(f"mechprobe can't give the sites of {name} correctly: {reason}. {remedy}")


@contextmanager
def refusing(name: str, reason: str) -> Iterator[None]:
    """A design that we have never seen may fail in any way. The error stays as the cause."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MechprobeError) or is_out_of_memory(error):
            raise
        raise refusal(name, reason) from error


def check_kind(name: str, config: Any) -> None:
    """Refuse, by Hugging Face's configuration, what no TransformerLens runs for us."""
    if getattr(config, "quantization_config", None):
        remedy = "Load the unquantised checkpoint that it was made from, with gpus if it is large."
        raise refusal(name, "its weights are quantised", remedy)
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or is_encoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal(name, f"{config.model_type} is not a decoder-only language model", _BY_HAND)
    if not getattr(config.get_text_config(), "num_attention_heads", None):
        raise refusal(name, f"{config.model_type} has no attention heads", _BY_HAND)
