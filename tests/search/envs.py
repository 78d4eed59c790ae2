"""Envs whose best setting is known."""

import gymnasium
import numpy as np


class Lottery(gymnasium.Env):
    """Each step pays `prize`, plus `luck` times a number that depends on the seed and on `ticket` alone."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, prize=0.0, ticket=0.0, luck=0.0, api_key=None):
        self.prize, self.ticket, self.luck, self.draw = prize, ticket, luck, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.draw is None:
            self.draw = np.random.default_rng([seed, int(self.ticket * 1e6)]).normal()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.prize + self.luck * self.draw, True, False, {}
