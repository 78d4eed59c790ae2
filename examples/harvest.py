"""Four farmers share one harvest, which depends far more on everyone's soil than on anyone's work.

rlops launch env=multi_agent env.target=examples/harvest.py:Harvest policy.critic=central
"""

import numpy as np
from gymnasium import spaces

import rlops

FARMERS, JOBS, DAYS = [f"farmer_{index}" for index in range(4)], 4, 4


class Harvest(rlops.BatchedMultiAgentEnv):
    """Each sees the day's job, their own soil and the day. `info/right` is the share of jobs done right."""

    observation_spaces = dict.fromkeys(FARMERS, spaces.Box(-DAYS, DAYS, (JOBS + 2,)))
    action_spaces = dict.fromkeys(FARMERS, spaces.Discrete(JOBS))

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.soil = np.zeros((num_envs, len(FARMERS)), np.float32)
        self.jobs = np.zeros((num_envs, len(FARMERS)), np.int64)
        self.day = np.zeros(num_envs, np.float32)

    def state(self):
        return np.column_stack([self.soil, self.day])

    def reset_slots(self, slots):
        self.soil[slots], self.day[slots] = self.random(slots, len(FARMERS)) * 2 - 1, 0
        return self.new_jobs(slots)

    def step_slots(self, actions):
        right = (np.column_stack([actions[each] for each in FARMERS]) == self.jobs).mean(axis=1)
        harvest = right + 5 * self.soil.sum(axis=1)
        self.day += 1
        return self.new_jobs(np.arange(self.num_envs)), harvest, self.day >= DAYS, None, {"right": right}

    def new_jobs(self, slots):
        self.jobs[slots] = self.random(slots, len(FARMERS)) * JOBS
        jobs, soil, day = np.eye(JOBS)[self.jobs[slots]], self.soil[slots], self.day[slots]
        return {each: np.column_stack([jobs[:, i], soil[:, i], day]) for i, each in enumerate(FARMERS)}
