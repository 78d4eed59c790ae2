"""Stable-Baselines3's PPO on a Gymnasium id, with its default settings or those of RL Baselines3 Zoo."""

import argparse
import json
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from benchmarks.peers import Points

# The Zoo anneals over a whole Atari run, of which a benchmark takes only the start.
ATARI_STEPS = 10_000_000


class Curve(BaseCallback):
    def __init__(self, path):
        super().__init__()
        self.points = Points(path)

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.points.returns.clear()
        self.points.returns.extend(float(each["r"]) for each in self.model.ep_info_buffer)
        self.points.add(self.num_timesteps)


def defaults(given):
    return PPO("MlpPolicy", VecNormalize(make_vec_env(given.env, seed=given.seed)), seed=given.seed)


def hopper(given):
    network = {
        "log_std_init": -2,
        "ortho_init": False,
        "activation_fn": torch.nn.ReLU,
        "net_arch": [256, 256],
    }
    return PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(given.env, seed=given.seed), gamma=0.999),
        learning_rate=9.80828e-05,
        n_steps=512,
        batch_size=32,
        n_epochs=5,
        gamma=0.999,
        gae_lambda=0.99,
        ent_coef=0.00229519,
        vf_coef=0.835671,
        max_grad_norm=0.7,
        policy_kwargs=network,
        seed=given.seed,
    )


def atari(given):
    import ale_py  # noqa: F401

    def annealed(first):
        return lambda left: first * (1 - (1 - left) * given.steps / ATARI_STEPS)

    env = VecFrameStack(make_atari_env(given.env, 8, given.seed), 4)
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01, "seed": given.seed}
    return PPO("CnnPolicy", env, annealed(2.5e-4), clip_range=annealed(0.1), **settings)


def main():
    settings = {each.__name__: each for each in (defaults, hopper, atari)}
    parser = argparse.ArgumentParser()
    parser.add_argument("settings", choices=settings)
    parser.add_argument("--points", type=Path, required=True, help="a file like a run's metrics.jsonl")
    parser.add_argument("--env", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=0, help="greedy ones at the end, for summary.json")
    given = parser.parse_args()
    torch.set_num_threads(1)
    model = settings[given.settings](given)
    model.learn(given.steps, Curve(given.points), log_interval=None)
    if given.episodes:
        model.env.training = False
        mean, _ = evaluate_policy(model, model.env, given.episodes)
        given.points.with_name("summary.json").write_text(json.dumps({"return_mean": float(mean)}))


if __name__ == "__main__":
    main()
