"""The `mechprobe` command: each subcommand imports its heavy parts late."""

import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import tyro

from mechprobe.cli.check import check
from mechprobe.cli.command import Command
from mechprobe.cli.convert import convert
from mechprobe.cli.demo import demo
from mechprobe.cli.doctor import Doctor
from mechprobe.cli.generate import Generate
from mechprobe.cli.help import readable
from mechprobe.cli.one_file import FitProbes, Reply
from mechprobe.cli.report import report
from mechprobe.cli.toy import Toy
from mechprobe.errors import MechprobeError
from mechprobe.text import visible

_ON_TASKS: list[type[Command]] = [*Command.__subclasses__(), Reply, FitProbes]
_COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": demo,
    **{c.name.replace("_", "-"): c for c in _ON_TASKS},
    **{c.__name__.lower(): c for c in (check, convert, Generate, report, Toy, Doctor)},
}


class _Visible(logging.Formatter):
    """Users' text can't steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return visible(record.getMessage())


class _Once(logging.Filter):
    """A model's warning comes as it loads, and again with each run."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self._told
        self._told.add(message)
        return is_new or not message.startswith("Warning:")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The library logs what a user should see, such as a failed run.
    logger, handler = logging.getLogger("mechprobe"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Visible())
    handler.addFilter(_Once())
    logger.addHandler(handler)
    undo = ExitStack()
    undo.callback(logger.removeHandler, handler)
    if threading.current_thread() is threading.main_thread():
        # A scheduler's SIGTERM acts as Ctrl-C, so that work under way is kept.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        undo.callback(signal.signal, signal.SIGTERM, usual)
    try:
        _refuse_repeats(sys.argv[1:] if arguments is None else arguments)
        status = tyro.extras.subcommand_cli_from_dict(
            {name: readable(command) for name, command in _COMMANDS.items()},
            prog="mechprobe",
            description="Find where in a language model a piece of knowledge is held.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
        # A function has run by now. A class has only taken its flags.
        status = status.run() if hasattr(status, "run") else status
        sys.stdout.flush()
    except MechprobeError as error:
        print(f"mechprobe: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As under `| head`. Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("mechprobe: interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    finally:
        undo.close()
    return status or 0


def _refuse_repeats(arguments: Sequence[str]) -> None:
    """The parser would silently keep only the last of `--model A --model B`."""
    options = [a.split("=")[0].replace("_", "-") for a in arguments if a.startswith("--")]
    for option in options:
        if options.count(option) > 1:
            raise MechprobeError(f"{option} is given twice. Give it once, with all its values.")
