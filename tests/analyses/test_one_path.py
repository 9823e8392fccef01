"""Every analysis saves, opens, compares and reports in the same way, and a site is one row."""

import numpy as np
import pytest
import torch

import mechprobe as mp
from tests.analyses.patch_oracle import patched, run

CELL = {"layers": [0, 2], "positions": "last"}
STEER = mp.Steer("resid_post", [1], torch.linspace(-1, 1, 32))
ANALYSES = {
    "probe": lambda m, t, **more: mp.probe(m, t, **CELL, **more),
    "transfer": lambda m, t, **more: mp.transfer(mp.fit_probes(m, t, **CELL), m, t, **more),
    "patch": lambda m, t, **more: mp.patch(m, t, "neuron", **CELL, **more),
    "lens": lambda m, t, **more: mp.lens(m, t, "head_out", **CELL, **more),
    "accuracy": lambda m, t, **more: mp.accuracy(m, t, max_new_tokens=2, **more).result,
    "dose_response": lambda m, t, **more: mp.dose_response(
        m, t, STEER, [0, 1], answer="red", rival="blue", random=1, **more
    ),
    "erasure": lambda m, t, **more: mp.erasure(
        m, t, mp.Erase(layers=[1], positions="last"), **more
    ),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_it_saves_opens_compares_and_reports(name, llama, task, doors, tmp_path):
    data = doors if name == "patch" else task
    intact, skipped = (ANALYSES[name](llama, data, edits=e) for e in ([], [mp.Skip("mlp_out", 0)]))
    mp.save_result(intact, tmp_path / "result.nc")
    assert mp.load_result(tmp_path).identical(intact)
    change, score = mp.compare(skipped, intact), next(iter(intact.data_vars))
    np.testing.assert_allclose(change[score], skipped[score] - intact[score], atol=1e-5)
    assert data.name in mp.report([intact, change], tmp_path / "report.html").read_text()


@pytest.mark.parametrize("analysis", [mp.patch, mp.lens])
def test_seeds_need_not_match_where_nothing_is_split(analysis, llama, doors):
    a, b = (analysis(llama, doors, "attn_out", seed=seed, **CELL) for seed in (0, 1))
    assert not mp.compare(a, b).pointwise.any()


def test_an_edit_at_a_negative_position_is_known_to_write_its_own_cell(llama, places):
    edit = mp.Skip("mlp_out", 1, positions=-2)
    result = mp.lens(llama, places, "mlp_out", positions=[-2, "last"], edits=[edit])
    assert result.attrs["edited"] == f"[[{result.position.values[0]}]]"


def test_neurons_equal_hugging_faces(llama, reference, doors):
    few = doors.select([0, 1])
    acts = mp.capture(llama, few, "neuron", [1], "last")
    ids = acts.input_ids
    for example in range(2):
        expected = run(reference, ids[example])[1]["neuron", 1][-1]
        np.testing.assert_allclose(acts.values[example].flatten(), expected, atol=1e-4)
    result = mp.patch(llama, few, "neuron", [1], "last")
    scores, _ = patched(reference, llama.tokenizer, few, result, ids, lambda i, _: [-1])
    assert result.sizes["neuron"] == 48
    np.testing.assert_allclose(result.pointwise, scores, atol=1e-4)


def test_the_lens_of_the_neurons_adds_up_to_their_layers(llama, places):
    neurons, layers = (mp.lens(llama, places, site).pointwise for site in ("neuron", "mlp_out"))
    np.testing.assert_allclose(neurons.sum("neuron"), layers, atol=1e-4)
