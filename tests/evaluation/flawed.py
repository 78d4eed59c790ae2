"""Envs with one flaw each, and their sound originals."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import rlops

BOX = spaces.Box(-100, 100, (2,))


class Walk(gymnasium.Env):
    observation_space = BOX
    action_space = spaces.Discrete(2)

    def __init__(self, flaw=None):
        self.flaw = flaw
        self.fixed = np.random.default_rng(0)
        self.pace = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        generators = {"global": np.random, "unseeded": np.random.default_rng(), "fixed": self.fixed}
        self.place, self.t = generators.get(self.flaw, self.np_random).random(2), 0
        return self.look() if self.flaw == "old_reset" else (self.look(), {})

    def step(self, action):
        self.place += (action - 0.5) * self.pace
        self.t += 1
        late = self.t == 7
        if self.flaw == "raises" and late:
            raise KeyError("no such square")
        if self.flaw == "old_step":
            return self.look(), 1.0, False, {}
        reward = {"inf_reward": np.inf, "two_rewards": np.ones(2)}.get(self.flaw, 1.0) if late else 1.0
        info = {"action_mask": np.array([not late, 0])} if self.flaw == "mask" else {}
        return self.look(), reward, False, self.t == 10, info

    def look(self):
        seen = self.place.astype(np.float32)
        late = {"undefined": seen * np.nan, "outside": seen + 500} if self.t == 7 else {}
        always = {"longer": np.zeros(3, np.float32), "column": seen[:, None], "double": self.place.copy()}
        return (late | always).get(self.flaw, seen)


class OnTheClass(Walk):
    board: ClassVar = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board[:] = self.place
        self.place = self.board
        return self.look(), {}


_ONLY = Walk()


def only_one():
    return _ONLY


class Tasked(Walk):
    def set_task(self, params):
        if self.flaw != "deaf":
            self.pace = params["pace"]


class Walks(rlops.BatchedEnv):
    observation_space = BOX
    action_space = spaces.Discrete(2)

    def __init__(self, num_envs, flaw=None):
        super().__init__(5 if flaw == "five" else num_envs)
        self.flaw = flaw
        self.place = np.zeros((self.num_envs, 2), np.float32)

    def seed_slots(self, seeds):
        super().seed_slots(seeds)
        self.noise = np.random.default_rng(seeds)

    def reset_slots(self, slots):
        if self.flaw == "resets_all":
            self.place[:] = 0
        self.place[slots] = self.random(slots[:1] if self.flaw == "one_draw" else slots, 2)
        return self.place[slots]

    def step_slots(self, actions):
        moves = actions.mean() if self.flaw == "mixes" else actions[:, None]
        self.place += moves - 0.5
        if self.flaw == "one_generator":
            self.place += self.noise.random(self.place.shape) / 10
        return self.place, np.ones(self.num_envs), np.abs(self.place[:, 0]) > 3


class Counters(VectorEnv):
    """Resets as `does` says, and declares `says`."""

    def __init__(self, num_envs, does, says=None, reward=1.0, final=True):
        self.num_envs, self.does, self.reward, self.final = num_envs, does, reward, final
        self.metadata = {"autoreset_mode": AutoresetMode[says]} if says else {}
        self.single_observation_space, self.single_action_space = BOX, spaces.Discrete(2)
        self.count = np.zeros((num_envs, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[options["reset_mask"] if options and self.does == "DISABLED" else slice(None)] = 0
        return self.count.copy(), {}

    def step(self, actions):
        resetting = (self.count[:, 0] >= 5) & (self.does == "NEXT_STEP")
        self.count += 1 + actions[:, None]
        self.count[resetting] = 0
        ended, info = self.count[:, 0] >= 5, {}
        if self.does == "SAME_STEP":
            info = {"final_obs": self.count.copy()} if self.final and ended.any() else {}
            self.count[ended] = 0
        return self.count.copy(), self.reward * ~resetting, ended, np.zeros_like(ended), info
