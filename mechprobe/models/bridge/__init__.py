"""The backend for a `TransformerBridge`: TransformerLens 4's model, or a user's own on 3.9."""

from transformer_lens.model_bridge import TransformerBridge as Transformer

from mechprobe.models.bridge.assemble import (
    configure,
    convert,
    from_weights,
    untrained,
    widened,
)
from mechprobe.models.bridge.attention import rotate
from mechprobe.models.bridge.describe import (
    identity,
    is_folded,
    is_read_only,
    unembedding,
    weights,
    wrapped,
)
from mechprobe.models.bridge.running import finish_logits, forward, hooking
from mechprobe.models.patches import allow_pickling_of_bridges

allow_pickling_of_bridges()
