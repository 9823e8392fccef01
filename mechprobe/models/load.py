"""`load_model`: from a hub id, a folder or the user's own object."""

import copy
import os
from typing import TypeAlias

import torch
from transformer_lens import HookedTransformer

from mechprobe.errors import MechprobeError
from mechprobe.files import PathLike
from mechprobe.models.agreement import disagreement, tolerance
from mechprobe.models.architectures import hooked_weights, is_native, refusal
from mechprobe.models.assemble import assemble, place
from mechprobe.models.checkpoint import Checkpoint, open_checkpoint
from mechprobe.models.devices import pick_device, pick_dtype
from mechprobe.models.model import Model, fingerprint
from mechprobe.sites import DEFAULT_MODEL

ModelSource: TypeAlias = PathLike | Model | HookedTransformer


def load_model(
    source: ModelSource = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    gpus: int = 1,
    revision: str | None = None,
) -> Model:
    """Load a model with its weights as they were trained: nothing folded, nothing centred.

    Args:
        source: A Hugging Face id, a local folder, or a `HookedTransformer`, which is used as it is.
        device: The default is a CUDA GPU where there is one, and otherwise the CPU.
        dtype: The default is float32 up to 3 billion parameters, and bfloat16 above.
        gpus: Spread the layers evenly over this many GPUs.
        revision: A branch, tag or commit on the hub.
    """
    if isinstance(source, str | os.PathLike):
        return load_checkpoint(open_checkpoint(source, device, dtype, gpus, revision))
    model = source if isinstance(source, Model) else _wrap(source)
    asked = model.device if device is None else pick_device(device)
    moved = (asked.type, asked.index or 0) != (model.device.type, model.device.index or 0)
    cast = dtype is not None and pick_dtype(dtype, asked) != model.cfg.dtype
    if moved or cast or gpus != 1 or revision is not None:
        raise MechprobeError(
            "load_model doesn't change a model that is already loaded. Move or cast it with "
            "`.to(...)` first, and leave out device, dtype, gpus and revision."
        )
    return model


def load_checkpoint(checkpoint: Checkpoint) -> Model:
    """Read the weights. They are held once: the model's parameters are views of Hugging Face's."""
    reference, tokenizer = checkpoint.load_reference(), checkpoint.tokenizer
    cfg = copy.copy(checkpoint.cfg)
    cfg.device = "cpu"
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    cfg.default_prepend_bos = cfg.tokenizer_prepends_bos = adds_bos
    # `hooked.to_tokens` needs both to pad the user's own batches.
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with torch.no_grad():
        hooked = assemble(cfg, hooked_weights(checkpoint.name, reference, cfg), tokenizer)
    model = Model(hooked, checkpoint.name, checkpoint.revision, checkpoint.stop_ids)
    if not is_native(reference.config):
        for part, error in disagreement(model, reference).items():
            if error > tolerance(cfg.dtype):
                raise refusal(model.name, f"its {part} differs from Hugging Face's by {error:.1%}")
    hooked.cfg.device = checkpoint.cfg.device
    place(hooked)
    return model


def _wrap(hooked: object) -> Model:
    if not isinstance(hooked, HookedTransformer):
        raise MechprobeError(
            f"A {type(hooked).__name__} is not a model that mechprobe can hook. Give a hub id, a "
            "folder written by save_pretrained, or a TransformerLens HookedTransformer."
        )
    if hooked.cfg.attention_dir != "causal":
        raise refusal(hooked.cfg.model_name, "its attention is not causal")
    if hooked.embed.W_E.dtype != hooked.cfg.dtype:
        raise MechprobeError(
            f"The model's weights are {hooked.embed.W_E.dtype}, but its cfg says "
            f"{hooked.cfg.dtype}. Cast it with `.to(dtype)`, which sets both."
        )
    end = None if hooked.tokenizer is None else hooked.tokenizer.eos_token_id
    stop_ids = frozenset([] if end is None else [end])
    return Model(hooked, hooked.cfg.model_name, fingerprint(hooked), stop_ids)
