"""How many of a sweep's jobs may run at once."""

import math
import os
from dataclasses import dataclass

from rlops.backends.site import driver_reservation
from rlops.plan.model import Capacity, Plan
from rlops.plan.processes import WHOLE, units

_ON_DEMAND_JOBS = 8


@dataclass(frozen=True)
class Claim:
    """In Ray's units."""

    cpus: int
    gpus: int
    cards: tuple[str, ...] = ()
    """The local GPUs that the job may see. Each job has its own Ray, which would pick the first."""


class ResourcePool:
    def __init__(self, capacity: Capacity, max_jobs: int | None, local: bool) -> None:
        self._capacity = capacity
        self._local = local
        self._max_jobs = max_jobs or (_ON_DEMAND_JOBS if capacity.elastic else math.inf)
        self._claims: list[Claim] = []

    def take(self, plan: Plan) -> Claim | None:
        """None if the job has to wait. A job that would be alone never does."""
        claim = self._claim(plan)
        claims = [*self._claims, claim]
        fits = self._capacity.elastic or (
            sum(each.cpus for each in claims) <= units(self._capacity.cpus)
            and sum(each.gpus for each in claims) <= units(self._capacity.gpus)
        )
        if self._claims and not (fits and len(claims) <= self._max_jobs):
            return None
        self._claims = claims
        return claim

    def give_back(self, claim: Claim) -> None:
        self._claims.remove(claim)

    def _claim(self, plan: Plan) -> Claim:
        cpus = sum(units(bundle.cpus) for bundle in plan.bundles)
        gpus = sum(units(bundle.gpus) for bundle in plan.bundles) + units(plan.driver_gpus)
        if not self._local:
            return Claim(cpus + units(driver_reservation(plan).cpus), gpus)
        cards = math.ceil(gpus / WHOLE)
        return Claim(max(cpus, units(plan.driver_cpus)), cards * WHOLE, tuple(self._free_cards()[:cards]))

    def _free_cards(self) -> list[str]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else map(str, range(self._capacity.gpus))
        return [card for card in cards if not any(card in claim.cards for claim in self._claims)]
