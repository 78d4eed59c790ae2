"""The Ray cluster that a submitted job finds itself in."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rlops.plan.model import Capacity, Node, Plan
from rlops.plan.processes import Demand

MADE_TO_FIT = Capacity((), elastic=True)


def node_of(resources: Mapping[str, float]) -> Node:
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)))


def driver_reservation(plan: Plan) -> Demand:
    """What a job asks of the cluster for its driver. One that asks for nothing runs on the head."""
    # Beside actors, the driver's work takes turns with theirs, as the planner assumes.
    return Demand(0 if plan.needs_ray else plan.driver_cpus, plan.driver_gpus)


class ClusterBackend:
    def __init__(self, elastic: bool, made_to_fit: bool) -> None:
        self._elastic = elastic
        self._made_to_fit = made_to_fit

    def capacity(self) -> Capacity:
        if self._made_to_fit:
            return MADE_TO_FIT
        import ray

        _connect()
        here = ray.get_runtime_context().get_node_id()
        alive = [node for node in ray.nodes() if node["Alive"]]
        alive.sort(key=lambda node: node["NodeID"] != here)
        return Capacity(tuple(node_of(node["Resources"]) for node in alive), self._elastic)

    @contextmanager
    def ray(self, plan: Plan, logs: Path) -> Iterator[None]:
        # The connection ends with the process, and the cluster keeps its own logs.
        _connect()
        yield


def _connect() -> None:
    import ray

    if not ray.is_initialized():
        # A job's supervisor has set RAY_ADDRESS.
        ray.init(address="auto", logging_level=logging.WARNING)
