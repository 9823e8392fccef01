"""docs/reference.md is a promise, so what it names must exist."""

import dataclasses
import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import mechprobe as mp

FILE = Path(__file__).parents[1] / "docs" / "reference.md"
PAGE = FILE.read_text(encoding="utf-8")
PACKAGES = {"plot", "tasks", "toy"}
INDEX = re.compile(r"(^- `.*\n)+", re.MULTILINE)
HOMES = {
    "ProbeTask": "tasks.task",
    "Model": "models.model",
    "Activations": "results.activations",
    "Estimate": "probes.estimate",
    "Sweep": "sweeps.outcome",
    "Run": "sweeps.runs",
    "Scores": "analyses.behaviour.scores",
    "Adapter": "edits.adapter",
    "HookBatch": "edits.hook",
    "Probes": "analyses.transfer.frozen",
    "LinearProbe": "probes.linear",
    "Generated": "generation.generated",
    "Erase": "edits.erase",
    "Toy": "toy.trained",
    "AttentionView": "plot.patterns",
}


def rows(heading):
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    return [line[2:].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def test_every_promised_attribute_exists():
    promised = {name: re.findall(r"`(\w+)", listed) for name, _, listed in rows("What they return")}
    assert promised.keys() == HOMES.keys()
    for name, attributes in promised.items():
        kind = getattr(import_module(f"mechprobe.{HOMES[name]}"), name)
        assert set(attributes) <= {*dir(kind), *(f.name for f in dataclasses.fields(kind))}, name


def index():
    """Each public name, with its docstring's first line."""
    names = sorted({*mp.__all__} - PACKAGES, key=lambda name: (name.lower(), name))
    names += [f"{p}.{name}" for p in sorted(PACKAGES) for name in sorted(getattr(mp, p).__all__)]
    return "".join(f"- `{name}`: {first_line(name)}\n" for name in names)


def first_line(name):
    if name == "toy.LABELS":  # A dict has no docstring of its own.
        return "Each condition in words."
    return inspect.getdoc(attrgetter(name)(mp)).splitlines()[0]


def test_the_index_on_the_page_is_of_the_names_that_are_exported():
    assert INDEX.search(PAGE)[0] == index()


if __name__ == "__main__":
    FILE.write_text(INDEX.sub(lambda _: index(), PAGE, count=1), "utf-8")
