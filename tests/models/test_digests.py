import hashlib
import os
import time

import pytest
from huggingface_hub import constants

from mechprobe.models.loading import hub


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "notes")
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    (folder / "config.json").write_bytes(b"{}")
    return folder


@pytest.fixture
def read(monkeypatch):
    """The names of the files that are hashed, by a clock that runs a minute ahead."""
    names, hashed, now = [], hub._hashed, time.time_ns
    monkeypatch.setattr(hub, "_hashed", lambda file: names.append(file.name) or hashed(file))
    monkeypatch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)
    return names


def test_weights_are_read_once_and_the_digest_is_the_released_one(folder, read):
    files = [b"config.json", hashlib.sha256(b"{}").digest(), b"model.safetensors"]
    expected = hashlib.sha256(b"".join([*files, hashlib.sha256(b"weights").digest()])).hexdigest()
    assert hub.folder_digest(folder) == hub.folder_digest(folder) == f"sha256:{expected}"
    assert read.count("model.safetensors") == 1


def test_a_change_that_keeps_the_size_and_the_date_is_seen(folder):
    file = folder / "model.safetensors"
    seen, status = set(), file.stat()
    for pause, content in [(0, b"weighed"), (0, b"weighty"), (0.05, b"wrights"), (0, b"eighths")]:
        file.write_bytes(content)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        time.sleep(pause)
        seen.add(hub.folder_digest(folder))
    assert len(seen) == 4


def test_notes_that_are_damaged_or_cannot_be_written_do_no_harm(folder, read, tmp_path):
    digest = hub.folder_digest(folder)
    (note,) = [path for path in (tmp_path / "notes").rglob("*") if path.is_file()]
    note.write_bytes(note.read_bytes()[:-9])
    assert hub.folder_digest(folder) == digest
    note.unlink()
    note.parent.rmdir()
    note.parent.write_text("in the way")
    assert hub.folder_digest(folder) == digest
