"""EnvPool's envs, which reset in the next step and take their seed only when they are made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlops.envs.adapters.autoreset import AutoresetEnv
from rlops.envs.contract import SINGLE_AGENT
from rlops.envs.layers import base_names
from rlops.envs.options import EnvOptions
from rlops.envs.own_rewards import RewardTap
from rlops.errors import ConfigError


class EnvPoolEnv(AutoresetEnv):
    """The adapter of a synchronous EnvPool with the Gymnasium API."""

    @staticmethod
    def count_slots(env: Any) -> int | None:
        return len(env) if "EnvPoolMixin" in base_names(env) else None

    def __init__(self, env: Any, taps: Sequence[RewardTap], options: EnvOptions) -> None:
        if "DMEnvPoolMixin" in base_names(env) or env.is_async or env.config["max_num_players"] > 1:
            raise ConfigError(
                f"{type(env).__name__} must step all slots together, with one player in each. "
                "Make it with envpool.make_gymnasium, and leave batch_size unset."
            )
        spaces = {SINGLE_AGENT: (env.observation_space, env.action_space)}
        super().__init__(env, taps, options, spaces, AutoresetMode.NEXT_STEP)

    def _restart_env(self, seeds: np.ndarray) -> tuple[Any, Any]:
        return self.env.reset()
