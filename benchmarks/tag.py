"""One copy of the built-in game of tag, in plain Python, as someone who keeps copies would write it."""

import math

import numpy as np
from gymnasium import spaces
from ray.rllib.env import MultiAgentEnv

MOVES = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))


class TagEnv(MultiAgentEnv):
    """Red chases blue around a square, as an RLlib `MultiAgentEnv`."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["red", "blue"]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(-2, 2, (4,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(len(MOVES)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.red, self.blue = self.np_random.uniform(-1, 1, (2, 2)).tolist()
        self.steps = 0
        return self.views(), {}

    def step(self, actions):
        self.red, self.blue = moved(self.red, actions["red"], 0.1), moved(self.blue, actions["blue"], 0.07)
        self.steps += 1
        distance = math.dist(self.red, self.blue)
        caught = distance < 0.15
        gain = caught - 0.02 * distance
        return (
            self.views(),
            {"red": gain, "blue": -gain},
            {"__all__": caught},
            {"__all__": self.steps == 50},
            {},
        )

    def views(self):
        x, y = self.blue[0] - self.red[0], self.blue[1] - self.red[1]
        return {"red": np.float32([*self.red, x, y]), "blue": np.float32([*self.blue, -x, -y])}


def moved(place, action, speed):
    return [min(1, max(-1, at + speed * by)) for at, by in zip(place, MOVES[action], strict=True)]
