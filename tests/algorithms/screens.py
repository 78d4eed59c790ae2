"""Envs whose frames are noise, so that only stacking makes one repeat."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rlops


class Screen(rlops.BatchedEnv):
    """Stacks its own frames on `axis`, if given one. Episodes terminate at random, or are truncated."""

    action_space = spaces.Discrete(2)
    max_episode_steps = 9

    def __init__(self, num_envs, shape=(32, 33), axis=None, depth=4, dtype="uint8", in_dict=False, ends=0.1):
        super().__init__(num_envs)
        self.shape, self.axis, self.dtype, self.in_dict, self.ends = tuple(shape), axis, dtype, in_dict, ends
        self.stack = np.zeros((num_envs, 1 if axis is None else depth, *shape), dtype)
        box = spaces.Box(0, 255, self.image().shape[1:], np.dtype(dtype))
        parts = {"aim": spaces.Box(0, 1, (3,)), "image": box, "speed": spaces.Box(0, 1, (2,))}
        self.observation_space = spaces.Dict(parts) if in_dict else box

    def seed_slots(self, seeds):
        self.noise = np.random.default_rng(seeds)

    def frames(self, count):
        return self.noise.integers(0, 256, (count, 1, *self.shape), np.uint8).astype(self.dtype)

    def image(self):
        return {None: self.stack[:, 0], 0: self.stack, -1: np.moveaxis(self.stack, 1, -1)}[self.axis]

    def observe(self, slots):
        image = self.image()[slots]
        aim, speed = np.split(self.noise.random((len(image), 5), np.float32), [3], axis=1)
        return {"aim": aim, "image": image, "speed": speed} if self.in_dict else image

    def reset_slots(self, slots):
        self.stack[slots] = self.frames(len(slots))
        return self.observe(slots)

    def step_slots(self, actions):
        self.stack = np.concatenate([self.stack[:, 1:], self.frames(self.num_envs)], axis=1)
        rewards, ended = self.noise.random((2, self.num_envs))
        return self.observe(slice(None)), rewards, ended < self.ends


class TwoScreens(rlops.BatchedMultiAgentEnv):
    """Two agents, each with a screen of its own, that end together."""

    max_episode_steps = 7

    def __init__(self, num_envs, **options):
        self.screens = {name: Screen(num_envs, **options) for name in ("left", "right")}
        super().__init__(num_envs)
        self.observation_spaces = {name: each.observation_space for name, each in self.screens.items()}
        self.action_spaces = dict.fromkeys(self.screens, Screen.action_space)

    def seed_slots(self, seeds):
        for index, screen in enumerate(self.screens.values()):
            screen.seed_slots([*seeds, index])

    def reset_slots(self, slots):
        return {name: each.reset_slots(slots) for name, each in self.screens.items()}

    def step_slots(self, actions):
        left, right = (each.step_slots(None) for each in self.screens.values())
        return {"left": left[0], "right": right[0]}, {"left": left[1], "right": right[1]}, left[2]


class Atari(Screen):
    """Declares its space on the class, where a dry run can read it."""

    observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)

    def __init__(self, num_envs):
        super().__init__(num_envs, (84, 84), axis=-1)


class Halves(gymnasium.Env):
    """Pays for naming the lit half of the image. A continuous action names it by its sign."""

    def __init__(self, continuous, in_dict):
        image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
        self.observation_space = spaces.Dict(image=image, speed=spaces.Box(0, 1, (2,))) if in_dict else image
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.in_dict = in_dict

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, image = self.np_random.integers(2), np.zeros((8, 8, 3), np.uint8)
        image[4 * self.side : 4 * self.side + 4] = 255
        self.seen = {"image": image, "speed": self.np_random.random(2, np.float32)} if self.in_dict else image
        return self.seen, {}

    def step(self, action):
        return self.seen, float((np.sum(action) > 0) == self.side), True, False, {}
