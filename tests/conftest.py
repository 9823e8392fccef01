from pathlib import Path

import pytest

import mechprobe as mp
from mechprobe.storage.files import write_csv

# These download a model, start a browser or read a whole data set.
SLOW_FIXTURES = {"smol", "gpt2", "browser", "shared_data"}


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the papers' real data, which is not part of this project")
    return folder


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    from tests.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def beside_the_model(llama_folder, tmp_path, monkeypatch):
    """A stored command names its files without their folders, so it is run from where they are."""
    (tmp_path / llama_folder.name).symlink_to(llama_folder)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def llama(llama_folder):
    return mp.load_model(llama_folder, device="cpu")


@pytest.fixture(scope="session")
def smol():
    return mp.load_model(device="cpu")


@pytest.fixture(scope="session")
def task():
    colours = ["red", "green", "blue"] * 12
    evidence = [
        f"The note {i} says {'that ' * (i % 5)}the door was painted {colour}."
        for i, colour in enumerate(colours)
    ]
    return mp.ProbeTask(
        "What is the colour of the door?",
        evidence,
        colours,
        name="door",
        answers=colours,
        entities=["colour", "door"],
    )


@pytest.fixture(scope="session")
def doors():
    """Eight frames, each with three colours, in prompts of equal length."""
    words = ["note", "laptop", "president", "password", "evidence", "question", "door", "colour"]
    rows = [(word, colour) for word in words for colour in ("red", "green", "blue")]
    return mp.ProbeTask(
        prompts=[f"The {word} says {colour} and the door is" for word, colour in rows],
        labels=[colour for _, colour in rows],
        answers=[colour for _, colour in rows],
        groups=[word for word, _ in rows],
        name="doors",
    )


@pytest.fixture
def task_file(task, tmp_path):
    path = tmp_path / "door.csv"
    rows = [
        (task.name, task.question, passage, label, label, "|".join(task.entities))
        for passage, label in zip(task.evidence, task.labels, strict=True)
    ]
    write_csv(path, ["task", "question", "evidence", "label", "answer", "entities"], rows)
    return path


@pytest.fixture(scope="session")
def reference(llama_folder):
    from tests import oracle

    return oracle.load(llama_folder)


@pytest.fixture(scope="session")
def stored():
    """Files written by released versions, which every later one must open."""
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def places():
    """Model-written prompts of unequal length, whose spans lie inside a shared opening too."""
    cities = ["Oslo", "São Paulo", "Ho Chi Minh City", "東京", "Lima", "New York"] * 4
    doors = ["red", "green"] * 12
    openings = ["The note says that the door in"] * 18 + ["In"] * 6
    prompts = [
        f"{opening} {city} was painted {'and painted ' * (i // 6)}{door}, so the door is"
        for i, (opening, city, door) in enumerate(zip(openings, cities, doors, strict=True))
    ]
    return mp.ProbeTask(
        prompts=prompts,
        labels=doors,
        name="places",
        answers=doors,
        rivals=doors[::-1],
        spans={"city": cities, "paint": doors},
    )


@pytest.fixture(scope="session")
def gpt2():
    return mp.load_model("gpt2", device="cpu")
