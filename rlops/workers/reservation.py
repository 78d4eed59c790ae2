"""Reserves all of a plan's actors at once, so that a job never holds half of what it needs."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlops.errors import ConfigError
from rlops.plan.model import Bundle, Plan, Role

log = logging.getLogger(__name__)

_QUIET_S = 3
_NOTICE_EVERY_S = 30

_given_group: ContextVar[Any] = ContextVar("given_group", default=None)


@dataclass(frozen=True)
class Reservation:
    """A placement group that is ready. It ends with the bundles of the plan, in the same order."""

    group: Any
    bundles: tuple[Bundle, ...]

    def options(self, role: Role, index: int) -> dict[str, Any]:
        """Returns the Ray options that put an actor in its bundle."""
        position = [(each.role, each.index) for each in self.bundles].index((role, index))
        bundle = self.bundles[position]
        strategy = PlacementGroupSchedulingStrategy(
            self.group, self.group.bundle_count - len(self.bundles) + position
        )
        return {"num_cpus": bundle.cpus, "num_gpus": bundle.gpus, "scheduling_strategy": strategy}


@contextmanager
def given_group(group: Any) -> Iterator[None]:
    """Inside this, a plan takes `group`, which Ray Tune has reserved for it and will remove."""
    token = _given_group.set(group)
    try:
        yield
    finally:
        _given_group.reset(token)


@contextmanager
def reserve(plan: Plan, wait_s: float, check: Callable[[], None]) -> Iterator[Reservation]:
    if group := _given_group.get():
        yield Reservation(group, plan.bundles)
        return
    # Counted first: while a group waits that fits in sum but not per card, Ray counts it as placed.
    shortfall = _shortfall(plan, ray.available_resources())
    group = placement_group(
        [{"CPU": each.cpus} | ({"GPU": each.gpus} if each.gpus else {}) for each in plan.bundles]
    )
    try:
        _wait_until_placed(group, shortfall, wait_s, check)
        yield Reservation(group, plan.bundles)
    finally:
        remove_placement_group(group)


@contextmanager
def reserve_driver_gpus(gpus: float) -> Iterator[None]:
    """Holds the driver's share of the first card, which an idle Ray hands out first."""
    group = placement_group([{"GPU": gpus}])
    try:
        group.wait(_QUIET_S)
        yield
    finally:
        remove_placement_group(group)


def _wait_until_placed(group: Any, shortfall: str, wait_s: float, check: Callable[[], None]) -> None:
    started, next_notice = time.monotonic(), float(_QUIET_S)
    while not group.wait(1):
        check()
        waited = time.monotonic() - started
        if min(waited, wait_s) > next_notice:
            limit = "" if math.isinf(wait_s) else f" up to {wait_s:g} s"
            log.info(f"Waiting{limit} for {shortfall}.")
            next_notice += _NOTICE_EVERY_S
        if waited > max(wait_s, _QUIET_S):
            raise ConfigError(
                f"After cluster.wait_s={wait_s:g} seconds, the cluster still has no room for "
                f"{shortfall}. Lower parallel.workers, add nodes, or wait longer."
            )


def _shortfall(plan: Plan, free: dict[str, float]) -> str:
    """Returns what the plan needs and what was free, for messages."""
    kinds = Counter((each.role, each.cpus, each.gpus) for each in plan.bundles)
    need = ", ".join(
        f"{count} x {role} ({cpus:g} CPU, {gpus:g} GPU)" for (role, cpus, gpus), count in kinds.items()
    )
    if any(0 < each.gpus < 1 for each in plan.bundles):
        need += ", each GPU share on one card"
    return f"{need}; free at the start: {free.get('CPU', 0):g} CPU, {free.get('GPU', 0):g} GPU"
