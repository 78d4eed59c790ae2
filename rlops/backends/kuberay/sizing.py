"""The pods that a RayJob's own cluster needs for its plan."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from rlops.backends.base import Workload
from rlops.backends.kuberay.config import KubeRayCluster
from rlops.backends.ray_cluster import ON_DEMAND_TRIALS, driver_reservation, trial_reservation
from rlops.plan.model import Bundle, Plan
from rlops.plan.processes import WHOLE, Demand, units


@dataclass(frozen=True)
class PodSize:
    """The CPUs and GPUs that a pod requests."""

    cpus: int
    gpus: int
    ray_cpus: int
    """Those that Ray may hand out. The rest are the driver's."""


@dataclass
class _PodLoad:
    """What has been packed into one pod so far, in Ray's units."""

    cpus: int = 0
    gpus: int = 0

    def fits(self, actor: Bundle, pod_cpus: int) -> bool:
        if actor.gpus:
            # GPUs are what costs, so a GPU pod grows by as many CPUs as the actors on its GPU need.
            return self.gpus > 0 and self.gpus + units(actor.gpus) <= WHOLE
        return not self.gpus and self.cpus + units(actor.cpus) <= pod_cpus * WHOLE


def size_cluster(
    cluster: KubeRayCluster, workload: Workload
) -> tuple[PodSize, Counter[PodSize], Counter[PodSize]]:
    """The head, and the fewest and the most workers of each size."""
    if isinstance(workload, Demand):
        return _size(_PodLoad(units(workload.cpus), units(workload.gpus)), 0), Counter(), Counter()
    if isinstance(workload, Plan):
        head, workers = size_pods(workload, cluster.pod_cpus)
        return head, workers, workers
    return _size_search(cluster, workload)


def size_pods(plan: Plan, pod_cpus: int) -> tuple[PodSize, Counter[PodSize]]:
    """The head, and how many workers of each size."""
    driver = driver_reservation(plan)
    head = _PodLoad(units(driver.cpus), units(driver.gpus))
    workers: list[_PodLoad] = []
    for actor in sorted(plan.bundles, key=lambda each: (-each.gpus, -each.cpus)):
        candidates = [head, *workers] if actor.gpus else workers
        if not (load := next((each for each in candidates if each.fits(actor, pod_cpus)), None)):
            workers.append(load := _PodLoad())
        load.cpus += units(actor.cpus)
        load.gpus += units(actor.gpus)
    unreserved = math.ceil(plan.driver_cpus - driver.cpus)
    return _size(head, unreserved), Counter(_size(load, 0) for load in workers)


def _size_search(
    cluster: KubeRayCluster, plans: Sequence[Plan]
) -> tuple[PodSize, Counter[PodSize], Counter[PodSize]]:
    """The head runs only the search.

    The operator starts a job only when its first pods all run, so those are for one trial alone.
    """
    each: list[Counter[PodSize]] = []
    for plan in plans:
        bundles = tuple(Bundle("worker", 0, need.cpus, need.gpus) for need in trial_reservation(plan))
        each.append(size_pods(replace(plan, bundles=bundles, driver_gpus=0), cluster.pod_cpus)[1])
    # Kueue admits a cluster of one size, for good.
    at_once = cluster.max_jobs or (1 if cluster.queue else ON_DEMAND_TRIALS)
    most = Counter({size: count * at_once for size, count in reduce(or_, each).items()})
    return PodSize(1, 0, 0), most if cluster.queue else each[0], most


def _size(load: _PodLoad, unreserved_cpus: int) -> PodSize:
    ray_cpus = math.ceil(load.cpus / WHOLE)
    return PodSize(ray_cpus + unreserved_cpus, math.ceil(load.gpus / WHOLE), ray_cpus)
