"""Swapping a subspace, against plain hooks and a model whose directions are known."""

import dataclasses

import numpy as np
import pytest
import torch

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.tasks.task import TokenTask
from tests.analyses import patch_oracle
from tests.checkpoints import attention_only

EVERY = ["mean", "probe", "learned", "random"]


def by_hooks(llama, reference, task, result, rows):
    """Each pair's change when the span of `rows(recipient)` is swapped at the last token."""
    ids, key = [llama.tokenizer(text)["input_ids"] for text in task.prompts], ("resid_post", 1)
    for d, r in zip(result.donor.values, result.recipient.values, strict=True):
        shared, wanted, own = patch_oracle.answer_tokens(
            llama.tokenizer, task.answers[d][0], task.answers[r][0]
        )
        span, last = rows(r).double(), slice(-1 - len(shared), None)
        projection = (torch.linalg.pinv(span, rtol=1e-5) @ span).float()
        donor = patch_oracle.run(reference, ids[d] + shared)[1][key]

        def swap(x, donor=donor, projection=projection, last=last):
            x[last] += (donor[last] - x[last]) @ projection

        before, after = (
            patch_oracle.run(reference, ids[r] + shared, changes)[0]
            for changes in ([], [(key, swap)])
        )
        yield float((after - before)[wanted] - (after - before)[own])


@pytest.mark.parametrize("shape", [(32,), (3, 32)])
def test_given_vectors_equal_plain_hooks(llama, reference, twins, shape):
    vectors = 5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    result = mp.patch(llama, twins, "resid_post", 1, "last", along=vectors.numpy())
    expected = list(by_hooks(llama, reference, twins, result, lambda _: vectors.view(-1, 32)))
    np.testing.assert_allclose(result.pointwise.values.ravel(), expected, atol=1e-4)
    whole = mp.patch(llama, twins, "resid_post", 1, "last")
    np.testing.assert_allclose(result.whole_share, whole.share, atol=1e-5)


def test_the_means_are_those_of_the_other_groups(llama, reference, doors):
    task = doors.select(range(15))  # With five groups, each is a fold.
    result = mp.patch(llama, task, "resid_post", 1, "last", along="mean", max_pairs=10)
    x = mp.capture(llama, task, "resid_post", 1, "last").values.view(5, 3, 32)

    def rows(recipient):
        means = x[torch.arange(5) != recipient // 3].mean(0)
        return means[1:] - means[0]

    expected = list(by_hooks(llama, reference, task, result, rows))
    np.testing.assert_allclose(result.pointwise.values.ravel(), expected, atol=1e-4)


@torch.no_grad()
def reading(embeddings, readers):
    """A model whose stream is its embeddings, and whose first logits are these readers'."""
    shape = {"n_layers": 1, "n_ctx": 2, "d_head": 8, "d_vocab": len(embeddings), "d_model": 64}
    model = mp.load_model(attention_only(normalization_type=None, **shape))
    weights = model.weights()
    for weight in weights.values():
        weight.zero_()
    weights["embed.W_E"].copy_(embeddings)
    weights["unembed.W_U"][:, : len(readers)] = readers.T
    return model


def tokens(answers, size, **options):
    """Each example is one token of its own."""
    groups = [str(example // size) for example in range(len(answers))]
    ids, labels = [[example] for example in range(len(answers))], list(map(str, answers))
    task = TokenTask(ids, answers, labels, ["x"], ["other"], groups=groups)
    return dataclasses.replace(task, **options)


@pytest.mark.parametrize("metric", ["logit_diff", "kl"])
def test_fitted_directions_find_three_planted_labels(metric):
    noise = 0.1 * torch.randn(90, 64, generator=torch.Generator().manual_seed(0))
    model = reading(noise + torch.eye(64)[[0, 1, 2] * 30], 3 * torch.eye(64)[:3])
    task = tokens([0, 1, 2] * 30, 3)
    result = mp.patch(model, task, "resid_post", along=EVERY, metric=metric, max_pairs=60)
    for name in EVERY[:3]:
        assert result[f"{name}_share"].item() == pytest.approx(1, abs=0.15)
        assert result[f"{name}_share_p_value"].item() <= 0.05
    assert result.random_share.item() < 0.25 and result.share.item() == result.mean_share.item()
    (panel,) = mp.plot.directions(result).axes
    assert len([line for line in panel.lines if line.get_gid()]) == 5


def test_a_number_has_a_direction():
    random = torch.Generator().manual_seed(0)
    numbers = torch.rand(60, generator=random) + torch.tensor([-1.5, 0.5] * 30)
    embeddings = 0.1 * torch.randn(60, 64, generator=random)
    embeddings[:, 0] = numbers
    model = reading(embeddings, torch.eye(64)[:1] * torch.tensor([[-1], [1]]))
    task = tokens([0, 1] * 30, 2, labels=(), targets={"size": numbers.tolist()})
    result = mp.patch(model, task, "resid_post", along=EVERY[:2])
    assert min(result.mean_share.item(), result.probe_share.item()) > 0.9


def test_no_direction_is_scored_where_it_was_fitted():
    """Each group has a direction and answers of its own, which no other group could teach."""
    own = torch.tensor([1.0, -1.0] * 12)[:, None] * torch.eye(64)[:12].repeat_interleave(2, 0)
    task = tokens(list(range(24)), 2, labels=["up", "down"] * 12)
    result = mp.patch(reading(own, own), task, "resid_post", along=EVERY[:3])
    assert result.whole_share.item() == pytest.approx(1)
    for name in EVERY[:3]:
        assert abs(result[f"{name}_share"].item()) < 0.05


def test_a_full_span_is_the_whole_cell_in_heads_and_several_tokens(llama, twins):
    cells = ("head_out", [0], ["twins_differ", "last"])
    result = mp.patch(llama, twins, *cells, along=np.eye(llama.cfg.d_head))
    np.testing.assert_allclose(
        result.pointwise, mp.patch(llama, twins, *cells).pointwise, atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"along": "means"}, "along"),
        ({"along": np.ones(5)}, "5 wide"),
        ({"along": np.zeros(32)}, "all zero"),
        ({"along": "mean"}, "needs labels"),
        ({"along": "learned", "pairs": [(0, 1)]}, "Add groups"),
        ({"along": "random", "sites": "neuron"}, "one direction"),
        ({"along": "random", "window": 3}, "Leave out"),
    ],
)
def test_what_cannot_be_swapped_is_refused(llama, twins, options, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.patch(llama, twins, **options)


@pytest.mark.slow
def test_the_flag_takes_names_and_a_file(llama_folder, doors, tmp_path):
    mp.tasks.write_tasks(doors, file := tmp_path / "doors.csv")
    np.save(vector := tmp_path / "vector.npy", np.ones(32))
    flags = f"--model {llama_folder} --sites resid_post --layers 1 --max-pairs 12 --out {tmp_path}"
    assert main(["patch", str(file), *flags.split(), "--along", "mean", str(vector)]) == 0
    (saved,) = tmp_path.glob("*/result.nc")
    assert mp.load_result(saved).along == "mean given"
