"""Every stored format, with the migrations that bring its older versions up to date.

A format's version is one more than its count of migrations. To change a format, add a function to
its row, and a fixture beside the old one in the tests.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mechprobe.errors import MechprobeError
from mechprobe.storage.old_results import result_2, result_3

VERSION_COLUMN = "format_version"

_Content = TypeVar("_Content")


@dataclass(frozen=True)
class Format:
    """A kind of file. `migrations[n]` takes its content from version n + 1 to the next."""

    name: str
    migrations: tuple[Callable[[Any], Any], ...] = ()

    @property
    def version(self) -> int:
        """The version that is written today."""
        return len(self.migrations) + 1

    def migrate(self, content: _Content, stored: Any, source: object) -> _Content:
        """The content of a file of the version `stored`, as today's version would hold it."""
        if stored not in range(1, self.version + 1):
            raise MechprobeError(
                f"{source} has format version {stored}, and this mechprobe reads up to "
                f"{self.version}. Upgrade mechprobe."
            )
        for migration in self.migrations[int(stored) - 1 :]:
            content = migration(content)
        return content


def _only_adds(content: _Content) -> _Content:
    """The later version may hold more, such as columns or spans, and changes nothing."""
    return content


def _activations_2(record: dict[str, Any]) -> dict[str, Any]:
    """In version 1, the positions were the last tokens of every prompt."""
    back = range(-len(record["positions"]), 0)
    ranges = [[[len(ids) + n, len(ids) + n + 1] for n in back] for ids in record["input_ids"]]
    attributes = record["attributes"] | {"last_position": record["positions"][-1]}
    added: dict[str, Any] = {"token_ranges": ranges, "targets": {}, "is_test": None, "digests": []}
    return record | added | {"attributes": attributes}


def _probes_2(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no thresholds, and its checksum covered only these fields and the tensors."""
    checked = ["sites", "layers", "positions", "labels", "folds", "groups", "digests"]
    return record | {"checked": checked}


RESULT = Format("result", (result_2, result_3))
CELLS = Format("cells table")
EDGES = Format("edges table")
SWEEP_TABLE = Format("sweep table")
REPLIES = Format("replies table", (_only_adds,))
TOKEN_SCORES = Format("token scores table")
ACTIVATIONS = Format("activations", (_activations_2,))
ADAPTER = Format("adapter", (_only_adds,))
PROBES = Format("probes", (_probes_2,))
TOY = Format("toy")
TOY_SUMMARY = Format("toy summary")
TASKS = Format("task file", (_only_adds, _only_adds))
FACTS = Format("facts file")
JOURNAL = Format("journal")
