import csv
import dataclasses

import pandas as pd
import pytest
import torch
from scipy.stats import binomtest

import mechprobe as mp
from mechprobe.analyses.behaviour.scores import Scores
from mechprobe.cli import main
from mechprobe.edits.edit import apply_edits
from mechprobe.engine.decode import decode
from mechprobe.engine.runtime import Runtime
from mechprobe.prompts.encode import encode
from mechprobe.storage.files import unguard_formula
from tests import oracle
from tests.checkpoints import save_checkpoint


def edited(model, task, edits=()):
    return apply_edits(model, encode(task, model.tokenizer, model.cfg), edits, Runtime())


def saying(model, text):
    """An edit under which every reply is `text`, and then the end token."""
    ids = [
        *model.tokenizer(text, add_special_tokens=False)["input_ids"],
        model.tokenizer.eos_token_id,
    ]
    left = []

    def restart(x, hook):
        if x.shape[1] > 1:
            left[:] = ids

    def force(logits, hook):
        logits[..., left.pop(0)] = 1e4

    return [mp.Hook("hook_embed", restart), mp.Hook("unembed.hook_out", force)]


@pytest.mark.parametrize("design", ["llama", "gpt2", "gpt_neox"])
def test_batched_cached_decoding_equals_a_plain_loop_under_edits(tmp_path, task, design):
    folder = save_checkpoint(tmp_path, design)
    edits = [mp.Skip("mlp_out", 1), mp.Skip("attn_out", 0, positions="last")]
    under, reference = edited(mp.load_model(folder), task, edits), oracle.load(folder)
    replies = decode(under, range(5), 6)
    assert max(map(len, replies.values())) == 6
    for example, reply in replies.items():
        ids = list(under.prompts.input_ids[example])
        last = torch.tensor(len(ids) - 1)
        changes = {("mlp_out", 1): torch.zeros_like}
        changes["attn_out", 0] = lambda x, last=last: x.index_fill(0, last, 0)
        for token in reply:
            assert oracle.run(reference, ids, changes)[1][-1].argmax() == token
            ids.append(token)


def test_smollm2_follows_its_evidence_and_needs_it(smol, task):
    few = task.select(range(6))
    assert float(mp.accuracy(smol, few, max_new_tokens=12)) >= 5 / 6
    closed = mp.accuracy(smol, few, closed_book=True, max_new_tokens=12)
    assert closed.replies["reply"].nunique() == 1
    assert float(closed) <= 1 / 3
    assert closed.table["follows_low"].isna().all()


@pytest.mark.parametrize(
    ("text", "follows", "true"),
    [
        ("It is Red.", [1, 0, 0], 0),
        ("bored, greenish", [0, 0, 0], 0),
        ("navy\nred", [0, 0, 1], 1),
        ("\nIt is:\n green\nred", [0, 1, 0], 0),
    ],
)
def test_aliases_count_as_whole_words_in_the_replys_first_line(llama, task, text, follows, true):
    answers = [["red"], ["green"], ["blue", "navy"]]
    few = dataclasses.replace(task.select(range(3)), answers=answers, truth=["navy"])
    table = mp.accuracy(llama, few, saying(llama, text)).table
    assert table["follows"].tolist() == follows
    assert table["true"].tolist() == [true] * 3


def test_a_reply_that_names_a_rival_answer_too_is_flagged(llama, task):
    few = dataclasses.replace(task.select(range(3)), answers=["dark red", "red", "blue"])
    scored = mp.accuracy(llama, few, saying(llama, "dark red"))
    assert scored.replies["follows"].tolist() == [1, 1, 0]
    assert scored.replies["hedges"].tolist() == [0, 1, 0]
    assert "1 of the replies" in repr(scored)


def test_a_reply_is_cut_at_its_first_line(llama, task):
    said = mp.accuracy(llama, task.select([0]), saying(llama, " red \nQuestion: blue"))
    assert said.replies["reply"].tolist() == ["red"]


def scored(follows, groups):
    columns = {"task": "t", "label": "a", "group": groups, "follows": follows, "true": None}
    return Scores(pd.DataFrame(columns).astype({"true": float})).overall


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_intervals_are_wilsons_and_count_copies_once(hits):
    follows = [1.0] * hits + [0.0] * (20 - hits)
    expected = tuple(binomtest(hits, 20).proportion_ci(method="wilson"))
    for copies in (1, 4):
        shares = scored(follows * copies, list(range(20)) * copies)
        assert (shares["follows_low"], shares["follows_high"]) == pytest.approx(expected)


def test_saved_replies_stay_text(llama, task, tmp_path):
    mp.accuracy(llama, task.select([0]), saying(llama, "=1+1")).save(tmp_path / "replies.csv")
    (row,) = csv.DictReader((tmp_path / "replies.csv").read_text().splitlines())
    assert (row["reply"], unguard_formula(row["reply"])) == ("'=1+1", "=1+1")
    assert (row["follows"], row["true"], row["format_version"]) == ("0.0", "", "2")


def test_what_could_not_be_scored_is_refused(llama, task):
    with pytest.raises(mp.MechprobeError, match="no answers"):
        mp.accuracy(llama, dataclasses.replace(task, answers=None))
    with pytest.raises(mp.MechprobeError, match="its reply needs"):
        mp.accuracy(llama, task, max_new_tokens=1000)


@pytest.mark.slow
def test_the_command_saves_what_it_prints(
    llama, llama_folder, task, task_file, tmp_path, capsys, stored
):
    command = ["accuracy", str(task_file), "--model", str(llama_folder), "--out", str(tmp_path)]
    command += ["--max-new-tokens", "3"]
    assert main([*command, "--skip", "mlp_out:0"]) == 0
    (folder,) = (path.parent for path in tmp_path.glob("*/replies.csv"))
    printed = capsys.readouterr().out
    assert str(folder) in printed
    assert "green" in printed
    with (folder / "replies.csv").open(newline="", encoding="utf-8") as file:
        replies = [unguard_formula(row["reply"]) for row in csv.DictReader(file)]
    expected = mp.accuracy(llama, task, mp.Skip("mlp_out", 0), max_new_tokens=3)
    assert replies == expected.replies["reply"].tolist()
    for name in ("replies", "accuracy"):
        old, new = pd.read_csv(stored / f"{name}-v1.csv"), pd.read_csv(folder / f"{name}.csv")
        assert list(old.columns) == [column for column in new if column != "outcome"]
        assert set(new) <= set(pd.read_csv(stored / f"{name}-v2.csv"))
    assert main([*command, "--closed-book"]) == 0
    assert len(list(tmp_path.glob("*/replies.csv"))) == 2
