"""Envs of other libraries, each with a loop that steps it by hand, as its own manual says to.

A loop yields (slot, agent, observation, reward, next observation, terminated, truncated).
"""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.env.vector_env import VectorEnv

# A pole that is pushed one way falls after 8 to 10 steps, so episodes end in both ways.
LIMIT = 9


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=LIMIT)


def single_by_hand(envs, seed, act, steps):
    for slot, env in enumerate(envs):
        obs, _ = env.reset(seed=seed + slot)
        for _ in range(steps):
            following, reward, terminated, truncated, _ = env.step(act(obs))
            yield slot, "agent", obs, reward, following, terminated, truncated
            obs = env.reset()[0] if terminated or truncated else following


def sb3(num_envs, stacked=False):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    env = DummyVecEnv([cartpole] * num_envs)
    return VecFrameStack(env, 2) if stacked else env


def sb3_by_hand(env, seed, act, steps):
    env.seed(seed)
    obs = env.reset().copy()
    for _ in range(steps):
        following, rewards, done, infos = env.step(np.array([act(each) for each in obs]))
        for slot, info in enumerate(infos):
            last, cut = info.get("terminal_observation", following[slot]), info["TimeLimit.truncated"]
            yield slot, "agent", obs[slot], rewards[slot], last.copy(), done[slot] and not cut, cut
        obs = following.copy()


def pool(num_envs, seed):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed, max_episode_steps=LIMIT)


def pool_by_hand(env, seed, act, steps):
    obs, over = env.reset()[0], np.zeros(len(env), bool)
    for _ in range(steps):
        following, rewards, terminated, truncated, _ = env.step(np.array([act(each) for each in obs]))
        for slot in np.flatnonzero(~over):
            yield slot, "agent", obs[slot], rewards[slot], following[slot], terminated[slot], truncated[slot]
        obs, over = following, terminated | truncated


def torch_rl(num_envs):
    from torchrl.envs import GymEnv, SerialEnv

    return SerialEnv(num_envs, lambda: GymEnv("CartPole-v1", max_episode_steps=LIMIT))


def torch_rl_by_hand(env, seed, act, steps):
    env.set_seed(seed)
    data = env.reset()
    for _ in range(steps):
        obs = data["observation"].clone()
        data["action"] = torch.nn.functional.one_hot(torch.tensor([act(each) for each in obs]), 2)
        stepped, data = env.step_and_maybe_reset(data)
        for slot, each in enumerate(stepped["next"].clone()):
            results = (each[key] for key in ("reward", "observation", "terminated", "truncated"))
            yield slot, "agent", obs[slot], *results


def swarm(num_envs, dict_spaces=False, flags=False):
    import vmas

    options = {"dict_spaces": dict_spaces, "terminated_truncated": flags}
    return vmas.make_env("navigation", num_envs, "cpu", n_agents=2, max_steps=LIMIT, **options)


def swarm_by_hand(env, seed, act, steps):
    obs = env.reset(seed=seed)
    for _ in range(steps):
        chosen = [act({agent: rows[slot] for agent, rows in obs.items()}) for slot in range(env.num_envs)]
        actions = {agent: torch.tensor(np.stack([each[agent] for each in chosen])) for agent in obs}
        following, rewards, terminated, truncated, _ = env.step(actions)
        assert not terminated.any(), "these seeds end every episode by its time limit"
        for slot in range(env.num_envs):
            for agent in obs:
                results = rewards[agent][slot], following[agent][slot], False, truncated[slot]
                yield slot, agent, obs[agent][slot], *results
        obs = env.reset() if truncated.all() else following


class OldVector(VectorEnv):
    """RLlib's VectorEnv of 2022 gave four lists, and that of 2023 five."""

    def __init__(self, num_envs, four=False):
        self.envs, self.four = [cartpole() for _ in range(num_envs)], four
        super().__init__(self.envs[0].observation_space, self.envs[0].action_space, num_envs)

    def get_sub_environments(self):
        return self.envs

    def vector_reset(self, *, seeds=None, options=None):
        pairs = [env.reset(seed=seeds and seeds[slot]) for slot, env in enumerate(self.envs)]
        return [obs for obs, _ in pairs] if self.four else tuple(map(list, zip(*pairs, strict=True)))

    def reset_at(self, index=None):
        pair = self.envs[index].reset()
        return pair[0] if self.four else pair

    def vector_step(self, actions):
        rows = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        if self.four:
            rows = [
                (o, r, end or cut, {"TimeLimit.truncated": cut and not end}) for o, r, end, cut, _ in rows
            ]
        return tuple(map(list, zip(*rows, strict=True)))


def old_gym():
    import gym

    class Old(gym.Env):
        """CartPole with the calls of gym 0.21."""

        observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)

        def __init__(self):
            self.inner, self.next_seed = cartpole(), None

        def seed(self, seed):
            self.next_seed = seed

        def reset(self):
            seed, self.next_seed = self.next_seed, None
            return self.inner.reset(seed=seed)[0]

        def step(self, action):
            obs, reward, end, cut, _ = self.inner.step(action)
            return obs, reward, end or cut, {"TimeLimit.truncated": cut and not end}

    return Old()


class Arms:
    """A torch simulator that resets within its step. Slot i falls at step 4 + 3i, or times out at 8."""

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.t, self.x = torch.zeros(num_envs), torch.zeros(num_envs)

    def look(self):
        own = torch.stack([self.t, self.x], 1)
        return {"critic": torch.arange(self.num_envs)[:, None].float(), "policy": own}

    def start(self):
        self.t, self.x = torch.zeros(self.num_envs), torch.zeros(self.num_envs)
        return self.look()

    def advance(self, actions):
        self.t, self.x = self.t + 1, self.x + actions[:, 0]
        fell, late = self.t == 4 + 3 * torch.arange(self.num_envs), self.t == 8
        last, reward = self.look(), self.x.clone()
        self.t[fell | late] = self.x[fell | late] = 0
        return self.look(), reward, fell, late, last


def arms_by_hand(num_envs, act, steps, gives_last):
    env = Arms(num_envs)
    obs = env.start()
    for _ in range(steps):
        rows = [{key: each[slot] for key, each in obs.items()} for slot in range(num_envs)]
        obs, rewards, fell, late, last = env.advance(torch.tensor(np.stack([act(row) for row in rows])))
        for slot, row in enumerate(rows):
            is_known = gives_last or not (fell[slot] or late[slot])
            following = {key: each[slot] for key, each in last.items()} if is_known else row
            yield slot, "agent", row, rewards[slot], following, fell[slot], late[slot]


def _unbounded(size):
    return spaces.Box(-np.inf, np.inf, (size,))


class IsaacLab(gymnasium.Env):
    is_vector_env = True
    single_observation_space = spaces.Dict(policy=_unbounded(2), critic=_unbounded(1))
    single_action_space = _unbounded(1)

    def __init__(self, num_envs):
        self.num_envs, self.arms = num_envs, Arms(num_envs)

    def reset(self, *, seed=None, options=None):
        return self.arms.start(), {}

    def step(self, actions):
        return *self.arms.advance(actions)[:4], {"log": {"Episode/height": torch.tensor(1.5)}}


class ManiSkill(gymnasium.vector.VectorEnv):
    single_observation_space = IsaacLab.single_observation_space
    single_action_space = IsaacLab.single_action_space

    def __init__(self, num_envs):
        self.num_envs, self.arms = num_envs, Arms(num_envs)

    def reset(self, *, seed=None, options=None):
        return self.arms.start(), {}

    def step(self, actions):
        obs, rewards, fell, late, last = self.arms.advance(actions)
        ended = fell | late
        final = {"final_observation": last, "_final_observation": ended, "final_info": {"success": late}}
        return obs, rewards, fell, late, final if ended.any() else {}


class RslRl:
    num_actions, max_episode_length = 1, 8

    def __init__(self, num_envs):
        self.num_envs, self.arms = num_envs, Arms(num_envs)

    def get_observations(self):
        return self.arms.look()

    def reset(self):
        self.arms.start()

    def step(self, actions):
        obs, rewards, fell, late, _ = self.arms.advance(actions)
        return obs, rewards, (fell | late).long(), {"time_outs": late}
