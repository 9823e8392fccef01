import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from mechprobe.probes.ridge import TALL_PENALTIES, WIDE_PENALTIES, nested_scores


@pytest.mark.parametrize(
    ("d", "grid"), [(5, TALL_PENALTIES), (24, WIDE_PENALTIES), (50, WIDE_PENALTIES)]
)
def test_every_inner_and_outer_score_equals_a_refit_without_those_folds(d, grid):
    random = np.random.default_rng(0)
    x, targets = random.standard_normal((30, d)), np.eye(3)[random.integers(0, 3, 30)]
    x -= x.mean(0)
    folds = [slice(0, 5), slice(5, 13), slice(13, 20), slice(20, 30)]
    scores = nested_scores(torch.from_numpy(x)[None], torch.from_numpy(targets), folds)[0]
    for penalty, outer, inner in np.ndindex(len(grid), 4, 4):
        train = np.ones(30, dtype=bool)
        train[folds[outer]] = train[folds[inner]] = False
        ridge = Ridge(grid[penalty] * np.square(x).sum() / min(30, d)).fit(x[train], targets[train])
        expected = ridge.predict(x[folds[inner]]) - targets[train].mean(0)
        np.testing.assert_allclose(scores[penalty, outer, folds[inner]], expected, atol=1e-8)
