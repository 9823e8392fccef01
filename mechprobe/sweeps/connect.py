"""Starting or joining Ray, with everything switched off that would reach outside the cluster."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import torch

from mechprobe.errors import MechprobeError
from mechprobe.models.devices import half_dtype

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this holds on Linux too. Without it, a node finds its own address by
    # opening a socket to a public name server, and then serves on that address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Where Ray finds a TPU, it asks the cloud's metadata service about it.
NODE_OPTIONS: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
_CONNECT_SECONDS = 10


def check_address(address: str) -> None:
    """Refuse an address of the wrong form, or a machine without Ray."""
    if find_spec("ray") is None:
        raise MechprobeError("Ray isn't installed. Run: pip install 'ray>=2.61,<3'")
    if address not in ("local", "auto"):
        _host_and_port(address)


@contextmanager
def kept_private() -> Iterator[Any]:
    """Yield the `ray` module. Nodes that it starts meanwhile use loopback alone."""
    with patch.dict(os.environ, _ENVIRONMENT):
        import ray
        from ray._private import ray_constants as constants
        from ray._private.node import Node

        # Even with no dashboard and no usage statistics, Ray's API server starts, and asks three
        # clouds' metadata services where it is. No option stops it, and actors don't need it.
        if not (hasattr(Node, "start_api_server") and hasattr(constants, "ENABLE_RAY_CLUSTER")):
            raise MechprobeError(
                f"mechprobe can't keep Ray {ray.__version__} from contacting outside "
                "addresses. Install Ray 2.61, or call ray.init yourself before sweep."
            )
        no_api_server = patch.object(Node, "start_api_server")
        with no_api_server, patch.object(constants, "ENABLE_RAY_CLUSTER", False):
            yield ray


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller has made is left as it is."""
    import ray

    if ray.is_initialized():
        yield ray
        return
    # Ray prints its notices of dead workers where results belong.
    with kept_private(), redirect_stdout(sys.stderr):
        try:
            if address not in ("local", "auto"):
                # Ray itself would go on trying for many minutes.
                socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
            options = NODE_OPTIONS if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (OSError, ray.exceptions.RayError) as error:
            raise MechprobeError(
                f"Can't join Ray at {address}: {error}. Run this on one of the cluster's nodes, "
                "with the address that `ray start --head` printed, or use --ray local."
            ) from error
        try:
            yield ray
        finally:
            ray.shutdown()


def half_on_cluster(address: str) -> torch.dtype:
    """bfloat16, unless some node's GPUs lack it. A run's key names one dtype for all workers."""
    with connected(address) as ray:
        # A task that holds no GPU sees all of its node's, and waits for none.
        ask = ray.remote(num_cpus=0, max_calls=1)(half_dtype)
        on = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        answers = [
            ask.options(scheduling_strategy=on(node["NodeID"], soft=True)).remote()
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("GPU")
        ]
        return torch.float16 if torch.float16 in ray.get(answers) else torch.bfloat16


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise MechprobeError(f"ray can't be {address!r}. Give local, auto, or a head node's HOST:PORT.")
