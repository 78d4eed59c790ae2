"""Envs whose mean return is known, whatever the policy does."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rlops


class Toll(rlops.BatchedEnv):
    """Costs `toll` a step, and ends with a chance of 1 in 50 a step, or at `length`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, num_envs, toll=1.0, length=None):
        super().__init__(num_envs)
        self.length, self.tolls, self.steps = length, np.full(num_envs, float(toll)), np.zeros(num_envs)

    def set_task(self, params, slots):
        self.tolls[slots] = params["toll"]

    def reset_slots(self, slots):
        self.steps[slots] = 0
        return np.zeros((len(slots), 1), np.float32)

    def step_slots(self, actions):
        self.steps += 1
        ends = self.steps == self.length if self.length else self.random(None, 1)[:, 0] < 1 / 50
        info = {"paid": self.steps * self.tolls}
        return np.zeros((self.num_envs, 1), np.float32), -self.tolls, ends, np.zeros_like(ends), info


class SharedToll(Toll):
    """All slots have one task."""

    def set_task(self, params):
        self.tolls[:] = params["toll"]


class Uneven(gymnasium.Env):
    """Pays 1 a step. The first slot's episodes last 40 steps, and those of the others 2."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, env_config):
        self.length = 2 if env_config.vector_index else 40

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == self.length, False, {"steps": self.steps}


class ZeroSum(rlops.BatchedMultiAgentEnv):
    """The hero takes 3 from the rival in each episode."""

    observation_spaces = dict.fromkeys(("rival", "hero"), spaces.Box(0, 1, (1,)))
    action_spaces = dict.fromkeys(("rival", "hero"), spaces.Discrete(2))
    max_episode_steps = 3

    def reset_slots(self, slots):
        return dict.fromkeys(self.action_spaces, np.zeros((len(slots), 1), np.float32))

    def step_slots(self, actions):
        one = np.ones(self.num_envs)
        return self.reset_slots(one), {"rival": -one, "hero": one}, one < 0
