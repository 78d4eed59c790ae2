"""A Ray cluster as the planner sees it, from the launcher and from inside a submitted job."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from rlops.errors import ConfigError
from rlops.plan.model import Capacity, Node, Plan
from rlops.plan.processes import Demand

# The capacity of a cluster that starts whatever nodes the plan needs.
ON_DEMAND = Capacity((), elastic=True)


def node_of(resources: Mapping[str, float]) -> Node:
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)))


def driver_reservation(plan: Plan) -> Demand:
    """What a job asks of the cluster for its driver. One that asks for nothing runs on the head."""
    # Beside actors, the driver's work takes turns with theirs, as the planner assumes.
    return Demand(0 if plan.needs_ray else plan.driver_cpus, plan.driver_gpus)


def require_same_ray(version: str, where: str) -> None:
    own = metadata.version("ray")
    if version.split(".")[:2] != own.split(".")[:2]:
        raise ConfigError(
            f"{where} runs Ray {version}, and this rlops needs {own}. Use the image from `make image`."
        )


class ClusterBackend:
    """The backend of a job that was submitted to a cluster: the Ray that it runs in."""

    def __init__(self, elastic: bool, sized_for_plan: bool) -> None:
        self._elastic = elastic
        self._sized_for_plan = sized_for_plan

    def capacity(self) -> Capacity:
        if self._sized_for_plan:
            return ON_DEMAND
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
