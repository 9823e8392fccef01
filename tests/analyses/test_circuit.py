import json
import math

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.analyses.circuits import search
from mechprobe.analyses.circuits.alignment import counterparts
from mechprobe.analyses.circuits.graph import Graph
from mechprobe.plot.files import figure_files
from tests import oracle
from tests.analyses import circuit_oracle
from tests.checkpoints import attention_only, llama_tokenizer, save_checkpoint
from tests.models import supported

WORDS = ["note", "laptop", "president", "password", "evidence", "question", "door", "colour"]
FRAMES = [f"The {word} says {'that ' * n}{{}} and the door is" for word in WORDS for n in range(2)]
TOKENIZER = llama_tokenizer()


def ids(text):
    return TOKENIZER(text).input_ids


def rows(last_logits, frames=FRAMES, clean="red", corrupted="blue", **more):
    """Each row's answer and rival are the tokens that this untrained model moves the most."""
    prompts = [[frame.format(word) for frame in frames] for word in (clean, corrupted)]
    moves = [last_logits(ids(a)) - last_logits(ids(b)) for a, b in zip(*prompts, strict=True)]
    answers, rivals = ([int(end(move)) for move in moves] for end in (torch.argmax, torch.argmin))
    columns = {"answer_ids": answers, "rival_ids": rivals, "groups": frames, "name": "rows"}
    return mp.ProbeTask(prompts=prompts[0], corrupted=prompts[1], **columns | more)


def of_reference(reference):
    return lambda tokens: oracle.run(reference, tokens)[1][-1]


def of_model(model):
    return lambda tokens: model.logits(model.run(torch.tensor([tokens])))[0, -1].detach()


def difference(task, row, logits):
    return logits[task.answer_ids[row]] - logits[task.rival_ids[row]]


def looped(reference, task, row, edges, **options):
    both = ids(task.prompts[row]), ids(task.corrupted[row])
    return circuit_oracle.logits(reference, *both, set(edges), **options)


def some_edges(model, share=0.6):
    names = Graph(model.cfg).names()
    return np.random.default_rng(0).choice(names, int(share * len(names)), replace=False).tolist()


@pytest.fixture(scope="module")
def paired(reference):
    return rows(of_reference(reference))


@pytest.fixture(scope="module")
def found(llama, paired):
    return mp.circuit(llama, paired, sizes=[0, 30, 262], method="eap-ig")


@pytest.fixture(scope="module", params=["llama", "gpt2", "gpt_neox"])
def design(request, tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp(request.param), request.param)
    reference = oracle.load(folder)
    return mp.load_model(folder, device="cpu"), reference, rows(of_reference(reference), FRAMES[:3])


@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_a_circuit_equals_a_plain_loop(design, share):
    model, reference, task = design
    edges = some_edges(model, share)
    result = mp.circuit(model, task, edges=edges, test_edges=False).isel(size=0)
    clean, corrupted = (
        [oracle.run(reference, ids(text))[1][-1] for text in texts]
        for texts in (task.prompts, task.corrupted)
    )
    own = {0: corrupted, 1: clean}.get(share) or [
        looped(reference, task, n, edges) for n in range(3)
    ]
    scores = [
        [float(difference(task, *row)) for row in enumerate(x)] for x in (own, clean, corrupted)
    ]
    ours, high, low = np.array(scores)
    np.testing.assert_allclose(result.circuit_metric, ours, atol=1e-4)
    assert result.faithfulness == pytest.approx((ours - low).sum() / (high - low).sum(), abs=1e-4)
    assert result.error == pytest.approx(abs(ours - high).sum() / (high - low).sum(), abs=1e-4)
    p, q = (torch.distributions.Categorical(logits=torch.stack(x)) for x in (clean, own))
    assert result.kl == pytest.approx(
        float(torch.distributions.kl_divergence(p, q).mean()), abs=1e-5
    )
    assert sorted(result.edge[result.kept].values) == sorted(edges)


def test_gpt2_has_the_published_number_of_edges():
    shape = {"model_name": "gpt2", "n_layers": 12, "n_heads": 12, "attn_only": False}
    graph = Graph(type("Config", (), shape))
    assert graph.size == len(set(graph.names())) == 32491
    assert graph.numbers(graph.names()[::97]) == list(range(0, 32491, 97))


@pytest.mark.parametrize(("method", "steps"), [("eap", 1), ("eap-ig", 5)])
def test_attribution_is_the_published_estimate(llama, reference, method, steps):
    task = rows(of_reference(reference), FRAMES[:4], is_test=[False, False, True, True])
    result = mp.circuit(llama, task, 20, method, test_edges=False)
    assert result.pair.values.tolist() == [2, 3]
    expected, total = 0, 0
    for row in range(2):
        both = ids(task.prompts[row]), ids(task.corrupted[row])
        score = lambda logits, row=row: difference(task, row, logits)  # noqa: E731
        of_edge = circuit_oracle.attribution(reference, *both, score, steps)
        expected += np.array(list(map(of_edge, result.edge.values)))
        total += float(score(of_reference(reference)(both[0]) - of_reference(reference)(both[1])))
    np.testing.assert_allclose(result.attribution, expected / total, atol=1e-4)
    scores, kept = dict(zip(result.edge.values, abs(expected), strict=True)), []
    for _ in range(20):
        nodes = {"logits", *(edge.partition("->")[0] for edge in kept)}
        entering = [edge for edge in scores if edge.partition("->")[2].partition("<")[0] in nodes]
        kept.append(max(set(entering) - set(kept), key=scores.get))
    assert set(result.edge.values[result.kept[0]]) == set(kept)


def test_an_edges_effect_is_what_is_lost_without_it(llama, reference, paired):
    edges = ["input->m0", "m0->a1.h2<v>", "input->a1.h2<k>", "a1.h2->logits", "a2.h0->m2"]
    task = paired.select(range(8))
    result = mp.circuit(llama, task, edges=edges)
    total = float((result.clean_metric - result.corrupted_metric).sum())
    whole = float(result.circuit_metric.sum())
    without = float(
        sum(difference(task, n, looped(reference, task, n, edges[1:])) for n in range(8))
    )
    assert result.effect.sel(edge=edges[0]) == pytest.approx((whole - without) / total, abs=1e-4)
    assert result.effect.sel(edge=edges[4]) == 0
    assert result.effect_p_value.sel(edge=edges[4]) == 1
    assert result.effect.count() == len(edges)


def test_learning_beats_attribution_and_never_sees_the_held_out_pairs(llama, paired, monkeypatch):
    monkeypatch.setattr(search, "_STEPS", 30)
    options = {"test_edges": False}
    learned, ranked = (mp.circuit(llama, paired, 40, m, **options) for m in ("learned", "eap"))
    assert learned.kept.sum() == 40 and learned.error < ranked.error < ranked.random_error
    assert learned.overlap == (learned.halves == 2).sum() / 40 and learned.halves.sum() == 80
    held = learned.pair.values.tolist()
    swapped = [
        a if n in held else b
        for n, (a, b) in enumerate(zip(paired.prompts, paired.corrupted, strict=True))
    ]
    columns = {
        name: getattr(paired, name) for name in ("prompts", "answer_ids", "rival_ids", "groups")
    }
    other = mp.ProbeTask(corrupted=swapped, **columns)
    monkeypatch.setattr("mechprobe.analyses.circuits.circuit.check_contrast", lambda *_: None)
    assert (mp.circuit(llama, other, [5, 40], **options).kept[1] == learned.kept[0]).all()


def test_batches_and_memory_change_nothing(llama, paired, found):
    with torch.inference_mode():
        tight = mp.circuit(llama, paired, 30, "eap-ig", test_edges=False, memory_gb=0)
    np.testing.assert_allclose(tight.attribution, found.attribution, atol=1e-5)
    np.testing.assert_allclose(tight.pointwise, found.pointwise.sel(size=[30]), atol=1e-4)


@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff", "log_prob", "kl", "own"])
def test_a_mask_and_a_patch_agree_under_any_metric(llama, metric, monkeypatch):
    """If only the last MLP reaches the logits, with all that leads to it, then it is patched in.

    The aliases take several runs, and begin alike.
    """
    monkeypatch.setattr("mechprobe.analyses.circuits.circuit.check_contrast", lambda *_: None)
    metric = (lambda logits, _: logits[:, :9].sum(1)) if metric == "own" else metric
    prompts = [[frame.format(word) for frame in FRAMES[:2]] for word in ("red", "blue")]
    answers = {"answers": [["in red", "in the door"], "to"], "rivals": ["in green", "a"]}
    task = mp.ProbeTask(prompts=prompts[0], corrupted=prompts[1], space=True, **answers)
    result = mp.circuit(
        llama,
        task,
        edges=["m2->logits", *Graph(llama.cfg).names()[:-16]],
        metric=metric,
        test_edges=False,
    )
    patched = mp.patch(llama, task, "mlp_out", 2, "last", metric=metric)
    change = result.circuit_metric[:, 0] - result.corrupted_metric
    np.testing.assert_allclose(change, patched.pointwise.squeeze(), rtol=1e-2, atol=1e-6)


def test_unequal_pairs_are_lined_up_or_counted(llama, reference):
    long, short = "blue green in", "red"
    for clean, corrupted, tokens in [(long, short, [4, 4, 4, 5]), (short, long, [6, 7])]:
        task = rows(of_reference(reference), FRAMES[:1] * 2, clean, corrupted, groups=None)
        task = mp.ProbeTask(
            prompts=task.prompts,
            corrupted=[task.corrupted[0], f"The {task.prompts[1]}"],
            answer_ids=task.answer_ids,
            rival_ids=task.rival_ids,
        )
        result = mp.circuit(llama, task, edges=some_edges(llama), test_edges=False)
        lined_up = [0, 1, 2, 3, *tokens, *range(tokens[-1] + 1, tokens[-1] + 4)]
        expected = looped(reference, task, 0, some_edges(llama), counterparts=lined_up)
        assert result.circuit_metric.item() == pytest.approx(
            float(difference(task, 0, expected)), abs=1e-4
        )
        details = " ".join(mp.summary_of(result).details)
        assert "1 of 2 pairs were left out" in details and "In 1 of 2 pairs" in details


@settings(derandomize=True, max_examples=200)
@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=12)] * 2)
def test_counterparts_keep_their_order_and_end_at_the_end(clean, corrupted):
    if (lined_up := counterparts(clean, corrupted)) is not None:
        assert len(lined_up) == len(clean) and lined_up == sorted(lined_up)
        assert lined_up[0] >= 0 and lined_up[-1] == len(corrupted) - 1


def test_a_name_that_occurs_twice_is_lined_up_twice():
    assert counterparts([0, 7, 1, 2, 3, 7, 4], [0, 8, 9, 1, 2, 3, 8, 9, 4]) == [0, 2, 3, 4, 5, 7, 8]


def test_cmd_is_the_area_between_faithfulness_and_one(llama, paired, found):
    result = mp.circuit(llama, paired, "mib", "eap", test_edges=False)
    shares = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    gaps = [abs(1 - float(result.faithfulness.sel(size=int(262 * share)))) for share in shares]
    assert result.cmd == pytest.approx(np.trapezoid(gaps, shares), abs=1e-5)
    assert "cmd" not in found.attrs
    faithful = result["size"][abs(result.faithfulness - 1) <= 0.15].min()
    assert (
        f"smallest faithful size is {int(faithful)} of 262" in mp.summary_of(result).answers[0].text
    )


def test_toys_and_models_without_mlps():
    (toy,) = mp.train_toy(n=6, steps=150)[:1]
    result = mp.circuit(toy.model, toy.task, [0, Graph(toy.model.cfg).size], "eap")
    np.testing.assert_allclose(result.circuit_metric[:, 0], result.corrupted_metric, atol=1e-3)
    np.testing.assert_allclose(result.circuit_metric[:, 1], result.clean_metric, atol=1e-3)
    model, task = (
        attention_only(n_layers=2),
        mp.tasks.TokenTask([[1, 2, 3], [1, 4, 3]], [0, 1], [0, 1], [*"abc"], ["other"] * 3),
    )
    edges, metric = Graph(model.cfg).names(), lambda logits, _: logits[:, 0]
    whole = mp.circuit(model, task, edges=edges, pairs=[(0, 1)], metric=metric)
    assert len(edges) == 29 and whole.faithfulness == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*supported.QUICK, "GPT-J", "OLMo 2", "Qwen2", "Qwen3"])
def test_a_design_is_exact_or_refused(tmp_path, name):
    if supported.cell(name) == "No":
        pytest.skip("this TransformerLens doesn't load it")
    model = mp.load_model(supported.save(tmp_path, name), device="cpu")
    task = rows(of_model(model), FRAMES[:2])
    edges = [edge for edge in Graph(model.cfg).names() if not edge.endswith("a1.h2<v>")]
    try:
        result = mp.circuit(model, task, edges=edges, test_edges=False)
    except mp.MechprobeError as refusal:
        assert "can't be split exactly into edges" in str(refusal)
        assert supported.DESIGNS[name].kind not in ("llama", "gpt2", "gpt_neox", "mistral", "qwen2")
        return
    assert supported.DESIGNS[name].attn != "post_attention_layernorm"
    assert 1e-5 < abs(result.faithfulness - 1) < 1


def test_edits_at_heads_and_mlps_apply_and_others_are_refused(llama, paired):
    edits = [mp.Skip("mlp_out", 1), mp.Hook("blocks.0.attn.hook_z", lambda z, hook: 2 * z)]
    task, edges = paired.select(range(3)), Graph(llama.cfg).names()
    result = mp.circuit(llama, task, edges=edges, edits=edits, test_edges=False)
    total = mp.patch(llama, task, "mlp_out", 0, "last", edits=edits).total
    np.testing.assert_allclose(
        result.circuit_metric[:, 0] - result.corrupted_metric, total, atol=1e-4
    )
    with pytest.raises(mp.MechprobeError, match="Under its edits"):
        mp.circuit(llama, task, edits=[mp.Skip("attn_out", 1)], edges=[])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": ["a9.h0->logits"]}, "has no sender 'a9.h0'.* input to m2"),
        ({"edges": ["input->a1.h0"]}, "no receiver 'a1.h0'. Did you mean a1.h0<"),
        ({"edges": ["m1->a1.h0<q>"]}, "reads the stream before m1 adds to it"),
        ({"edges": [("input", "m0")]}, "Give names"),
        ({"edges": "absent.json"}, "Can't read absent.json"),
        ({"edges": [], "sizes": 3}, "Leave sizes out"),
        ({"sizes": [263]}, "has 262 edges"),
        ({"sizes": [0.5]}, "whole numbers"),
        ({"method": "acdc"}, "Choose from learned, eap-ig, eap"),
        ({"max_pairs": 3}, "Each takes at least 2"),
        ({"metric": lambda logits, _: 0 * logits[:, 0]}, "doesn't tell apart the pairs"),
    ],
)
def test_bad_input_is_told_its_remedy(llama, paired, options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.circuit(llama, paired, **options)


def test_sizes_are_written_out_on_their_axis(found):
    panel = figure_files(mp.summary_of(found.sel(size=[30, 262])))["sizes.png"]().axes[0]
    assert [label.get_text() for label in panel.get_xticklabels(which="both")] == ["30", "262"]


@pytest.mark.slow
def test_a_sweep_stores_draws_and_exports_it(llama, paired, found, tmp_path):
    (run,) = mp.sweep(llama, [paired], tmp_path, analysis="circuit", sizes=[30], method="eap").runs
    stored = mp.load_result(run.folder)
    kept = set(stored.edge[stored.kept[0]].values)
    mib = json.loads((run.folder / "circuit.json").read_text())
    assert mib["cfg"] == {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32}
    assert {name for name, edge in mib["edges"].items() if edge["in_graph"]} == kept
    assert (len(mib["nodes"]), len(mib["edges"])) == (17, 262)
    graph = nx.read_graphml(run.folder / "circuit.graphml", force_multigraph=True)
    effects = {name: data["effect"] for *_, name, data in graph.edges(keys=True, data=True)}
    assert effects == stored.effect.to_series().dropna().to_dict()
    assert len(mp.plot.circuit(stored).axes[0].lines) == 30
    assert (run.folder / "circuit.png").exists() and (run.folder / "edges.csv").exists()
    again = mp.Circuit(edges=run.folder / "circuit.json")
    assert set(again.edges) == kept
    change = mp.compare(stored, found.sel(size=[30]))
    assert math.isclose(
        change.faithfulness[0], stored.faithfulness[0] - found.faithfulness[1], abs_tol=1e-5
    )
    with pytest.raises(mp.MechprobeError, match="Choose from 0, 30, 262"):
        mp.save_circuit(found, tmp_path / "circuit.json", size=7)
