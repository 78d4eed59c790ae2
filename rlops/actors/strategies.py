"""Where a worker's envs and their network live."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rlops.actors.reservation import Reservation, reserve
from rlops.config.schema import Config
from rlops.envs.build import Share, build_env
from rlops.envs.contract import SlotEnv
from rlops.envs.model import Model, build_model
from rlops.plan.model import Plan, Role


@dataclass(frozen=True)
class Services:
    """What the driver sets up for all workers. It travels to each of them."""

    reservation: Reservation | None = None

    def options(self, role: Role, index: int) -> dict[str, Any]:
        assert self.reservation
        return self.reservation.options(role, index)

    def model(self, config: Config, plan: Plan, device: str) -> Model | None:
        """What a worker passes to `open_env`. It outlives the worker's envs."""
        return build_model(config, device)

    def metrics(self) -> dict[str, float]:
        """Since the last call."""
        return {}


@contextmanager
def open_services(config: Config, plan: Plan, pulse: Callable[[], None]) -> Iterator[Services]:
    if not plan.needs_ray:
        yield Services()
        return
    with reserve(plan, config.cluster.wait_s, pulse) as reservation:
        yield Services(reservation)


def open_env(config: Config, plan: Plan, share: Share, services: Services, model: Model | None) -> SlotEnv:
    return build_env(config, share, model)
