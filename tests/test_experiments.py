"""Each script on the layer-wise paper, at a tiny size, against the library called by hand."""

import dataclasses
import importlib
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mechprobe as mp

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "experiments"


@pytest.fixture(scope="module")
def facts():
    return [task.select([*range(10), *range(20, 30)]) for task in mp.read_tasks("facts")[:3]]


@pytest.fixture(scope="module")
def script(tmp_path_factory, llama_folder):
    """Runs a script on some tasks, and gives the table that it wrote."""
    folder = tmp_path_factory.mktemp("experiments")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)

        def run(name, tasks, models=(llama_folder,), **options):
            module, file = importlib.import_module(name), folder / "tasks.csv"
            mp.tasks.write_tasks(tasks, file)
            kind = typing.get_type_hints(module.main)["setup"]
            given = {"model": tuple(map(str, models)), "tasks": (str(file),), "device": "cpu"}
            module.main(kind(out=folder, runs=folder / "runs", **given, **options))
            assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
            return pd.read_csv(folder / f"{name}.csv", dtype={"layer": str})

        yield run


@pytest.fixture(scope="module")
def fact_results(llama, facts):
    return [mp.probe(llama, task, sites="resid_post").isel(site=0) for task in facts]


def only(table, **values):
    (row,) = table[table[list(values)].eq(pd.Series(values)).all(axis=1)].itertuples()
    return row


def assert_mean_over_facts(row, values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert (row.mean, row.low, row.high) == pytest.approx((np.mean(values), low, high), abs=2e-3)


def test_table_1(script, smol, llama_folder, facts, monkeypatch):
    passwords = mp.read_tasks("passwords")[0].select([0, 31, 62])
    given = ("table1_answer_accuracy", [*facts, passwords], [llama_folder, smol.name])
    table, name = script(*given, answers=1), Path(smol.name).name
    replies = pd.concat(mp.accuracy(smol, task.select([10])).replies for task in facts)
    assert replies.follows.any()
    for measure in ("follows", "true"):
        row = only(table, model=name, evidence="counterfactual", measure=measure)
        assert (row.units, row.mean) == (3, pytest.approx(replies[measure].mean(), abs=1e-4))
    # The random model never names an answer.
    paired = only(
        table, model=f"{name} less {llama_folder.name}", evidence="new", measure="follows"
    )
    assert paired.mean == pytest.approx(float(mp.accuracy(smol, passwords)), abs=1e-4)

    monkeypatch.setattr(mp, "accuracy", None)
    assert script(*given, answers=1).equals(table)


def test_table_1_tells_the_kinds_of_evidence_by_their_answers(script):
    table1 = importlib.import_module("table1_answer_accuracy")
    given = {"question": "Capital?", "evidence": ["a", "b"], "answers": ["Lyon", "paris"]}
    for options, expected in [
        ({"labels": ["fake", "real"], "truth": "Paris"}, ["counterfactual", "factual"]),
        ({"labels": ["other", "factual"]}, ["counterfactual", "factual"]),
        ({"labels": ["a", "b"]}, ["new", "new"]),
    ]:
        assert table1.kinds(table1.with_truth(mp.ProbeTask(**given, **options))) == expected
    with pytest.raises(mp.MechprobeError, match="end alike"):
        table1.Setup(model=("base/final", "tuned/final"))


def test_figure_2(script, facts, fact_results):
    row = only(script("fig2_pca", facts), protocol="calibrated", layer="1")
    cell = fact_results[0].sel(layer=1, position=0)
    expected = float(cell.bits), float(cell.accuracy)
    assert (row.bits, row.accuracy) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "sites"), [("fig3_case_heatmaps", 3), ("fig7_password_heatmap", 1)]
)
def test_heatmaps(script, llama, task, name, sites):
    table = script(name, [task], passages=10)
    assert table.site.nunique() == sites
    for protocol in ("paper", "calibrated"):
        expected = mp.probe(llama, task.select(range(30)), protocol=protocol, sites="resid_post")
        found = table[(table.protocol == protocol) & (table.site == "resid_post")].bits
        assert found.to_numpy() == pytest.approx(expected.bits.values.ravel(), abs=1e-3)


def test_figure_7_with_controls(script, llama, task):
    controls = ("shuffled_labels", "random_weights")
    table = script("fig7_password_heatmap", [task], controls=controls)
    expected = mp.probe(llama, task, sites="resid_post", controls=controls).control_bits
    found = table[table.protocol == "calibrated"].random_weights_bits.to_numpy()
    assert found == pytest.approx(expected.sel(control="random_weights").values.ravel(), abs=1e-3)


def test_figure_4(script, facts, fact_results):
    table = script("fig4_last_token", facts)
    bits, accuracy = (
        np.array([result[name].values[:, -1] for result in fact_results])
        for name in ("bits", "accuracy")
    )
    wanted = {"quantity": "bits", "protocol": "calibrated"}
    assert_mean_over_facts(only(table, layer="1", **wanted), bits[:, 1])
    assert_mean_over_facts(only(table, layer="top less bottom", **wanted), bits[:, 2] - bits[:, 0])
    # With two layers, the F ratio is the square of the paired t statistic.
    separation = sys.modules["fig4_last_token"].separation
    assert separation(bits[:, 1:]) == pytest.approx(stats.ttest_rel(*bits.T[1:]).statistic ** 2)
    row = only(table, layer="all", protocol="calibrated")
    assert row.mean == pytest.approx(separation(bits) / separation(accuracy), rel=1e-2)


def test_figure_6(script, facts, fact_results):
    def difference(result):
        bits, roles = result.bits.values[2], result.role.values
        assert "template" in roles
        return bits[roles == "entity"].mean() - bits[np.isin(roles, ["other", "cue"])].mean()

    table = script("fig6_entity_tokens", facts)
    row = only(table, quantity="entity less other", protocol="calibrated", layer="2")
    assert_mean_over_facts(row, list(map(difference, fact_results)))


def test_table_3(script, llama, task):
    some, controls = task.select(range(12)), ("bag_of_tokens", "shuffled_labels")
    table = script("table3_irrelevant_evidence", [some], answers=1, controls=controls)
    none, two = (
        float(mp.probe(llama, variant, sites="resid_post", positions="last").bits.mean())
        for variant in (some, mp.tasks.with_irrelevant(some, 2))
    )
    wanted = {"protocol": "calibrated", "irrelevant": 2, "layers": "0-2"}
    assert only(table, quantity="bits", **wanted).mean == pytest.approx(two, abs=1e-3)
    change = only(table, quantity="change from none", **wanted)
    assert change.mean == pytest.approx(two - none, abs=1e-3)
    alone = mp.probe(llama, some, sites="resid_post", positions="last", controls=controls)
    for name, bits in zip(controls, (alone.baseline_bits, alone.control_bits), strict=True):
        row = only(table, quantity=name, protocol="calibrated", irrelevant=0)
        assert row.mean == pytest.approx(float(bits.mean()), abs=1e-3)
    assert table[table.quantity == "answer accuracy"].irrelevant.tolist() == list(range(6))


def test_figure_9(script, llama, task):
    table = script("fig9_position", [task], passages=6)
    # This tokenizer writes each newline as a token of its own.
    moved = table[table.variant == "shift"][["newlines", "tokens_moved", "passages"]]
    assert moved.to_numpy().tolist() == [[count, count, 6] for count in range(4)]
    passages = [text for text in task.evidence[:18:3] for _ in range(4)]
    copies = mp.ProbeTask(task.question, passages, [0, 1, 2, 3] * 6, groups=passages)
    gap = mp.Gap({steps: steps for steps in range(4)})
    expected = mp.probe(llama, copies, sites="resid_post", edits=gap).bits.values.ravel()
    found = table[(table.variant == "gap") & (table.protocol == "calibrated")].bits
    assert found.to_numpy() == pytest.approx(expected, abs=1e-3)


def test_the_paper_preset_has_the_papers_sizes(script, tmp_path):
    setup = importlib.import_module("layerwise").Setup("paper", runs=tmp_path)
    tasks = setup.read("facts", "passwords")
    assert [len(task) for task in tasks] == [200] * 50 + [400]
    assert len(setup.models()) == 6


def test_kept_replies_are_keyed_by_all_that_the_model_reads(script, llama_folder, task, tmp_path):
    setup = importlib.import_module("layerwise").Setup(runs=tmp_path)
    model = mp.load_model(llama_folder)
    files = [setup.kept(model, task, ".csv"), setup.kept(model, task.select(range(9)), ".csv")]
    assert setup.kept(model, dataclasses.replace(task, source="moved.csv"), ".csv") == files[0]
    files.append(setup.kept(dataclasses.replace(model, stop_ids=frozenset([7])), task, ".csv"))
    model.tokenizer.chat_template = None
    assert len({*files, setup.kept(model, task, ".csv")}) == 4


def test_a_mistake_exits_2_with_no_traceback(tmp_path):
    command = [sys.executable, FOLDER / "fig7_password_heatmap.py", "--tasks", "absent.csv"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert "absent.csv" in done.stderr
    assert "Traceback" not in done.stderr
