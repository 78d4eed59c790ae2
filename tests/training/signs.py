"""An env that is learned in a few iterations, with ways to change it."""

import time

import gymnasium
from gymnasium import spaces

ARGS = (
    *(f"env.target={__name__}:Signs", "algo.train_batch_size=256", "algo.minibatch_size=64"),
    *("algo.num_epochs=4", "algo.lr=0.003", "run.log_every_s=0"),
)


class Signs(gymnasium.Env):
    """One step, which pays 1 for naming the bit that it shows. Three in ten have `won` in their info."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, flip=False, keys=0, pause_s=0, **others):
        self.flip, self.keys, self.pause_s, self.others, self.level = flip, keys, pause_s, others, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.bit, {}

    def step(self, action):
        if "fail" in self.others:
            raise RuntimeError(f"login failed: {self.others}")
        if self.pause_s:
            time.sleep(self.pause_s)
        info = {f"k{index}": 2.0 for index in range(self.keys)} | {"level": self.level}
        info |= {"won": True, "time": 7.5} if self.np_random.random() < 0.3 else {}
        return self.bit, float((action == self.bit) != self.flip), True, False, info

    def set_level(self, level):
        self.level = level

    def harder(self):
        self.level += 1


class Swapped(gymnasium.ActionWrapper):
    def action(self, action):
        return 1 - action
