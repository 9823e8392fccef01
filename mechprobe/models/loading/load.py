"""`load_model`: from a hub id, a folder or the user's own object."""

import copy
import dataclasses
import gc
import logging
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mechprobe.errors import MechprobeError, within_memory
from mechprobe.models import DEFAULT_MODEL
from mechprobe.models.checks.changes import hook_warnings
from mechprobe.models.checks.precision import large_cost
from mechprobe.models.checks.reference import observe, sample_tokens
from mechprobe.models.checks.refusals import LENS_VERSION, check_kind, refusal, refusing
from mechprobe.models.checks.trial import FAILED_RUN, TRUSTED, validate
from mechprobe.models.devices import (
    HALF,
    check_room_in_float32,
    dtype_name,
    pick_device,
    pick_dtype,
)
from mechprobe.models.loading import in_memory
from mechprobe.models.loading.hub import ADAPTER_CONFIG, CONFIG
from mechprobe.models.loading.lora import LIGHT_ADAPTER
from mechprobe.models.loading.pretrained import Pretrained, open_pretrained
from mechprobe.models.loading.tokenizer import stop_ids
from mechprobe.models.model import Model, backend, backend_of
from mechprobe.models.spread import evenly, homes, settle
from mechprobe.storage.files import PathLike, without_folders

if LENS_VERSION < (4, 0):
    from transformer_lens.loading_from_pretrained import get_official_model_name
else:
    from transformer_lens.supported_models import get_official_model_name

ModelSource: TypeAlias = PathLike | Model | torch.nn.Module
# TransformerLens still knows these by the names that they had before the hub gave them owners.
_OWNERS = dict.fromkeys(("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community")
_OWNERS["distilgpt2"] = "distilbert"
_SPREAD = "Spread it over more GPUs with gpus"
_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A Hugging Face checkpoint, with the device and dtype that it will run in (in `cfg`).

    A folder's `name` is its own, without its path, since results hold it. `files` has the path.
    """

    name: str
    revision: str
    cfg: Any
    tokenizer: Any
    parameters: int
    stop_ids: frozenset[int]
    files: Pretrained
    # Whether half precision is mechprobe's own choice, and not the user's.
    half_by_size: bool = False

    def load_reference(self, dtype: torch.dtype | None = None) -> Any:
        """Hugging Face's own model, on the CPU."""
        # Other kinds of attention have no pattern, and drop a soft cap.
        return self.files.load(dtype or self.cfg.dtype, attn_implementation="eager")


def load_model(
    source: ModelSource = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    gpus: int = 1,
    revision: str | None = None,
    tokenizer: Any = None,
) -> Model:
    """Load a model with its weights as they were trained: nothing folded, nothing centred.

    Args:
        source: A Hugging Face id or a local folder, of a model or of an adapter such as a LoRA.
            Or a loaded Hugging Face model, whose weights are shared. Or a TransformerLens model,
            which is used as it is.
        device: The default is a CUDA GPU where there is one, and otherwise the CPU. A loaded
            model stays where it is, even on several GPUs.
        dtype: The default is float32 up to 3 billion parameters, and bfloat16 above unless
            that changes the activations by over 10%. A loaded model keeps its own.
        gpus: Spread the layers evenly over this many GPUs.
        revision: A branch, tag or commit on the hub.
        tokenizer: For a loaded Hugging Face model, in place of the one that was saved with it.

    Returns:
        The model. Its `hooked` is the TransformerLens model.

    Raises:
        MechprobeError: The model can't be found or doesn't fit in memory, or its design can't be
            run correctly.

    Example:
        model = mp.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    """
    is_lens = isinstance(source, Model | backend_of(source).Transformer)
    if not is_lens and isinstance(getattr(source, "config", None), PreTrainedConfig):
        if revision is not None:
            raise MechprobeError("A model that is already loaded has no revisions. Leave it out.")
        return _from_hugging_face(source, tokenizer, device, dtype, gpus)
    if tokenizer is not None:
        raise MechprobeError(
            "tokenizer is for a Hugging Face model that is already loaded. Leave it out: a "
            "checkpoint and a TransformerLens model bring their own."
        )
    if isinstance(source, str | os.PathLike):
        return load_checkpoint(open_checkpoint(source, device, dtype, gpus, revision))
    model = source if isinstance(source, Model) else _from_lens(source)
    asked = model.device if device is None else pick_device(device)
    moved = (asked.type, asked.index or 0) != (model.device.type, model.device.index or 0)
    cast = dtype is not None and pick_dtype(dtype, asked) != model.cfg.dtype
    if moved or cast or gpus != 1 or revision is not None:
        raise MechprobeError(
            "load_model doesn't change a model that is already loaded. Move or cast it with "
            "`.to(...)` first, and leave out device, dtype, gpus and revision."
        )
    return model


def open_checkpoint(
    source: PathLike,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    gpus: int = 1,
    revision: str | None = None,
) -> Checkpoint:
    """Read a checkpoint's configuration and tokenizer, and refuse one that we can't run."""
    name = _full_name(os.fspath(source))
    chosen_device = pick_device(device, gpus)
    files = open_pretrained(name, revision)
    check_kind(name, files.config)
    cfg = backend.configure(name, files.config)
    parameters, tokenizer = files.count_parameters(), files.tokenizer()
    cfg.dtype = pick_dtype(dtype, chosen_device, parameters)
    cfg.device, cfg.n_devices = str(chosen_device), gpus
    stop_ids = files.stop_ids(tokenizer)
    by_size = dtype in (None, "auto") and cfg.dtype in HALF
    name = without_folders(name)
    return Checkpoint(name, files.revision, cfg, tokenizer, parameters, stop_ids, files, by_size)


def load_checkpoint(checkpoint: Checkpoint) -> Model:
    """Read the weights. They are held once: the model's parameters are views of Hugging Face's.

    Where half precision is mechprobe's own choice and costs too much, float32 takes its place.
    """
    name, cfg = checkpoint.name, copy.copy(checkpoint.cfg)
    model = _converted(name, checkpoint.load_reference(), cfg, checkpoint.tokenizer)
    if checkpoint.half_by_size and (cost := large_cost(model)):
        del model
        gc.collect()
        accept = f", or accept that cost by setting dtype to {dtype_name(cfg.dtype)}"
        check_room_in_float32(name, checkpoint.parameters, cost, accept)
        cfg.dtype, remedy = torch.float32, f"It needs float32, since {cost}. {_SPREAD}{accept}"
        reference = checkpoint.load_reference(cfg.dtype)
        model = _converted(name, reference, cfg, checkpoint.tokenizer, remedy)
        _LOG.warning("%s runs in float32, since %s.", name, cost)
    elif not checkpoint.half_by_size:
        model = _warned(model)
    return dataclasses.replace(model, revision=checkpoint.revision, stop_ids=checkpoint.stop_ids)


def fitting(name: str, cfg: Any, remedy: str = "") -> AbstractContextManager[None]:
    """A context in which running out of memory for the weights is an error with a remedy."""
    usual = _SPREAD + ", or set dtype to bfloat16" * (cfg.dtype.itemsize > 2)
    work = f"hold {name} as {dtype_name(cfg.dtype)} on {cfg.n_devices} device(s) from {cfg.device}"
    return within_memory(work, remedy or usual)


def _warned(model: Model, *more: str) -> Model:
    """The model with its warnings, which are printed too, and what the user's dtype costs."""
    with fitting(model.name, model.cfg):
        cost = large_cost(model)
    warnings = (*([f"For {model.name}, {cost}. Set dtype to float32."] if cost else ()), *more)
    for warning in warnings:
        _LOG.warning("Warning: %s", warning)
    return dataclasses.replace(model, warnings=warnings)


def _converted(name: str, reference: Any, wanted: Any, tokenizer: Any, remedy: str = "") -> Model:
    """TransformerLens's model around Hugging Face's weights, placed and checked."""
    cfg, is_spread = copy.copy(wanted), len(set(homes(reference))) > 1
    cfg.device = str(reference.device)
    if wanted.dtype in HALF and reference.dtype == torch.float32:
        _LOG.warning("%s runs in float32, since %s.", name, LIGHT_ADAPTER)
        wanted = copy.copy(wanted)
        cfg.dtype = wanted.dtype = torch.float32
        remedy = f"It needs float32, since {LIGHT_ADAPTER}. {_SPREAD}"
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    cfg.default_prepend_bos = cfg.tokenizer_prepends_bos = adds_bos
    # `hooked.to_tokens` needs both to pad the user's own batches.
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with fitting(name, wanted, remedy), refusing(name, FAILED_RUN):
        trusted = reference.config.model_type in TRUSTED
        expected = None if trusted else observe(reference, tokenizer, cfg)
        with torch.no_grad(), refusing(name, "TransformerLens can't convert its weights"):
            hooked = backend.convert(name, reference, cfg, tokenizer)
        hooked.cfg.device, hooked.cfg.n_devices = wanted.device, wanted.n_devices
        first = torch.device(wanted.device)
        settle(hooked, homes(hooked) if is_spread else evenly(hooked, first, wanted.n_devices))
        model = Model(hooked, name, "")
        if expected is not None:
            validate(model, expected)
        return model


def _from_hugging_face(source: Any, tokenizer: Any, device: Any, dtype: Any, gpus: int) -> Model:
    name = without_folders(source.name_or_path) or type(source).__name__
    check_kind(name, source.config)
    cfg = backend.configure(name, source.config)
    if tokenizer is None:
        tokenizer = in_memory.tokenizer_of(name, source)
    elif not isinstance(tokenizer, PreTrainedTokenizerBase) or not tokenizer.is_fast:
        raise MechprobeError(
            f"A {type(tokenizer).__name__} is not a tokenizer that gives offsets. Load one with "
            "AutoTokenizer.from_pretrained, and with mistral_format=False for a Mistral model."
        )
    chosen = pick_device(source.device if device is None else device, gpus)
    cfg.dtype = pick_dtype(dtype or source.dtype, chosen, source.num_parameters())
    cfg.device, cfg.n_devices = str(chosen), gpus
    # What will be shared out waits in main memory, and what isn't to be moved stays where it is.
    first = torch.device("cpu") if gpus > 1 else None if device is None else chosen
    with fitting(name, cfg):
        tokens = sample_tokens(tokenizer, cfg)
        reference = in_memory.own_copy(name, source, first, cfg.dtype, tokens)
    model = _converted(name, reference, cfg, copy.deepcopy(tokenizer))
    return dataclasses.replace(
        _warned(model, *hook_warnings(source)),
        revision=model.fingerprint(),
        stop_ids=stop_ids(tokenizer, source.generation_config, source.config.get_text_config()),
    )


def _from_lens(hooked: Any) -> Model:
    own = backend_of(hooked)
    if not isinstance(hooked, own.Transformer):
        raise MechprobeError(
            f"A {type(hooked).__name__} is not a model that mechprobe can hook. Give a hub id, a "
            "folder written by save_pretrained, a Hugging Face causal language model, or a "
            f"TransformerLens {own.Transformer.__name__}."
        )
    name, reference = without_folders(hooked.cfg.model_name), own.wrapped(hooked)
    if hooked.cfg.attention_dir != "causal":
        raise refusal(name, "its attention is not causal", 'Build it with attention_dir="causal".')
    if reference is not None:
        _check_wrapped(name, reference, hooked)
    if hooked.W_E.dtype != hooked.cfg.dtype:
        raise MechprobeError(
            f"The model's weights are {hooked.W_E.dtype}, but its cfg says "
            f"{hooked.cfg.dtype}. Cast it with `.to(dtype)`, which sets both."
        )
    configs = [] if reference is None else [reference.generation_config, reference.config]
    model = Model(hooked, name, "", stop_ids(hooked.tokenizer, *configs))
    # With some releases of transformers, 3.9's bridge ignores the cache, whatever the design.
    if own is not backend or (reference is not None and reference.config.model_type not in TRUSTED):
        validate(model)
    return dataclasses.replace(_warned(model), revision=model.fingerprint())


def _check_wrapped(name: str, reference: Any, bridge: Any) -> None:
    check_kind(name, reference.config)
    if (context := backend_of(bridge).configure(name, reference.config).n_ctx) < bridge.cfg.n_ctx:
        raise MechprobeError(
            f"Past {context} tokens, {name} may give numbers that depend on the batch. "
            f"Set its cfg.n_ctx to {context}, or load it by name."
        )
    if reference.training or reference.config._attn_implementation not in ("eager", "sdpa"):
        raise MechprobeError(
            f"{name} must have dropout off, and plain attention. Call `.eval()` on it, and "
            'load it with attn_implementation="eager".'
        )


def _full_name(name: str) -> str:
    path = Path(name).expanduser()
    if name and path.is_dir():
        if not any((path / file).is_file() for file in (CONFIG, ADAPTER_CONFIG)):
            raise MechprobeError(
                f"The folder {name} has no {CONFIG}. Give the folder that save_pretrained wrote."
            )
        return str(path)
    if not name or path.is_absolute() or name.startswith(".") or path.exists():
        raise MechprobeError(
            f"The model {name!r} is not a folder. Give a checkpoint's folder, or a hub id."
        )
    if "/" not in name:
        with suppress(ValueError):
            name = get_official_model_name(name)
    return f"{_OWNERS[name]}/{name}" if name in _OWNERS else name
