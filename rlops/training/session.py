"""Starts everything that a job trains with, and takes it down again."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlops.algorithms.algorithm import ArrayAlgorithm
from rlops.algorithms.engine import Engine
from rlops.algorithms.stock import StockEngine
from rlops.config.schema import Config
from rlops.envs.build import EnvShard, build_env
from rlops.errors import ConfigError
from rlops.models.assignment import new_policy_set, require_fit
from rlops.models.policy_set import PolicySet, read_policy_set
from rlops.plan.model import Plan
from rlops.runs import checkpoints
from rlops.runs.checkpoints import Checkpoint
from rlops.runtime.services import Services, open_services
from rlops.runtime.worker_group import LocalWorkers, RemoteWorkers, WorkerGroup
from rlops.tracking.fetch import open_run
from rlops.training.signals import StopRequest


@dataclass(frozen=True)
class Session:
    engine: Engine
    services: Services


@contextmanager
def open_session(
    config: Config, plan: Plan, logs: Path, stop: StopRequest, checkpoint: Checkpoint | None = None
) -> Iterator[Session]:
    """Ray is running already if the plan needs it."""
    _divert_noise(logs / "ray.log")
    # Every resume has seed streams of its own.
    launch = checkpoint.env_steps if checkpoint else 0
    with ExitStack() as stack:
        engine: Engine
        if config.sampler == "rllib":
            services = Services()
            probe = build_env(config, EnvShard(1, config.seed))
            probe.close()
            policy_set = _policy_set(config, probe.agents, probe.multi_agent, checkpoint)
            engine = StockEngine(config, plan, launch, policy_set, logs)
        else:
            services = stack.enter_context(open_services(config, plan, stop.check))
            runners: WorkerGroup
            if plan.remote_workers:
                runners = RemoteWorkers(config, plan, launch, services, stop.check)
            else:
                runners = LocalWorkers(config, plan, launch, services, stop.check, stop.abandon)
            stack.callback(runners.close)
            policy_set = _policy_set(config, *runners.describe(), checkpoint)
            runners.equip(policy_set)
            group = services.reservation.group if services.reservation else None
            engine = ArrayAlgorithm(config, plan, runners, policy_set, logs, group)
        stack.callback(engine.stop)
        if checkpoint:
            engine.read_state(checkpoint.path, checkpoint.env_steps)
        yield Session(engine, services)


def _policy_set(config: Config, agents: list, multi_agent: bool, checkpoint: Checkpoint | None) -> PolicySet:
    if checkpoint is None:

        def policy_set_of(run: str) -> PolicySet:
            return read_policy_set(checkpoints.find(open_run(run, config.tracking.uri)).path)

        return new_policy_set(config, agents, multi_agent, policy_set_of)
    policy_set = read_policy_set(checkpoint.path, config)
    require_fit(policy_set, agents)
    if [agent.name for agent in agents] != list(policy_set.assignment):
        raise ConfigError(
            f"Cannot resume: the env must have the run's agents, in order: {', '.join(policy_set.assignment)}."
        )
    return policy_set


def _divert_noise(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    for name in ("ray", "ray.rllib", "ray.tune", "ray.train"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    warnings.filterwarnings("ignore", module=r"ray\.")
