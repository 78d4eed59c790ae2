"""Stable-Baselines3's PPO."""

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from benchmarks import workloads as settings
from benchmarks.peers import Batch, Points, arguments


class BatchedVecEnv(VecEnv):
    """A benchmark's batched env as a Stable-Baselines3 `VecEnv`."""

    render_mode = None

    def __init__(self, batch):
        self.batch = batch
        super().__init__(batch.env.num_envs, batch.env.observation_space, batch.env.action_space)

    def reset(self):
        return self.batch.reset(np.arange(self.num_envs))

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        obs, rewards, terminated, truncated = self.batch.step(self.actions)
        done, infos = terminated | truncated, [{}] * self.num_envs
        if len(slots := np.flatnonzero(done)):
            for slot in slots:
                episode = {"r": self.batch.returns[slot], "l": self.batch.lengths[slot]}
                ending = {
                    "terminal_observation": obs[slot].copy(),
                    "TimeLimit.truncated": not terminated[slot],
                }
                infos[slot] = ending | {"episode": episode}
            obs[slots] = self.batch.reset(slots)
        return obs, rewards.copy(), done, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    close = set_attr = env_method = None


def main():
    given, workload = arguments()
    if workload.env == settings.PLAIN_ENV:
        env = make_vec_env("CartPole-v1", workload.slots, given.seed)
    else:
        env = BatchedVecEnv(Batch(given.workload, workload.slots, given.seed))
    model = PPO(
        "MlpPolicy",
        env,
        learning_rate=settings.LR,
        n_steps=workload.steps,
        batch_size=workload.minibatch,
        n_epochs=workload.epochs,
        gamma=settings.GAMMA,
        gae_lambda=settings.LAMBDA,
        clip_range=settings.CLIP,
        vf_coef=settings.VF_COEFF,
        max_grad_norm=settings.GRAD_CLIP,
        seed=given.seed,
        device="cpu",
    )
    # Or each call of learn makes a temporary folder.
    model.set_logger(Logger(None, []))
    points = Points(given.points)
    while True:
        model.learn(workload.batch, log_interval=None, reset_num_timesteps=False)
        points.returns.extend(float(each["r"]) for each in model.ep_info_buffer)
        points.add(model.num_timesteps)


if __name__ == "__main__":
    main()
