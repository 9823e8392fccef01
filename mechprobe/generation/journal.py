"""Every reply, on disk as soon as it arrives, so that none is paid for twice.

The journal is JSON Lines and is only ever appended to. Its first line names the format. Each later
line is a request with its reply, or the hash of a task file that was written from the replies.
"""

import hashlib
import json
import os
import re
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from mechprobe.errors import MechprobeError
from mechprobe.generation.requests import Ending, Reply, Request
from mechprobe.storage.files import atomic_path
from mechprobe.storage.formats import JOURNAL
from mechprobe.tasks.tables.grid import reading

_FORMAT = "mechprobe journal"


class Journal:
    """The replies so far. `damaged` counts lines that a crash left unfinished."""

    def __init__(self, path: Path) -> None:
        self.path, self.damaged = path, 0
        self._replies: dict[tuple[str, str], tuple[Reply, int]] = {}
        self._outputs: set[str] = set()
        self._lock = threading.Lock()
        with reading(path):
            if path.exists() and path.stat().st_size:
                with path.open("rb") as file:
                    version = self._version(file.readline(1000))
                    for line in file:
                        self._load(line, version)

    def __len__(self) -> int:
        return len(self._replies)

    def reply_to(self, request: Request) -> Reply | None:
        """The stored reply, unless it was cut off and there is more room now."""
        host = request.server.partition("#")[0]
        stored = (self._replies.get((server, request.key)) for server in (request.server, host))
        if (found := next(filter(None, stored), None)) is None:
            return None
        reply, max_tokens = found
        return None if reply.ending == "cut off" and max_tokens < request.max_tokens else reply

    def open(self) -> None:
        """Make the file, and find out before anything is paid for whether it can be written."""
        with reading(self.path):
            is_new = not self.path.exists() or not self.path.stat().st_size
        if is_new:
            header = {"format": _FORMAT, "version": JOURNAL.version}
            with atomic_path(self.path) as temporary:
                temporary.write_text(json.dumps(header) + "\n")
        self._append(None)

    def keep(self, request: Request, reply: Reply) -> None:
        """Store a reply. Any thread may call this."""
        self._append(asdict(request) | asdict(reply))
        self._replies[request.server, request.key] = (reply, request.max_tokens)

    def note_output(self, path: Path) -> None:
        """Remember a task file's content, so that a later run may replace it if it is unchanged."""
        if not self.wrote(path):
            self._append({"output": (digest := _digest(path))})
            self._outputs.add(digest)

    def wrote(self, path: Path) -> bool:
        """Whether this file is as a run with this journal left it."""
        with reading(path):
            return path.is_file() and _digest(path) in self._outputs

    def _append(self, record: dict[str, Any] | None) -> None:
        try:
            with self._lock, self.path.open("a+b") as file:
                file.seek(-1, os.SEEK_END)
                mend = b"" if file.read(1) == b"\n" else b"\n"
                file.write(mend + (json.dumps(record).encode() + b"\n" if record else b""))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise MechprobeError(
                f"Can't write {self.path}: {error.strerror}. Check its permissions and the free "
                "space, then run the same command again."
            ) from error

    def _version(self, line: bytes) -> int:
        try:
            header = json.loads(line)
        except ValueError:
            header = None
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise MechprobeError(
                f"{self.path} is not a mechprobe journal. Move it, or give another --out."
            )
        JOURNAL.migrate({}, header.get("version"), self.path)  # Refuses a later version.
        return int(header["version"])

    def _load(self, line: bytes, version: int) -> None:
        try:
            record = JOURNAL.migrate(json.loads(line), version, self.path)
            if "output" in record:
                self._outputs.add(record["output"])
            elif isinstance(record["text"], str) and record["ending"] in get_args(Ending):
                writer, stopped_by = str(record["writer"]), str(record.get("stopped_by", ""))
                ids = tuple(map(int, record.get("ids", ())))
                reply = Reply(record["text"], record["ending"], writer, stopped_by, ids)
                server = record.get("server", _host_in(writer))
                self._replies[server, record["key"]] = (reply, int(record["max_tokens"]))
            else:
                self.damaged += 1
        except (ValueError, KeyError, TypeError):
            self.damaged += bool(line.strip())


def _host_in(writer: str) -> str:
    """Release 0.1 recorded no `server`. Its replies go on serving the host that wrote them."""
    named = re.search(r" at \[?([^\s,\]]+?)\]?(:\d+)?(, temperature \S+)?$", writer)
    return named[1].lower() if named else ""


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
