"""An env is read as its author meant it."""

import os
import threading
from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseWrapper

import rlops
from rlops.envs.build import EnvShard, build_env
from rlops.envs.messages import capture_env_metrics
from rlops.errors import Failure
from rlops.evaluation.checker import check_env
from tests.commands import TINY
from tests.config.support import load, refusal
from tests.envs.quick_runs import QuickRun
from tests.evaluation.support import random_policies, run_episodes


def returns(line, episodes=2):
    return [each.returns for each in run_episodes(*random_policies(line), episodes)[0]]


class Wages(AECEnv):
    """Five moves each. One earns `a` 1 and `b` 2, which are paid as `how` says."""

    possible_agents = ("a", "b")

    def __init__(self, how):
        self.how, self.metadata = how, {}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        mover, how = self.agent_selection, self.how
        if self.terminations[mover]:
            return self._was_dead_step(action)
        pay = {"a": 1.0, "b": 2.0}[mover]
        self.rewards = {"a": 0, "b": 0} | {mover: {"last": 0, "halves": pay / 2}.get(how, pay)}
        sums = {"rewards": 0, "uncleared": self._cumulative_rewards[mover] + pay}
        self._cumulative_rewards[mover] = sums.get(how, pay)
        self.moves += 1
        self.terminations = dict.fromkeys(self.agents, self.moves == 10)
        self.agent_selection = "b" if mover == "a" else "a"


class Watched(BaseWrapper):
    def step(self, action):
        super().step(action)


@pytest.mark.parametrize("how", ["both", "last", "halves", "rewards", "uncleared"])
@pytest.mark.parametrize(
    ("more", "moves"),
    [("", 5), ("env.max_episode_steps=4", 2), (f"env.wrappers=[{{_target_:{__name__}.Watched}}]", 5)],
)
def test_a_turn_based_env_pays_each_move_once(how, more, moves):
    line = f"env=multi_agent env.target={__name__}:Wages +env.kwargs.how={how} {more}"
    assert returns(line) == [{"a": moves, "b": 2 * moves}] * 2


class TwoGoals(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, kind="array"):
        self.reward = {"array": np.array([1.0, -1.0]), "tuple": (1.0, -1.0), "dict": {0: 1.0, 1: -1.0}}[kind]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, True, False, {}


class Weighted(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward[0] + 0.25 * reward[1]


def weighted_copies(num_envs, kind):
    return gymnasium.vector.SyncVectorEnv([lambda: Weighted(TwoGoals(kind))] * num_envs)


@pytest.mark.parametrize("kind", ["array", "tuple", "dict"])
@pytest.mark.parametrize(
    "line",
    [
        f"env.target={__name__}:TwoGoals env.wrappers=[{{_target_:{__name__}.Weighted}}]",
        f"env=batched env.target={__name__}:weighted_copies",
    ],
)
def test_a_reward_of_several_parts_is_reported_as_its_wrapper_adds_it_up(line, kind):
    assert returns(f"{line} +env.kwargs.kind={kind}") == [{"agent": 0.75}] * 2


class Draws(gymnasium.Env):
    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(1000)
        self.goals = {"near": spaces.Box(0, 1, ())}

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = self.action_space.sample() + self.goals["near"].sample() + self.observation_space.sample()[0]
        return self.observation_space.sample(), float(reward), True, False, {}


def drawing_copies(num_envs):
    return gymnasium.vector.SyncVectorEnv([Draws] * num_envs)


@pytest.mark.parametrize(
    "line", [f"env.target={__name__}:Draws", f"env=batched env.target={__name__}:drawing_copies"]
)
def test_the_seed_reaches_the_generators_of_the_spaces(line):
    first = returns(line, 24)
    assert first == returns(line, 24) and len({each["agent"] for each in first}) == 24


def test_an_id_that_the_script_registered_reaches_other_processes(project, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Short-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=7
    )
    monkeypatch.setitem(gymnasium.registry, "Short-v0", spec)
    run = rlops.train("env.id=Short-v0", *TINY, "evaluation.every_steps=512", "evaluation.episodes=2")
    assert run.metrics["evaluation/length_mean"].iloc[-1] == 7


class Rivals(ParallelEnv):
    possible_agents = ("left", "right")

    @cache  # noqa: B019
    def observation_space(self, agent):
        return spaces.Discrete(10**3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        rewards = {agent: self.action_space(agent).sample() for agent in self.agents}
        return dict.fromkeys(self.agents, 0), rewards, dict.fromkeys(self.agents, True), {}, {}


def test_and_the_spaces_that_a_pettingzoo_env_caches():
    line = f"env=multi_agent env.target={__name__}:Rivals"
    assert returns(line) == returns(line)


class Pair(ParallelEnv):
    possible_agents = agents = ("left", "right")
    state_space = spaces.Box(0, 1, (4,))

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def state(self):
        return np.zeros(6, np.float32)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, 0), {}


def test_a_state_that_does_not_fit_its_space_is_named_by_the_launch_and_the_check(tmp_path):
    args = ["env=multi_agent", f"env.target={__name__}:Pair"]
    with pytest.raises(Failure) as caught:
        QuickRun(tmp_path, *args, "policy.critic=central")
    for text in (str(caught.value), str(check_env(load(" ".join(args)), args))):
        assert all(each in text for each in ("state()", "state_space", "(6,)", "(4,)"))


class Far(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([1000]), {}


def normalised(kind, num_envs):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    if kind == "sb3":
        return VecNormalize(DummyVecEnv([Far] * num_envs))
    if kind == "vector":
        return gymnasium.wrappers.vector.NormalizeObservation(
            gymnasium.vector.SyncVectorEnv([Far] * num_envs)
        )
    return gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.NormalizeObservation(Far())] * num_envs)


def first_observation(line):
    env = build_env(load(line), EnvShard(2, 0))
    env.restart(np.arange(2), None)
    return env.frame.obs[0][0].item()


@pytest.mark.parametrize("kind", ["sb3", "vector", "each"])
def test_an_envs_own_running_normalisation_gives_way(kind):
    line = f"env=batched env.target={__name__}:normalised +env.kwargs.kind={kind}"
    assert first_observation(line) == 1000
    assert abs(first_observation(f"{line} env.own_normalization=keep")) < 1
    assert "env.normalize_obs=true" in refusal(first_observation, f"{line} env.normalize_obs=false")


def clipped():
    env = gymnasium.wrappers.NormalizeObservation(Far())
    return gymnasium.wrappers.TransformObservation(env, lambda each: each.clip(-10, 10), None)


def test_it_is_refused_where_a_wrapper_would_clip_the_raw_values():
    assert "TransformObservation" in refusal(first_observation, f"env.target={__name__}:clipped")


def test_only_the_envs_thread_sees_another_mlflow_store(project):
    import mlflow

    seen, own = [], os.environ["MLFLOW_TRACKING_URI"]
    with capture_env_metrics():
        other = threading.Thread(target=lambda: seen.append(mlflow.get_tracking_uri()))
        other.start()
        other.join()
        seen += [os.environ["MLFLOW_TRACKING_URI"], mlflow.get_tracking_uri()]
    assert seen == [own, own, "rlops-env://"]
