"""The same env in other units learns the same."""

import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rlops
from rlops.algorithms.base import algorithm_of
from rlops.config.loading import load_config
from rlops.envs.contract import AgentSpec
from rlops.models.assignment import new_policy_set
from rlops.sampling.batches import BatchBuilder
from rlops.sampling.moments import Moments
from rlops.sampling.reward_moments import reward_unit
from tests.algorithms.rigs import job_of
from tests.commands import ROOT, Command
from tests.envs.quick_runs import QuickRun
from tests.evaluation.support import save_run
from tests.training.test_learning import policy_set_of

ON_POLICY = "algo.train_batch_size=256 algo.minibatch_size=64 algo.num_epochs=2 stop.env_steps=768"
REPLAY = "algo.num_steps_sampled_before_learning_starts=128 algo.training_intensity=8 stop.env_steps=384"


def in_units(**units):
    keys = "".join(f",{key}:{value}" for key, value in units.items())
    return f"env.wrappers=[{{_target_:benchmarks.units.OtherUnits{keys}}}]"


class Timestamp(gymnasium.Env):
    """Pays a million for the last digit of a number that float32 cannot hold."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return np.array([1.7e9 + self.bit]), {}

    def step(self, action):
        return np.array([1.7e9]), 1e6 * (action == self.bit), True, False, {}


@pytest.mark.parametrize(
    "line",
    [
        f"env.id=Pendulum-v1 {ON_POLICY}",
        f"env.id=CartPole-v1 policy=gru {ON_POLICY}",
        f"env.id=CartPole-v1 algo=appo {ON_POLICY}",
        f"env.id=CartPole-v1 algo=dqn {REPLAY}",
        f"env.id=Pendulum-v1 algo=sac {REPLAY}",
    ],
    ids=["ppo", "gru", "appo", "dqn", "sac"],
)
def test_the_weights_do_not_depend_on_the_units_of_reward(tmp_path, line):
    def weights(*args):
        with job_of(tmp_path, *line.split(), *args) as job:
            job.train()
            return np.concatenate([each.ravel() for each in job.policies.policies["agent"].weights.values()])

    # Powers of two, so that rounding cannot send two runs apart.
    small, large = (weights(in_units(reward=2.0**power)) for power in (-20, 20))
    np.testing.assert_allclose(small, large, atol=1e-5)
    assert abs(weights(in_units(reward=2.0**20), "algo.normalize_rewards=false") - large).max() > 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_a_faint_signal_is_learned_and_exported(tmp_path, seed):
    args = (*ON_POLICY.split(), "algo.lr=0.01", "stop.env_steps=2048", f"seed={seed}")
    run = QuickRun(tmp_path, f"env.target={__name__}:Timestamp", *args)
    assert run.metrics["return_mean"] > 0.9e6
    shown = np.array([[1.7e9], [1.7e9 + 1]])
    assert [run.policy().act(each) for each in shown] == [0, 1]
    if seed == 0:
        assert run.exported()[0].run(None, {"observation": shown})[0].tolist() == [0, 1]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.sampled_from([0, 1e6, 1e9]))
def test_statistics_of_parts_add_up_to_those_of_the_whole(counts, shift):
    rows = shift + torch.randn(sum(counts) + 2, 2, dtype=torch.float64, generator=torch.manual_seed(0))
    merged = sum(map(Moments.of, rows.split([*counts, 2])), Moments.empty(2))
    assert merged.count == len(rows)
    np.testing.assert_allclose(merged.mean, rows.mean(0), atol=1e-6, rtol=0)
    np.testing.assert_allclose(merged.variance, (rows - shift).var(0, correction=0), rtol=1e-5)


@pytest.mark.parametrize(
    ("algo", "rewards", "ends", "unit"),
    [
        ("ppo", [3, 3], [0, 0], 30),
        ("ppo", [3, -4], [1, 1], 12.5**0.5),
        ("ppo", [0, 0], [0, 1], 1),
        ("dqn", [0, 0, 0, -5], [0, 0, 0, 1], 5),
    ],
)
def test_the_unit_of_reward(algo, rewards, ends, unit):
    rows = torch.tensor([rewards, [each != 0 for each in rewards], ends]).T
    algorithm = algorithm_of(load_config([f"algo={algo}", "algo.gamma=0.9"]))
    assert reward_unit(algorithm.reward_size, Moments.empty(3), Moments.of(rows)) == pytest.approx(unit)


@pytest.mark.parametrize(("line", "unit"), [("", 10**0.5), ("policy.critic=shared", 10), ("policy=lstm", 10)])
def test_ppos_unit_for_a_steady_reward_of_1_depends_on_its_critic(tmp_path, monkeypatch, line, unit):
    scales = []

    def build(transitions, policy, reward_scale, *rest):
        scales.append(reward_scale)
        return BatchBuilder(transitions, policy, reward_scale, *rest)

    monkeypatch.setattr("rlops.workers.worker.BatchBuilder", build)
    with job_of(
        tmp_path, "env.id=MountainCar-v0", "algo.gamma=0.9", *ON_POLICY.split(), *line.split()
    ) as job:
        job.iterate()
    assert scales == [pytest.approx(1 / unit)]


@pytest.mark.parametrize(
    ("line", "observations", "rewards"),
    [
        ("", 3, True),
        ("env.normalize_obs=true", 5, True),
        ("env.normalize_obs=false algo.normalize_rewards=false", 0, False),
        ("algo.reward_scale=0.1", 3, False),
        ("algo.vf_clip_param=10", 3, False),
        ("sampler=rllib", 0, False),
        ("policy.target=tests.algorithms.test_policies:Linear +policy.kwargs.width=2", 0, False),
    ],
)
def test_what_auto_normalises(line, observations, rewards):
    space = spaces.Dict(place=spaces.Box(-9, 9, (3,)), gear=spaces.Discrete(2))
    agents = [AgentSpec("agent", space, spaces.Discrete(2))]
    policy = new_policy_set(load_config(line.split()), agents, False, None).policies["agent"]
    assert (len(policy.moments.mean) if policy.moments else 0) == observations
    assert (policy.reward_moments is not None) == rewards


@pytest.mark.parametrize("off", [False, True])
def test_a_loaded_policy_goes_on_as_it_was_trained(tmp_path, off):
    args = ("env.normalize_obs=false", "algo.normalize_rewards=false") * off
    with job_of(tmp_path, *ON_POLICY.split(), *args) as job:
        job.iterate()
        earlier = save_run(tmp_path / "earlier", job.config, job.policies)
    with job_of(tmp_path, *ON_POLICY.split(), f"+policies.agent.load={earlier}") as job:
        job.iterate()
        policy = job.policies.policies["agent"]
    counts = [each and each.count for each in (policy.moments, policy.reward_moments)]
    assert counts == [None if off else 512] * 2


def test_a_stored_run_resumes_with_its_statistics_and_its_adapted_rate(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/normalized-format-2", tmp_path / "run")
    before = policy_set_of(tmp_path).policies["agent"]
    rate = rlops.open_run(run).metrics["learner/lr"].iloc[-1]
    Command("launch", tmp_path, f"resume={run}", "stop.env_steps=2304", "algo.num_epochs=1").wait()
    after = policy_set_of(tmp_path).policies["agent"]
    assert before.moments.count == before.reward_moments.count == 2048
    assert after.moments.count == after.reward_moments.count == 2304
    # Its KL target is so high that each pass raises the rate.
    assert rlops.open_run(run).metrics["learner/lr"].iloc[-1] == pytest.approx(1.5 * rate)
    assert [rlops.load_policy(run).act(np.array([1.7e9 + bit])) for bit in (0, 1)] == [0, 1]
