import dataclasses

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.analyses.patching.patch import patch
from mechprobe.models.model import Model
from mechprobe.tasks.task import TokenTask
from tests import oracle
from tests.analyses.patch_oracle import patched
from tests.checkpoints import attention_only, bridge_only, save_checkpoint

SITES = ["resid_pre", "attn_out", "mlp_out", "resid_post"]
POSITIONS = ["city", "city:last", "last"]


def assert_exact(result, model, reference, task, tokens=None, **options):
    ids = [model.tokenizer(prompt)["input_ids"] for prompt in task.prompts]

    def named(example, position):
        city = oracle.tokens_of(model.tokenizer, task.prompts[example], task.spans["city"][example])
        return [city, city[-1:], [len(ids[example]) - 1]][position]

    scores, total = patched(
        reference, model.tokenizer, task, result, ids, tokens or named, **options
    )
    assert np.nanmax(abs(scores)) > 0.02
    np.testing.assert_allclose(result.pointwise, scores, atol=1e-4)
    np.testing.assert_allclose(result.total, total, atol=1e-4)


@pytest.mark.parametrize("sites", [SITES, "head_out"])
@pytest.mark.parametrize(
    ("design", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        pytest.param(
            "gemma2",
            {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 6},
            marks=bridge_only,
        ),
    ],
)
def test_patching_equals_a_whole_pass_with_plain_hooks(tmp_path, twins, design, settings, sites):
    folder = save_checkpoint(tmp_path, design, **settings)
    model = mp.load_model(folder, device="cpu")
    result = patch(model, twins, sites, positions=POSITIONS)
    assert_exact(result, model, oracle.load(folder), twins)


def test_pairs_whose_spans_differ_in_length_are_left_out_and_counted(llama, twins):
    result = patch(llama, twins, "resid_post", positions=POSITIONS)
    assert result.pairs_left_out.values.tolist() == [2, 0, 0]
    assert "tokens: 2 at" in result.notes and "In 2 of 6 pairs the answers begin" in result.notes
    cell, kept = result.isel(site=0, layer=0, position=0), [0, 1, 4, 5]
    assert cell.share == pytest.approx(float(cell.pointwise[kept].sum() / cell.total[kept].sum()))
    with pytest.raises(mp.MechprobeError, match="in no pair do both prompts"):
        patch(llama, twins, positions="city", pairs=[(2, 3)])


def test_the_last_cell_has_it_all_and_cells_before_the_difference_nothing(llama, doors):
    for edits in ([], [mp.Skip("mlp_out", [1], positions=[1])]):
        result = patch(llama, doors, SITES, positions="all", edits=edits)
        last = result.sel(site="resid_post").isel(layer=-1, position=-1)
        np.testing.assert_allclose(last.pointwise, result.total, atol=1e-5)
        assert last.share == pytest.approx(1, abs=1e-4)
        assert (result.pointwise.isel(position=slice(4)) == 0).all()
        assert (result.p_value.isel(position=slice(4)) == 1).all()
        assert result.share.sel(site="resid_pre", layer=0, position=4) == pytest.approx(1, abs=1e-4)


def test_positions_can_be_patched_together(llama, reference, twins):
    lengths = [len(llama.tokenizer(prompt)["input_ids"]) for prompt in twins.prompts]
    result = patch(llama, twins, "head_out", positions="all", together=True)
    assert result.token.values.tolist() == ["all"] and result.pairs_left_out == 4
    assert_exact(result, llama, reference, twins, lambda i, _: list(range(lengths[i])))
    result = patch(llama, twins, SITES, positions=[-4, -2], together=True)
    assert_exact(result, llama, reference, twins, lambda i, _: [lengths[i] - 4, lengths[i] - 2])


@pytest.mark.parametrize("method", ["exact", "screened"])
def test_several_sets_of_positions_share_one_map(llama, twins, method):
    sets = {"both": ["city", -2], "three": [-4, -3, -2], "end": "last"}
    result = patch(llama, twins, SITES, together=sets, method=method)
    assert result.token.values.tolist() == list(sets)
    assert result.pairs_left_out.values.tolist() == [2, 0, 0]
    for number, positions in enumerate(sets.values()):
        alone = patch(llama, twins, SITES, positions=positions, together=True).isel(position=0)
        own = result.isel(position=number)
        exact = own.measured.values
        assert exact.any()
        np.testing.assert_allclose(
            own.pointwise.values[:, exact], alone.pointwise.values[:, exact], atol=1e-4
        )
    with pytest.raises(mp.MechprobeError, match="Leave positions out"):
        patch(llama, twins, positions="last", together=sets)


def test_a_patch_comes_after_an_edit_of_a_span(llama, reference, twins):
    def edit(i):
        city = oracle.tokens_of(llama.tokenizer, twins.prompts[i], twins.spans["city"][i])
        return [(("mlp_out", 1), lambda x: x.index_fill_(0, torch.tensor(city), 0))]

    skip = mp.Skip("mlp_out", [1], positions="city")
    result = patch(llama, twins, SITES, positions=POSITIONS, edits=skip)
    assert_exact(result, llama, reference, twins, edit=edit)


def test_a_hook_that_differs_by_example_sees_whole_unpadded_prompts(llama, reference, twins):
    def scale(x, hook, batch):
        assert (batch.index[:, 0] == 0).all()
        x[:, 1] *= 1 + torch.tensor(batch.examples)[:, None]

    hook = mp.Hook("blocks.0.hook_resid_post", scale)
    result = patch(llama, twins, SITES, positions=[1, 2, -1], edits=hook)
    assert abs(result.pointwise.sel(site="resid_post", layer=0, position=1)).min() > 0
    ends = [len(llama.tokenizer(prompt)["input_ids"]) - 1 for prompt in twins.prompts]
    assert_exact(
        result,
        llama,
        reference,
        twins,
        lambda i, position: [[1, 2, ends[i]][position]],
        edit=lambda i: [(("resid_post", 0), lambda x: x[1].mul_(1 + i))],
    )


def test_a_gap_by_label_makes_equal_tokens_differ(llama, reference, doors):
    task = dataclasses.replace(doors.select([0, 1]), spans={"verb": ["says"] * 2})
    gap = mp.Gap({"red": 0, "green": 5}, positions="verb")
    result = patch(llama, task, SITES, positions=[2, 3, 4], edits=gap)
    assert (result.pointwise.sel(position=2) == 0).all() and result.pointwise.sel(position=3).any()

    def moved(i, length):
        index = torch.arange(length)[None]
        return {"position_ids": index + 5 * i * (index >= 3), "attention_mask": index * 0 + 1}

    assert_exact(result, llama, reference, task, lambda i, at: [2 + at], options=moved)


@pytest.mark.parametrize("method", ["exact", "screened"])
@pytest.mark.slow
def test_results_depend_on_neither_memory_nor_batches(llama, twins, method, monkeypatch):
    options = {"sites": SITES, "positions": [*POSITIONS, -2], "method": method}
    expected = patch(llama, twins, **options).pointwise
    for runtime in ({"memory_gb": 0}, {"batch_size": 2}):
        found = patch(llama, twins, **options, **runtime).pointwise
        np.testing.assert_allclose(found, expected, atol=1e-5)
    run, room = Model.run, 2

    def cramped(self, inputs, *arguments, **named):
        if len(inputs) > room:
            raise torch.OutOfMemoryError
        return run(self, inputs, *arguments, **named)

    monkeypatch.setattr(Model, "run", cramped)
    np.testing.assert_allclose(patch(llama, twins, **options).pointwise, expected, atol=1e-5)
    room = 0
    with pytest.raises(mp.MechprobeError, match="too little memory"):
        patch(llama, twins, **options)


@pytest.mark.parametrize("positions", ["standard", "shortformer"])
def test_a_toy_is_patched_by_its_token_ids(positions):
    model = mp.load_model(attention_only(n_layers=2, positional_embedding_type=positions))
    ids = [[first, 4] for first in range(4)]
    task = TokenTask(ids, [3, 2, 1, 0], list("abcd"), ["subject", "is"], ["entity", "other"])
    result = patch(model, task, ["resid_pre", "resid_post"])
    logits = model.hooked(torch.tensor(ids))[:, -1].detach()
    d, r = result.donor.values, result.recipient.values
    total = (logits[d, 3 - d] - logits[d, 3 - r]) - (logits[r, 3 - d] - logits[r, 3 - r])
    for found in (result.total, result.pointwise[:, 0, 0, 0], result.pointwise[:, 1, 1, 1]):
        np.testing.assert_allclose(found, total, atol=1e-5)


def test_logits_that_are_not_finite_are_refused(llama, twins):
    hook = mp.Hook("blocks.2.hook_resid_post", lambda x, hook: x * torch.nan)
    with pytest.raises(mp.MechprobeError, match="example 1: the logits are not finite"):
        patch(llama, twins, edits=hook)


def test_a_map_of_heads_is_saved_whole_with_its_attention(llama, doors, tmp_path):
    result = patch(llama, doors, "head_out", max_pairs=16)
    assert result.pointwise.dims == ("pair", "site", "layer", "position", "head")
    assert set(result.attention_example.values) <= set(result.recipient.values)
    mp.save_result(result, tmp_path / "result.nc")
    assert mp.load_result(tmp_path / "result.nc").equals(result)
