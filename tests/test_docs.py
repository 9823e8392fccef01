"""The manual's snippets and the docstrings' examples run, and its links lead somewhere.

Every model that they name is a folder here, which holds one small random LLaMA with SmolLM2's
tokenizer. The files that they name are small and model-written.
"""

import inspect
import json
import re
import shlex
import shutil
import textwrap
from glob import glob
from operator import attrgetter
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoTokenizer

import mechprobe as mp
from mechprobe.analyses import ANALYSES
from mechprobe.cli import main
from mechprobe.datasets.bundled import BUNDLED
from mechprobe.models import DEFAULT_MODEL
from tests.checkpoints import save_checkpoint
from tests.generation.conftest import no_real_key, stub  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
MODELS = ["gpt2", "meta-llama/Llama-2-13b-chat-hf"]
MODELS += [f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "135M-Instruct")]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 15}
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    made = save_checkpoint(tmp_path_factory.mktemp("stand-in"), vocab_size=len(tokenizer), **shape)
    for file in made.glob("tokenizer*"):
        file.unlink()
    tokenizer.save_pretrained(made)
    return made


def write_prompts():
    cities = [f"{start}{end}" for start in "BDGKLMPT" for end in ("ara", "ino")]
    rows = [
        {"city": city, "country": country, "label": int(country == "Peru")}
        for city in cities
        for country in ("Peru", "Chad")
    ]
    table = pd.DataFrame(rows)
    table.assign(statement=table.city + " is in " + table.country + ".").to_csv("cities.csv")
    negated = table.city + " is not in " + table.country + "."
    table.assign(statement=negated, label=1 - table.label).to_csv("neg_cities.csv")
    places = {"name": cities, "latitude": range(16), "longitude": [n * 7 % 16 for n in range(16)]}
    pd.DataFrame(places).to_csv("world_places.csv")
    redefined = [
        {
            "prompt": f"Redefine: {row['city']} is in {row['country']}. {row['city']} is in",
            "subject": row["city"],
            "target_new": row["country"],
            "target_true": "Chad" if row["label"] else "Peru",
        }
        for row in rows
    ]
    Path("redefine.json").write_text(json.dumps(redefined))


def write_evidence(task):
    mp.tasks.write_tasks(task, "tasks.csv")
    pd.read_csv("tasks.csv").to_excel("tasks.xlsx", index=False)
    Path("my-passages.txt").write_text("The government sits in Paris.\nParis is the capital.\n")
    shutil.copy(ROOT / "tests" / "tasks" / "fixtures" / "popqa.json", "conflictQA.json")
    Path("password_evidence").mkdir()
    for label in range(4):
        Path(f"password_evidence/fact_{label}.txt").write_text(f"0------It is {label}.\n")


@pytest.fixture(scope="module")
def shortened():
    """Of each bundled name, the first task's first 8 groups."""
    firsts = {name: make()[0] for name, make in BUNDLED.items()}
    kept = {name: list(dict.fromkeys(task.groups))[:8] for name, task in firsts.items()}
    return {
        n: task.select([group in kept[n] for group in task.groups]) for n, task in firsts.items()
    }


@pytest.fixture
def folder(tmp_path, monkeypatch, stand_in, shortened, task):
    for name, short in shortened.items():
        monkeypatch.setitem(BUNDLED, name, lambda short=short: [short])
    # The stand-in is untrained, so it tells no pairs apart.
    monkeypatch.setattr("mechprobe.analyses.circuits.circuit.check_contrast", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    for name in MODELS:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(stand_in)
    Path("experiments").mkdir()
    table = pd.read_csv(ROOT / "experiments" / "indirect_objects.csv")
    table.head(12).to_csv("experiments/indirect_objects.csv", index=False)
    write_prompts()
    write_evidence(task)


def run_commands(block, variables):
    for line in block.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda found: variables.get(found[1], ""), line)
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "mechprobe":
            words = [found for word in words for found in glob(word) or [word]]  # noqa: PTH207
            assert main([*words, *["--dry-run"] * ("--gpus" in words)]) == 0, line
        elif program == "python":
            script = words[1].replace(".", "/") + ".py" if words[0] == "-m" else words[0]
            assert (ROOT / script).exists(), line


@each_page
@pytest.mark.slow
def test_a_pages_snippets_run_in_order(page, folder, stub):  # noqa: F811
    variables = {"BASE_URL": stub.url, "MODEL": "stub", "SLURM_ARRAY_TASK_ID": "1"}
    names = {"__name__": __name__}
    for language, file, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "sh":
            run_commands(block, variables)
        elif file:
            Path(file).write_text(block, encoding="utf-8")


def example_of(documented):
    return textwrap.dedent(inspect.getdoc(documented).partition("Example:")[2])


@pytest.mark.slow
def test_every_public_function_has_an_example_that_runs(folder, monkeypatch):
    # A figure of shares needs pairs that are told apart, which the untrained stand-in's are not.
    monkeypatch.setattr("mechprobe.analyses.patching.patch.distinguishes", lambda *_: True)
    packages = ("plot", "tasks", "toy")
    public = [f"{package}.{name}" for package in packages for name in getattr(mp, package).__all__]
    public += sorted({*mp.__all__} - {*packages, "MechprobeError"})
    # An analysis's value has its function's example. These names have theirs in architecture.md.
    shown = {"Edit", "PositionalEdit", "Selection", "only_at", "check_site", "hook_name"}
    shown |= {"activations_of", *ANALYSES.values()}
    names = {}
    exec(example_of(mp), names)
    for name in public:
        if callable(documented := attrgetter(name)(mp)) and name not in {"toy.Toy", *shown}:
            assert example_of(documented), name
            if inspect.isfunction(documented) and documented.__annotations__["return"]:
                assert "Returns:" in documented.__doc__, name
            exec(compile(example_of(documented), name, "exec"), dict(names))


@each_page
def test_a_pages_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"
