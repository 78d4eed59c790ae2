"""The env's step is a neural network. One copy of it steps all 64 slots in one forward pass.

rlops launch env=batched env.target=examples/network_env.py:NetworkEnv parallel=vector
"""

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.env.vector_env import VectorEnv
from torch import nn

SLOTS, SIZE, LENGTH = 64, 6, 25


class NetworkEnv(VectorEnv):
    """Steer the state to the origin."""

    def __init__(self):
        super().__init__(spaces.Box(-np.inf, np.inf, (SIZE,)), spaces.Box(-1, 1, (2,)), SLOTS)
        self.network = nn.Sequential(nn.Linear(SIZE + 2, 512), nn.Tanh(), nn.Linear(512, SIZE))
        self.states, self.steps = np.zeros((SLOTS, SIZE), np.float32), np.zeros(SLOTS, int)

    def vector_reset(self, *, seeds=None, options=None):
        return [self.reset_at(index)[0] for index in range(SLOTS)], [{}] * SLOTS

    def reset_at(self, index=None, *, seed=None, options=None):
        self.states[index], self.steps[index] = np.random.normal(size=SIZE), 0
        return self.states[index], {}

    def vector_step(self, actions):
        inputs = torch.from_numpy(np.hstack([self.states, np.stack(actions)]))
        self.states = 0.9 * self.states + self.network(inputs).detach().numpy()
        self.steps += 1
        rewards = -np.linalg.norm(self.states, axis=1)
        return list(self.states), list(rewards), [False] * SLOTS, list(self.steps == LENGTH), [{}] * SLOTS
