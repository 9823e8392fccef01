"""Finding a checkpoint, on the Hugging Face hub or in a folder."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError
from transformers.utils import logging as transformers_logging

from mechprobe.errors import MechprobeError

_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Load quietly, and turn a failure into an error that gives the remedy."""
    bars_were_on = transformers_logging.is_progress_bar_enabled()
    if Path(name).is_dir():
        transformers_logging.disable_progress_bar()
    try:
        yield
    except MechprobeError:
        raise
    except Exception as error:  # The hub, transformers and safetensors share no base error.
        raise MechprobeError(_explanation(name, error)) from error
    finally:
        if bars_were_on:
            transformers_logging.enable_progress_bar()


def _explanation(name: str, error: BaseException) -> str:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
    if Path(name).is_dir():
        return (
            f"The folder {name} can't be loaded as a model: {cause} "
            "Save the model and its tokenizer there with save_pretrained."
        )
    access = (
        f"request access at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN"
    )
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return f"The model {name} is gated. To use it, {access}."
    return (
        f"The model {name} can't be loaded: {cause} Check the name and the connection, or give a "
        f"local folder. If it is gated or private, {access}."
    )


def revision_of(name: str, revision: str | None) -> str:
    """What identifies the weights: the hub's commit, or a hash of a folder's files."""
    folder = Path(name)
    if not folder.is_dir():
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    if revision is not None:
        raise MechprobeError(f"{name} is a folder, so it has no revisions. Leave revision out.")
    digest = hashlib.sha256()
    for file in sorted(folder.iterdir()):
        if file.suffix in _CHECKPOINT_SUFFIXES and file.is_file():
            with file.open("rb") as content:
                digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def pinned(name: str, revision: str) -> dict[str, Any]:
    """Read every file from one commit, and never run a checkpoint's own code."""
    return {"trust_remote_code": False} | ({} if Path(name).is_dir() else {"revision": revision})
