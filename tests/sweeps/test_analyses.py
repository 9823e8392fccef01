"""Every analysis sweeps in the same way, on any revisions, and no stale run is reused."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import mechprobe as mp
from mechprobe.analyses import ANALYSES
from tests.checkpoints import save_checkpoint
from tests.sweeps.helpers import SMALL

STEER = mp.Steer("resid_post", layers=[1], vector=torch.arange(32.0))


def options_of(name, task, model):
    if name == "monitor":
        probe = mp.fit_probes(model, task, "resid_post", 1, "last").at()
        return {"probe": probe, "positive": "red"}
    other = dataclasses.replace(task, name="other", labels=task.labels[::-1])
    return {
        "transfer": SMALL | {"test": other},
        "transfer_by_task": {"layers": 1, "others": [other]},
        "accuracy": {"max_new_tokens": 1},
        "dose_response": {"steer": STEER, "random": 1, "answer": "red", "rival": "blue"},
        "knockout": {"layers": 1, "sources": ["answer"]},
        "circuit": {"edges": ["input->m0", "m0->logits"], "test_edges": False},
        "erasure": {"erase": mp.Erase(layers=[1], positions="last")},
    }.get(name, SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_a_value_and_its_name_give_one_run_with_the_direct_result(
    name, llama, doors, tmp_path, monkeypatch
):
    # An untrained model doesn't tell the pairs apart, and a circuit would be refused.
    monkeypatch.setattr("mechprobe.analyses.circuits.circuit.check_contrast", lambda *_: None)
    task, options = doors, options_of(name, doors, llama)
    value, skip = getattr(mp, ANALYSES[name])(**options), mp.Skip("mlp_out", 0)
    done = mp.sweep(llama, task, tmp_path, analysis=value, edit_sets=[[], skip])
    assert [(run.status, run.error) for run in done.runs] == [("new", "")] * 2
    for result, edits in zip(done.results(), [[], skip], strict=True):
        np.testing.assert_allclose(result.pointwise, value(llama, task, edits).pointwise, atol=1e-5)
    assert set(done.table.edits) == {"", "skip mlp_out 0"}
    assert (tmp_path / "report.html").is_file() and (
        done.runs[1].folder / "difference.nc"
    ).is_file()
    (again,) = mp.sweep(llama, task, tmp_path, analysis=name, **options).runs
    assert (again.status, again.folder) == ("reused", done.runs[0].folder)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Applied(mp.Analysis):
    function: Callable

    def run(self, study):
        values = mp.capture(study.model, study.task, **SMALL).values
        return self.result(study, mp.Measure("size", "", "Size"), self.function(values).mean(-1))


@pytest.mark.slow
def test_a_function_among_the_options_never_reuses_a_run(llama, task, tmp_path):
    def swept(scale):
        analysis = Applied(function=lambda x: scale * x.abs(), **SMALL)
        (result,) = mp.sweep(llama, task, tmp_path, analysis=analysis).results()
        return result.pointwise

    np.testing.assert_allclose(2 * swept(1), swept(2), rtol=1e-5)


def test_an_analysis_that_refuses_a_task_leaves_the_others(llama, task, tmp_path):
    unanswered = dataclasses.replace(task, answers=None)
    done = mp.sweep(llama, unanswered, tmp_path, analysis=["patch", "probe"], **SMALL)
    assert [run.status for run in done.runs] == ["failed", "new"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A model with three branches, two of them at one commit, in an offline cache of the hub."""
    repository = tmp_path / "hub" / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    folders = [repository / "snapshots" / (digit * 40) for digit in "01"]
    for seed, folder in enumerate(folders):
        save_checkpoint(folder, seed=seed)
    for branch, digit in {"step0": "0", "step1": "1", "main": "1"}.items():
        (repository / "refs" / branch).write_text(digit * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folders


@pytest.mark.slow
def test_each_revision_gets_its_own_runs(hub, task, tmp_path):
    asked = ["step0", "step1", "main"]
    done = mp.sweep("owner/tiny", task, tmp_path / "out", revision=asked, **SMALL)
    results = list(done.results())
    assert [result.attrs["revision"] for result in results] == asked
    assert list(done.table.model.unique()) == [f"owner/tiny@{name}" for name in asked]
    for result, folder in zip(results, [*hub, hub[1]], strict=True):
        np.testing.assert_array_equal(result.pointwise, mp.probe(folder, task, **SMALL).pointwise)
    with pytest.raises(mp.MechprobeError, match="exists, but its revision 'step2'"):
        mp.sweep("owner/tiny", task, tmp_path / "out", revision=["step0", "step2"])
