import json
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
import psutil
import torch

from rlops.config.loading import load_config
from rlops.plan.model import Capacity, Node
from rlops.plan.planner import make_plan

ENVS = Path(__file__).with_name("walks.py")
WALK = f"env.target={ENVS}:Walk"
DUEL = f"env=multi_agent env.target={ENVS}:Duel"
DRIFT = f"env=batched env.target={ENVS}:Drift"
NETWORK = f"env.model.target={ENVS}:Network"
TASKS = "tasks=round_robin tasks.observe=true +tasks.pool.a.drift=1 +tasks.pool.b.drift=-3"


def planned(*settings, nodes=None):
    config = load_config(" ".join(settings).split())
    return config, make_plan(config, Capacity(nodes or (Node(2),)))


def reports(folder, role):
    path = Path(folder) / f"{role}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def random_actions(env, random):
    return [
        torch.as_tensor(
            random.integers(0, codec.choices, shape) if codec.choices else random.normal(size=shape)
        ).to(torch.int64 if codec.choices else torch.float32)
        for codec in (agent.action for agent in env.agents)
        for shape in [(env.slots, *codec.policy_space.shape)]
    ]


def play(env, steps=15, tasks=0):
    """Every frame of a fixed game, in which slots are sometimes left parked. It closes the env."""
    random, frames = np.random.default_rng(0), []

    def draw_tasks(count):
        return random.integers(tasks, size=count) if tasks else None

    def keep():
        values = {each.name: getattr(env.frame, each.name) for each in fields(env.frame)}
        frames.append({name: [part.clone() for part in value] for name, value in values.items()})

    try:
        env.restart(np.arange(env.slots) + 40, draw_tasks(env.slots))
        keep()
        for step in range(steps):
            env.step(random_actions(env, random))
            keep()
            if step % 3 and len(ended := env.frame.done.nonzero()[:, 0].numpy()):
                env.reset(ended, draw_tasks(len(ended)))
                keep()
    finally:
        env.close()
    assert len(frames) > steps + 1
    return frames
