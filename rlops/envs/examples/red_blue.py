"""A natively batched game of tag: red chases blue around a square."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from rlops.envs.batched import BatchedMultiAgentEnv

_MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
_AGENTS = ("red", "blue")


class RedBlueTag(BatchedMultiAgentEnv):
    """Tag for two agents. What red gains, blue loses.

    Observations are [N, 4]: the agent's position, then the other's relative to it. Actions are [N] moves.
    """

    observation_spaces: ClassVar = dict.fromkeys(_AGENTS, spaces.Box(-2, 2, (4,)))  # type: ignore[misc]
    action_spaces: ClassVar = dict.fromkeys(_AGENTS, spaces.Discrete(len(_MOVES)))  # type: ignore[misc]
    max_episode_steps = 50

    def __init__(self, num_envs: int, blue_speed: float = 0.07) -> None:
        super().__init__(num_envs)
        self.red = np.zeros((num_envs, 2), np.float32)
        self.blue = np.zeros((num_envs, 2), np.float32)
        self.blue_speed = np.full((num_envs, 1), blue_speed, np.float32)

    def set_task(self, params: dict[str, Any], slots: np.ndarray) -> None:
        self.blue_speed[slots] = params["blue_speed"]

    def reset_slots(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        self.red[slots] = self.random(slots, 2) * 2 - 1
        self.blue[slots] = self.random(slots, 2) * 2 - 1
        return {agent: obs[slots] for agent, obs in self._observations().items()}

    def step_slots(self, actions: dict[str, np.ndarray]) -> tuple[Any, ...]:
        self.red = np.clip(self.red + _MOVES[actions["red"]] * 0.1, -1, 1)
        self.blue = np.clip(self.blue + _MOVES[actions["blue"]] * self.blue_speed, -1, 1)
        distance = np.linalg.norm(self.red - self.blue, axis=1)
        caught = distance < 0.15
        gain = caught - 0.02 * distance
        return self._observations(), {"red": gain, "blue": -gain}, caught

    def _observations(self) -> dict[str, np.ndarray]:
        gap = self.blue - self.red
        return {"red": np.hstack([self.red, gap]), "blue": np.hstack([self.blue, -gap])}
