"""The `mechprobe` command: each subcommand imports its heavy parts late."""

import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tyro

from mechprobe.cli import analyses, probe  # noqa: F401  # Defining a command makes it known.
from mechprobe.cli.check import check
from mechprobe.cli.command import Command
from mechprobe.cli.convert import convert
from mechprobe.cli.doctor import doctor
from mechprobe.cli.generate import generate
from mechprobe.cli.help import readable
from mechprobe.cli.report import report
from mechprobe.cli.toy import toy
from mechprobe.errors import MechprobeError
from mechprobe.text import visible

_COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": probe.demo,
    **{command.name: command for command in Command.__subclasses__()},
    **{command.__name__: command for command in (check, convert, generate, report, toy, doctor)},
}


class _Visible(logging.Formatter):
    """Users' text can't steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return visible(record.getMessage())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The library logs what a user should see, such as a failed run.
    logger, handler = logging.getLogger("mechprobe"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Visible())
    logger.addHandler(handler)
    try:
        _refuse_repeats(sys.argv[1:] if arguments is None else arguments)
        status = tyro.extras.subcommand_cli_from_dict(
            {name: readable(command) for name, command in _COMMANDS.items()},
            prog="mechprobe",
            description="Find where in a language model a piece of knowledge is held.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
        status = status.run() if isinstance(status, Command) else status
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
        logger.removeHandler(handler)
    return status or 0


def _refuse_repeats(arguments: Sequence[str]) -> None:
    """The parser would silently keep only the last of `--model A --model B`."""
    options = [a.split("=")[0].replace("_", "-") for a in arguments if a.startswith("--")]
    for option in options:
        if options.count(option) > 1:
            raise MechprobeError(f"{option} is given twice. Give it once, with all its values.")
