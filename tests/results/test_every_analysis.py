"""Every analysis saves, opens, compares, draws and reports in the same way."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.plot.files import figure_files
from mechprobe.results.reading import check_result, scores

SKIP = mp.Skip("mlp_out", 1)
LAST = {"layers": [1, 2], "positions": "last"}


def transfer(model, task, edits):
    return mp.transfer(mp.fit_probes(model, task, **LAST), model, task, edits=edits)


def transfer_by_task(model, task, edits):
    return mp.transfer_by_task(model, [task, replace(task, name="again")], layer=1, edits=edits)


def monitor(model, task, edits):
    probes = mp.fit_probes(model, task, "resid_post", 2, "last")
    return mp.monitor(probes, model, task, positive="red", edits=edits)


def adapted(model, task, edits):
    adapter = mp.fit_adapter(model, task, [SKIP], steps=2)
    return mp.accuracy(model, task, [adapter, *edits], max_new_tokens=2)


RUNS = {
    "probe": partial(mp.probe, **LAST, patch=True, max_pairs=12),
    "transfer": transfer,
    "transfer_by_layer": mp.transfer_by_layer,
    "transfer_by_task": transfer_by_task,
    "heads": partial(mp.patch, sites="head_out", **LAST, max_pairs=12),
    "neurons": partial(mp.patch, sites="neuron", layers=2, positions="last", max_pairs=6),
    "lens": mp.lens,
    "accuracy": partial(mp.accuracy, max_new_tokens=2),
    "dose_response": partial(
        mp.dose_response,
        steer=mp.Steer("resid_post", layers=[0], vector=torch.ones(32)),
        strengths=[-1, 1, 2],
        answer="red",
        rival="blue",
        random=1,
    ),
    "erasure": partial(mp.erasure, erase=mp.Erase(layers=[1, 2], positions="last")),
    "adapter": adapted,
    "monitor": monitor,
}


@pytest.fixture(scope="module", params=RUNS)
def pair(request, llama, doors):
    """An analysis with an MLP skipped, and without."""
    return [RUNS[request.param](llama, doors, edits=edits) for edits in ([SKIP], [])]


def test_it_opens_as_it_was_saved_and_compares(pair, tmp_path):
    mp.save_result(pair[0], tmp_path / "result.nc")
    edited, intact = mp.load_result(tmp_path), check_result(pair[1])
    assert edited.identical(check_result(pair[0]))
    difference = mp.compare(edited, pair[1])
    np.testing.assert_allclose(scores(difference), scores(edited) - scores(intact), atol=1e-4)
    assert "minus" in " ".join(mp.summary_of(difference).lines())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_it_and_its_difference_are_drawn_and_reported(pair, tmp_path):
    results = {"": pair[0], "difference-": mp.compare(*pair)}
    for prefix, result in results.items():
        summary = mp.summary_of(result)
        assert len(summary.tables()["cells"][0]) == scores(summary.result).size
        for name, draw in figure_files(summary).items():
            draw().savefig(tmp_path / f"{prefix}{name}", dpi=70)
    together = mp.plot.curves(pair)
    together.savefig(tmp_path / "together.png", dpi=70)
    assert any("skip" in text.get_text() for text in together.legends[0].get_texts())
    assert "2 runs" in mp.report(results.values(), tmp_path / "report.html").read_text()
