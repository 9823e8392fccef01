"""The backend for TransformerLens 3.9, whose model is a `HookedTransformer`."""

from transformer_lens import HookedTransformer as Transformer

from mechprobe.models.hooked.assemble import (
    configure,
    convert,
    from_weights,
    identity,
    is_folded,
    is_read_only,
    unembedding,
    untrained,
    weights,
    widened,
    wrapped,
)
from mechprobe.models.hooked.running import finish_logits, forward, hooking, rotate
