"""The public base classes for envs that step all of their slots in one call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlops.envs.seeding import SlotStreams


class BatchedEnvBase:
    """Holds what both kinds of batched env share: the slot count, the time limit and random numbers."""

    max_episode_steps: int | None = None
    """Episodes are truncated at this length. The config's `env.max_episode_steps` overrides it."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.seed_slots(np.arange(num_envs))

    def seed_slots(self, seeds: np.ndarray) -> None:
        """Seeds `random`, with one seed per slot, before all slots are reset. Extend it to seed your own."""
        self._slot_streams = SlotStreams(seeds)

    def random(self, slots: np.ndarray | None = None, *shape: int) -> np.ndarray:
        """Returns uniform float32 numbers in [0, 1), of shape `[len(slots), *shape]`.

        Each row comes from its slot's own stream. `slots=None` means all slots.
        """
        return self._slot_streams.uniform(np.arange(self.num_envs) if slots is None else slots, shape)

    def close(self) -> None:
        """Releases what the env holds, such as files or processes."""


class BatchedEnv(BatchedEnvBase, ABC):
    """A vectorised env: one object that steps `num_envs` copies, called slots, in one call.

    Set the two spaces, and define `reset_slots` and `step_slots`. rlops decides when to reset, and applies
    the time limit. Arrays are `[num_envs, ...]`, in numpy or torch. Actions arrive as the kind you return.

    On a GPU, also define `reset_where(done)`, which avoids a host sync at each step. It begins an episode in
    the slots where the bool tensor `done` is true, and returns the observations of all slots.
    """

    observation_space: spaces.Space
    """The space of one slot's observation, with no batch axis."""
    action_space: spaces.Space
    """The space of one slot's action, with no batch axis."""

    @abstractmethod
    def reset_slots(self, slots: np.ndarray) -> Any:
        """Begins an episode in the slots with these indices, and returns only their observations."""

    @abstractmethod
    def step_slots(self, actions: Any) -> tuple[Any, ...]:
        """Steps all slots. Returns `(observations, rewards, terminated[, truncated[, info]])`."""


class BatchedMultiAgentEnv(BatchedEnvBase, ABC):
    """A `BatchedEnv` for several agents, with a dict by agent in place of each `[num_envs, ...]` array.

    A slot is reset once all of its agents have ended. One array in place of a dict holds for all agents.
    """

    observation_spaces: Mapping[str, spaces.Space]
    """Each agent's observation space, for one slot. The keys name the agents."""
    action_spaces: Mapping[str, spaces.Space]
    """Each agent's action space, for one slot."""
    acting: dict[str, Any]
    """Each agent's bool mask of the slots in which it acts, set before each step. The rest are filler."""

    @abstractmethod
    def reset_slots(self, slots: np.ndarray) -> Mapping[str, Any]:
        """Begins an episode in the slots with these indices, and returns only their observations."""

    @abstractmethod
    def step_slots(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        """Steps all slots. Returns `(observations, rewards, terminated[, truncated[, info]])`."""

    def turns(self) -> Mapping[str, Any] | None:
        """Returns each agent's bool mask of the slots in which it acts next, or None if all agents act.

        Override it for a turn-based game, or for agents that join late.
        """
        return None
