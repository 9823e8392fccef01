"""AUROC and recall, against scikit-learn and against detectors whose true rates are known."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from mechprobe.stats.rates import Ranking, mean_rate


def ranking(truth, fpr=0.01, size=1):
    count = truth.shape[-1]
    positives = torch.tensor(truth).view(-1, count)
    return Ranking(positives, np.arange(count) // size, torch.zeros(count), fpr)


@pytest.mark.parametrize("fpr", [0.001, 0.01, 0.07, 0.29])
def test_rates_are_scikit_learns_with_ties_and_several_labels(fpr):
    truth = np.arange(3)[:, None] == np.repeat([0, 1, 2], [100, 200, 500])
    scores = (np.random.default_rng(0).normal(size=(3, 800)) + 2 * truth).round(1)
    curves = [
        metrics.roc_curve(t, s, drop_intermediate=False) for t, s in zip(truth, scores, strict=True)
    ]
    recall = np.mean([caught[flagged <= fpr].max() for flagged, caught, _ in curves])
    own, scores = ranking(truth, fpr), torch.tensor(scores)
    assert own.recall(scores)[0] == pytest.approx(recall)
    assert own.auroc(scores)[0] == pytest.approx(metrics.roc_auc_score(truth.T, scores.T))


@pytest.mark.parametrize(("positives", "size"), [(5, 1), (20, 1), (100, 10)])
def test_intervals_cover_with_few_positives_and_with_groups_of_copies(positives, size):
    truth, shift = np.arange(1000) < positives, 2**0.5 * stats.norm.ppf(0.96)
    noise = np.random.default_rng(0).normal(size=(300, 1, 1000 // size)).repeat(size, 2)
    own, scores = ranking(truth, 0.05, size), torch.tensor(noise + shift * truth)
    caught = stats.norm.cdf(shift - stats.norm.isf(0.05))
    for (_, low, high), rate in ((own.auroc(scores), 0.96), (own.recall(scores), caught)):
        assert ((low <= rate) & (rate <= high)).double().mean() >= 0.93


def test_with_many_examples_the_aurocs_margin_is_its_spread():
    truth = np.arange(2000) % 2 == 1
    scores = torch.tensor(np.random.default_rng(0).normal(size=(200, 1, 2000)) + truth)
    area, low, high = ranking(truth).auroc(scores)
    assert (high - low).mean().item() / 2 == pytest.approx(1.96 * area.std().item(), rel=0.15)


def test_a_perfect_rate_has_clopper_and_pearsons_interval_from_its_groups():
    hits = torch.ones(1, 40, dtype=torch.bool)
    low = stats.binomtest(10, 10).proportion_ci().low
    assert mean_rate(hits, hits, np.arange(40) // 4).tolist() == pytest.approx([1, low, 1])


def test_too_few_negatives_leave_recall_with_no_lower_bound():
    for negatives, bounded in ((50, False), (400, True)):
        truth = np.arange(negatives + 50) < 50
        recall, low, _ = ranking(truth).recall(torch.tensor(truth * 1.0)[None])
        assert (recall, low > 0.9 if bounded else low == 0) == (1, True)
