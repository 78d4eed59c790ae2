"""Envs and hooks whose right answers are known."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from pettingzoo import AECEnv

from rlops import BatchedEnv

SHORT, LONG = 2, 40
ONE_NUMBER = spaces.Box(-100, 100, (1,))


class Mix(gymnasium.Env):
    """An even seed gives a short episode and an odd one a long one. Each step earns 1."""

    observation_space, action_space = ONE_NUMBER, spaces.Discrete(2)

    def __init__(self, env_config=None, flaw=None):
        self.context, self.flaw, self.length = env_config, flaw, SHORT

    def reset(self, *, seed=None, options=None):
        self.t = 0
        if seed is not None:
            self.length = LONG if seed % 2 else SHORT
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        if self.flaw == "raises":
            raise KeyError("no such gear")
        observation = np.full(1, np.nan if self.flaw == "observation" else self.t, np.float32)
        over = self.t == self.length and self.flaw != "endless"
        return observation, np.nan if self.flaw == "reward" else 1.0, over, False, {"t": self.t}


def mix_vector(num_envs, mode):
    return SyncVectorEnv([Mix] * num_envs, autoreset_mode=AutoresetMode[mode])


class MixBatch(BatchedEnv):
    """As `Mix`, times a prize that all slots share. It must never be stepped past an episode's end."""

    observation_space, action_space = ONE_NUMBER, spaces.Discrete(2)

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.t, self.prize = np.zeros(num_envs), 1.0

    def seed_slots(self, seeds):
        self.lengths = np.where(seeds % 2, LONG, SHORT)

    def reset_slots(self, slots):
        self.t[slots] = 0
        return self.t[slots, None]

    def step_slots(self, actions):
        assert (self.t < self.lengths).all()
        self.t += 1
        return self.t[:, None], np.full(self.num_envs, self.prize), self.t == self.lengths


class TwoFixedSlots(VectorEnv):
    """It takes one seed and no count. Slot 0 plays short episodes and slot 1 long ones."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    num_envs, single_observation_space, single_action_space = 2, ONE_NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros((2, 1), np.float32)
        return self.t, {}

    def step(self, actions):
        final = self.t + 1
        over = final[:, 0] == [SHORT, LONG]
        self.t = final * ~over[:, None]
        return self.t, np.ones(2), over, np.zeros(2, bool), {"final_obs": final}


class Noisy(gymnasium.Env):
    """Draws from its own generator and all three global ones, and pays for the action."""

    observation_space, action_space = spaces.Box(-9, 9, (3,)), spaces.Box(-2, 5, (2,))

    def __init__(self, env_config):
        self.context = env_config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 30)
        return self._look(), {}

    def step(self, action):
        self.left -= 1
        return self._look(), float(action.sum()), self.left == 0, False, {}

    def _look(self):
        return np.float32([random.random(), np.random.rand(), torch.rand(1).item()])


class Script(gymnasium.Env):
    """Shows the same observations in every episode, and notes the actions that it is given."""

    LENGTH = 12
    KINDS: ClassVar = {
        "plain": (spaces.Box(40, 60, (3,)), spaces.Discrete(4, start=-1)),
        "continuous": (
            spaces.Box(-3, 3, (3,), np.float64),
            spaces.Box(np.float32([-2, 10]), np.float32([6, 11])),
        ),
        "mask_in_info": (spaces.Discrete(6, start=2), spaces.MultiDiscrete([2, 3])),
        "mask_in_observation": (
            spaces.Dict(
                action_mask=spaces.MultiBinary(5), cell=spaces.MultiDiscrete([3, 2]), speed=ONE_NUMBER
            ),
            spaces.Discrete(5),
        ),
        "image": (spaces.Box(0, 255, (3, 12, 12), np.uint8), spaces.Discrete(4)),
    }

    def __init__(self, kind="plain"):
        self.kind, self.actions, self.level = kind, [], 0
        self.observation_space, self.action_space = self.KINDS[kind]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show(0)

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.t += 1
        observation, info = self.show(self.t)
        return observation, 0.0, self.t == self.LENGTH, False, info

    def show(self, t):
        self.observation_space.seed(t)
        observation = self.observation_space.sample()
        if self.kind == "mask_in_observation":
            observation["action_mask"] = np.int8(np.arange(5) % 3 == t % 3)
        masks = np.int8([t % 2, 1 - t % 2]), np.int8(np.arange(3) != t % 3)
        return observation, {"action_mask": masks} if self.kind == "mask_in_info" else {}


class Turns(AECEnv):
    """Five moves, taken in turn. Each earns its maker 1."""

    possible_agents: ClassVar = ["first", "second"]

    def observation_space(self, agent):
        return ONE_NUMBER

    def action_space(self, agent):
        return spaces.Discrete(5)

    def observe(self, agent):
        return np.float32([self.moves % 3 - 1])

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "first", 0
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if action is None:
            self.agents = []
            return
        self.moves += 1
        self.rewards = {agent: float(agent == self.agent_selection) for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.moves == 5)
        self.truncations = dict.fromkeys(self.agents, False)
        self.agent_selection = self.agents[self.moves % 2]


class Stuck(Mix):
    """Starts a process of its own, says so in `folder`, and never finishes its first step."""

    def __init__(self, folder, env_config):
        super().__init__(env_config)
        self.folder = Path(folder)

    def step(self, action):
        subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"])
        (self.folder / f"stuck-{os.getpid()}").touch()
        time.sleep(300)


class Talkative(Mix):
    """Prints its password when it is closed."""

    def __init__(self, password=None):
        super().__init__()
        self.password = password

    def close(self):
        print("logging out with", self.password)


CALLS = []


def note(env, step):
    CALLS.append((env, getattr(env, "t", None), step))


def place(env, step):
    return {"worker": np.array([env.context.worker_index, env.context.num_workers]), "left": env.left}


def break_late(env, step):
    if (step.episode, step.t) == (1, 1):
        raise ValueError("the hook's own fault")


def die(env, step):
    if env.context.worker_index == 2:
        os.kill(os.getpid(), signal.SIGKILL)


def one_argument(step):
    pass
