"""A VectorEnv of five envs keeps one core busy. With workers, each core steps a copy of it.

rlops launch env=batched env.target=examples/five_envs.py:FiveEnvs parallel=workers
"""

import gymnasium
from ray.rllib.env.vector_env import VectorEnv


class FiveEnvs(VectorEnv):
    def __init__(self):
        self.envs = [gymnasium.make("CartPole-v1") for _ in range(5)]
        super().__init__(self.envs[0].observation_space, self.envs[0].action_space, len(self.envs))

    def get_sub_environments(self):
        return self.envs

    def vector_reset(self):
        return [env.reset()[0] for env in self.envs]

    def reset_at(self, index):
        return self.envs[index].reset()[0]

    def vector_step(self, actions):
        observations, rewards, dones, infos = [], [], [], []
        for env, action in zip(self.envs, actions, strict=True):
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            rewards.append(reward)
            dones.append(terminated or truncated)
            infos.append({"TimeLimit.truncated": truncated})
        return observations, rewards, dones, infos
