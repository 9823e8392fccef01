"""No GPU is needed to find a tensor that was left on the wrong device."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import mechprobe as mp
from tests import oracle
from tests.checkpoints import save_checkpoint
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


def on_two_devices(folder):
    """The user's model has its last layer on the device, and the rest on the CPU."""
    from mechprobe.models.loading.from_weights import with_random_weights
    from mechprobe.models.spread import settle
    from tests.devices.simulated import DEVICE

    theirs, cpu = oracle.load(folder), torch.device("cpu")
    settle(theirs, [DEVICE if part == 3 else cpu for part in range(7)])
    model, task = mp.load_model(theirs), agreement.doors()
    for each in (model, with_random_weights(model, 0)):
        queries = (each.weights()[f"blocks.{layer}.attn.W_Q"] for layer in range(3))
        assert [weight.device for weight in queries] == [cpu, cpu, DEVICE]
    for name in ("edits", "accuracy", "exact patching", "lens"):
        work = agreement.ANALYSES[name]
        found, expected = (work(each, task) for each in (model, mp.load_model(folder)))
        np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=name)


@pytest.mark.slow
def test_a_model_on_several_devices_stays_there(apart, llama_folder):
    apart(on_two_devices, llama_folder)


def waits(folder, layers):
    from tests.devices.simulated import DEVICE, WAITS

    model, task = mp.load_model(folder, device=DEVICE), agreement.doors().select(range(4))
    WAITS.clear()
    mp.capture(model, task, layers=layers, positions=["evidence", "last"])
    return len(WAITS)


def test_capture_waits_for_the_device_no_more_often_with_more_layers(apart, tmp_path):
    folder = save_checkpoint(tmp_path, num_hidden_layers=6)
    assert 0 < apart(waits, folder, range(6)) == apart(waits, folder, range(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [("mix", "on the CPU and the simulated device"), ("double", "no float64")],
)
def test_the_device_catches_what_a_real_one_would(apart, llama_folder, change, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        apart(hooked_with, llama_folder, change)
