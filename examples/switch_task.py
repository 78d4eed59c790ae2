"""Old gym's calls, and a switch_task() with no argument. All workers change task together, between episodes.

rlops launch env.target=examples/switch_task.py:TwoEnds algo=dqn tasks=phases \
    '+tasks.pool={right:{},left:{}}' tasks.observe=true tasks.steps=512 tasks.repeat=true
"""

from gymnasium import spaces


class TwoEnds:
    """A corridor of seven cells, with the prize at one end."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(2)

    def __init__(self):
        self.prize = 6

    def switch_task(self):
        self.prize = 6 - self.prize

    def reset(self):
        self.cell = 3
        return self.cell

    def step(self, action):
        self.cell += 1 if action else -1
        return self.cell, float(self.cell == self.prize), self.cell in (0, 6), {}
