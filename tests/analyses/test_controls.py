import dataclasses
import itertools

import numpy as np
import pytest

import mechprobe as mp
from mechprobe.analyses.probing import probe as probing

CELL = {"sites": "resid_post", "layers": 1, "positions": "last"}


def test_only_the_named_controls_are_run(llama, task, monkeypatch):
    monkeypatch.setattr(probing, "with_random_weights", None)
    result = mp.probe(llama, task, controls=["bag_of_tokens", "shuffled_labels"], **CELL)
    assert result.control.values.tolist() == ["shuffled_labels"]
    assert result.baseline.values.tolist() == ["bag_of_tokens"]
    assert "incomplete" not in result.attrs
    with pytest.raises(mp.MechprobeError, match="controls can't be 'bag'"):
        mp.probe(llama, task, controls=["bag"])


def test_a_users_baselines_are_probed_alone_and_the_map_beyond_them(llama, task):
    telling = np.eye(3)[np.arange(36) % 3] + np.random.default_rng(0).normal(0, 0.05, (36, 3))
    baselines = {"telling": telling, "distinct": lambda ids: len(set(ids))}
    result = mp.probe(llama, task, baselines=baselines, **CELL)
    distinct = [[len(set(ids))] for ids in mp.capture(llama, task, **CELL).input_ids]
    expected = [mp.v_information(x, task.labels).bits.item() for x in (telling, distinct)]
    assert result.baseline_bits.values == pytest.approx(expected)
    assert expected[0] > 1.3
    assert result.control_bits.sel(control="beyond_baselines").item() < 0.1
    with pytest.raises(mp.MechprobeError, match=r'"short" must give each of the 36 examples'):
        mp.probe(llama, task, baselines={"short": [1, 2]})


@pytest.mark.slow
def test_a_sweep_keys_a_baseline_by_its_values(llama, task, tmp_path):
    def status(baseline):
        return mp.sweep(llama, task, tmp_path, baselines={"mine": baseline}, **CELL).runs[0].status

    assert [status(len), status(lambda ids: len(ids)), status(max)] == ["new", "reused", "new"]


@pytest.mark.slow
def test_a_failed_control_leaves_the_map_and_is_done_again(llama, task, tmp_path, monkeypatch):
    def fail(*args):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(probing, "with_random_weights", fail)
        (run,) = mp.sweep(llama, task, tmp_path, controls=True, **CELL).failures
    kept = mp.load_result(run.folder)
    assert "random_weights failed" in run.error
    assert kept.bits.equals(mp.probe(llama, task, **CELL).bits)
    assert kept.control.values.tolist() == ["shuffled_labels", "beyond_tokens"]
    (again,) = mp.sweep(llama, task, tmp_path, controls=True, **CELL).runs
    assert (again.status, again.folder) == ("new", run.folder)
    assert "random_weights" in mp.load_result(run.folder).control


@pytest.mark.slow
def test_random_weights_are_drawn_once_for_all_tasks(llama, task, tmp_path, monkeypatch):
    drawn, draw = [], probing.with_random_weights
    monkeypatch.setattr(probing, "with_random_weights", lambda *a: drawn.append(a) or draw(*a))
    other = dataclasses.replace(task, question="Which?", name="other")
    _, second = mp.sweep(
        llama, [task, other], tmp_path, controls="random_weights", **CELL
    ).results()
    assert len(drawn) == 1
    alone = mp.probe(llama, other, controls="random_weights", **CELL)
    np.testing.assert_allclose(second.control_bits, alone.control_bits, atol=1e-4)


def test_each_stage_is_named(llama, task, capsys):
    mp.probe(llama, task, controls=True, progress=True, **CELL)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == len(set(lines))
    assert "Control random_weights: capturing..." in lines


def test_an_embedding_is_not_more_than_the_token_that_is_read(llama):
    words = ["red", "green", "blue", "door", "note", "password"]
    orders = list(itertools.permutations(words, 6))[::6]
    task = mp.ProbeTask(
        prompts=[" ".join(order[::-1]) for order in orders],
        labels=[str(words.index(order[0]) % 2) for order in orders],
    )
    cell = {"sites": "resid_pre", "layers": 0, "positions": "last"}
    saved = mp.capture(llama, task, **cell)
    for result in (mp.probe(llama, task, controls=True, **cell), mp.probe(saved, controls=True)):
        bits = result.baseline_bits.to_series()
        assert bits.bag_of_tokens < 0.5 < 0.95 < result.bits.item() <= bits.token_identity + 1e-3
        assert "more than the text? Yes" not in mp.summary_of(result).line()
    lacking = mp.probe(saved, controls=["bag_of_tokens", "beyond_tokens"])
    assert "more than the text? Unclear" in mp.summary_of(lacking).line()
