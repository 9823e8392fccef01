from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from mechprobe.probes.calibrated.ridge import (
    TALL_PENALTIES,
    WIDE_PENALTIES,
    gram_matrix,
    nested_scores,
)
from mechprobe.probes.calibrated.ridge import Ridge as Settings


@pytest.mark.parametrize(
    "edges", [(0, 9, 21, 30), (0, 5, 13, 20, 30), (0, 1, 9, 16, 29, 30)], ids=str
)
@pytest.mark.parametrize(
    ("d", "grid"), [(5, TALL_PENALTIES), (24, WIDE_PENALTIES), (50, WIDE_PENALTIES)]
)
@pytest.mark.parametrize("by_target", [False, True])
def test_every_inner_and_outer_score_equals_a_refit_without_those_folds(d, grid, edges, by_target):
    random = np.random.default_rng(0)
    cells, targets = random.standard_normal((2, 30, d)), np.eye(3)[random.integers(0, 3, 30)]
    cells = (cells - cells.mean(1, keepdims=True)) * [[[1]], [[7]]]
    folds = [slice(*span) for span in pairwise(edges)]
    scores = nested_scores(
        torch.from_numpy(cells), torch.from_numpy(targets), folds, Settings(grid, by_target)
    )
    for cell, penalty, outer, inner in np.ndindex(2, len(grid), len(folds), len(folds)):
        x, train = cells[cell], np.ones(30, dtype=bool)
        train[folds[outer]] = train[folds[inner]] = False
        ridge = Ridge(grid[penalty] * np.square(x).sum() / min(30, d)).fit(x[train], targets[train])
        expected = ridge.predict(x[folds[inner]]) - targets[train].mean(0)
        fitted, axis = ridge.predict(x[train]) - targets[train].mean(0), 0 if by_target else None
        squares = np.square(fitted).sum(axis) + 1e-30  # A label may be absent from training.
        expected *= (fitted * targets[train]).sum(axis) / squares
        got = scores[cell, penalty, outer, :, folds[inner]].T
        np.testing.assert_allclose(got, expected, atol=1e-8)


@pytest.mark.parametrize("examples", [10, 141, 283, 400])
def test_a_gram_matrix_built_in_strips_is_whole(examples):
    x = np.random.default_rng(0).standard_normal((2, examples, 3))
    expected = np.einsum("cid,cjd->cij", x, x)
    np.testing.assert_allclose(gram_matrix(torch.from_numpy(x)), expected, atol=1e-12)


@pytest.mark.parametrize("d", [40, 200])
def test_float32_factorisations_give_the_scores_of_float64(d):
    random, folds = np.random.default_rng(0), [slice(n, n + 30) for n in range(0, 150, 30)]
    x = random.standard_normal((1, 150, d)) + 10 * random.standard_normal((1, 150, 1))
    data = (
        torch.from_numpy(x - x.mean(1)),
        torch.from_numpy(random.standard_normal((150, 2))),
        folds,
    )
    single, double = (
        nested_scores(*data, Settings((0.03, 5), True, dtype))
        for dtype in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(single, double, atol=5e-3, rtol=0)
