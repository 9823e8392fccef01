"""Real Ray clusters, on loopback. `kept_private` keeps them from reaching any other address."""

import dataclasses
import ipaddress
import os
import re
import secrets
import signal
import socket
import tempfile

import numpy as np
import psutil
import pytest
import torch

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.sweeps import cluster, connect, execute
from mechprobe.sweeps.connect import NODE_OPTIONS, kept_private
from mechprobe.sweeps.sources import Placement, open_sources
from tests.checkpoints import save_checkpoint
from tests.sweeps.helpers import SMALL, assert_same_runs
from tests.sweeps.llama2 import save_config

pytest.importorskip("ray")


@pytest.fixture(scope="module", autouse=True)
def own_files():
    """Ray's sockets need a short path. With a token given, it writes none in the home folder."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


def at_first_result(monkeypatch, act):
    finish, waiting = execute.finish, [act]

    def finish_and_act(*arguments):
        finish(*arguments)
        if waiting:
            waiting.pop()()

    monkeypatch.setattr(execute, "finish", finish_and_act)


def assert_private():
    """No process of the cluster is the API server, and all sockets are on loopback."""
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        try:
            command = " ".join(process.cmdline())
            connections = process.net_connections() if "ray" in command else []
        except psutil.NoSuchProcess:
            continue
        assert "dashboard.py" not in command
        addresses |= {end.ip for c in connections for end in (c.laddr, c.raddr) if end}
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


@pytest.mark.slow
def test_two_nodes_of_which_one_is_killed_give_the_serial_results(
    serial, llama_folder, tasks_file, tmp_path, monkeypatch
):
    with kept_private() as ray:
        from ray.cluster_utils import Cluster

        nodes = Cluster(shutdown_at_exit=False)
        try:
            nodes.add_node(num_cpus=1, **NODE_OPTIONS)
            victim = nodes.add_node(num_cpus=1, **NODE_OPTIONS)

            def kill():
                assert_private()
                assert not ray.available_resources().get("CPU")  # Each node has its replica.
                nodes.remove_node(victim, allow_graceful=False)

            at_first_result(monkeypatch, kill)
            done = mp.sweep(llama_folder, tasks_file, tmp_path, ray=nodes.address, **SMALL)
            assert not nodes.worker_nodes
        finally:
            nodes.shutdown()
    assert [run.status for run in done.runs] == ["new"] * 4
    assert_same_runs(tmp_path, serial.out)


@pytest.mark.slow
def test_a_run_that_kills_its_worker_fails_alone(llama, task, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cluster, "_RESTARTS", 0)
    at_first_result(monkeypatch, assert_private)
    poison = mp.Hook("hook_embed", lambda x, hook: os.kill(os.getpid(), signal.SIGKILL))
    options = {"edit_sets": [poison, []], "keep_activations": True, **SMALL}
    done = mp.sweep(llama, task, tmp_path, ray="local", **options)
    assert [run.status for run in done.runs] == ["failed", "new"]
    assert "No Ray worker lived" in done.failures[0].error
    assert capsys.readouterr().out == ""
    (kept,) = tmp_path.glob("*.safetensors")
    expected = mp.capture(llama, task, **SMALL).values
    np.testing.assert_allclose(mp.load_activations(kept).values, expected, atol=1e-4)


@pytest.mark.slow
def test_a_large_model_gets_the_half_precision_of_the_workers_gpus(
    task_file, tmp_path, monkeypatch, capsys
):
    save_config(tmp_path / "7b", "7b")
    driver = os.getpid()
    monkeypatch.setitem(NODE_OPTIONS, "num_gpus", 1)
    monkeypatch.setattr(
        connect, "half_dtype", lambda: torch.bfloat16 if os.getpid() == driver else torch.float16
    )
    options = ["--model", str(tmp_path / "7b"), "--out", str(tmp_path / "out"), "--ray", "local"]
    assert main(["probe", str(task_file), *options, "--dry-run"]) == 0
    assert re.search(r"\bfloat16", capsys.readouterr().out)


@pytest.mark.slow
def test_an_address_where_nothing_listens_is_a_quick_error(llama, task, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(mp.MechprobeError, match="Can't join Ray"):
            mp.sweep(llama, task, tmp_path, ray=f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_worker_refuses_other_files_under_the_same_path(tmp_path):
    (source,) = open_sources([save_checkpoint(tmp_path)], [None], Placement(ray="local"))
    save_checkpoint(tmp_path, seed=1)
    with pytest.raises(mp.MechprobeError, match="differs from the driver's"):
        source.load()


GPUS = [{"CPU": 4}, {"CPU": 32, "GPU": 8}, {"CPU": 32, "GPU": 3}]


@pytest.mark.parametrize(
    ("nodes", "placement", "replicas", "expected"),
    [
        (GPUS, Placement(), None, (11, 1, 1)),
        (GPUS, Placement(gpus=4), None, (2, 4, 1)),
        (GPUS, Placement(gpus=2), 3, (3, 2, 1)),
        (GPUS, Placement(device="cpu"), None, (3, 0, 4)),
        ([{"CPU": 16}, {"CPU": 16}, {}], Placement(), None, (2, 0, 16)),
        ([{"CPU": 16}, {"CPU": 16}], Placement(), 3, (3, 0, 8)),
        ([{"CPU": 2}], Placement(), 9, (2, 0, 1)),
    ],
)
def test_replicas_fit_the_nodes(nodes, placement, replicas, expected):
    count, needs = cluster.replica_needs(
        nodes, dataclasses.replace(placement, ray="local", replicas=replicas)
    )
    assert (count, needs["num_gpus"], needs["num_cpus"]) == expected


@pytest.mark.parametrize("placement", [Placement(gpus=9), Placement(device="cuda:1")])
def test_a_replica_that_could_never_start_is_refused(placement):
    with pytest.raises(mp.MechprobeError, match="GPU"):
        cluster.replica_needs(GPUS, placement)
