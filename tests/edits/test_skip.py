import pytest
import torch

import mechprobe as mp
from mechprobe.edits.skip import parse_skip
from tests import oracle
from tests.checkpoints import attention_only


@pytest.fixture(scope="module")
def few(task):
    return task.select(range(6))


@pytest.mark.parametrize("site", ["mlp_out", "attn_out"])
def test_zeroing_equals_zeroing_the_module_in_hugging_face(llama, few, reference, site):
    acts = mp.capture(llama, few, edits=[mp.Skip(site, layers=[0, 1])])
    zeroed = {(site, 0): torch.zeros_like, (site, 1): torch.zeros_like}
    oracle.assert_matches(acts, reference, lambda example: zeroed)


def test_zeroing_on_smollm2(smol, task):
    acts = mp.capture(smol, task.select([0, 4]), edits=[mp.Skip("mlp_out", "10-14")])
    zeroed = {("mlp_out", layer): torch.zeros_like for layer in range(10, 15)}
    oracle.assert_matches(acts, oracle.load(smol.name), lambda example: zeroed)


def test_heads_equal_zeroing_their_output_weights(llama, llama_folder, few):
    cut = oracle.load(llama_folder)
    cut.model.layers[1].self_attn.o_proj.weight.data.view(32, 4, 8)[:, [0, 3]] = 0
    oracle.assert_matches(mp.capture(llama, few, edits=mp.Skip("attn_out", 1, heads=[3, 0])), cut)


@pytest.mark.parametrize(
    ("positions", "chosen"), [("last", [-1]), ("question", slice(None)), ([1, -2], [1, -2])]
)
def test_only_the_chosen_positions_are_skipped(llama, few, reference, positions, chosen):
    acts = mp.capture(llama, few, edits=[mp.Skip("mlp_out", 0, positions=positions)])

    def changes(example):
        return {("mlp_out", 0): lambda x: x.index_fill(0, acts.token_index[example, chosen], 0)}

    oracle.assert_matches(acts, reference, changes)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_mean_is_per_position_over_the_whole_task(llama, few, reference, batch_size):
    skip = mp.Skip("mlp_out", 1, replace="mean")
    acts = mp.capture(llama, few, edits=[skip], batch_size=batch_size)
    width = len(acts.tokens)
    outputs = [oracle.run(reference, ids)[0][1, 1] for ids in acts.input_ids]
    shared = min(map(len, outputs)) - width
    opening = torch.stack([x[:shared] for x in outputs]).mean(0)
    beyond = torch.cat([x[shared:-width] for x in outputs]).mean(0)
    question = torch.stack([x[-width:] for x in outputs]).mean(0)

    def mean(x):
        return torch.cat([opening, beyond.expand(len(x) - shared - width, -1), question])

    oracle.assert_matches(acts, reference, lambda example: {("mlp_out", 1): mean})


def test_the_mean_of_every_head_is_the_mean_of_attention(llama, few):
    whole, heads = (
        mp.capture(llama, few, edits=[mp.Skip("attn_out", 1, heads=heads, replace="mean")])
        for heads in (None, range(4))
    )
    torch.testing.assert_close(heads.values, whole.values, atol=1e-4, rtol=1e-4)


def test_a_mean_is_taken_under_the_edits_before_it(llama, few):
    first = mp.Skip("attn_out", 0)
    before = mp.capture(llama, few, "mlp_out", 1, edits=[first]).values
    after = mp.capture(
        llama, few, "mlp_out", 1, edits=[first, mp.Skip("mlp_out", 1, replace="mean")]
    )
    torch.testing.assert_close(after.values, before.mean(0).expand_as(before))


def test_a_skip_is_a_frozen_value():
    skip = mp.Skip("mlp_out", layers=[11, 10])
    assert {skip, mp.Skip("mlp_out", range(10, 12)), parse_skip("mlp_out:10-11")} == {skip}
    assert parse_skip("attn_out:3:0,2") == mp.Skip("attn_out", 3, heads=[0, 2])
    assert skip.describe()["name"] == "skip mlp_out 10-11"
    with pytest.raises(AttributeError):
        skip.site = "attn_out"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mp.Skip("mlp_out", 3), "no layer 3. Choose layers from 0 to 2"),
        (lambda: mp.Skip("attn_out", 0, heads=4), "no head 4"),
        (lambda: mp.Skip("mlp_out", heads=0), "has no heads"),
        (lambda: mp.Skip("resid_post"), "Choose from mlp_out, attn_out"),
        (lambda: mp.Skip("mlp_out", []), "layers is empty"),
        (lambda: mp.Skip("mlp_out", positions=[99]), "no position 99"),
        (lambda: mp.Skip("mlp_out", replace="median"), "Choose from zero, mean"),
        (lambda: parse_skip("mlp:1"), "--skip mlp:1"),
    ],
)
def test_mistakes_are_named(llama, few, make, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.capture(llama, few, edits=[make()])


def test_a_model_with_no_mlp_has_no_mlp_out():
    model, task = attention_only(), mp.tasks.TokenTask([[1]], [2], ["a"], ["i"], ["other"])
    assert mp.capture(model, task).sites == ["resid_post", "attn_out"]
    for options in ({"edits": [mp.Skip("mlp_out")]}, {"sites": ["mlp_out"]}):
        with pytest.raises(mp.MechprobeError, match="has no MLP"):
            mp.capture(model, task, **options)
