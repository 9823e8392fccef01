import dataclasses
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.edits.adapter import Adapter
from mechprobe.results.schema import attribute
from tests.sweeps.helpers import SMALL_OPTIONS, stored


@pytest.fixture
def probe(llama_folder, tmp_path, capsys):
    def run(tasks, *options, model=("--model", llama_folder), out=tmp_path / "out"):
        capsys.readouterr()
        status = main([str(word) for word in ("probe", tasks, *options, *model, "--out", out)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_one_run_gives_the_files_the_summary_and_a_command_that_repeats_it(
    probe, llama, task, task_file, tmp_path, calls, beside_the_model
):
    template = "It's said: {evidence}\nQuestion: {question}"
    status, out, err = probe(task_file, "--template", template, "--seed", 3)
    ((name, result),) = stored(tmp_path / "out").items()
    assert status == 0
    assert re.fullmatch(r"door_tiny-llama\d*_calibrated_[0-9a-f]{12}", name)
    np.testing.assert_array_equal(
        result.bits, mp.probe(llama, task, template=template, seed=3).bits
    )
    folder = tmp_path / "out" / name
    assert len(pd.read_csv(folder / "cells.csv")) == result.bits.size
    assert (folder / "heatmap.png").read_bytes().startswith(b"\x89PNG")
    assert f"{float(result.bits.max()):.2f} of 1.58 possible bits" in out
    assert str(folder) in out and str(tmp_path / "out" / "report.html") in out
    assert "Capturing" in err and "Capturing" not in out
    assert "Not tested: " in out and "Terms:" not in out and len(out.splitlines()) < 12

    assert main(shlex.split(result.attrs["command"])[1:]) == 0
    assert calls["load_checkpoint"] == 1


@pytest.mark.slow
def test_each_skip_is_a_run_and_an_adapter_joins_all_but_the_intact(probe, task_file, tmp_path):
    shapes = [(32, 2), (2,), (2, 32), (32,)]
    Adapter(1, *map(torch.ones, shapes)).save(tmp_path / "adapter.safetensors")
    edits = ["--skip", "none", "mlp_out:0-1", "mlp_out:1+attn_out:0:2", "--replace", "mean"]
    status, *_ = probe(
        task_file, *edits, "--adapter", tmp_path / "adapter.safetensors", *SMALL_OPTIONS
    )
    names = [[e["name"] for e in attribute(r, "edits")] for r in stored(tmp_path / "out").values()]
    assert status == 0
    assert sorted(names) == [
        [],
        ["skip mlp_out 0-1 (mean)", "adapter after layer 1"],
        ["skip mlp_out 1 (mean)", "skip attn_out 0 head 2 (mean)", "adapter after layer 1"],
    ]


@pytest.mark.slow
def test_erasure_and_controls_on_one_chosen_task(probe, tasks_file, tmp_path):
    options = ["--task", "door 1", "--skip", "mlp_out:2", "--controls", *SMALL_OPTIONS]
    assert probe(tasks_file, *options, "--erase-layers", "0,2", "--erase-onward")[0] == 0
    ((name, result),) = stored(tmp_path / "out").items()
    assert result.attrs["task"] == "door 1"
    assert result.erased_layer.values.tolist() == [0, 2]
    assert attribute(result, "erasure")["onward"]
    assert "random_weights" in result.control
    assert (tmp_path / "out" / name / "usage.png").is_file()


@pytest.mark.slow
def test_bad_tasks_are_named_before_loading_and_the_others_run(probe, task, tmp_path):
    one_label = dataclasses.replace(task, name="one label", labels=["red"] * len(task))
    long = dataclasses.replace(task, name="long", evidence=[*task.evidence[:-1], "blue " * 2000])
    mp.tasks.write_tasks([one_label, task, long], tmp_path / "mixed.csv")
    status, out, err = probe(tmp_path / "mixed.csv", *SMALL_OPTIONS)
    assert status == 2
    assert [result.attrs["task"] for result in stored(tmp_path / "out").values()] == ["door"]
    before = err[: err.index("Loading")]
    assert "at least two labels" in before and "row 109: the prompt has" in before
    assert "1 new, 0 already done, 2 failed" in out
    assert "Traceback" not in err


def test_warnings_come_first_and_names_stay_text(probe, task, tmp_path):
    evidence = [*task.evidence[:3], *task.evidence[:-3]]
    odd = dataclasses.replace(task, name="../[b]\x1b[2J*", evidence=evidence)
    mp.tasks.write_tasks([odd], tmp_path / "odd.jsonl")
    status, out, err = probe(tmp_path / "odd.jsonl", *SMALL_OPTIONS)
    assert status == 0
    assert err.index("exact repeats") < err.index("Loading")
    assert "../[b]" in out and "\x1b" not in out + err
    assert len(list((tmp_path / "out").glob("b-2j_*/result.nc"))) == 1


@pytest.mark.slow
def test_a_dry_run_needs_no_weights_and_foretells_the_real_one(
    probe, llama, llama_folder, task, task_file, tmp_path, calls
):
    options = ["--keep-activations", "--protocol", "calibrated", "paper"]
    status, out, _ = probe(task_file, *options, "--dry-run", "--device", "cuda", "--gpus", 8)
    assert (status, calls["load_checkpoint"]) == (0, 0)
    assert not (tmp_path / "out").exists()
    acts = mp.capture(llama, task)
    assert f"Tokens: {sum(map(len, acts.input_ids)):,} to capture" in out
    assert f"{acts.values.nbytes / 1e6:.1f} MB of activations" in out
    assert "2 to do of 2" in out

    probe(task_file, *options)
    files = [f for f in (tmp_path / "out").rglob("*.*") if f.name != "report.html"]
    foretold = float(re.search(r"Disk: about ([\d.]+) MB", out)[1]) * 1e6
    assert 0.7 < foretold / sum(file.stat().st_size for file in files) < 1.5
    assert "0 to do of 2" in probe(task_file, *options, "--dry-run")[1]


@pytest.mark.slow
def test_kept_activations_are_probed_again_with_no_model(probe, llama_folder, task_file, tmp_path):
    model = shutil.copytree(llama_folder, tmp_path / "model")
    options = ["--protocol", "paper", "--seed", 5]
    probe(task_file, *options, *SMALL_OPTIONS, model=("--model", model))
    assert not list((tmp_path / "out").glob("*.safetensors"))
    probe(task_file, *options, "--keep-activations", *SMALL_OPTIONS, model=("--model", model))
    (kept,) = (tmp_path / "out").glob("*.safetensors")
    shutil.rmtree(model)

    assert probe(kept, *options, model=(), out=tmp_path / "again")[0] == 0
    (first,), (second,) = (stored(tmp_path / name).values() for name in ("out", "again"))
    np.testing.assert_array_equal(first.pointwise, second.pointwise)
    assert "1 already done" in probe(kept, *options, model=(), out=tmp_path / "again")[1]

    acts = mp.load_activations(kept)
    retrained = acts.attributes | {"model_revision": "another"}
    dataclasses.replace(acts, attributes=retrained).save(tmp_path / "twin.safetensors")
    probe(kept, tmp_path / "twin.safetensors", *options, model=(), out=tmp_path / "again")
    assert set(pd.read_csv(tmp_path / "again" / "table.csv").model) == {
        model.name,
        f"{model.name} (2)",
    }

    status, _, err = probe(kept, "--layers", "0", model=())
    assert status == 2 and "--layers doesn't apply" in err
    kept.write_bytes(kept.read_bytes()[:-10])
    status, _, err = probe(kept, model=())
    assert status == 2 and "damaged" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "2-1"], "--layers can't be"),
        (["--skip", "mlp_out:7"], "no layer 7"),
        (["--skip", "mlp"], "--skip mlp:"),
        (["--skip", "mlp_out:0", "--skip", "mlp_out:1"], "--skip is given twice"),
        (["--replace", "mean"], "--skip"),
        (["--adapter", "absent.safetensors"], "is not a file"),
        (["--task", "window"], "no task 'window'"),
        (["--shard", "5/4"], "shard can't be"),
        (["--revision", "main"], "no revisions"),
        (["--memory-gb", "-1"], "memory_gb"),
    ],
)
def test_mistakes_exit_2_before_any_work(probe, task_file, tmp_path, calls, options, message):
    status, out, err = probe(task_file, *options)
    assert (status, out, calls["load_checkpoint"]) == (2, "", 0)
    assert message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_demo_is_the_bundled_passwords_on_the_default_model(
    llama_folder, tmp_path, monkeypatch
):
    from mechprobe.models import DEFAULT_MODEL
    from mechprobe.sweeps import sources

    open_checkpoint = sources.open_checkpoint
    stand_in = {DEFAULT_MODEL: llama_folder}
    monkeypatch.setattr(
        sources, "open_checkpoint", lambda n, **o: open_checkpoint(stand_in[n], **o)
    )
    assert main(["demo", "--out", str(tmp_path)]) == 0
    heads, result = sorted(stored(tmp_path).values(), key=lambda own: own.attrs["analysis"])
    assert result.attrs["task"] == "passwords" and result.token[0] == "twins_differ"
    drawn = mp.plot.whole_way(result, heads).axes
    assert drawn[1].lines[0].get_ydata() == pytest.approx(100 * result.patch_share[0, :, 0].values)
    assert drawn[2].lines[1].get_ydata() == pytest.approx(100 * heads.share.squeeze()[:, 0].values)
    assert (tmp_path / "whole_way.png").is_file()
    assert "verdict" in result and "bag_of_tokens" in result.baseline
    assert (tmp_path / "report.html").is_file()


@pytest.mark.slow
def test_accuracy_pools_the_replies_to_several_tasks(llama_folder, tasks_file, tmp_path, capsys):
    options = ["--task", "door 0", "door 1", "--max-new-tokens", "1", "--model", llama_folder]
    assert main(list(map(str, ["accuracy", tasks_file, *options, "--out", tmp_path]))) == 0
    (both,) = map(pd.read_csv, tmp_path.glob("2-tasks*/replies.csv"))
    each = pd.concat(map(pd.read_csv, sorted(tmp_path.glob("door*/replies.csv"))))
    pd.testing.assert_frame_equal(both, each.reset_index(drop=True))
    assert f"{both.follows.mean():.3f} of 72 follow" in capsys.readouterr().out
