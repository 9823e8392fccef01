"""Finding a checkpoint on the Hugging Face hub or in a folder, and pinning its revision."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download
from safetensors import SafetensorError
from transformers.utils import logging as transformers_logging

from mechprobe.errors import MechprobeError
from mechprobe.storage.files import atomic_path

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

_ACCESS = (
    "request access at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN"
)
_AGAIN = "Download it again, or save the model and its tokenizer again with save_pretrained."
# Each row is an error's type or a pattern in its message, and the explanation that users get.
_CAUSES: list[tuple[type[BaseException] | str, str]] = [
    (errors.GatedRepoError, f"it is gated. To use it, {_ACCESS}."),
    (
        errors.RepositoryNotFoundError,
        f"it is no folder, and the hub has none. Check the name. If it is private, {_ACCESS}.",
    ),
    (errors.HFValidationError, "it is no folder, and no hub id. Check the name."),
    (
        errors.LocalEntryNotFoundError,
        "it isn't downloaded, and the hub doesn't give it. Check the name, the connection and "
        "HF_HUB_OFFLINE, or give a local folder.",
    ),
    (
        "trust_remote_code",
        "it needs code of its own, which mechprobe never runs. Give a version in transformers' "
        'own format: the name of one often ends in "-hf".',
    ),
    (
        "does not recognize this architecture",
        "the installed transformers doesn't know its model_type. Upgrade mechprobe and "
        "transformers.",
    ),
    ("Unrecognized configuration class", "it is not a causal language model. Give one that is."),
    ("`model_type` key", f"its {CONFIG} names no model_type. {_AGAIN}"),
    ("not a valid JSON|JSONDecodeError", f"one of its JSON files is damaged. {_AGAIN}"),
    (SafetensorError, f"a file of its weights is damaged or incomplete. {_AGAIN}"),
    ("no file named|have a file named|No such file", f"a file of its weights is missing. {_AGAIN}"),
    ("mismatch", f"its weights don't have the shapes that its configuration gives. {_AGAIN}"),
    (errors.EntryNotFoundError, f"it has no {CONFIG}. Give a checkpoint in transformers' format."),
    (errors.HfHubHTTPError, "the hub answered with an error. Try again, or give a local folder."),
    (PermissionError, "one of its files may not be read. Check their permissions."),
    ("No space left", "the disk is full. Free some space, or point HF_HOME at a larger disk."),
    ("MemoryError|allocate memory", "it doesn't fit in memory. Set dtype to bfloat16."),
    ("(?i)tokenizer", f"its tokenizer is missing or damaged. {_AGAIN}"),
]
_UNKNOWN = (
    "transformers can't read it. To see why, give it to AutoModelForCausalLM.from_pretrained and "
    f"AutoTokenizer.from_pretrained. {_AGAIN}"
)
_WEIGHTS = (".safetensors", ".bin")
_SETTINGS = (".json", ".jinja", ".model", ".txt")
_SECOND = 10**9


@dataclass(frozen=True)
class Location:
    """A folder or a hub repository. `revision` is a hash of the folder's files, or the commit."""

    name: str
    revision: str

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def pinned(self) -> dict[str, Any]:
        """The options that read every file from one commit."""
        return {} if self.is_folder else {"revision": self.revision}

    def read(self, loader: Any, **options: Any) -> Any:
        """`loader.from_pretrained`, which is never allowed to run a checkpoint's own code."""
        return loader.from_pretrained(self.name, trust_remote_code=False, **self.pinned, **options)

    def file(self, filename: str) -> Path | None:
        """One of its files, if it has that."""
        if self.is_folder:
            return path if (path := Path(self.name, filename)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.EntryNotFoundError:
            return None


def locate(name: str, revision: str | None) -> Location:
    """Pin a folder to its present files, or a hub id to one commit."""
    if Path(name).is_dir():
        if revision is not None:
            raise MechprobeError(f"{name} is a folder, so it has no revisions. Leave revision out.")
        return Location(name, folder_digest(Path(name)))
    try:
        return Location(name, _commit(name, revision))
    except (errors.RevisionNotFoundError, errors.EntryNotFoundError) as error:
        if revision is None:
            raise
        # Offline or behind a mirror, a missing revision and a missing model raise the same error.
        if not isinstance(error, errors.RevisionNotFoundError):
            _commit(name, None)
        raise MechprobeError(
            f"The model {name} exists, but its revision {revision!r} can't be found. Give one of "
            "its branches, tags or commits. Offline, give one that has been downloaded."
        ) from error


def _commit(name: str, revision: str | None) -> str:
    try:
        file = hf_hub_download(name, CONFIG, revision=revision)
    except errors.EntryNotFoundError:
        file = hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
    return Path(file).parent.name


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Load quietly, and turn a failure into an error that gives its cause and the remedy."""
    # This silences transformers' own bars. Those of downloads are the hub's, and stay.
    usual = transformers_logging.set_tqdm_hook(
        lambda factory, args, options: factory(*args, **options | {"disable": True})
    )
    try:
        yield
    except MechprobeError:
        raise
    except Exception as error:  # The hub, transformers and safetensors share no base error.
        cause = _cause(error, name).format(name=name)
        raise MechprobeError(f"The model {name} can't be loaded: {cause}") from error
    finally:
        transformers_logging.set_tqdm_hook(usual)


def _cause(error: BaseException, name: str) -> str:
    for sign, cause in _CAUSES:
        for each in (error, error.__cause__):
            said = f"{type(each).__name__} {each}".replace(name, "")
            if re.search(sign, said) if isinstance(sign, str) else isinstance(each, sign):
                return cause
    return _UNKNOWN


def folder_digest(folder: Path) -> str:
    """A hash of the names and contents of the checkpoint's files."""
    digest = hashlib.sha256()
    for file in sorted(folder.iterdir()):
        if file.suffix in _WEIGHTS + _SETTINGS and file.is_file():
            content = _cached_hash(file) if file.suffix in _WEIGHTS else _hashed(file)
            digest.update(file.name.encode() + content)
    return f"sha256:{digest.hexdigest()}"


def _hashed(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def _cached_hash(file: Path) -> bytes:
    """The hash from the last time, if nothing has been written to the file since."""
    started, status = time.time_ns(), file.stat()
    state = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with suppress(OSError, ValueError):
        cached_state, cached = _cache_file(file).read_text().splitlines()
        if cached_state == state and len(cached) == 64:
            return bytes.fromhex(cached)
    digest = _hashed(file)
    # A second write within one tick of the file system's clock would leave the state as it is.
    tick = _SECOND // 50 if status.st_ctime_ns % _SECOND else 2 * _SECOND
    if started > status.st_ctime_ns + tick:
        with suppress(OSError, MechprobeError), atomic_path(_cache_file(file)) as temporary:
            temporary.write_text(f"{state}\n{digest.hex()}\n")
    return digest


def _cache_file(file: Path) -> Path:
    name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "mechprobe", "sha256-v1", name)
