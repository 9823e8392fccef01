import json
from collections import Counter

import pandas as pd
import pytest
import torch
from scipy import stats

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.toy.study import Repair, _repairs, fit_adapters
from tests.checkpoints import ON_BRIDGE

SMALL = ["toy", "--n", "4", "--steps", "20"]


@pytest.fixture(scope="module")
def table(toys):
    return mp.toy.ablate(toys, controls=True, adapter_steps=60)


def by_hand(toy, attention, ff):
    hooked = toy.model.hooked
    block, ids = hooked.blocks[0], torch.tensor(toy.task.input_ids)
    x = hooked.W_E[ids] + hooked.W_pos[:3]
    x = x + attention(block.attn(block.ln1(x))[0] if ON_BRIDGE else block.attn(*[block.ln1(x)] * 3))
    x = x + ff(block.mlp(block.ln2(x)))
    guesses = hooked.unembed(hooked.ln_final(x))[:, -1].argmax(-1)
    return (guesses == toy.facts.flatten()).double().mean().item()


def test_ablations_agree_with_a_forward_pass_by_hand(toys, table):
    keep, zero, mean = torch.clone, torch.zeros_like, lambda output: output.mean(0)
    conditions = {
        "full": (keep, keep),
        "no_ff": (keep, zero),
        "no_attention": (zero, keep),
        "neither": (zero, zero),
        "mean_ff": (keep, mean),
        "mean_attention": (mean, keep),
    }
    for toy in toys:
        for name, parts in conditions.items():
            assert table.loc[toy.seed, name] == pytest.approx(by_hand(toy, *parts)), name
    assert table.full.min() > 0.9


def test_chance_levels_agree_with_counting(toys, table):
    for toy in toys:
        row = table.loc[toy.seed]
        assert row.chance_uniform == 1 / 7
        assert row.chance_commonest == max(Counter(toy.task.answer_ids).values()) / 49
        columns = toy.facts.T.tolist()
        assert row.chance_from_j == sum(max(Counter(c).values()) for c in columns) / 49
        assert max(row.no_attention, row.neither, row.adapter_neither) <= row.chance_from_j


@pytest.mark.parametrize("layers", [1, 2])
def test_stacked_adapters_are_fit_adapters(layers):
    toys = mp.train_toy(6, layers=layers, seeds=[1, 2], steps=30)
    ff, attention = mp.Skip("mlp_out"), mp.Skip("attn_out")
    repairs = [Repair(toys[0], [ff]), Repair(toys[1], [ff], 0.2), Repair(toys[1], [ff, attention])]
    for repair, ours in zip(repairs, fit_adapters(repairs, 40), strict=True):
        toy, edits, holdout = repair
        alone = mp.fit_adapter(toy.model, toy.task, edits, steps=40, holdout=holdout, seed=toy.seed)
        assert ours.layer == alone.layer
        torch.testing.assert_close(ours.weights, alone.weights, atol=1e-4, rtol=0)
        assert repair.accuracy(ours) == alone.scores["after"]


@pytest.mark.parametrize("n", [7, 15])
def test_an_adapter_is_the_same_in_any_company(n):
    repairs = [Repair(toy, [mp.Skip("mlp_out")]) for toy in mp.train_toy(n, seeds=[0, 1], steps=2)]
    assert fit_adapters(repairs, 20)[1] == fit_adapters(repairs[1:], 20)[0]


def test_each_control_changes_one_thing(toys):
    toy = toys[0]
    repairs, trained = _repairs(toy, controls=True), toy.weights()

    def changed(other):
        return {name for name, w in other.weights().items() if not torch.equal(w, trained[name])}

    scrambled, relabelled = (repairs[f"adapter_{c}"].toy for c in ("random_attention", "new_facts"))
    assert changed(scrambled) == {name for name in trained if ".attn." in name}
    assert scrambled.task == toy.task
    assert not changed(relabelled)
    assert (relabelled.facts == toy.facts).double().mean() < 0.4
    assert 7 <= len(repairs["adapter_held_out"].scored()) <= 12


def test_summaries_are_t_intervals():
    shares = [0.2, 0.5, 0.4, 0.9]
    summary = mp.toy.summarize(pd.DataFrame({"a": shares})).loc["a"]
    low, high = stats.ttest_1samp(shares, 0).confidence_interval()
    assert summary.tolist() == pytest.approx([0.5, low, high])


def test_toys_must_be_replicates(toys):
    for wrong in ([], [toys[0].model], [toys[0], *mp.train_toy(4, seeds=[1], steps=0)]):
        with pytest.raises(mp.MechprobeError, match="one recipe"):
            mp.toy.ablate(wrong)
    with pytest.raises(mp.MechprobeError, match="same seed"):
        mp.toy.ablate([toys[0], toys[0]])


@pytest.mark.slow
def test_the_command_prints_means_over_its_seeds(capsys):
    assert main([*SMALL, "--seeds", "2", "--seed", "3", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["accuracy"]) == ["full", "no_ff", "no_attention", "neither", "adapter"]
    assert (printed["format_version"], printed["seeds"]) == (1, [3, 4])
    shares = [float(mp.accuracy(t.model, t.task)) for t in mp.train_toy(4, seeds=[3, 4], steps=20)]
    assert printed["per_seed"]["full"] == shares
    assert printed["accuracy"]["full"] == pytest.approx(sum(shares) / 2)
    assert printed["accuracy"]["adapter"] > printed["accuracy"]["no_ff"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_with_no_ff_there_is_nothing_to_skip_or_repair(capsys):
    arguments = [*SMALL, "--d-mlp", "0", "--seeds", "1", "--controls"]
    assert main([*arguments, "--json"]) == 0
    text = capsys.readouterr().out
    printed = json.loads(text)
    assert "NaN" not in text
    assert printed["accuracy"]["no_ff"] == printed["accuracy"]["full"]
    assert printed["accuracy"]["adapter"] is printed["interval"]["full"] is None
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert f"{printed['accuracy']['full']:.3f}" in text
    assert "n/a" in text and "nan" not in text


@pytest.mark.parametrize("option", [["--seeds", "0"], ["--heads", "3"], ["--n", "1"]])
def test_a_mistake_exits_2(option, capsys):
    assert main(["toy", *option]) == 2
    captured = capsys.readouterr()
    assert not captured.out
    assert option[0].lstrip("-") in captured.err
