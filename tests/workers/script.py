"""A user's script with no `__main__` guard, which works in a thread. test_call_method.py runs it."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch

from rlops.autotune.tuner import choose_layout
from rlops.backends.local import LocalBackend
from rlops.config.targets import ObjectTarget, load_target
from rlops.envs.build import EnvShard
from rlops.plan.model import Capacity, Node
from rlops.workers.services import open_env, open_services
from tests.workers.support import NETWORK, WALK, planned

print("started", flush=True)
LOGS = Path(sys.argv[1])
SHARDED = "parallel.envs_per_worker=2 parallel.env_processes=2"


class Wind(Enum):
    EAST = 1
    WEST = 2


class Output(NamedTuple):
    state: torch.Tensor


class Double(torch.nn.Module):
    def forward(self, state):
        return Output(2 * state)


class Growth(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, model):
        self.model = model

    def reset(self, *, seed=None, options=None):
        self.state = torch.ones(1)
        return self.state.numpy(), {}

    def step(self, action):
        self.state = self.model(self.state).state
        return self.state.numpy(), 1.0, self.state.item() > 100, False, {}

    def opposite(self, wind):
        return Wind.WEST if wind is Wind.EAST else Wind.EAST


def with_own_classes(overrides):
    config, plan = planned(WALK, NETWORK, overrides)
    model = replace(config.env.model, target=ObjectTarget.of(Double))
    return replace(config, env=replace(config.env, target=ObjectTarget.of(Growth), model=model)), plan


def step_envs(overrides, name):
    config, plan = with_own_classes(f"{SHARDED} {overrides}")
    with open_services(config, plan, lambda: None) as services:
        model = services.worker_model(config, plan, "cpu")
        with closing(open_env(config, plan, EnvShard(2, seed=0), services, model)) as env:
            env.restart(np.arange(2), None)
            env.step([torch.zeros(2, dtype=torch.int64)])
            assert env.frame.obs[0].tolist() == [[2], [2]]
            assert env.call_method("opposite", (Wind.EAST,), {}) == [Wind.WEST] * 2
    print(name, flush=True)


def tune():
    sizes = "parallel.workers=1 parallel.envs_per_worker=1 algo.train_batch_size=256 algo.num_epochs=1"
    config, _ = with_own_classes(f"parallel=auto parallel.budget_s=200 {sizes}")
    step, handler = Growth.step, logging.FileHandler(LOGS / "log", "w")
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("rlops").setLevel(logging.INFO)
    chosen = choose_layout(config, Capacity((Node(2),)), LOGS, lambda: None)
    assert load_target(chosen.env.target, "env.target") is Growth and Growth.step is step
    assert "Learning adds" in (text := (LOGS / "log").read_text()), text + (LOGS / "tuning.log").read_text()
    print("tuned", flush=True)


def main():
    step_envs("parallel=subprocess", "forked")
    tune()
    actors = "parallel=remote_envs env.model.host=shared parallel.threads=1"
    with LocalBackend().ray(with_own_classes(f"{SHARDED} {actors}")[1], LOGS):
        step_envs("parallel=subprocess", "new interpreter")
        tune()
        step_envs(actors, "actors")


with ThreadPoolExecutor(1) as thread:
    thread.submit(main).result()
