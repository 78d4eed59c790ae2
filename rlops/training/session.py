"""Starts everything that a job trains with, and takes it down again."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlops.actors.strategies import Services, open_services
from rlops.config.schema import Config
from rlops.envs.build import Share, build_env
from rlops.errors import Refusal
from rlops.plan.model import Plan
from rlops.rllib.algorithm import ArrayAlgorithm
from rlops.rllib.casting import new_lineup, require_fit
from rlops.rllib.engine import Engine
from rlops.rllib.lineup import Lineup, read_lineup
from rlops.rllib.remote_runners import RemoteRunners
from rlops.rllib.runners import LocalRunner, Runners
from rlops.rllib.stock import StockEngine
from rlops.runs import checkpoints
from rlops.runs.checkpoints import Checkpoint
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
            probe = build_env(config, Share(1, config.seed))
            probe.close()
            lineup = _lineup(config, probe.agents, probe.multi_agent, checkpoint)
            engine = StockEngine(config, plan, launch, lineup, logs)
        else:
            services = stack.enter_context(open_services(config, plan, stop.check))
            runners: Runners
            if plan.remote_workers:
                runners = RemoteRunners(config, plan, launch, services, stop.check)
            else:
                runners = LocalRunner(config, plan, launch, services, stop.check, stop.abandon)
            stack.callback(runners.close)
            lineup = _lineup(config, *runners.describe(), checkpoint)
            runners.equip(lineup)
            group = services.reservation.group if services.reservation else None
            engine = ArrayAlgorithm(config, plan, runners, lineup, logs, group)
        stack.callback(engine.stop)
        if checkpoint:
            engine.read_state(checkpoint.path, checkpoint.env_steps)
        yield Session(engine, services)


def _lineup(config: Config, agents: list, multi_agent: bool, checkpoint: Checkpoint | None) -> Lineup:
    if checkpoint is None:

        def lineup_of(run: str) -> Lineup:
            return read_lineup(checkpoints.find(open_run(run, config.tracking.uri)).path)

        return new_lineup(config, agents, multi_agent, lineup_of)
    lineup = read_lineup(checkpoint.path, config)
    require_fit(lineup, agents)
    if [agent.name for agent in agents] != list(lineup.assignment):
        raise Refusal(
            f"Cannot resume: the env must have the run's agents, in order: {', '.join(lineup.assignment)}."
        )
    return lineup


def _divert_noise(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    for name in ("ray", "ray.rllib", "ray.tune", "ray.train"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    warnings.filterwarnings("ignore", module=r"ray\.")
