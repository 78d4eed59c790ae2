"""Small envs whose right transitions are known, in every shape that users bring."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo import AECEnv, ParallelEnv

import rlops


def box(size):
    return spaces.Box(-np.inf, np.inf, (size,))


class Walk(gymnasium.Env):
    """Shows [first seed, episode, step, position, task] in one reused buffer. Ends either way, at random."""

    observation_space = box(5)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.buffer = np.zeros(5, np.float32)
        self.level = 0

    def set_task(self, params):
        self.level = params["level"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.buffer[:2] = seed % 2**20, -1
        self.buffer[1:] = self.buffer[1] + 1, 0, self.np_random.normal(), self.level
        return self.buffer, {}

    def step(self, action):
        self.buffer[2:] = (
            self.buffer[2] + 1,
            self.buffer[3] + int(action) - self.np_random.random(),
            self.level,
        )
        return self.buffer, float(self.buffer[3]), self.np_random.random() < 0.15, self.buffer[2] >= 6, {}


class TorchVectorWalk(VectorWrapper):
    """As GPU simulators do it: tensors, and the last observations as one batch."""

    def __init__(self, num_envs, declared=True):
        super().__init__(wrapped_walk(num_envs))
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if declared else {}

    def reset(self, *, seed=None, options=None):
        return torch.from_numpy(self.env.reset(seed=seed)[0]), {}

    def step(self, actions):
        *results, info = self.env.step(actions.numpy())
        final = torch.tensor(results[0])
        for slot in np.flatnonzero(info.get("_final_obs", [])):
            final[slot] = torch.tensor(info["final_obs"][slot])
        return *map(torch.from_numpy, results), {"final_obs": final}


class CopyingWalk(Walk):
    """Gymnasium's same-step mode keeps the env's own buffer as `final_obs`, and then resets it."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation.copy(), *rest


def vector_walk(num_envs, mode="NextStep"):
    return SyncVectorEnv([Walk] * num_envs, copy=False, autoreset_mode=AutoresetMode(mode))


def wrapped_walk(num_envs):
    return VectorWrapper(
        SyncVectorEnv([CopyingWalk] * num_envs, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    )


class BatchedWalk(rlops.BatchedEnv):
    observation_space, action_space, max_episode_steps = Walk.observation_space, Walk.action_space, 6

    def __init__(self, num_envs, tensors=False):
        super().__init__(num_envs)
        self.walks = [Walk() for _ in range(num_envs)]
        self.buffer = np.zeros((num_envs, 5), np.float32)
        self.convert = torch.from_numpy if tensors else np.asarray

    def seed_slots(self, seeds):
        self.seeds = dict(enumerate(seeds.tolist()))

    def set_task(self, params, slots):
        for slot in slots:
            self.walks[slot].set_task(params)

    def reset_slots(self, slots):
        return self.convert(
            np.stack([self.walks[slot].reset(seed=self.seeds.pop(slot, None))[0] for slot in slots])
        )

    def step_slots(self, actions):
        assert isinstance(actions, type(self.convert(self.buffer)))
        self.buffer[:], rewards, terminated, *_ = zip(
            *map(Walk.step, self.walks, actions.tolist()), strict=True
        )
        return self.convert(self.buffer), self.convert(np.array(rewards)), self.convert(np.array(terminated))


class OneTaskWalk(BatchedWalk):
    def set_task(self, params):
        super().set_task(params, range(self.num_envs))


AGENTS = ("early", "steady", "late")
PRESENT = {"early": range(3), "steady": range(6), "late": range(2, 6)}
"""The steps at which each agent acts. The first terminates, and the slot is then truncated."""


def code(slot, agent, step):
    return slot * 100.0 + AGENTS.index(agent) * 10 + step


class Relay(ParallelEnv):
    """Observations and rewards spell out their slot, agent and step."""

    possible_agents = AGENTS

    def __init__(self, env_config):
        self.slot = env_config.vector_index

    def observation_space(self, agent):
        return box(2 if agent == "late" else 1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def show(self, agents):
        self.agents = [agent for agent in AGENTS if self.t in PRESENT[agent]]
        shown = {*agents, *self.agents}
        return {
            each: np.full(self.observation_space(each).shape, code(self.slot, each, self.t)) for each in shown
        }

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.show(()), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards = {agent: code(self.slot, agent, self.t) for agent in actions}
        self.t += 1
        return self.show(actions), rewards, {"early": self.t == 3}, dict.fromkeys(actions, self.t == 6), {}


def rllib_relay(env_config):
    from ray.rllib.env import MultiAgentEnv

    class RllibRelay(MultiAgentEnv):
        def __init__(self):
            self.inner = Relay(env_config)
            self.possible_agents = list(AGENTS)
            self.observation_spaces = {agent: self.inner.observation_space(agent) for agent in AGENTS}
            self.action_spaces = {agent: self.inner.action_space(agent) for agent in AGENTS}

        def reset(self, *, seed=None, options=None):
            return self.inner.reset()

        def step(self, actions):
            observations, rewards, terminated, _, infos = self.inner.step(actions)
            return observations, rewards, terminated, {"__all__": self.inner.t == 6}, infos

    return RllibRelay()


class BatchedRelay(rlops.BatchedMultiAgentEnv):
    max_episode_steps = 6

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.observation_spaces = {agent: box(2 if agent == "late" else 1) for agent in AGENTS}
        self.action_spaces = dict.fromkeys(AGENTS, spaces.Discrete(2))
        self.t = np.zeros(num_envs)

    def show(self, slots):
        codes = {agent: code(slots, agent, self.t[slots]) for agent in AGENTS}
        return {
            agent: np.repeat(codes[agent][:, None], space.shape[0], 1)
            for agent, space in self.observation_spaces.items()
        }

    def turns(self):
        return {agent: self.t >= PRESENT[agent].start for agent in AGENTS}

    def reset_slots(self, slots):
        self.t[slots] = 0
        return self.show(slots)

    def step_slots(self, actions):
        slots = np.arange(self.num_envs)
        assert all((self.acting[agent] == np.isin(self.t, PRESENT[agent])).all() for agent in AGENTS)
        rewards = {agent: code(slots, agent, self.t) * self.acting[agent] for agent in AGENTS}
        self.t += 1
        return self.show(slots), rewards, {agent: (self.t == 3) & (agent == "early") for agent in AGENTS}


class Turns(AECEnv):
    """Three agents move in turn for 7 moves. Move t pays 2**t to everyone, so a sum names its moves."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.t], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, list(self.possible_agents), "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.rewards = dict.fromkeys(self.agents, 2.0**self.t)
        self.t += 1
        self.terminations = dict.fromkeys(self.agents, self.t == 7)
        self.agent_selection = self.agents[self.t % 3]


class Recall(rlops.BatchedEnv):
    """A cue shows on the first step alone, and the action on the fifth must repeat it."""

    observation_space, action_space = box(2), spaces.Discrete(2)

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.cue, self.t = np.zeros(num_envs), np.zeros(num_envs)

    def reset_slots(self, slots):
        self.cue[slots], self.t[slots] = self.random(slots) < 0.5, 0
        return np.stack([self.cue[slots] * 2 - 1, self.t[slots]], 1)

    def step_slots(self, actions):
        self.t += 1
        return np.stack([self.t * 0, self.t == 4], 1), (self.t == 5) & (actions == self.cue), self.t == 5


class Spot(gymnasium.Env):
    """Which half of the image is lit?"""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(12, 12, 3)):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.image = np.zeros(self.observation_space.shape, np.uint8)
        self.image[:, self.side * 6 : self.side * 6 + 6] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.side), True, False, {}


class Picky(gymnasium.Env):
    """Raises on an illegal action. The highest legal one pays most."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def show(self):
        self.top = int(self.np_random.integers(4))
        return self.top, {"action_mask": (np.arange(4) <= self.top).astype(np.int8)}

    def step(self, action):
        assert action <= self.top, "illegal action"
        reward, self.t = float(action == self.top), self.t + 1
        observation, info = self.show()
        return observation, reward, False, self.t == 4, info


class Noise(rlops.BatchedEnv):
    """Observations from N(100, 10)."""

    observation_space, action_space, max_episode_steps = box(3), spaces.Box(-1, 1, (1,)), 20

    def reset_slots(self, slots):
        return np.random.normal(100, 10, (len(slots), 3))

    def step_slots(self, actions):
        return self.reset_slots(range(self.num_envs)), -(actions[:, 0] ** 2), np.zeros(self.num_envs)
