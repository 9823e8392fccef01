"""Each script on patching, the lens and transfer, at a tiny size, against the library by hand."""

import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import mechprobe as mp

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "experiments"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a script, and gives the table that it wrote."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)

    def run(name, *files, **options):
        importlib.import_module(name).main(*files, **options)
        assert Path("figures", f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return pd.read_csv(Path("figures", f"{name}.csv"))

    return run


def test_entity_use(script, llama, llama_folder):
    table = script("entity_use", models=(str(llama_folder),), facts=2, passwords=2, step=1)
    table = table[(table.model == llama_folder.name) & (table.task == "facts")]
    shares = table.set_index(["token", "layer"])["mean"]
    twins = importlib.import_module("entity_use").twins
    tasks = [*filter(None, (twins(llama, t, n % 20) for n, t in enumerate(mp.read_tasks("facts"))))]
    results = [mp.patch(llama, task, "resid_post", 0, "answer") for task in tasks[:2]]
    moved, total = np.sum([(r.logit_diff.item(), float(r.total.mean())) for r in results], 0)
    assert shares["answer in the evidence", 0] == pytest.approx(moved / total, abs=1e-3)


def test_conflicting_evidence(script, llama, llama_folder):
    rows = [
        {
            "question": f"Is door {n} red?",
            "ground_truth": ["True"],
            "popularity": n,
            "memory_answer": f"Door {n} is red.",
            "counter_answer": f"Door {n} is not red.",
            "parametric_memory": f"The note {n} says that the door is red.",
            "counter_memory": f"The note {n} says that the door is green.",
        }
        for n in range(14)
    ]
    Path("conflict.json").write_text("\n".join(map(json.dumps, rows)))
    table = script("conflicting_evidence", "conflict.json", model=str(llama_folder), questions=12)
    task = mp.read_tasks("conflict.json")[0].select(range(24))
    expected = mp.probe(llama, task, sites="resid_post", positions="evidence").bits.values.ravel()
    found = table[(table.control == "none") & (table.token == "evidence")]["mean"]
    assert found.to_numpy() == pytest.approx(expected, abs=1e-3)
    assert table[table.control == "bag_of_tokens"]["mean"].item() > 0.5


def test_false_answers(script, llama, llama_folder):
    table = script("false_answers", model=str(llama_folder), facts=2)
    controls = map(mp.tasks.with_false_answer, mp.read_tasks("facts"), ["taxi driver", "golf"])
    bits = [mp.probe(llama, t, sites="resid_post", positions="last").bits.mean() for t in controls]
    found = table.set_index(["tokens", "map", "layer"])["mean"]
    assert found["Last token", "false against false", "all"] == pytest.approx(
        np.mean(bits), abs=1e-3
    )


def test_the_toys_two_paths_are_those_of_plain_hooks(script):
    table = script("toy3_patching", n=4, seeds=2, steps=20, converged_steps=5, widths=(4,))
    direct = []
    for toy in mp.train_toy(4, d_mlp=4, seeds=range(2), steps=20):
        answers, hooked = np.array(toy.task.answer_ids), toy.model.hooked
        ids = torch.tensor(toy.task.input_ids)
        donors = np.arange(16) ^ 4
        own, cache = hooked.run_with_cache(ids)
        # The donor's attention, with the feed-forward layer's output held at the recipient's.
        hooks = [
            ("blocks.0.hook_attn_out", lambda x, hook, c=cache, d=donors: c[hook.name][d]),
            ("blocks.0.hook_mlp_out", lambda x, hook, c=cache: c[hook.name]),
        ]
        changes = (hooked.run_with_hooks(ids, fwd_hooks=hooks) - own, own[donors] - own)
        moved, total = (
            (x[range(16), -1, answers[donors]] - x[range(16), -1, answers]).sum().item()
            for x in changes
        )
        direct.append(moved / total)
    found = table.set_index(["training", "measure"])["mean"]["Stopped early", "attention alone"]
    assert found == pytest.approx(np.mean(direct), abs=1e-3)


def test_competition(script, llama, llama_folder, places):
    answers = [aliases[0] for aliases in places.answers]
    columns = {"prompt": places.prompts, "target_new": answers, "target_true": answers[::-1]}
    pd.DataFrame(columns).to_json("redefine.json", orient="records")
    table = script("ortu_competition", "redefine.json", model=str(llama_folder))
    last = table[table.site == "resid_post"]["mean"].iloc[-1]
    expected = mp.accuracy(llama, places, max_new_tokens=1).replies.logit_diff.mean()
    assert last == pytest.approx(expected, abs=1e-3)


def test_gpt2_names_indirect_objects_with_the_published_heads(script):
    table = script("wang_indirect_objects").dropna(subset="head").sort_values("mean")
    heads = [f"{row.layer}.{row.head:.0f}" for row in table.itertuples()]
    assert heads[:2] == ["10.7", "11.10"]
    assert set(heads[-4:]) == {"5.5", "8.6", "8.10", "7.9"}


def test_recall(script, llama, llama_folder):
    subjects = ["laptop", "president", "password", "note", "evidence", "question"]
    prompts = [f"The {subject} says that the door is" for subject in subjects]
    task = mp.ProbeTask(prompts=prompts, answers=["red"] * 6, spans={"subject": subjects})
    said = mp.accuracy(llama, task, max_new_tokens=1).replies.reply.str.strip()
    facts = pd.DataFrame({"prompt": prompts, "subject": subjects, "attribute": said})
    facts = facts[said.str.isalnum()]
    facts.to_json("known.json", orient="records")
    table = script("meng_geva_recall", "known.json", model=str(llama_folder), draws=1, window=1)
    (known,) = mp.read_tasks("known.json", spans=["subject"], answer="attribute")
    expected = mp.knockout(llama, known, sources="subject").log_prob.values.ravel()
    np.testing.assert_allclose(table[table.source == "subject"]["mean"], expected, atol=1e-3)


def test_negations(script, llama_folder):
    for name, flipped in (("plain.csv", 0), ("negated.csv", 1)):
        rows = [
            (f"{'The ' * flipped}door {n} is {colour}", label ^ flipped, f"door {n}")
            for n in range(20)
            for label, colour in enumerate(["red", "green"])
        ]
        pd.DataFrame(rows, columns=["statement", "label", "city"]).to_csv(name, index=False)
    table = script("marks_negations", "plain.csv", "negated.csv", model=str(llama_folder))
    accuracy = table[table.layer == 0].set_index("tested").accuracy
    assert accuracy["statements"] > 0.9 and accuracy["negations"] < 0.1


def test_world_map(script, llama, llama_folder):
    cities = {"Oslo": (60, 11), "Lima": (-12, -77), "New York": (41, -74)}
    rows = [(f"{n} {name}", *at) for n in range(10) for name, at in cities.items()]
    pd.DataFrame(rows, columns=["name", "latitude", "longitude"]).to_csv("places.csv", index=False)
    table = script("gurnee_world_map", "places.csv", model=str(llama_folder))
    (task,) = mp.read_tasks("places.csv", prompt="name", target=["latitude", "longitude"])
    expected = mp.probe(llama, task, sites="resid_post").r2
    assert table.r2.to_numpy() == pytest.approx(expected.values.ravel(), abs=1e-3)


def test_greater_than(script, gpt2):
    prompt = "The war lasted from the year 17{:02} to the year 17"
    years = [32, 61]
    rows = [(prompt.format(year), prompt.format(1), year) for year in years]
    pd.DataFrame(rows, columns=["clean", "corrupted", "label"]).to_csv("years.csv", index=False)
    table = script("hanna_greater_than", Path("years.csv")).set_index(["layer", "head"])
    task = mp.ProbeTask(
        prompts=[row[0] for row in rows],
        corrupted=[row[1] for row in rows],
        answers=[[str(n) for n in range(year + 1, 100)] for year in years],
        rivals=[[f"{n:02}" for n in range(year + 1)] for year in years],
        bos=True,
    )
    built_in = mp.patch(gpt2, task, "head_out", 9, "last", metric="prob_diff")
    np.testing.assert_allclose(table.loc[9, "mean"], built_in.share.squeeze(), atol=1e-3)


def test_high_stakes_monitor(script, llama_folder):
    def rows(count, write):
        stakes = {"high-stakes": "red", "low-stakes": "green"}
        return pd.DataFrame(
            {"inputs": write(f"The note {n} says {word}"), "labels": label, "pair_id": n}
            for n in range(count)
            for label, word in stakes.items()
        )

    rows(12, str).to_json("p.jsonl", orient="records", lines=True)
    chats = rows(6, lambda text: json.dumps([{"role": "user", "content": f"In {text}"}]))
    chats.to_json("c.jsonl", orient="records", lines=True)
    options = {"model": str(llama_folder), "layers": "1"}
    table = script("high_stakes_monitor", Path("p.jsonl"), Path("c.jsonl"), **options)
    on_chats = table[table.tested == "chats"].set_index("features")
    assert on_chats.auroc["token counts"] == 1
    probes = on_chats.loc["activations"]
    np.testing.assert_allclose(probes.gain, probes.auroc - 1, atol=1e-3)


def test_the_indirect_object_circuit(script, llama, llama_folder, monkeypatch):
    monkeypatch.setattr("mechprobe.analyses.circuits.circuit.check_contrast", lambda *_: None)
    monkeypatch.setattr("mechprobe.analyses.circuits.search._STEPS", 4)
    rows = [[f"Door {n} is {word} and the note is" for word in ("red", "blue")] for n in range(12)]
    pairs = pd.DataFrame(rows, columns=["clean", "corrupted"])
    pairs.assign(correct_idx=300, incorrect_idx=301).to_csv("ioi.csv", index=False)
    Path("theirs.csv").write_text("edges,loss_EAP-IG,baseline,corrupted_baseline\n5,2,5,1\n")
    options = {"model": str(llama_folder), "pairs": 12, "sizes": (5, 20)}
    table = script("hanna_circuit", Path("ioi.csv"), Path("theirs.csv"), **options)
    found = table.set_index(["method", "Edges"])["mean"]
    assert found["EAP-IG, as published", 5] == 0.25
    ids = {"answer_ids": "correct_idx", "rival_ids": "incorrect_idx"}
    (task,) = mp.read_tasks("ioi.csv", prompt="clean", corrupted="corrupted", bos=True, **ids)
    expected = mp.circuit(llama, task, 20, "eap-ig", test_edges=False).faithfulness.item()
    assert found["EAP-IG", 20] == pytest.approx(expected, abs=1e-3)


def test_the_password_circuit(script, llama_folder, monkeypatch):
    monkeypatch.setattr("mechprobe.analyses.circuits.circuit.check_contrast", lambda *_: None)
    facts = [
        {
            "subject": f"Door {n}",
            "query": f"Door {n} is",
            "object": false,
            "fact_paragraph": f"Door {n} was painted {false} in a note.",
            "fact_parent": {"object": true},
        }
        for n, (false, true) in enumerate([("red", "blue"), ("blue", "red")] * 6)
    ]
    file, sizes = Path("fakepedia.json"), (20, 262)
    file.write_text(json.dumps([{"fact": fact} for fact in facts]))
    table = script("password_circuit", file, model=(str(llama_folder),), sizes=sizes, method="eap")
    task = importlib.import_module("password_circuit").passwords()
    expected = mp.circuit(llama_folder, task, sizes, "eap", test_edges=False).faithfulness
    found = table[table.circuit == "of passwords"].faithfulness
    assert found.to_numpy() == pytest.approx(expected.values, abs=1e-3)
    assert (table.circuit.str.startswith("without").sum(), table.task.nunique()) == (4, 2)


def test_causalgym(script, llama, llama_folder):
    about = {
        "templates": ["The {colour} {thing} is"],
        "label": "colour",
        "labels": {"red": ["red"], "green": ["green"]},
        "variables": {"colour": {"red": ["red"], "green": ["green"]}, "thing": ["door", "note"]},
    }
    (file := Path("templates.json")).write_text(json.dumps({"doors": about}))
    options = {"tasks": ("doors",), "layers": "1", "couples": 8, "max_pairs": 16}
    table = script("arora_causalgym", file, model=str(llama_folder), **options)
    task, positions = importlib.import_module("arora_causalgym").expand("doors", about, 8)
    assert task.prompts[0].replace("red", "green") == task.prompts[1]
    expected = mp.patch(llama, task, "resid_post", 1, positions, along="mean").share.values.ravel()
    assert table.mean_share.to_numpy() == pytest.approx(expected, abs=1e-3)
