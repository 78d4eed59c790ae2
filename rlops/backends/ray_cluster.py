"""A Ray cluster as the planner sees it, from the launcher and from inside a submitted job."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from rlops.errors import ConfigError, Failure
from rlops.plan.model import Capacity, Node, Plan
from rlops.plan.processes import Demand

log = logging.getLogger(__name__)

_START_TRIES = 3
# The capacity of a cluster that starts whatever nodes the plan needs.
ON_DEMAND = Capacity((), elastic=True)
# How many trials of a search run at once there, unless cluster.max_jobs says.
ON_DEMAND_TRIALS = 8


def node_of(resources: Mapping[str, float]) -> Node:
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)))


def driver_reservation(plan: Plan) -> Demand:
    """What a job asks of the cluster for its driver. One that asks for nothing runs on the head."""
    # Beside actors, the driver's work takes turns with theirs, as the planner assumes.
    return Demand(0 if plan.needs_ray else plan.driver_cpus, plan.driver_gpus)


def trial_reservation(plan: Plan) -> list[Demand]:
    """What a search asks of the cluster for one trial: its driver, if that needs anything, and its actors."""
    needs = [driver_reservation(plan), *(Demand(each.cpus, each.gpus) for each in plan.bundles)]
    return [need for need in needs if need.cpus or need.gpus]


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


class TrialBackend(ClusterBackend):
    """The backend of a trial on a cluster. It plans as its search did, and takes what that reserved."""

    def __init__(self, capacity: Capacity, placement_group: Any) -> None:
        self._capacity, self._placement_group = capacity, placement_group

    def capacity(self) -> Capacity:
        return self._capacity

    @contextmanager
    def ray(self, plan: Plan, logs: Path) -> Iterator[None]:
        from rlops.workers.reservation import given_group

        with super().ray(plan, logs), given_group(self._placement_group):
            yield


def _connect() -> None:
    import ray

    if not ray.is_initialized():
        # A job's supervisor has set RAY_ADDRESS.
        connect = partial(ray.init, address="auto", logging_level=logging.WARNING)
        start_ray(connect, "Check that the cluster's head is up, then launch again.")


def start_ray(init: Callable[[], object], remedy: str, clean_up: Callable[[], None] = lambda: None) -> None:
    """On a busy machine, Ray's processes can miss their deadlines, or lose a port to another program."""
    import ray

    for attempt in range(1, _START_TRIES + 1):
        try:
            init()
            return
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        with suppress(Exception):
            ray.shutdown()
        clean_up()
        if attempt < _START_TRIES:
            log.warning(f"Ray did not start ({cause}). Trying again.")
            time.sleep(attempt)
    raise Failure(f"Ray did not start in {_START_TRIES} tries: {cause}. {remedy}")
