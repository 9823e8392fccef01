"""docs/reference.md is a promise, so what it names must exist."""

import dataclasses
import inspect
import re
import textwrap
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import mechprobe as mp

FILE = Path(__file__).parents[1] / "docs" / "reference.md"
PAGE = FILE.read_text(encoding="utf-8")
PACKAGES = {"plot", "tasks", "toy"}
NOT_CALLED = {"tasks.ProbeTask", "toy.Toy", "toy.LABELS", "Edit", "PositionalEdit", "Selection"}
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


def test_the_names_on_the_page_are_those_that_are_exported():
    listed = set()
    for names, *_ in rows("Python"):
        first, *others = re.findall(r"`([\w.]+)[(`]", names)
        package = first.rpartition(".")[0]
        listed |= {first, *(package + name for name in others)}
    exported = {f"{p}.{name}" for p in PACKAGES for name in getattr(mp, p).__all__}
    exported |= {*mp.__all__, "__version__"} - PACKAGES
    assert listed == exported - {"tasks.ProbeTask"}


def test_every_promised_attribute_exists():
    promised = {name: re.findall(r"`(\w+)", listed) for name, _, listed in rows("What they return")}
    assert promised.keys() == HOMES.keys()
    for name, attributes in promised.items():
        kind = getattr(import_module(f"mechprobe.{HOMES[name]}"), name)
        assert set(attributes) <= {*dir(kind), *(f.name for f in dataclasses.fields(kind))}, name


def signatures():
    """What the page should list. `python -m tests.test_reference` writes it there."""
    names = [name for name in mp.__all__ if name not in {*PACKAGES, "MechprobeError"}]
    names += [f"{p}.{name}" for p in PACKAGES for name in getattr(mp, p).__all__]
    lines = []
    for name in sorted({*names} - NOT_CALLED, key=_place):
        parameters = inspect.signature(attrgetter(name)(mp)).parameters.values()
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        lines += textwrap.wrap(
            f"mp.{name}{plain}", 100, subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(lines)


def _place(name):
    return "." in name, name.lower(), name


def test_the_signatures_on_the_page_are_the_real_ones():
    assert f"```text\n{signatures()}\n```" in PAGE


if __name__ == "__main__":
    before, rest = PAGE.split("```text\n", 1)
    FILE.write_text(f"{before}```text\n{signatures()}\n{rest[rest.index('```') :]}", "utf-8")
