"""No GPU is needed to find a tensor that was left on the wrong device."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import mechprobe as mp
from tests.devices import agreement


@pytest.fixture(scope="module")
def apart():
    """Runs a function in a process that has the simulated device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda function, *args: process.submit(function, *args).result()


def all_differences():
    from tests.devices.simulated import DEVICE

    return list(agreement.differences(DEVICE))


def hooked_with(folder, change):
    from tests.devices.simulated import DEVICE

    hooks = {"mix": lambda x, hook: x + torch.ones(32), "double": lambda x, hook: x.double()}
    model, edit = (
        mp.load_model(folder, device=DEVICE),
        mp.Hook("blocks.0.hook_mlp_out", hooks[change]),
    )
    mp.capture(model, agreement.doors(), edits=edit)


@pytest.mark.slow
def test_every_analysis_gives_the_cpus_results(apart):
    found = apart(all_differences)
    assert len(found) == len(agreement.ANALYSES)
    assert [name for name, share, allowed in found if not share <= allowed] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [("mix", "on the CPU and the simulated device"), ("double", "no float64")],
)
def test_the_device_catches_what_a_real_one_would(apart, llama_folder, change, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        apart(hooked_with, llama_folder, change)
