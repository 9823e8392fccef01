"""A checkpoint as Hugging Face reads it, with its adapter if it has one."""

import dataclasses
import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from mechprobe.errors import MechprobeError
from mechprobe.models.devices import check_room_in_float32
from mechprobe.models.loading.hub import ADAPTER_CONFIG, CONFIG, Location, explained, locate
from mechprobe.models.loading.lora import LIGHT_ADAPTER, LostInRounding, import_peft, with_adapter
from mechprobe.models.loading.tokenizer import read_tokenizer, stop_ids
from mechprobe.models.patches import reading_without_mapping

# An adapter's revision is its own, then this, then that of its base.
_BASE_SEPARATOR = "+base:"


@dataclass(frozen=True)
class Pretrained:
    """Where a checkpoint's files are, and its configuration. Nothing large has been read."""

    base: Location
    adapter: Location | None
    config: Any

    @property
    def name(self) -> str:
        return (self.adapter or self.base).name

    @property
    def revision(self) -> str:
        """What identifies all its weights."""
        own = "" if self.adapter is None else self.adapter.revision + _BASE_SEPARATOR
        return own + self.base.revision

    def count_parameters(self) -> int:
        with explained(self.name), torch.device("meta"):
            return blank_model(self.config).num_parameters()

    def tokenizer(self) -> Any:
        """An adapter may bring its own, with new tokens or another chat template."""
        with explained(self.name):
            return read_tokenizer(self._holder("tokenizer_config.json"))

    def stop_ids(self, tokenizer: Any) -> frozenset[int]:
        """The tokens that end a reply."""
        with explained(self.name):
            file = self._holder("generation_config.json").file("generation_config.json")
            settings = GenerationConfig.from_dict(json.loads(file.read_bytes()) if file else {})
        return stop_ids(tokenizer, settings, self.config.get_text_config())

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        """Hugging Face's model on the CPU: in `dtype`, or in float32 if its adapter needs that."""
        with suppress(LostInRounding):
            return self._load(dtype, **options)
        gc.collect()
        check_room_in_float32(self.name, self.count_parameters(), LIGHT_ADAPTER)
        return self._load(torch.float32, **options)

    def _load(self, dtype: torch.dtype, **options: Any) -> Any:
        """Weights that need no converting are mapped."""
        reading = nullcontext() if dtype == self.config.dtype else reading_without_mapping()
        with explained(self.name):
            with reading, self._base_alone() as base:
                model, loading = base.read(
                    AutoModelForCausalLM, dtype=dtype, output_loading_info=True, **options
                )
            if missing := sorted(loading["missing_keys"]):
                raise MechprobeError(
                    f"{self.base.name} lacks {len(missing)} of its weights, such as {missing[0]}, "
                    "and they would be random. Give a whole causal language model."
                )
            return (model if self.adapter is None else with_adapter(model, self.adapter)).eval()

    def _holder(self, filename: str) -> Location:
        return self.adapter if self.adapter and self.adapter.file(filename) else self.base

    @contextmanager
    def _base_alone(self) -> Iterator[Location]:
        """Beside an adapter, `from_pretrained` no longer tells which weights the base lacks."""
        if self.adapter != self.base:
            yield self.base
            return
        with TemporaryDirectory() as links:
            for file in Path(self.base.name).resolve().iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(links, file.name).symlink_to(file)
            yield dataclasses.replace(self.base, name=links)


def open_pretrained(name: str, revision: str | None = None) -> Pretrained:
    """A hub id or a folder, which may hold a model, an adapter or both."""
    if not isinstance(revision, str | None):
        raise MechprobeError(
            f"revision can't be {revision!r}. Give one branch, tag or commit, as text, and load "
            "the model once for each."
        )
    own_revision, _, base_revision = (revision or "").partition(_BASE_SEPARATOR)
    with explained(name):
        base = locate(name, own_revision or None)
        adapter = base if base.file(ADAPTER_CONFIG) else None
        if adapter is not None:
            import_peft(name)
            if not (adapter.is_folder and adapter.file(CONFIG)):
                base = _base_of(adapter, base_revision or None)
        return Pretrained(base, adapter, base.read(AutoConfig))


def blank_model(config: Any, **options: Any) -> Any:
    """Hugging Face's model of this configuration, without its weights."""
    return AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)


def _base_of(adapter: Location, revision: str | None) -> Location:
    settings = json.loads(Path(adapter.file(ADAPTER_CONFIG) or "").read_bytes())
    name = settings.get("base_model_name_or_path") or ""
    remedy = f"Put a whole model's folder or hub id in its {ADAPTER_CONFIG}, as its base."
    if not name or (Path(name).is_absolute() and not Path(name, CONFIG).is_file()):
        raise MechprobeError(
            f"{adapter.name} is an adapter, and its base model {name!r} isn't here. {remedy}"
        )
    with explained(name):
        base = locate(name, None if Path(name).is_dir() else revision or settings.get("revision"))
    if base.file(ADAPTER_CONFIG):
        raise MechprobeError(f"{adapter.name} is an adapter, and so is its base, {name}. {remedy}")
    return base
