"""An env, a loss and callbacks in which `injection` can strike, and a record of the weights over time."""

import json
import zlib

import gymnasium
import numpy as np

import rlops
from rlops.processes import watchdog
from tests.training.injection import strike, strike_at_files


def digest(policies):
    weights = policies.policies["agent"].weights
    assert all(np.isfinite(each).all() for each in weights.values())
    return zlib.crc32(b"".join(weights[name].tobytes() for name in sorted(weights)))


class Crashing(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, env_config):
        self.phase = "evaluation" if env_config.worker_index else "sampling"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        strike(self.phase)
        self.t += 1
        return self.look(), float(action), self.t == 5, False, {}

    def look(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


def loss(module, batch, outputs):
    strike("learning")
    return 0 * next(module.parameters()).sum()


class Record(rlops.Callback):
    def __init__(self):
        # A hung update, callback or save would otherwise take a minute to be noticed.
        watchdog._SHORTEST_BUILD_S = 5
        self.is_training = False

    def note(self, event, trainer):
        with open("record.jsonl", "a") as file:
            print(json.dumps([event, trainer.env_steps, digest(trainer.policies)]), file=file)

    def on_start(self, trainer):
        self.note("start", trainer)
        self.is_training = True
        strike_at_files("saving", "checkpoints", lambda: self.is_training)

    def on_iteration(self, trainer, metrics):
        self.note("iteration", trainer)
        strike("callback")

    def on_checkpoint(self, trainer, path):
        self.note("checkpoint", trainer)
        strike("callback")

    def on_end(self, trainer):
        self.is_training = False


class AwaitsScores(rlops.Callback):
    """Keeps evaluation out of the background."""

    def on_evaluation(self, trainer, metrics):
        strike("callback")
