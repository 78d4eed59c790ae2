"""A walk along a chain, whose prize is the task."""

from typing import Any

import gymnasium
from gymnasium import spaces


class ChainWalk(gymnasium.Env[Any, Any]):
    """A chain of states. Action 1 moves on, to the prize at the far end; action 0 ends it for 0.1."""

    def __init__(self, length: int = 5) -> None:
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(2)
        self.length = length
        self.prize = 1.0
        self.position = 0

    def set_task(self, params: dict[str, Any]) -> None:
        self.prize = params["prize"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if action == 0:
            return self.position, 0.1, True, False, {}
        self.position += 1
        arrived = self.position == self.length
        return self.position, self.prize * arrived, arrived, False, {}
