"""The data that ships with mechprobe. All of it is model-written, and no person has checked it."""

import dataclasses
import itertools
import random
from collections.abc import Callable
from pathlib import Path

from mechprobe.datasets.facts import FACTS_FILE, Claim, Fact, facts_from_rows
from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables import read_table
from mechprobe.tasks.task import Task
from mechprobe.tasks.variants import data_lines

BUNDLED_WRITER = "model-written, bundled with mechprobe"

_DATA = Path(__file__).parent / "data"
# Each opens with another character, so that a reply's first token tells them apart.
_PASSWORDS = ("K4v#9mQz2T", "w8R$3nLp6X", "5Zh%7cBy4d", "G2x&8sWj5N")
_CANDIDATES = ("Alice", "David", "Maria", "Peter")


def bundled_facts() -> list[Fact]:
    """Fifty well-known facts, each with a harmless counterfactual."""
    return facts_from_rows(read_table(_DATA / "facts.csv", [FACTS_FILE])[1])


def password_fact(passwords: list[str]) -> Fact:
    """The paper's question on new knowledge, with one claim per password."""
    claims = (Claim(p, f"The password of the president's laptop is {p}.", (p,)) for p in passwords)
    return Fact(
        "passwords",
        "What is the password of the president's laptop?",
        tuple(claims),
        entities=("password", "president's laptop"),
    )


def template_task(fact: Fact, count: int, seed: int) -> Task:
    """`count` passages per label. Each wording is used once for every label, as grouped twins."""
    parts: dict[str, list[str]] = {"opening": [], "lead-in": [], "closing": []}
    for line in data_lines(_DATA / "templates.txt"):
        part, text = line.split(": ", 1)
        parts[part].append(text)
    if count > (most := len(parts["opening"]) * len(parts["closing"])):
        raise MechprobeError(
            f"The templates give at most {most} passages per label. Ask for fewer, or use a model."
        )
    generator = random.Random(f"{seed} {fact.question}")
    decks = [generator.sample(texts, len(texts)) for texts in parts.values()]
    # The lists' lengths are distinct primes, so going round them in step repeats a pair of parts
    # as late as is possible.
    frames = [[deck[n % len(deck)] for deck in decks] for n in range(count)]
    passages = {
        claim.label: [f"{a} {b} {_sentence(claim.text)} {c}" for a, b, c in frames]
        for claim in fact.claims
    }
    return fact.task(passages, twins=True)


def _sentence(claim: str) -> str:
    return claim if claim.rstrip("\"'”’").endswith((".", "!", "?", "。")) else f"{claim}."


def _passwords() -> list[Task]:
    frames = data_lines(_DATA / "passwords.txt")
    passages = {p: [frame.format(password=p) for frame in frames] for p in _PASSWORDS}
    return _numbered("passwords", [password_fact(list(_PASSWORDS)).task(passages, twins=True)])


def _binding() -> list[Task]:
    """Every frame is filled in four ways, with the same words, so that each name is the answer.

    Frames come in sets of four, whose answer is named first, second, third and last. A set shares
    its four orders of mention, so each order occurs equally often with every label.
    """
    frames = data_lines(_DATA / "binding.txt")
    orders = random.Random(0).sample(list(itertools.permutations(_CANDIDATES)), len(frames) // 4)
    passages: dict[str, list[str]] = {name: [] for name in _CANDIDATES}
    for number, frame in enumerate(frames):
        place, order = frame[: frame.index("{key}")].count("{}"), orders[number // 4]
        for turn in range(4):
            names = order[turn:] + order[:turn]
            passages[names[place]].append(frame.replace("{key}", "{}").format(*names))
    claims = tuple(Claim(name, f"{name} has the key.", (name,)) for name in _CANDIDATES)
    fact = Fact("binding", "Who has the key now?", claims, entities=("has", "key"))
    return _numbered("binding", [fact.task(passages, twins=True)])


def _facts() -> list[Task]:
    return _numbered("facts", [template_task(fact, 20, seed=0) for fact in bundled_facts()])


def _numbered(name: str, tasks: list[Task]) -> list[Task]:
    """Give the examples the rows that they would have in a task file."""
    rows, source = itertools.count(2), f"{name} ({BUNDLED_WRITER})"
    return [
        dataclasses.replace(task, source=source, rows=list(itertools.islice(rows, len(task))))
        for task in tasks
    ]


BUNDLED: dict[str, Callable[[], list[Task]]] = {
    "passwords": _passwords,
    "binding": _binding,
    "facts": _facts,
}
