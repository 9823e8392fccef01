"""`monitor` against Hugging Face and scikit-learn, and the commands that take a probes file."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.results.schema import attribute
from tests import oracle


@pytest.fixture(scope="module")
def probes(llama, places):
    return mp.fit_probes(llama, places, "resid_post", [0, 1], "paint,last")


@pytest.fixture(scope="module")
def others(places):
    prompts = [f"A {prompt}" for prompt in places.prompts]
    return dataclasses.replace(places, prompts=prompts, name="others")


def test_every_token_has_the_probes_log_odds(llama, reference, probes, others):
    probe = probes.at(layer=1, position="paint")
    assert probe.weight.any()
    scores, weight, bias = mp.monitor(probe, llama, others), probe.weight, probe.bias
    acts = mp.capture(llama, others, "resid_post", 1, "paint")
    for example, ids in enumerate(acts.input_ids):
        logits = oracle.run(reference, ids)[0][0, 1] @ weight.T + bias
        own = scores.isel(example=example).dropna("token_index")
        np.testing.assert_allclose(own.token_score, logits[:, 1] - logits[:, 0], atol=1e-3)
        assert "".join(own.token_text.values).replace("…", "") == f"<s>{others.prompts[example]}"
    pooled = probe.log_odds(acts.values.flatten(1))[:, 1]
    np.testing.assert_allclose(scores.example_score, pooled, atol=1e-3)
    assert scores.auroc == pytest.approx(roc_auc_score(np.equal(others.labels, "red"), pooled))
    assert mp.monitor(probes, llama, others, "resid_post", 1, "paint").identical(scores)
    green = mp.monitor(probe, llama, others, positive="green")
    np.testing.assert_allclose(green.token_score, -scores.token_score, atol=1e-5)


@pytest.mark.parametrize("fitted", [True, False])
def test_its_rates_are_those_of_transfer(llama, probes, places, others, fitted):
    task = places if fitted else others
    scores = mp.monitor(probes.at(layer=1, position="last"), llama, task)
    expected = mp.transfer(probes, llama, task, layers=1, positions="last")
    assert scores.out_of_fold.values.tolist() == [fitted] * len(task)
    for name in ("auroc", "recall", "fixed_recall", "fixed_fpr"):
        assert float(scores[name]) == pytest.approx(expected[name].item(), abs=1e-6), name


def test_the_worst_transcripts_are_the_mistakes(llama, probes, others):
    scores = mp.monitor(probes.at(layer=1, position="last"), llama, others)
    red, own = np.equal(others.labels, "red"), scores.example_score.values
    shown = mp.summary_of(scores).transcripts()["examples"]
    for first, side, choose in ((0, red, max), (2, ~red, min), (4, red, min), (6, ~red, max)):
        example = own.tolist().index(choose(own[side]))
        assert "".join(shown[first]["tokens"]).replace("…", "") == f"<s>{others.prompts[example]}"
        assert shown[first]["title"].startswith("Best" if first < 4 else "Worst")


def test_it_needs_neither_labels_nor_the_probes_span(llama, probes, places):
    plain = mp.ProbeTask(prompts=["The door is red", "In that note"])
    scores = mp.monitor(probes.at(layer=0, position="paint"), llama, plain)
    assert scores.attrs["positions"] == "last" and "auroc" not in scores
    assert "Not tested" in mp.summary_of(scores).lines()[0]
    lengths = dataclasses.replace(places, labels=(), targets={"n": list(map(len, places.prompts))})
    probe = mp.fit_probes(llama, lengths, "mlp_out", 1, "last").at()
    expected = probe.predict(mp.capture(llama, plain, "mlp_out", 1, "last").values.flatten(1))
    found = mp.monitor(probe, llama, plain).example_score
    np.testing.assert_allclose(found, expected[:, 0], rtol=1e-4)
    with pytest.raises(mp.MechprobeError, match="Name the layer"):
        mp.monitor(probes, llama, plain)
    with pytest.raises(mp.MechprobeError, match="kept probe first"):
        mp.monitor(llama, probes, plain)


@pytest.mark.slow
def test_the_commands_go_from_a_probes_file_to_replies_and_reports(
    llama, llama_folder, places, probes, tmp_path, monkeypatch, capsys, stored
):
    monkeypatch.chdir(tmp_path)
    mp.tasks.write_tasks(places, "places.csv")

    def run(command, options):
        return main([command, "places.csv", "--model", str(llama_folder), *options.split()])

    cells = "--sites resid_post --layers 0,1 --positions paint,last"
    assert run("fit-probes", f"{cells} --out p.safetensors") == 0
    torch.testing.assert_close(
        mp.load_probes("p.safetensors").stacked.weight, probes.stacked.weight
    )
    probe, at = probes.at(layer=1, position="paint"), "--probe-at :1:paint"
    vector = probe.mean_difference("red", "green")
    edits = {
        "--steer p.safetensors --between red green --strength 3 --edit-positions reply": mp.Steer(
            "resid_post", 1, vector, positions="reply", strength=3
        ),
        "--project p.safetensors --edit-layers 0-2": mp.Project("resid_post", None, vector),
    }
    for flags, edit in edits.items():
        assert run("reply", f"{flags} {at} --max-new-tokens 4 --out said.jsonl") == 0
        expected = mp.reply(llama, places, 4, edits=edit).reply_ids
        assert mp.read_tasks("said.jsonl")[0].reply_ids == expected
        assert expected != mp.reply(llama, places, 4).reply_ids

    doses = "--strengths -1 1 --random 1 --max-new-tokens 2"
    assert run("dose-response", f"--steer p.safetensors {at} {doses} --out doses") == 0
    (folder,) = (file.parent for file in tmp_path.glob("doses/*/replies.csv"))
    assert attribute(mp.load_result(folder), "edits") == []
    assert "Replies by strength" in (tmp_path / "doses" / "report.html").read_text()

    for _ in range(2):
        assert run("monitor", f"--probe p.safetensors {at} --out watched") == 0
    assert "0 new, 1 already done" in capsys.readouterr().out
    tokens = pd.read_csv(next(tmp_path.glob("watched/*/tokens.csv")))
    assert list(tokens) == list(pd.read_csv(stored / "token_scores-v1.csv"))
    expected = mp.monitor(probe, llama, places).token_score.values
    np.testing.assert_allclose(tokens.token_score, expected[~np.isnan(expected)], atol=1e-4)

    assert run("reply", "--steer p.safetensors --out a.csv") == 2
    assert "--probe-at" in capsys.readouterr().err
    assert run("reply", "--strength 2 --out a.csv") == 2
