"""The processes of a layout, and what each one reserves."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlops.config.schema import Config
from rlops.plan.layout import Layout
from rlops.plan.model import Bundle, Node, Role
from rlops.plan.packing import WHOLE, Demand, fits, units
from rlops.plan.traits import shares_model

# A worker whose envs are actors mostly waits for them. Ray cannot reserve nothing.
WAITING_CPUS = 0.01


@dataclass(frozen=True)
class Shares:
    """GPU share of each learner, of each worker's policy, and of each env copy or the shared model."""

    learner: float = 0
    policy: float = 0
    env: float = 0


@dataclass(frozen=True)
class Processes:
    driver: Demand
    """Its CPUs are those of its child processes: its own work takes turns with the workers'."""
    actors: dict[Role, tuple[int, Demand]]

    def fit(self, nodes: Sequence[Node], count_cpus: bool) -> bool:
        return fits(self.driver, self.actors.values(), nodes, count_cpus)

    @property
    def bundles(self) -> tuple[Bundle, ...]:
        return tuple(
            Bundle(role, index, demand.cpus, demand.gpus)
            for role, (count, demand) in self.actors.items()
            for index in range(count)
        )

    @property
    def gpus_of_each(self) -> list[float]:
        return [self.driver.gpus, *(demand.gpus for _, demand in self.actors.values())]


def list_processes(config: Config, layout: Layout, shares: Shares) -> Processes:
    parallel, learners = config.parallel, config.algo.num_learners
    threads = parallel.threads or 1
    env = Demand(parallel.cpus_per_env_process, 0 if shares_model(config) else shares.env)
    if parallel.name == "remote_envs":
        worker = _demand(parallel.threads or WAITING_CPUS, shares.policy)
    elif parallel.name == "subprocess":
        worker = _demand(layout.env_processes * env.cpus, shares.policy + layout.env_processes * env.gpus)
    else:
        worker = _demand(threads, shares.policy + env.gpus)
    actors: dict[Role, tuple[int, Demand]] = {
        "learner": (learners, _demand(threads, shares.learner)),
        "worker": (layout.workers if layout.remote_workers else 0, worker),
        "env": (layout.workers * layout.env_processes if parallel.name == "remote_envs" else 0, env),
        "model": (int(shares_model(config)), _demand(threads, shares.env)),
    }
    inside = Demand(0, 0) if layout.remote_workers else worker
    driver = _demand(
        inside.cpus if parallel.name == "subprocess" else 0, inside.gpus + (0 if learners else shares.learner)
    )
    return Processes(driver, {role: kind for role, kind in actors.items() if kind[0]})


def _demand(cpus: float, gpus: float) -> Demand:
    return Demand(units(cpus) / WHOLE, units(gpus) / WHOLE)
