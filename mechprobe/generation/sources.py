"""The facts to write about: a facts file, ConflictQA, the bundled facts, or new passwords."""

import random
import string
from pathlib import Path

from mechprobe.datasets.bundled import bundled_facts, password_fact
from mechprobe.datasets.conflictqa import CONFLICTQA, PAPER_FACTS, select_facts
from mechprobe.datasets.facts import FACTS_FILE, Fact, facts_from_rows
from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables import read_table
from mechprobe.tasks.tables.grid import reading

_PASSWORD_LENGTH, _PAPER_PASSWORDS = 10, 4
_KINDS = (string.ascii_uppercase, string.ascii_lowercase, string.digits, "#$%&")
_OPENERS = string.ascii_uppercase  # Many tokenizers put one and the same token before any digit.


def read_facts(
    source: str,
    *,
    top: int | None = None,
    passwords: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
) -> tuple[list[Fact], list[str]]:
    """The facts, and what the user should know about their selection."""
    path = Path(source).expanduser()
    with reading(path):
        bundled = None if path.is_file() else source
        if bundled == "passwords":
            return [password_fact(random_passwords(passwords or _PAPER_PASSWORDS, seed))], []
        if passwords is not None:
            raise MechprobeError("--passwords is for `mechprobe generate passwords`. Leave it out.")
        if bundled == "facts":
            return bundled_facts()[:top], []
        if not path.exists():
            raise MechprobeError(
                f"{path} doesn't exist. Give a facts file, a ConflictQA file, or a bundled name: "
                "facts, passwords."
            )
    layout, rows = read_table(path, [FACTS_FILE, CONFLICTQA], encoding)
    if layout is CONFLICTQA:
        return select_facts(rows, top or PAPER_FACTS)
    return facts_from_rows(rows)[:top], []


def random_passwords(count: int, seed: int) -> list[str]:
    """Passwords that differ from their first character on, so that one token tells them apart."""
    if not 2 <= count <= len(_OPENERS):
        raise MechprobeError(f"--passwords can't be {count}. Give 2 to {len(_OPENERS)}.")
    generator = random.Random(f"{seed} passwords")
    passwords = []
    for opener in generator.sample(_OPENERS, count):
        middle = [generator.choice(kind) for kind in _KINDS]
        middle += generator.choices("".join(_KINDS), k=_PASSWORD_LENGTH - len(middle) - 2)
        generator.shuffle(middle)
        # A symbol at the end would read as punctuation.
        passwords.append(opener + "".join(middle) + generator.choice(string.ascii_letters))
    return passwords
