"""`load_model`: from a hub id, a folder or the user's own object."""

import copy
import dataclasses
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mechprobe.errors import MechprobeError, within_memory
from mechprobe.models import DEFAULT_MODEL
from mechprobe.models.checks.precision import precision_warnings
from mechprobe.models.checks.reference import observe
from mechprobe.models.checks.refusals import LENS_VERSION, check_kind, refusal, refusing
from mechprobe.models.checks.trial import FAILED_RUN, TRUSTED, validate
from mechprobe.models.devices import dtype_name, pick_device, pick_dtype
from mechprobe.models.loading import in_memory
from mechprobe.models.loading.hub import ADAPTER_CONFIG, CONFIG
from mechprobe.models.loading.pretrained import Pretrained, open_pretrained
from mechprobe.models.loading.tokenizer import stop_ids
from mechprobe.models.model import Model, backend, backend_of
from mechprobe.storage.files import PathLike

if LENS_VERSION < (4, 0):
    from transformer_lens.loading_from_pretrained import get_official_model_name
else:
    from transformer_lens.supported_models import get_official_model_name

ModelSource: TypeAlias = PathLike | Model | torch.nn.Module
# TransformerLens still knows these by the names that they had before the hub gave them owners.
_OWNERS = dict.fromkeys(("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community")
_OWNERS["distilgpt2"] = "distilbert"


@dataclass(frozen=True)
class Checkpoint:
    """A Hugging Face checkpoint, with the device and dtype that it will run in (in `cfg`)."""

    name: str
    revision: str
    cfg: Any
    tokenizer: Any
    parameters: int
    stop_ids: frozenset[int]
    files: Pretrained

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
            model stays where it is.
        dtype: The default is float32 up to 3 billion parameters, and bfloat16 above. A loaded
            model keeps its own.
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
    return Checkpoint(name, files.revision, cfg, tokenizer, parameters, stop_ids, files)


def load_checkpoint(checkpoint: Checkpoint) -> Model:
    """Read the weights. They are held once: the model's parameters are views of Hugging Face's."""
    reference = checkpoint.load_reference()
    model = _converted(checkpoint.name, reference, checkpoint.cfg, checkpoint.tokenizer)
    return dataclasses.replace(model, revision=checkpoint.revision, stop_ids=checkpoint.stop_ids)


def placed(model: Model) -> Model:
    """The model, moved to the devices in its `cfg`."""
    with _fitting(model.name, model.cfg):
        model.backend.place(model.hooked)
    return model


def _fitting(name: str, cfg: Any) -> AbstractContextManager[None]:
    halve = "Set dtype to bfloat16, or spread" if cfg.dtype.itemsize > 2 else "Spread"
    work = f"hold {name} as {dtype_name(cfg.dtype)} on {cfg.n_devices} device(s) from {cfg.device}"
    return within_memory(work, f"{halve} it over more GPUs with gpus")


def _converted(name: str, reference: Any, wanted: Any, tokenizer: Any) -> Model:
    """TransformerLens's model around Hugging Face's weights, placed and checked."""
    cfg = copy.copy(wanted)
    cfg.device = str(reference.device)
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    cfg.default_prepend_bos = cfg.tokenizer_prepends_bos = adds_bos
    # `hooked.to_tokens` needs both to pad the user's own batches.
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with _fitting(name, wanted), refusing(name, FAILED_RUN):
        trusted = reference.config.model_type in TRUSTED
        expected = None if trusted else observe(reference, tokenizer, cfg)
        with torch.no_grad(), refusing(name, "TransformerLens can't convert its weights"):
            hooked = backend.convert(name, reference, cfg, tokenizer)
        hooked.cfg.device, hooked.cfg.n_devices = wanted.device, wanted.n_devices
        model = placed(Model(hooked, name, ""))
        if expected is not None:
            validate(model, expected)
        return dataclasses.replace(model, warnings=precision_warnings(model))


def _from_hugging_face(source: Any, tokenizer: Any, device: Any, dtype: Any, gpus: int) -> Model:
    name = source.name_or_path or type(source).__name__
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
    with _fitting(name, cfg):
        first = chosen if gpus == 1 else torch.device("cpu")
        reference = in_memory.own_copy(name, source, first, cfg.dtype)
    model = _converted(name, reference, cfg, copy.deepcopy(tokenizer))
    return dataclasses.replace(
        model,
        revision=model.fingerprint(),
        stop_ids=stop_ids(tokenizer, source.generation_config, source.config.get_text_config()),
        warnings=model.warnings + in_memory.hook_warnings(source),
    )


def _from_lens(hooked: Any) -> Model:
    own = backend_of(hooked)
    if not isinstance(hooked, own.Transformer):
        raise MechprobeError(
            f"A {type(hooked).__name__} is not a model that mechprobe can hook. Give a hub id, a "
            "folder written by save_pretrained, a Hugging Face causal language model, or a "
            f"TransformerLens {own.Transformer.__name__}."
        )
    name, reference = hooked.cfg.model_name, own.wrapped(hooked)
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
    with _fitting(name, hooked.cfg):
        warnings = precision_warnings(model)
    return dataclasses.replace(model, revision=model.fingerprint(), warnings=warnings)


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
