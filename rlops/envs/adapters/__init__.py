"""An adapter to the env contract for each kind of user env."""

from typing import Any

from gymnasium.vector import VectorEnv

from rlops.config.schema import Config
from rlops.envs.adapters.arrays import NativeEnv
from rlops.envs.adapters.gym_vector import GymVectorEnv
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.contract import LocalEnv
from rlops.errors import ConfigError


def slot_count(env: Any) -> int | None:
    """The slots of a batched env of a known kind; None for any other object."""
    if not isinstance(env, BatchedEnv | BatchedMultiAgentEnv | VectorEnv):
        return None
    if not hasattr(env, "num_envs"):
        raise ConfigError(
            f"{type(env).__name__} has no num_envs. Take `num_envs` in its __init__, and call super().__init__."
        )
    return env.num_envs


def adapt_batched(env: Any, config: Config, task_inputs: int, limit: int | None) -> LocalEnv:
    """`env` is of a kind that `slot_count` knows."""
    if isinstance(env, VectorEnv):
        return GymVectorEnv(env, config.env.name == "multi_agent", config.tasks.pool, task_inputs, limit)
    return NativeEnv(env, config.tasks.pool, task_inputs, limit)
