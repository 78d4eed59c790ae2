"""The env under test: which kind it is, and how to build it afresh."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rlops.config.composition import split_choices
from rlops.config.loading import load_config
from rlops.config.overrides import parse_command_line
from rlops.config.schema import Config
from rlops.envs.adapters.apis import adapter_class
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.build import EnvShard, Model, build_env, build_model, make_user_env
from rlops.envs.contract import LocalEnv
from rlops.errors import ConfigError
from rlops.plan.combinations import check_combinations

_COPIES, _BATCHED_SLOTS = 4, 32


@dataclass(frozen=True)
class Subject:
    config: Config
    name: str
    kind: str
    """The choice of the env group that runs it."""
    batched: bool
    slots: int
    device: str
    model: Model | None
    missing: tuple[str, ...]
    """Settings that the launcher needs, and that the command line left out."""

    @property
    def first_task(self) -> int | None:
        return 0 if self.config.tasks.pool else None

    @contextmanager
    def built(self, seed: int, slots: int | None = None) -> Iterator[LocalEnv]:
        share = EnvShard(slots or self.slots, seed, device=self.device)
        with closing(build_env(self.config, share, self.model)) as env:
            yield env


def find_subject(config: Config, args: list[str]) -> Subject:
    device = _device(config)
    model = build_model(config, device)
    asked = config.parallel.envs_per_worker
    offered = asked or config.env.kwargs.get("num_envs") or _BATCHED_SLOTS
    env = make_user_env(config, EnvShard(offered, config.seed, device=device), model, 0)
    batched = isinstance(env, BatchedEnv | BatchedMultiAgentEnv | VectorEnv)
    name, kind = type(getattr(env, "unwrapped", env)).__name__, _kind(env) or config.env.name
    slots = asked or (getattr(env, "num_envs", offered) if batched else _COPIES)
    # An env that cannot close is found out later, where that is reported.
    with suppress(Exception):
        env.close()
    missing = []
    if config.env.name == "task_switching":
        kind = config.env.name
    elif kind != config.env.name:
        if "env" in split_choices(parse_command_line(args))[0]:
            raise ConfigError(f"env={config.env.name} does not fit {name}. Use env={kind}, or leave it out.")
        missing.append(f"env={kind}")
    if batched and not asked and slots != _BATCHED_SLOTS:
        missing.append(f"parallel.envs_per_worker={slots}")
    config = load_config([*args, *missing]) if missing else config
    check_combinations(config)
    return Subject(config, name, kind, batched, slots, device, model, tuple(missing))


def _kind(env: Any) -> str | None:
    if isinstance(env, VectorEnv):
        by_agent = isinstance(getattr(env, "single_action_space", None), spaces.Dict)
        return "multi_agent" if by_agent else "batched"
    if isinstance(env, BatchedEnv | BatchedMultiAgentEnv):
        return "batched" if isinstance(env, BatchedEnv) else "multi_agent"
    world = adapter_class(env)
    return None if world is None else "multi_agent" if world.multi_agent else "single"


def _device(config: Config) -> str:
    if config.gpu.env and torch.cuda.is_available():
        return "cuda"
    if config.gpu.env and config.gpu.name != "auto":
        raise ConfigError(
            f"gpu={config.gpu.name} puts the env on a GPU, and this machine has none. Use gpu=none."
        )
    return "cpu"
