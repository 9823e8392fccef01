"""One model's jobs on a pool of Ray actors. Ray places the actors, restarts them and retries."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.sweeps.job import Job
from mechprobe.sweeps.sources import Placement
from mechprobe.sweeps.worker import Outputs, Worker

_RESTARTS = 3


def replica_needs(
    nodes: Sequence[dict[str, float]], placement: Placement
) -> tuple[int, dict[str, int]]:
    """How many copies of a model to start on nodes with these resources, and what each holds.

    By default, as many as there are GPUs for; without GPUs, one per node.
    """
    device, replicas = str(placement.device or "auto"), placement.replicas
    if device not in ("auto", "cpu", "cuda"):
        raise MechprobeError(
            f"On Ray, device can't be {device!r}: Ray hands out the GPUs. Give cpu or cuda."
        )
    wants_gpus = device == "cuda" or placement.gpus > 1
    if wants_gpus or (device == "auto" and any(node.get("GPU") for node in nodes)):
        room = sum(int(node.get("GPU", 0)) // placement.gpus for node in nodes)
        if not room or device == "cpu":
            raise MechprobeError(
                f"No Ray node has {placement.gpus} GPU(s) for the device {device}, and a model "
                "can't span nodes. Ask for fewer gpus, or leave device and gpus out."
            )
        return min(replicas or room, room), {"num_gpus": placement.gpus, "num_cpus": 1}
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cores:
        raise MechprobeError("The Ray cluster has no CPUs. Start a node with --num-cpus.")
    count = min(replicas or len(cores), sum(cores))
    each = max(n for n in range(1, max(cores) + 1) if sum(c // n for c in cores) >= count)
    return count, {"num_gpus": 0, "num_cpus": each if replicas else min(cores)}


def on_ray(
    ray: Any, families: list[list[Job]], runtime: Runtime, placement: Placement
) -> Generator[tuple[Job, Outputs], None, None]:
    """Each job with its outputs, in the order in which they finish."""
    waiting, load = list(families), families[0][0].source.load
    quiet = dataclasses.replace(runtime, progress=False)
    # There is another round only if every actor has used up its restarts.
    while waiting:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, needs = replica_needs(nodes, placement)
        # Families are halved until every replica has one: a replica left idle saves nothing.
        while len(waiting) < count and len(largest := max(waiting, key=len)) > 1:
            waiting.remove(largest)
            waiting += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
        # The limit is on restarts. One on retries would be spent in waiting for a dead node.
        replica = ray.remote(Worker).options(max_restarts=_RESTARTS, max_task_retries=-1, **needs)
        actors = [replica.remote(load, quiet) for _ in range(min(count, len(waiting)))]
        try:
            yield from _on_pool(ray, actors, waiting)
        finally:
            for actor in actors:
                ray.kill(actor)


def _on_pool(ray: Any, actors: list[Any], waiting: list[Any]) -> Iterator[tuple[Job, Outputs]]:
    """Take families from `waiting` for as long as an actor lives."""
    pool, cause = ray.util.ActorPool(actors), ""
    unanswered: dict[int, list[Job]] = {}

    def send(actor: Any, number: int) -> Any:
        unanswered[number] = waiting.pop(0)
        return actor.do_at_once.remote(number, unanswered[number])

    for number in range(len(waiting)):
        pool.submit(send, number)
    while pool.has_next():
        try:
            number, outputs = pool.get_next_unordered()
        except ray.exceptions.RayError as error:
            cause = str(error).strip()
        else:
            yield from zip(unanswered.pop(number), outputs, strict=True)
            del outputs
        # An actor whose node has died may be waiting for the room that an idle one holds.
        while (idle := pool.pop_idle()) is not None:
            ray.kill(idle)
    failure = f"No Ray worker lived to finish it. Ray's last error: {cause}"
    yield from ((job, [(job.missing, failure)]) for jobs in unanswered.values() for job in jobs)
