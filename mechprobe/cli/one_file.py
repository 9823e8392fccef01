"""The commands that write one file from one model, and no runs: replies, and probes to keep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import OmitArgPrefixes, Suppress

import mechprobe as mp
from mechprobe.cli.command import Command, warn_of
from mechprobe.cli.flags import Sweeping, Where
from mechprobe.errors import MechprobeError
from mechprobe.stats.operating_point import DEFAULT_FPR
from mechprobe.text import plural, visible


@dataclass(frozen=True, kw_only=True)
class Reply(Command):
    """Let the model write a whole reply to every example. The same command resumes."""

    name = "reply"
    out: Path  # The task file to write: .csv, .tsv, .json or .jsonl.
    max_new_tokens: int = 200  # Where a reply is cut off, if the model hasn't ended it.
    temperature: float = 0  # 0 is greedy. Above that, tokens are drawn from the whole softmax.
    samples: int = 1  # How many replies each example gets.
    sweeping: Suppress[Sweeping] = Sweeping()

    def run(self) -> int:
        replied = mp.reply(**_arguments(self), out=self.out)
        cut_off = replied.column("cut_off").count("1")
        print(visible(f"Wrote {len(replied):,} replies to {self.out}."))
        if cut_off:
            print(f"{cut_off:,} were cut off at {self.max_new_tokens} tokens (--max-new-tokens).")
        return 0


@dataclass(frozen=True, kw_only=True)
class FitProbes(Command):
    """Fit a probe for each cell and keep them in a file, for monitor, --steer and --project."""

    name = "fit_probes"
    out: Path  # The probes file to write: .safetensors.
    where: OmitArgPrefixes[Where] = Where()
    fpr: float = DEFAULT_FPR  # The share of false positives that each threshold is set for.
    memory_gb: float = 4.0  # The memory for activations. Larger ones lie in a temporary file.
    sweeping: Suppress[Sweeping] = Sweeping()

    def run(self) -> int:
        from mechprobe.sweeps.folders import check_writable

        if self.out.suffix != ".safetensors" or self.out.exists():
            raise MechprobeError(f"--out can't be {self.out}. Name a new .safetensors file.")
        check_writable(self.out.parent)
        probes = mp.fit_probes(**(arguments := _arguments(self)))
        warn_of([arguments["task"]])
        probes.save(self.out)
        print(visible(f"Wrote {plural(probes.stacked.doubt.numel(), 'probe')} to {self.out}."))
        return 0


def _arguments(command: Command) -> dict[str, Any]:
    """Those of the function that the command calls."""
    options, models, tasks = command.options(), command.models, command.read()
    edit_sets = command.edit_sets()
    for what, given in {
        "task (--task)": tasks,
        "--model": models.model,
        "--revision": models.revision or [None],
        "set of edits (--skip, --strength)": edit_sets,
    }.items():
        if len(given) != 1:
            raise MechprobeError(f"This command takes one {what}, not {len(given)}. Choose one.")
    revision = models.revision[0] if models.revision else None
    at: dict[str, Any] = {"device": models.device, "dtype": models.dtype, "gpus": models.gpus}
    model = mp.load_model(models.model[0], revision=revision, **at)
    own = {"batch_size": models.batch_size, "progress": True}
    return options | own | {"model": model, "task": tasks[0], "edits": edit_sets[0]}
