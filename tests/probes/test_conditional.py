import numpy as np
import pytest
import torch

import mechprobe as mp
from benchmarks.calibration import conditional
from benchmarks.designs import design


@pytest.mark.parametrize("counts", [[1500, 1500], [2600, 400], [1000] * 3], ids=str)
def test_added_bits_match_the_known_answer_and_a_copy_adds_none(counts):
    truth, added, copy = conditional(design(counts, d=6), k=4)
    assert truth > 0.1
    assert added == pytest.approx(truth, abs=0.03)
    assert copy == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize("k", [2, 300], ids=["narrow", "wide"])
def test_a_cell_adds_the_one_bit_that_the_baseline_lacks(k):
    random = np.random.default_rng(0)
    y = np.arange(200) % 4
    known, lacking = (half[:, None] * random.standard_normal(k) for half in (y % 2, y // 2))
    baseline = known + 0.02 * random.standard_normal((200, k))
    x = np.stack([lacking, known + lacking, known, 0 * known], 1)
    x += 0.02 * random.standard_normal(x.shape)
    estimate = mp.v_information(x, y, baseline=baseline)
    assert estimate.bits.numpy() == pytest.approx([1, 1, 0, 0], abs=0.06)
    assert (estimate.p_value <= 0.05).tolist() == [True, True, False, False]


def test_a_cell_with_no_bits_alone_adds_some_by_cancelling_the_baselines_noise():
    random = np.random.default_rng(0)
    y, noise = np.arange(1000) % 2, random.standard_normal((1000, 1))
    assert abs(mp.v_information(noise, y).bits) < 0.01
    baseline = y[:, None] + 3 * noise
    added = mp.v_information(noise, y, baseline=baseline).bits
    assert 0.97 < added + mp.v_information(baseline, y).bits <= 1


@pytest.mark.parametrize("spread", [0, 1], ids=["constant", "noise"])
def test_a_useless_baseline_takes_nothing_away(spread):
    random, case = np.random.default_rng(0), design([200] * 2, d=6)
    x, baseline = case.draw(random, 4, 2), 5 + spread * random.standard_normal((400, 2))
    added = mp.v_information(x, case.labels, baseline=baseline).bits
    assert (added - mp.v_information(x, case.labels).bits).abs().max() < 0.03


def test_a_cell_whose_interval_reaches_zero_never_passes(monkeypatch):
    """On real maps, flipping signs passed cells that added a thousandth of a bit."""
    monkeypatch.setattr(
        "mechprobe.probes.calibrated.inference.flipped_p",
        lambda values, *_: torch.zeros(values.shape[1:]),
    )
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    x = random.normal(size=(200, 9, 2)) + labels[:, None, None] * np.linspace(0, 2, 9)[:, None]
    estimate = mp.v_information(x, labels, baseline=random.normal(size=(200, 2)) + labels[:, None])
    assert torch.equal(estimate.p_value <= 0.05, estimate.low > 0)
    assert ((estimate.bits > 0) & (estimate.low < 0)).any()
    assert (estimate.low > 0).any()
