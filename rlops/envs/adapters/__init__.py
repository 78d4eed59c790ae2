"""An adapter to the env contract for each kind of user env."""

from typing import Any, Protocol

from rlops.config.schema import Config
from rlops.envs.adapters.arrays import NativeEnv
from rlops.envs.adapters.gym_vector import GymVectorEnv
from rlops.envs.contract import LocalEnv
from rlops.envs.tasks import Pool


class BatchedKind(Protocol):
    """The class of an adapter for one kind of batched env."""

    def count_slots(self, env: Any) -> int | None:
        """None for an object of another kind. It must not import the kind's library."""

    def has_agents(self, env: Any) -> bool:
        """Whether an env of this kind is one for `env=multi_agent`."""

    def __call__(
        self, env: Any, multi_agent: bool, pool: Pool, task_inputs: int, max_episode_steps: int | None
    ) -> LocalEnv:
        """`multi_agent` is the user's choice, for an env whose spaces can be read either way."""


# The first that knows an env adapts it.
_KINDS: list[BatchedKind] = [
    NativeEnv,
    GymVectorEnv,
]


def slot_count(env: Any) -> int | None:
    """The slots of a batched env of a known kind; None for any other object."""
    kind = _kind_of(env)
    return kind.count_slots(env) if kind else None


def batched_group(env: Any) -> str | None:
    """The choice of `env=` that runs a batched env; None for any other object."""
    kind = _kind_of(env)
    return None if kind is None else "multi_agent" if kind.has_agents(env) else "batched"


def adapt_batched(env: Any, config: Config, task_inputs: int, limit: int | None) -> LocalEnv:
    """`env` is of a kind that `slot_count` knows."""
    kind = _kind_of(env)
    assert kind is not None
    return kind(env, config.env.name == "multi_agent", config.tasks.pool, task_inputs, limit)


def _kind_of(env: Any) -> BatchedKind | None:
    return next((kind for kind in _KINDS if kind.count_slots(env) is not None), None)
