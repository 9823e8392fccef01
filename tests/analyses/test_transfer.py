"""`transfer` and its matrices, against scikit-learn and the map."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import spearmanr
from sklearn import metrics

import mechprobe as mp
from mechprobe import as_activations, fit_probes, transfer, transfer_by_layer, transfer_by_task
from tests.checkpoints import save_checkpoint


def simulated(seed, signs=(1,), shifts=0, count=120, labels=2):
    """A layer for each sign, whose first feature moves that way with the label."""
    random = np.random.default_rng(seed)
    y = random.permutation(count) % labels
    x = random.normal(size=(count, len(signs), 8))
    x[..., 0] += 2.5 * (y[:, None] - 0.5) * signs + shifts
    return x, y


def notes(result):
    return " ".join(json.loads(result.attrs["notes"]))


@pytest.mark.parametrize("labels", [2, 3])
def test_measures_are_scikit_learns_and_labels_match_by_name(labels):
    probes = fit_probes(as_activations(*simulated(0, labels=labels)))
    x, y = simulated(1, labels=labels, count=100)
    order = np.argsort(y == int(probes.labels[0]), kind="stable")  # Another label comes first.
    x, y = x[order], y[order]
    result = transfer(probes, as_activations(x, y)).squeeze()
    p = probes.at().predict_proba(x[:, 0]).double().numpy()[:, np.argsort(probes.labels)]
    p /= p.sum(1, keepdims=True)
    area = metrics.roc_auc_score(y, p[:, 1] if labels == 2 else p, multi_class="ovr")
    assert result.auroc == pytest.approx(area, abs=1e-5)
    assert result.accuracy == pytest.approx(metrics.accuracy_score(y, p.argmax(1)))
    assert result.bits == pytest.approx(
        np.log2(labels) - metrics.log_loss(y, p) / np.log(2), abs=0.03
    )
    for name in ("auroc", "accuracy"):
        assert 0.5 < result[f"{name}_low"] < result[name] < result[f"{name}_high"] <= 1
    assert not result.out_of_fold.any()


def test_auroc_ranks_examples_whose_probabilities_round_to_one():
    probes = fit_probes(as_activations(*simulated(0, labels=3)))
    x, y = simulated(1, labels=3)
    result = transfer(probes, as_activations(300 * x, y))
    logits = probes.at().decision_function(300 * x[:, 0]).double().numpy()
    assert (probes.at().predict_proba(300 * x[:, 0]) == 1).sum() > 100
    areas = [
        metrics.roc_auc_score(y == int(label), logits[:, n] - logsumexp(np.delete(logits, n, 1), 1))
        for n, label in enumerate(probes.labels)
    ]
    assert result.auroc.item() == pytest.approx(np.mean(areas), abs=1e-6)


def test_no_tensor_grows_with_the_square_of_the_labels():
    rows, labels, sizes = 1000, 20, []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            made = function(*args, **(kwargs or {}))
            if torch.is_tensor(made) and rows in made.shape:
                sizes.append(made.numel())
            return made

    probes = fit_probes(as_activations(*simulated(0, labels=labels)))
    acts = as_activations(*simulated(1, count=rows, labels=labels))
    with Watch():
        transfer(probes, acts)
    assert max(sizes) == rows * labels


def test_numbers_get_r2_and_targets_match_by_name():
    x, other = np.random.default_rng(0).normal(size=(2, 100, 6))
    targets = lambda x: {"a": x[:, 0] + x[:, 4] / 2, "b": 9 * x[:, 1] + 3 * x[:, 5]}  # noqa: E731
    probes = fit_probes(as_activations(x[:, :4], targets(x), numeric=True))
    swapped = dict(reversed(targets(other).items()))
    acts = as_activations(other[:, :4], swapped, numeric=True)
    result = transfer(probes, acts)
    assert mp.plot.predictions(result).axes
    result, predicted = result.squeeze(), probes.at().predict(other[:, :4])
    truth = np.stack([swapped["a"], swapped["b"]], 1)
    r2 = metrics.r2_score(truth, predicted, multioutput="raw_values")
    np.testing.assert_allclose(result.r2, r2, atol=1e-5)
    np.testing.assert_allclose(result.predicted, predicted, atol=1e-5)
    ranks = [spearmanr(truth[:, t], predicted[:, t]).statistic for t in range(2)]
    assert result.spearman == pytest.approx(np.mean(ranks), abs=1e-5)
    assert result.outcome == "transfers"
    assert (
        transfer(probes, as_activations(-other[:, :4], swapped, numeric=True)).outcome == "reverses"
    )


def test_the_four_outcomes():
    probes = fit_probes(as_activations(*simulated(0, [1] * 4), name="first"))
    result = transfer(probes, as_activations(*simulated(1, [1, 1, -1, 0], [0, 8, 0, 0])))
    outcomes = ["transfers", "miscalibrated", "reverses", "nothing"]
    assert result.outcome.values.ravel().tolist() == outcomes
    assert (result.p_value.values.ravel() <= 0.05).tolist() == [True, False, False, False]
    assert result.attrs["fitted_on"] == "first"


def test_favouring_the_commonest_label_is_not_transfer():
    probes = fit_probes(as_activations(*simulated(0)))
    x = np.random.default_rng(1).normal(size=(400, 8)) / 10 + np.eye(8)[0] * 0.8
    result = transfer(probes, as_activations(x, (np.arange(400) % 10 > 0).astype(int)))
    assert result.bits < 0
    assert result.outcome == "nothing"
    assert "best constant guess here, which costs the probes 0.53 bits" in notes(result)


def test_a_probe_that_catches_nothing_does_not_transfer():
    probes = fit_probes(as_activations(*simulated(0, count=400)))
    y = (np.arange(2000) < 20).astype(int)
    x = np.random.default_rng(1).normal(size=(2000, 8)) / 10
    x[:, 0] += 1.5 * y - 2.2  # Well ranked and better than a constant, but all under any threshold.
    result = transfer(probes, as_activations(x, y)).squeeze()
    guess = metrics.log_loss(y, np.full(2000, 0.01))
    own = metrics.log_loss(y, probes.at().predict_proba(x)[:, 1])
    assert result.bits == pytest.approx((guess - own) / np.log(2), abs=2e-3)
    assert result.low > 0
    assert (result.accuracy, result.auroc, result.fixed_recall) == pytest.approx((0.99, 1, 0))
    assert result.outcome == "miscalibrated"


def test_numbers_get_no_bits_for_a_mean_that_moved():
    x, other = np.random.default_rng(0).normal(size=(2, 400, 4))
    probes = fit_probes(as_activations(x[:, :3], x[:, 0] + x[:, 3] / 2, numeric=True))
    other[:, 0] = 3  # The probe predicts the test's mean, and nothing else.
    result = transfer(probes, as_activations(other[:, :3], 3 + other[:, 3] / 2, numeric=True))
    assert abs(result.bits) < 0.05


@pytest.mark.parametrize("positive", [None, 0])
def test_the_threshold_that_training_fixed_holds_until_the_data_shifts(positive):
    probes = fit_probes(as_activations(*simulated(0, [1, 1], count=2000)), fpr=0.05)
    x, y = simulated(1, [1, 1], [0, 1 if positive is None else -1], count=2000)
    result = transfer(probes, as_activations(x, y), positive=positive).squeeze()
    column = 1 if positive is None else positive
    for layer, (least, most) in enumerate([(0.03, 0.07), (0.2, 0.35)]):
        one, at = probes.at(layer=layer), result.sel(layer=layer)
        odds = one.log_odds(x[:, layer])[:, column]
        flagged = (odds > one.threshold[column]).numpy()
        assert at.fixed_recall == pytest.approx(flagged[y == column].mean())
        assert least < at.fixed_fpr.item() == pytest.approx(flagged[y != column].mean())
        assert at.fixed_fpr < most
        wrong, caught, _ = metrics.roc_curve(y == column, odds, drop_intermediate=False)
        assert at.recall == pytest.approx(caught[wrong <= 0.05].max())
    assert "negatives" not in notes(result)


def test_labels_that_were_too_rare_to_fit_are_left_out_of_the_test():
    (x, y), (other, z) = simulated(0), simulated(1)
    y[:2] = z[:5] = 7
    result = transfer(fit_probes(as_activations(x, y)), as_activations(other, z))
    assert np.flatnonzero(result.pointwise.isnull().squeeze()).tolist() == list(range(5))
    assert 'Left out 5 examples of 1 label too rare to probe: "7" (5)' in notes(result)
    assert "Too few negatives in training" in notes(result)


@pytest.mark.slow
def test_intervals_cover_the_truth():
    probes = fit_probes(as_activations(*simulated(0, [1] * 100)))
    truth = transfer(probes, as_activations(*simulated(1, [0.5] * 100, count=1500)))
    sample = transfer(probes, as_activations(*simulated(2, [0.5] * 100, count=80)))
    for name in ("auroc", "accuracy"):
        covered = (sample[f"{name}_low"] <= truth[name]) & (truth[name] <= sample[f"{name}_high"])
        assert 0.9 <= covered.mean() < 0.995


@pytest.fixture(scope="module")
def cities():
    """Two files about the same cities. Only knowing a city tells its label."""
    random = np.random.default_rng(0)
    city = np.arange(120) // 3
    looks = random.normal(size=(40, 200))
    return [
        looks[city] + random.normal(size=(120, 200)) / 9 + 0.25 * (city % 2)[:, None] for _ in "ab"
    ], city


def test_shared_groups_are_scored_by_probes_that_never_saw_them(cities):
    (x, other), city = cities
    names, y = [f"city {n}" for n in city], city % 2
    probes = fit_probes(as_activations(x, y, names))
    order = np.random.default_rng(1).permutation(120)
    acts = as_activations(other[order], y[order], np.array(names)[order])
    fair, flattered = (transfer(probes, acts, match_groups=on) for on in (True, False))
    assert fair.out_of_fold.all()
    assert '120 share a group with it, such as "city' in notes(fair)
    assert fair.bits == pytest.approx(mp.probe(as_activations(x, y, names)).bits, abs=0.05)
    assert flattered.bits > fair.bits + 0.2


@pytest.mark.parametrize("pattern", ["twins-{}", "like-{}", "row-{}", None])
def test_automatic_names_are_not_shared_groups(pattern):
    groups = pattern and [pattern.format(n // 2) for n in range(120)]
    probes = fit_probes(as_activations(*simulated(0), groups))
    result = transfer(probes, as_activations(*simulated(1), groups))
    assert not result.out_of_fold.any()
    assert "No example or group" in notes(result)


def test_numbered_groups_may_be_shared_so_they_count_but_with_a_note():
    probes = fit_probes(as_activations(*simulated(0), np.arange(120) // 2))
    result = transfer(probes, as_activations(*simulated(1), np.arange(120) // 2 + 30))
    assert result.out_of_fold.values.tolist() == [True] * 60 + [False] * 60
    assert "match_groups=False" in notes(result)


def test_repeats_bring_their_groups_and_those_in_several_folds_are_left_out():
    (x, y), (fresh, labels) = simulated(0), simulated(1)
    probes = fit_probes(as_activations(x, y))
    other = next(i for i, f in enumerate(probes.training.folds) if f != probes.training.folds[1])
    fresh[[0, 2, 3]], labels[[0, 2, 3]] = x[[0, 1, other]], y[[0, 1, other]]
    result = transfer(probes, as_activations(fresh, labels, [0, 0, 1, 1, 1, *range(5, 120)]))
    assert np.flatnonzero(result.out_of_fold).tolist() == [0, 1, 2, 3]
    assert np.flatnonzero(result.pointwise.isnull()).tolist() == [4]
    assert "1 of 120 examples were left out" in notes(result)


@pytest.mark.parametrize("site", ["mlp_out", "head_out"])
def test_on_their_own_task_the_probes_give_the_map(llama, places, site):
    cells = {"sites": site, "positions": ["paint:last", "last"]}
    probes, own = fit_probes(llama, places, **cells), mp.probe(llama, places, **cells)
    result = transfer(probes, llama, places.select(slice(None, None, -1)), batch_size=5)
    assert own.bits.max() > 0.5
    np.testing.assert_allclose(result.pointwise[::-1], own.pointwise, atol=2e-3)
    assert transfer(probes, llama, places, layers=1, positions="last").bits.shape[:3] == (1, 1, 1)


def test_another_question_shares_the_tokens_that_line_up(llama, task):
    probes = fit_probes(llama, task, sites="resid_post", layers=1)
    other = dataclasses.replace(task, question="Which paint is on the door?", entities=())
    result = transfer(probes, llama, other)
    tokens = result.token.values.tolist()
    assert "door" in "".join(tokens)
    assert tokens == probes.tokens[-len(tokens) :] != probes.tokens
    assert "positions" in notes(result)


def test_another_model_warns_and_another_width_is_refused(llama, task, tmp_path):
    probes = fit_probes(llama, task, layers=0, positions="last")
    base = save_checkpoint(tmp_path / "base", chat=False, seed=1)
    with pytest.warns(UserWarning, match="another model"):
        result = transfer(probes, base, task)
    assert "another model" in result.attrs["warnings"]
    assert result.out_of_fold.all()  # The tokens differ, with no chat template. The text doesn't.
    with pytest.raises(mp.MechprobeError, match="are 8 wide"):
        transfer(fit_probes(as_activations(*simulated(0))), llama, task)


def test_labels_must_be_known(llama, task):
    probes = fit_probes(llama, task, layers=0, positions="last")
    pink = dataclasses.replace(task, labels=["red", "pink", *task.labels[2:]])
    with pytest.raises(mp.MechprobeError, match=r"example 1: .* label 'pink'.*'green', 'red'"):
        transfer(probes, llama, pink)
    with pytest.raises(mp.MechprobeError, match="one label"):
        transfer(probes, llama, task.select(slice(None, None, 3)))
    two = transfer(probes, llama, task.select([label != "red" for label in task.labels]))
    assert two.auroc.notnull().all()


@pytest.mark.slow
def test_a_sweep_keys_resumes_and_reports_it(llama, places, tmp_path):
    flipped = dataclasses.replace(places, name="flipped", labels=places.labels[::-1])
    options = {"analysis": "transfer", "positions": "paint:last", "sites": "resid_post"}
    first, again = (mp.sweep(llama, [places], tmp_path, test=flipped, **options) for _ in "ab")
    assert [run.status for run in (*first.runs, *again.runs)] == ["new", "reused"]
    assert first.runs[0].protocol == "transfer to flipped"
    result = mp.load_result(first.runs[0].folder)
    probes = fit_probes(llama, places, positions="paint:last", sites="resid_post")
    np.testing.assert_allclose(result.bits, transfer(probes, llama, flipped).bits)
    assert (result.outcome == "reverses").all()
    assert mp.sweep(llama, [places], tmp_path, test=places, **options).runs[0].status == "new"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"analysis": "transfer"}, "Give one as test="),
        ({"analysis": "transfer_by_task", "layers": 1}, "Give a list as others="),
    ],
)
def test_a_sweep_with_no_task_to_test_on_names_the_option(llama, places, tmp_path, options, remedy):
    with pytest.raises(mp.MechprobeError, match=remedy):
        mp.sweep(llama, [places], tmp_path, **options)


def test_the_task_matrix_holds_each_pairs_transfer():
    sets = [as_activations(*simulated(n, [0, s]), name=f"${n}$") for n, s in enumerate((1, 1, -1))]
    matrix = transfer_by_task(sets, layer=1)
    alone = transfer(fit_probes(sets[0]), sets[2]).sel(layer=1)
    assert matrix.bits.sel(fitted="$0$", tested="$2$") == pytest.approx(alone.bits.item())
    np.testing.assert_allclose(
        np.diag(matrix.bits), [mp.probe(a).bits[0, 1, 0] for a in sets], atol=1e-4
    )
    assert matrix.outcome.values[2].tolist() == ["reverses", "reverses", "transfers"]
    np.testing.assert_array_equal(matrix.out_of_fold, np.eye(3))
    np.testing.assert_allclose(matrix.pointwise.mean("example"), matrix.bits, atol=1e-5)
    np.testing.assert_allclose(matrix.pointwise[240:, 0, 2], alone.pointwise.squeeze(), atol=1e-5)
    assert matrix.label.values.tolist() == [label for acts in sets for label in acts.labels]
    assert all(
        mp.plot.transfer_matrix(matrix, measure=name).axes for name in (None, "bits", "accuracy")
    )
    with pytest.raises(mp.MechprobeError, match="its own name"):
        transfer_by_task([sets[0]] * 2, layer=1)


def test_the_layer_matrix_is_scored_out_of_fold():
    acts = as_activations(*simulated(0, [1, -1, *[0] * 7, 1]))
    matrix = transfer_by_layer(acts)
    np.testing.assert_allclose(np.diag(matrix.bits), mp.probe(acts).bits[0, :, 0], atol=1e-4)
    assert matrix.outcome.values[0].tolist() == [
        "transfers",
        "reverses",
        *["nothing"] * 7,
        "transfers",
    ]
    np.testing.assert_allclose(matrix.pointwise.mean("example"), matrix.bits, atol=1e-5)
    assert (matrix.outcome[2:9] == "nothing").all()
    assert mp.plot.transfer_matrix(matrix).axes


def test_the_matrices_take_a_model(llama, places):
    flipped = dataclasses.replace(places, name="flipped", labels=places.labels[::-1])
    by_task = transfer_by_task(llama, [places, flipped], layer=1, position="paint:last")
    assert by_task.outcome.values[0].tolist() == ["transfers", "reverses"]
    by_layer = transfer_by_layer(llama, places, position="paint:last")
    assert by_layer.bits.sel(fitted=1, tested=1) == pytest.approx(by_task.bits[0, 0].item())


def test_the_matrices_refuse_more_than_one_cell(llama, places):
    for cell in ({"site": "head_out"}, {"position": ["paint:last", "last"]}):
        with pytest.raises(mp.MechprobeError, match="one site and one position"):
            transfer_by_layer(llama, places, **cell)
    with pytest.raises(mp.MechprobeError, match="Name its layer"):
        transfer_by_task(llama, [places, dataclasses.replace(places, name="again")])
