import dataclasses
import hashlib
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import torch

import mechprobe as mp
from mechprobe.edits.adapter import Adapter
from mechprobe.sweeps import runs, sources
from mechprobe.sweeps.plan import plan
from mechprobe.sweeps.sources import Placement, open_sources
from tests.checkpoints import llama_tokenizer, save_checkpoint
from tests.sweeps.helpers import SMALL, assert_same_runs


@pytest.mark.slow
def test_each_model_loads_once_and_a_capture_serves_every_protocol(
    llama_folder, task, tmp_path, calls
):
    other = save_checkpoint(tmp_path / "other", seed=1)
    skip = mp.Skip("attn_out", 0)
    grid = {"protocols": ["calibrated", "paper"], "edit_sets": [[], [skip]], **SMALL}
    done = mp.sweep([llama_folder, other], task, tmp_path / "out", **grid)
    assert calls == {"load_checkpoint": 2, "capture": 4}
    assert [run.status for run in done.runs] == ["new"] * 8
    for run, result in zip(done.runs, done.results(), strict=True):
        edits = [skip] if run.edits else []
        folder = {llama_folder.name: llama_folder, "other": other}[run.model]
        alone = mp.probe(folder, task, protocol=run.protocol, edits=edits, **SMALL)
        np.testing.assert_array_equal(result.bits, alone.bits)


@pytest.mark.slow
def test_the_same_sweep_does_only_what_is_missing(
    serial, llama_folder, tasks_file, tmp_path, calls
):
    out = shutil.copytree(serial.out, tmp_path / "moved")
    again = mp.sweep(llama_folder, tasks_file, out, batch_size=3, **SMALL)
    assert calls == {"load_checkpoint": 0, "capture": 0}
    pd.testing.assert_frame_equal(again.table, serial.table)

    shutil.rmtree(again.runs[2].folder)
    (again.runs[0].folder / "heatmap.png").unlink()
    again = mp.sweep(llama_folder, tasks_file, out, **SMALL)
    assert [run.status for run in again.runs] == ["reused", "reused", "new", "reused"]
    assert calls == {"load_checkpoint": 1, "capture": 1}
    assert_same_runs(out, serial.out)


def test_every_input_changes_the_folder(llama_folder, task, tmp_path):
    def folder(model=llama_folder, task=task, edits=(), protocol="paper", dtype=None, **options):
        (source,) = open_sources([model], [None], Placement(dtype=dtype))
        memory_gb, _ = options.pop("memory_gb", 4.0), options.pop("batch_size", None)
        analysis = mp.Probe(protocol=protocol, **options)
        (job,) = plan([task], [source], [edits], [analysis], tmp_path, False, memory_gb)
        return job.runs[0].folder

    def adapter(weight):
        shapes = [(32, 2), (2,), (2, 32), (32,)]
        return Adapter(0, *(torch.full(shape, weight) for shape in shapes))

    name = llama_folder.name
    copied = shutil.copytree(llama_folder, tmp_path / "copy" / name)
    base = shutil.copytree(llama_folder, tmp_path / "base" / name)
    llama_tokenizer(chat=False).save_pretrained(base)
    (base / "chat_template.jinja").unlink()
    folders = [
        folder(),
        folder(model=save_checkpoint(tmp_path / "retrained" / name, seed=1)),
        folder(model=base),
        folder(dtype="bfloat16"),
        folder(task=dataclasses.replace(task, evidence=["Another.", *task.evidence[1:]])),
        folder(task=dataclasses.replace(task, labels=["blue", *task.labels[1:]])),
        folder(task=dataclasses.replace(task, groups=[i // 2 for i in range(len(task))])),
        folder(task=dataclasses.replace(task, entities=["door"])),
        folder(template="{evidence}\nQ: {question}"),
        folder(edits=[mp.Skip("mlp_out", 1)]),
        folder(edits=[mp.Skip("mlp_out", 1, replace="mean")]),
        folder(edits=[mp.Erase(seed=0)]),
        folder(edits=[mp.Erase(seed=1)]),
        folder(edits=[adapter(0.0)]),
        folder(edits=[adapter(1.0)]),
        folder(protocol="paper-code"),
        folder(seed=1),
        folder(sites=["mlp_out"]),
        folder(layers=[0]),
        folder(positions="last"),
        folder(controls=True),
        folder(usage=mp.Erase()),
        folder(usage=mp.Erase(onward=True)),
    ]
    assert len(set(folders)) == len(folders)
    assert folder(model=copied, layers=[0, 1, 2], batch_size=2, memory_gb=0) == folders[0]


@pytest.mark.slow
def test_a_model_is_let_go_before_the_next_loads(llama_folder, task, tmp_path, monkeypatch):
    load, loaded = sources.load_checkpoint, []

    def load_alone(checkpoint):
        assert not any(earlier() for earlier in loaded)
        model = load(checkpoint)
        loaded.append(weakref.ref(model.hooked))
        return model

    monkeypatch.setattr(sources, "load_checkpoint", load_alone)
    models = [llama_folder, save_checkpoint(tmp_path / "other", seed=1)]
    assert not mp.sweep(models, task, tmp_path / "out", **SMALL).failures
    assert len(loaded) == 2


def test_keys_keep_their_first_format(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "version", lambda package: "0.1.0")
    keyed = b'{"inputs": {"seed": 0}, "key_version": 1, "mechprobe": "0.1.0", "protocol": "paper"}'
    run = runs.new_run(tmp_path, "A task?", "owner/Model", "", "paper", {"seed": 0})
    assert run.folder.name == f"a-task_model_paper_{hashlib.sha256(keyed).hexdigest()[:12]}"


@pytest.mark.slow
def test_what_cannot_be_keyed_is_done_again_and_overwrites_nothing(llama_folder, task, tmp_path):
    model = mp.load_model(llama_folder)

    def run(**options):
        (only,) = mp.sweep(model, task, tmp_path, **options, **SMALL).runs
        return only

    hooked = {"edit_sets": [mp.Hook("blocks.0.hook_resid_post", lambda x, hook: 2 * x)]}
    done = [run(), run(**hooked), run(**hooked)]
    assert run().status == "reused"
    with torch.no_grad():
        model.hooked.blocks[0].mlp.W_out.zero_()
    done.append(run())
    model.hooked.add_hook("blocks.0.hook_attn_out", lambda x, hook: 0 * x, is_permanent=True)
    done.append(run())
    assert [run.status for run in done] == ["new"] * 5
    assert len(list(tmp_path.glob("*/result.nc"))) == 5


@pytest.mark.slow
def test_shards_add_up_to_the_whole(serial, llama_folder, tasks_file, tmp_path):
    shards = [mp.sweep(llama_folder, tasks_file, tmp_path, shard=f"{i}/3", **SMALL) for i in "213"]
    assert [[run.task for run in shard.runs] for shard in shards] == [
        ["door 1"],
        ["door 0", "door 3"],
        ["door 2"],
    ]
    assert [set(shard.table.tasks) for shard in shards] == [{1}, {3}, {4}]
    assert_same_runs(tmp_path, serial.out)
    assert (tmp_path / "table.csv").read_text() == (serial.out / "table.csv").read_text()
    assert not mp.sweep(llama_folder, tasks_file, tmp_path / "none", shard="9/9", **SMALL).runs


@pytest.mark.slow
def test_a_task_that_fails_while_running_leaves_the_others(llama_folder, task, tmp_path, caplog):
    def broken(x, hook):
        raise ZeroDivisionError("in the user's hook")

    point = "blocks.0.hook_resid_post"
    sets = [mp.Hook(point, broken), mp.Hook(point, lambda x, hook: x / 0), []]
    done = mp.sweep(llama_folder, task, tmp_path, edit_sets=sets, **SMALL)
    assert [run.status for run in done.runs] == ["failed", "failed", "new"]
    assert "ZeroDivisionError" in done.failures[0].error
    assert "not finite" in done.failures[1].error
    assert "in the user's hook" in caplog.text


@pytest.mark.slow
def test_a_model_whose_weights_fail_leaves_the_others(llama_folder, tasks, tmp_path, calls):
    hollow = shutil.copytree(llama_folder, tmp_path / "hollow")
    (hollow / "model.safetensors").write_bytes(b"cut short")
    done = mp.sweep([hollow, llama_folder], tasks[:2], tmp_path / "out", **SMALL)
    assert [run.status for run in done.runs] == ["failed", "failed", "new", "new"]
    assert calls["load_checkpoint"] == 2


@pytest.mark.slow
def test_models_and_edits_of_one_name_are_not_averaged_together(task, tmp_path):
    models = [mp.load_model(save_checkpoint(tmp_path / "m", seed=seed)) for seed in (0, 1)]
    hooks = [mp.Hook("hook_embed", lambda x, hook, k=k: k * x, name="scale") for k in (1, 2)]
    table = mp.sweep(models, task, tmp_path / "out", edit_sets=hooks, **SMALL).table
    assert set(table.tasks) == {1}
    assert table.model.nunique() == table.edits.nunique() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "0/4"}, "1/N to N/N"),
        ({"protocols": []}, "protocols is empty"),
        ({"protocols": "best"}, "Choose from calibrated"),
        ({"layers": 3}, "no layer 3"),
        ({"edit_sets": [["mlp_out"]]}, "not an edit"),
        ({"usage": mp.Erase(layers=7)}, "no layer 7"),
        ({"template": "{question}"}, "must hold"),
        ({"batch_size": 0}, "batch_size"),
        ({"ray": "head"}, "HOST:PORT"),
        ({"replicas": 2}, "needs ray"),
        ({"analysis": "transfer"}, "needs a second task"),
        ({"analysis": "dose_response"}, "needs the option steer"),
        ({"analysis": "lens", "controls": True}, "Lens has no option controls"),
        ({"analysis": print}, "Choose from probe"),
        ({"revision": [1000]}, "revision can't be 1000"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(
    llama_folder, task, tmp_path, calls, options, message
):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.sweep(llama_folder, task, tmp_path / "out", **options)
    assert calls["load_checkpoint"] == 0
    assert not (tmp_path / "out").exists()
