import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from mechprobe.probes.calibrated.readout import fit_softmax


def test_each_probe_reaches_the_least_loss_on_its_own_examples():
    random = np.random.default_rng(0)
    targets = np.eye(3)[np.arange(60) % 3].T
    # Heavy tails and a wide range of signals make the probes take different steps, and stop apart.
    terms = random.standard_t(1.5, (6, 2, 3, 60))
    terms += np.array([0, 0.3, 1, 3, 10, 100])[:, None, None, None] * targets
    wanted = (0.97 * targets + 0.01) * (random.random((6, 1, 60)) < 0.8)
    fitted = fit_softmax(torch.from_numpy(terms), torch.from_numpy(wanted)).numpy()
    for own, aim, found in zip(terms, wanted, fitted, strict=True):

        def loss(theta, own=own, aim=aim):
            tried = np.tensordot(theta[:2], own, 1) + theta[2:, None]
            return -(aim * log_softmax(tried, 0)).sum()

        assert abs(loss(found) - minimize(loss, np.zeros(5)).fun) < 1e-3
