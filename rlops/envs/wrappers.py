"""What the config puts around an env: `env.wrappers`, `env.drop_keys` and `env.frame_stack`."""

from typing import Any

from rlops.config.schema import Config
from rlops.envs.contract import LocalEnv


def wrap_env(config: Config, env: Any) -> Any:
    """One of the user's env objects, single or batched, before it is adapted."""
    return env


def wrap_slots(config: Config, env: LocalEnv) -> LocalEnv:
    """All of a process's slots, after they are adapted."""
    return env


def unwrapped(env: Any) -> Any:
    """The adapter inside what `wrap_slots` returned."""
    return getattr(env, "inner_slots", env)
