"""The evaluator of a training run, in its own process."""

import os
import signal
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch

from rlops.envs.build import build_model
from rlops.errors import ConfigError, Failure
from rlops.evaluation import periodic
from rlops.evaluation.periodic import PeriodicEvaluator
from tests.evaluation.support import ENVS, TWO_PRIZES, random_policies
from tests.training.drills import wait_until_gone
from tests.workers.support import DRIFT, NETWORK

WORKER_INDEX = 3


class Faulty(gymnasium.Env):
    """Each episode returns 5 times its worker index. It has `fault` in as many steps as `post` has files."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, env_config, post, fault):
        self.index, self.post, self.fault = env_config.worker_index, Path(post), fault

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        if order := next(self.post.glob("order-*"), None):
            order.unlink()
            (self.post / "pid").write_text(str(os.getpid()))
            {
                "raise": lambda: open("/the simulator dropped a call"),  # noqa: SIM115
                "exit": lambda: sys.exit(0),
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hang": lambda: time.sleep(1000),
                "slow": lambda: time.sleep(0.4),
                "close": lambda: None,
            }[self.fault]()
        return 0, self.index, self.t == 5, False, {}

    def close(self):
        if self.fault == "close" and self.index:
            time.sleep(1000)


@contextmanager
def opened(config, shared_model=None):
    with closing(PeriodicEvaluator(config)) as evaluator:
        evaluator.open(shared_model, WORKER_INDEX, 1).result()
        yield lambda policy_set: evaluator.submit(policy_set).result().scores


def faulty(post, fault, times=1, more=""):
    kwargs = f"+env.kwargs.post={post} +env.kwargs.fault={fault}"
    config, policy_set = random_policies(f"env.target={__name__}:Faulty {kwargs} watchdog.stall_s=2 {more}")
    for number in range(times):
        (post / f"order-{number}").touch()
    return config, policy_set


def test_the_same_weights_get_the_same_scores():
    config, policy_set = random_policies(f"env.target={ENVS}:Noisy")
    other = random_policies(f"env.target={ENVS}:Noisy seed=1")[1]
    with opened(config) as score:
        first, changed, again = map(score, (policy_set, other, policy_set))
    assert first == again and first["evaluation/return_mean"] != changed["evaluation/return_mean"]


def test_every_task_is_scored():
    config, policy_set = random_policies(f"{TWO_PRIZES} evaluation.episodes=4")
    with opened(config) as score:
        scores = score(policy_set)
    keys = ("task_return/a", "task_return/b", "return_mean")
    assert [scores[f"evaluation/{key}"] for key in keys] == [21, 63, 42]
    with pytest.raises(ConfigError, match="cannot cover 2 tasks"):
        PeriodicEvaluator(random_policies(f"{TWO_PRIZES} evaluation.episodes=1")[0])


def test_a_shared_model_is_called_in_this_process_and_gives_the_scores_of_an_own_one():
    config, policy_set = random_policies(f"{DRIFT} {NETWORK} evaluation.episodes=4")
    model, callers = build_model(config, "cpu"), set()

    def shared(*arguments):
        callers.add(os.getpid())
        with torch.no_grad():
            return model(*arguments)

    with opened(config) as own, opened(config, shared) as through_driver:
        assert through_driver(policy_set) == own(policy_set)
    assert callers == {os.getpid()}


def test_a_passing_error_costs_a_new_process_and_not_the_score(tmp_path):
    config, policy_set = faulty(tmp_path, "raise")
    with opened(config) as score:
        assert score(policy_set)["evaluation/return_mean"] == 5 * WORKER_INDEX
    assert not list(tmp_path.glob("order-*"))


@pytest.mark.parametrize(
    "fault, words",
    [
        ("raise", "the simulator dropped a call"),
        ("exit", "called sys.exit"),
        ("kill", "died of signal 9"),
        ("hang", r"stall_s=2 seconds, at:.*time.sleep\(1000\)"),
    ],
)
def test_each_fault_is_named_and_counts_against_the_budget(tmp_path, fault, words):
    config, policy_set = faulty(tmp_path, fault, more="watchdog.max_restarts=0")
    with opened(config) as score, pytest.raises(Failure, match=f"(?s)Evaluation has used up.*{words}"):
        score(policy_set)


def test_the_limit_is_on_one_call_and_not_on_a_step_of_all_slots(tmp_path):
    config, policy_set = faulty(tmp_path, "slow", times=8, more="watchdog.max_restarts=0")
    with opened(config) as score:
        assert score(policy_set)["evaluation/return_mean"] == 5 * WORKER_INDEX


def test_an_env_that_will_not_close_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(periodic, "_CLOSE_S", 0.5)
    config, policy_set = faulty(tmp_path, "close")
    with opened(config) as score:
        score(policy_set)
        process = psutil.Process(int((tmp_path / "pid").read_text()))
    wait_until_gone([process])
