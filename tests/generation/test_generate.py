"""`mp.generate`, against the command."""

import inspect
from pathlib import Path

import pytest

import mechprobe as mp
from mechprobe.cli.generate import Generate as command


def test_it_takes_every_option_of_the_command():
    ours, theirs = (inspect.signature(f).parameters for f in (mp.generate, command))
    assert list(ours) == [*theirs, "progress"]
    assert all(ours[name].default == theirs[name].default for name in list(theirs)[2:])


def test_it_writes_what_the_command_does_and_prints_nothing(
    generate, facts_file, out, tmp_path, capsys
):
    generated = mp.generate(Path(facts_file), tmp_path / "python.csv", n=3, seed=2)
    assert capsys.readouterr() == ("", "")
    assert generate("--n", 3, "--seed", 2) == 0
    assert out.read_bytes() == (tmp_path / "python.csv").read_bytes()
    assert [task.evidence for task in generated.tasks] == [mp.read_tasks(out)[0].evidence]


def test_no_file_is_needed_but_for_a_models_replies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(mp.generate("passwords", n=5).tasks[0]) == 20
    assert len(mp.generate("facts", top=3, facts_only=True).facts) == 3
    with pytest.raises(mp.MechprobeError, match="--model needs --out"):
        mp.generate("facts", model="any")
    with pytest.raises(mp.MechprobeError, match=r"--n can't be 2\.5"):
        mp.generate("facts", n=2.5)
    assert not list(tmp_path.iterdir())


def test_a_model_or_a_task_in_place_of_facts_is_refused_with_the_remedy(llama, task, llama_folder):
    for first in (llama, task):
        with pytest.raises(mp.MechprobeError, match=r"Give a facts file.*see mp\.reply"):
            mp.generate(first, task)
    with pytest.raises(mp.MechprobeError, match=r"out can't be .* writes passages for facts"):
        mp.generate(llama_folder, task)
    with pytest.raises(mp.MechprobeError, match="Give a hub id, a folder"):
        mp.generate("facts", "unwritten.csv", model=llama)


def test_a_shortfall_is_returned_and_logged(stub, facts_file, out, caplog):
    pytest.importorskip("openai")
    stub.script = lambda n, body: stub.completion("") if n > 1 and "Lyon" in str(body) else None
    options = {"n": 2, "tries": 2, "concurrency": 1, "extra_body": {"top_p": 0.5}}
    generated = mp.generate(facts_file, out, model="stub", base_url=stub.url, **options)
    assert generated.dropped == {"empty": 3} and stub.bodies[0]["top_p"] == 0.5
    assert "counterfactual has 1 of 2" in generated.short[0] and generated.short[0] in caplog.text
