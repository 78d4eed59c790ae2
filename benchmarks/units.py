"""Wrappers that change what an env shows, and not what it takes to solve it."""

import gymnasium
import numpy as np
from gymnasium import spaces


class OtherUnits(gymnasium.Wrapper):
    """Multiplies the rewards, and scales and shifts the observations in float64."""

    def __init__(self, env, reward=1.0, scale=1.0, shift=0.0):
        super().__init__(env)
        self._reward, self._scale, self._shift = float(reward), float(scale), float(shift)
        self.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return self._changed(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self._changed(observation), reward * self._reward, *rest

    def _changed(self, observation):
        return observation.astype(np.float64) * self._scale + self._shift


class NoVelocities(gymnasium.ObservationWrapper):
    """CartPole with only the cart's place and the pole's angle."""

    def observation(self, observation):
        return observation * np.float32([1, 0, 1, 0])
