import pytest

import mechprobe as mp


@pytest.fixture(scope="session")
def toys():
    """Two toys that know most of their 49 facts. Tests must leave them as they are."""
    return mp.train_toy(7, d_mlp=16, seeds=[0, 5], steps=150, learning_rate=0.01)
