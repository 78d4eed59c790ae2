"""What the defaults learn from signals that glitch, stand still or change their scale."""

import tempfile
from contextlib import chdir
from statistics import fmean

import gymnasium
import numpy as np
from gymnasium import spaces

import rlops
from benchmarks.harness import table

STEPS = {"ppo": 20_480, "dqn": 20_480, "sac": 4096}
FAULTS = {
    "none": "clean",
    "spike": "one observation of 1e6",
    "sentinel": "1e4 in 2% of observations",
    "burst": "300 observations of noise near 1e6",
    "reward": "one reward of -1e8",
    "late": "constant for the first tenth of the run",
    "growth": "a thousand times larger after the first tenth",
    "faint": "a signal of 1 on 1.7e9",
}


class Gauges(gymnasium.Env):
    """Naming the highest of four gauges pays 1, for 10 steps. The `fault` comes at the env step `at`."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(self, fault="none", at=1000, continuous=False, config=None):
        self.fault, self.continuous = fault, continuous
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(4)
        # Eight slots step in turn.
        self.steps, self.is_first = -(at // 8), not (config and config.vector_index)

    def look(self):
        random, fault = self.np_random, self.fault
        self.cue = int(random.integers(4))
        gauges, noise, is_lost = random.normal(0, 0.1, 4), random.normal(0, 1e6, 4), random.random() < 0.02
        gauges[self.cue] += 1
        if fault == "spike" and self.is_first and self.steps == 0:
            gauges[:] = 1e6
        if fault == "sentinel" and is_lost:
            gauges[:] = 1e4
        if fault == "burst" and 0 <= self.steps < 300 // 8:
            gauges = noise
        if fault == "late" and self.steps < 0:
            gauges[:] = 0.5
        return gauges * (1000 if fault == "growth" and self.steps >= 0 else 1) + 1.7e9 * (fault == "faint")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = float((2 * (action[0] > 0) + (action[1] > 0) if self.continuous else action) == self.cue)
        is_glitch = self.fault == "reward" and self.is_first and self.steps == 0
        return self.look(), -1e8 if is_glitch else reward, self.t == 10, False, {}


class Lottery(gymnasium.Env):
    """One choice: a sure 5, or a 1% chance of 1,000."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        gambles = bool(np.all(action > 0))
        reward = 1000.0 * (self.np_random.random() < 0.01) if gambles else 5.0
        return np.zeros(1, np.float32), reward, True, False, {"gambled": gambles}


def _train(env, algo, seed, **kwargs):
    settings = {"env": {"target": env, "kwargs": kwargs | {"continuous": algo == "sac"}}, "seed": seed}
    return rlops.train(f"algo={algo}", settings, f"stop.env_steps={STEPS[algo]}", "run.log_every_s=0")


def _cell(algo, fault):
    if fault == "lottery":
        curves = [_train(Lottery, algo, seed).metrics["info/gambled"] for seed in range(3)]
        shares = [each[len(each) * 3 // 4 :].mean() for each in curves]
        return f"{fmean(shares):.0%} ({min(shares):.0%})"
    at = STEPS[algo] // 10 if fault in ("late", "growth") else 1000
    returns = [_train(Gauges, algo, seed, fault=fault, at=at).result["return_mean"] for seed in range(3)]
    return f"{fmean(returns):.2f} ({min(returns):.2f})"


def signals(options):
    """Default settings. The training return of a possible 10, as the mean and the least of three seeds."""
    titles = FAULTS | {"lottery": "a 1% chance of 1,000, or a sure 5: the share that gambles"}
    algos, faults = (
        [each for each in known if each in (options.only or ())] or list(known) for known in (STEPS, titles)
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for fault in faults:
            rows.append([titles[fault], *(_cell(algo, fault) for algo in algos)])
            print(*rows[-1], flush=True)
    table("Training return", ["Signal", *(f"{each}, {STEPS[each]:,} steps" for each in algos)], rows)
