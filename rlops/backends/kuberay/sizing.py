"""The pods that hold a plan."""

import math
from collections import Counter
from dataclasses import dataclass

from rlops.backends.site import driver_reservation
from rlops.plan.model import Bundle, Plan
from rlops.plan.processes import WHOLE, units


@dataclass(frozen=True)
class PodSize:
    cpus: int
    gpus: int
    ray_cpus: int
    """Those that Ray may hand out. The rest are the driver's."""


@dataclass
class _Load:
    """In Ray's units."""

    cpus: int = 0
    gpus: int = 0

    def has_room(self, bundle: Bundle, pod_cpus: int) -> bool:
        if bundle.gpus:
            # A card is what costs, so its pod grows by as many CPUs as its shares need.
            return self.gpus > 0 and self.gpus + units(bundle.gpus) <= WHOLE
        return not self.gpus and self.cpus + units(bundle.cpus) <= pod_cpus * WHOLE


def size_pods(plan: Plan, pod_cpus: int) -> tuple[PodSize, Counter[PodSize]]:
    """The head, and how many workers of each size."""
    driver = driver_reservation(plan)
    head = _Load(units(driver.cpus), units(driver.gpus))
    workers: list[_Load] = []
    for bundle in sorted(plan.bundles, key=lambda each: (-each.gpus, -each.cpus)):
        candidates = [head, *workers] if bundle.gpus else workers
        if not (load := next((each for each in candidates if each.has_room(bundle, pod_cpus)), None)):
            workers.append(load := _Load())
        load.cpus += units(bundle.cpus)
        load.gpus += units(bundle.gpus)
    unreserved = math.ceil(plan.driver_cpus - driver.cpus)
    return _size(head, unreserved), Counter(_size(load, 0) for load in workers)


def _size(load: _Load, unreserved_cpus: int) -> PodSize:
    ray_cpus = math.ceil(load.cpus / WHOLE)
    return PodSize(ray_cpus + unreserved_cpus, math.ceil(load.gpus / WHOLE), ray_cpus)
