import random

import numpy as np
import pytest
import torch

from rlops.envs.seeding import seed_globals
from rlops.errors import ConfigError
from rlops.evaluation.periodic import PeriodicEvaluator
from tests.evaluation.support import ENVS, TWO_PRIZES, random_policies


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_scores_repeat_and_leave_the_global_generators_alone():
    config, policy_set = random_policies(f"env.target={ENVS}:Noisy")
    other = random_policies(f"env.target={ENVS}:Noisy seed=1")[1]
    seed_globals(5)
    expected = draws()
    seed_globals(5)
    evaluator = PeriodicEvaluator(config, None)
    first, changed, again = (evaluator.score(each, lambda: None) for each in (policy_set, other, policy_set))
    assert draws() == expected
    assert first == again and first["evaluation/return_mean"] != changed["evaluation/return_mean"]


def test_the_heartbeat_stops_an_endless_episode():
    class Stop(BaseException):
        pass

    def heartbeat():
        raise Stop

    config, policy_set = random_policies(f"env.target={ENVS}:Mix +env.kwargs.flaw=endless")
    with pytest.raises(Stop):
        PeriodicEvaluator(config, None).score(policy_set, heartbeat)


def test_every_task_is_scored():
    config, policy_set = random_policies(f"{TWO_PRIZES} evaluation.episodes=4")
    scores = PeriodicEvaluator(config, None).score(policy_set, lambda: None)
    assert [scores[f"evaluation/{key}"] for key in ("task_return/a", "task_return/b", "return_mean")] == [
        21,
        63,
        42,
    ]
    with pytest.raises(ConfigError, match="cannot cover 2 tasks"):
        PeriodicEvaluator(random_policies(f"{TWO_PRIZES} evaluation.episodes=1")[0], None)
