import numpy as np
import pytest
import torch

import mechprobe as mp
from benchmarks.designs import design
from benchmarks.estimators import plain_loop
from mechprobe.probes import paper


@pytest.mark.parametrize("protocol", ["paper", "paper-code"])
@pytest.mark.parametrize(
    "case", [design([20, 13], d=24), design([12, 12, 9], [3], d=40)], ids=["two", "three-grouped"]
)
def test_paper_protocols_equal_a_plain_loop(protocol, case):
    # Large features, as in a late layer, so that training moves the probe a long way.
    x = torch.from_numpy(case.draw(np.random.default_rng(0), 2, signal=3))
    x *= torch.tensor([[1.0], [20.0]])
    labels, twice = torch.from_numpy(case.labels), protocol == "paper-code"
    schedule = paper.make_schedule(case.labels, case.groups, case.d, 7, twice, torch.device("cpu"))
    estimate = mp.v_information(x, labels, protocol, case.groups, seed=7)

    null, _ = plain_loop(torch.zeros_like(x[:, 0]), labels, schedule, twice)
    for cell in range(2):
        probe, accuracy = plain_loop(x[:, cell], labels, schedule, twice)
        assert (estimate.pointwise[schedule.test, cell] - (probe - null)).abs().max() < 2e-4
        assert estimate.bits[cell].item() == pytest.approx((probe - null).mean().item(), abs=1e-4)
        assert estimate.accuracy[cell] == accuracy
    assert estimate.pointwise[schedule.epochs[0]].isnan().all()


def test_each_epoch_visits_every_training_example_once_in_a_new_order():
    case = design([25, 25])
    schedule = paper.make_schedule(case.labels, case.groups, 16, 0, False, torch.device("cpu"))
    assert schedule.epochs.shape == (15, 40)
    assert len(schedule.epochs.unique(dim=0)) == 15
    for epoch in schedule.epochs:
        assert sorted([*epoch.tolist(), *schedule.test.tolist()]) == list(range(50))
    assert 0.2 < schedule.weights.abs().max() <= 16**-0.5


def test_skewed_shares_give_the_paper_bits_but_no_significance():
    case = design([180, 20], d=64)
    x = np.full((200, 64), 10, dtype=np.float32)
    estimate = mp.v_information(x, case.labels, "paper")
    assert estimate.bits > 0.2
    assert estimate.p_value > 0.05


def test_paper_finds_a_plain_signal():
    case = design([50, 50], d=64)
    x = case.draw(np.random.default_rng(0), 2) - 1
    x[:, 0] += 2 * (2 * case.labels[:, None] - 1)
    estimate = mp.v_information(x, case.labels, "paper")
    assert (estimate.p_value <= 0.05).tolist() == [True, False]
