"""A user's script, with no main guard and everything defined in it: `python api_script.py SCENARIO`."""

import logging
import os
import signal
import sys
import threading

import gymnasium
import numpy as np

import rlops

print("the script began")
TINY = ("algo.train_batch_size=128", "algo.minibatch_size=64", "stop.env_steps=384", "algo.num_epochs=1")


class Windy(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)
    wind = 0

    def set_wind(self, wind):
        self.wind = wind
        return os.getpid()

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), self.wind, True, False, {}


class Blow(rlops.Callback):
    def on_start(self, trainer):
        self.processes = trainer.call_envs("set_wind", 3)


class Reinforce(rlops.OnPolicyAlgorithm):
    scale: float = 1

    def batch(self, rollout):
        return rollout.with_advantages(self.gamma, 1)

    def loss(self, module, batch, outputs):
        logp = outputs["action_dist_inputs"].log_softmax(-1).gather(-1, batch["actions"][:, None])[:, 0]
        return -self.scale * logp * batch["advantages"]


def process_state():
    handlers = [
        signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
    ]
    loggers = [
        (list(each.handlers), each.level) for each in (logging.getLogger(), logging.getLogger("rlops"))
    ]
    return handlers, loggers, os.getcwd(), sys.stdout, sys.stderr, sys.excepthook


def train(*args, processes=None):
    blow, before, environment = Blow(), process_state(), dict(os.environ)
    run = rlops.train(*TINY, *args, env=Windy, callbacks=[blow])
    assert run.result["return_mean"] == 3
    assert processes in (None, len(set(blow.processes)))
    assert process_state() == before
    assert dict(os.environ.items() ^ environment.items()) == {}
    return run


def strategies():
    train("parallel=subprocess", "parallel.env_processes=2", processes=2)
    own = {
        "algo": Reinforce,
        "algo.scale": 2,
        "algo.losses.zero": lambda module, batch, outputs: outputs["action_dist_inputs"] * 0,
    }
    run = train("parallel=workers", "parallel.workers=2", "algo.num_learners=1", own, processes=2)
    assert run.metrics["learner/zero"].tolist()[-1] == 0
    assert run.evaluate(episodes=4, workers=2)["episodes"] == 4
    train("parallel=auto", "parallel.budget_s=3")


def thread():
    done = []

    def work():
        done.append(train("parallel=remote_envs", "parallel.env_processes=2", processes=2))
        done.append(train("sampler=rllib", "parallel=vector", processes=1))

    worker = threading.Thread(target=work)
    worker.start()
    worker.join()
    assert len(done) == 2

    # The caller's own Ray starts after those of rlops, is used, and is left running.
    import ray

    ray.init(num_cpus=2, include_dashboard=False)
    node = ray.get_runtime_context().get_node_id()
    train("parallel=workers", processes=2)
    assert ray.get(ray.remote(lambda: ray.get_runtime_context().get_node_id()).remote()) == node


globals()[sys.argv[1]]()
print("the script ended")
