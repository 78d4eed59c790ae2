"""For each adapter, the learner's transitions equal those of stepping the library's env by hand."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from rlops.envs import messages
from rlops.envs.build import EnvShard, build_env
from rlops.evaluation.loaded_policy import LoadedPolicy
from rlops.models.network import make_policy
from rlops.sampling.sampler import Sampler
from tests.envs import libraries as lib
from tests.evaluation.support import random_policies

SLOTS, SEED, STEPS = 3, 40, 40


def batched(name, *more):
    return " ".join([f"env=batched env.target=tests.envs.libraries:{name}", *more])


def copies(make):
    return lambda act: lib.single_by_hand([make() for _ in range(SLOTS)], SEED, act, STEPS)


def by_id(env_id):
    return f"env.id={env_id} env.max_episode_steps=12", copies(
        partial(gymnasium.make, env_id, max_episode_steps=12)
    )


def swarm(act):
    return lib.swarm_by_hand(lib.swarm(SLOTS, dict_spaces=True, flags=True), SEED, act, STEPS)


VMAS = "env=multi_agent env.target=tests.envs.libraries:swarm"
CASES = {
    "sb3": (batched("sb3"), lambda act: lib.sb3_by_hand(lib.sb3(SLOTS), SEED, act, STEPS)),
    "sb3 wrapped": (
        batched("sb3", "+env.kwargs.stacked=true"),
        lambda act: lib.sb3_by_hand(lib.sb3(SLOTS, True), SEED, act, STEPS),
    ),
    "envpool": (batched("pool"), lambda act: lib.pool_by_hand(lib.pool(SLOTS, SEED), SEED, act, STEPS)),
    "torchrl": (batched("torch_rl"), lambda act: lib.torch_rl_by_hand(lib.torch_rl(SLOTS), SEED, act, STEPS)),
    "vmas lists": (VMAS, swarm),
    "vmas dicts": (f"{VMAS} +env.kwargs.dict_spaces=true +env.kwargs.flags=true", swarm),
    "rllib five": (batched("OldVector"), copies(lib.cartpole)),
    "rllib four": (batched("OldVector", "+env.kwargs.four=true"), copies(lib.cartpole)),
    "old gym": ("env.target=tests.envs.libraries:old_gym", copies(lib.cartpole)),
    "isaac lab": (batched("IsaacLab"), partial(lib.arms_by_hand, SLOTS, steps=STEPS, gives_last=False)),
    "rsl_rl": (batched("RslRl"), partial(lib.arms_by_hand, SLOTS, steps=STEPS, gives_last=False)),
    "maniskill": (batched("ManiSkill"), partial(lib.arms_by_hand, SLOTS, steps=STEPS, gives_last=True)),
    "ale": (
        "env.id=ALE/Pong-v5 env.max_episode_steps=12 +env.kwargs.obs_type=ram",
        copies(partial(gymnasium.make, "ALE/Pong-v5", max_episode_steps=12, obs_type="ram")),
    ),
    "minigrid": by_id("MiniGrid-DoorKey-5x5-v0"),
}


def greedy_rollout(config, policy_set):
    policies = {name: make_policy(saved) for name, saved in policy_set.policies.items()}
    for policy in policies.values():
        policy.distribution.sample = lambda inputs, _, own=policy.distribution: own.greedy(inputs)
    env = build_env(config, EnvShard(SLOTS, SEED))
    return Sampler(env, policies, policy_set.assignment, SEED).sample(STEPS)


@pytest.mark.parametrize("case", CASES)
def test_transitions_equal_stepping_by_hand(case):
    line, by_hand = CASES[case]
    config, policy_set = random_policies(line, SLOTS)
    rollout = greedy_rollout(config, policy_set)
    steps = sorted(by_hand(LoadedPolicy(policy_set).act), key=lambda step: step[0])
    assert any(step[6] and not step[5] for step in steps), "some episode is truncated"
    for agent, name in policy_set.assignment.items():
        space = policy_set.policies[name].spec.agent.observation.space
        slots, _, obs, rewards, following, terminated, truncated = zip(
            *(step for step in steps if step[1] == agent), strict=True
        )
        found = rollout.transitions[name]
        for ours, theirs in (
            (found.rows["obs"], obs),
            (found.following("obs", torch.arange(len(found.last))), following),
        ):
            flat = [gymnasium.spaces.flatten(space, each) for each in theirs]
            np.testing.assert_allclose(ours, np.array(flat), atol=1e-4)
        np.testing.assert_allclose(found.rows["rewards"], [float(each) for each in rewards], atol=1e-4)
        assert found.rows["terminateds"].tolist() == [bool(each) for each in terminated]
        ends = zip(terminated, truncated, np.diff(slots, append=-1), strict=True)
        assert found.last.tolist() == [any(map(bool, flags)) for flags in ends]


def test_a_mode_that_another_vector_env_left_in_the_base_class_is_not_the_env_s(monkeypatch):
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", gymnasium.vector.AutoresetMode.NEXT_STEP)
    test_transitions_equal_stepping_by_hand("isaac lab")


def test_a_missing_last_observation_is_said_once():
    messages.take()
    greedy_rollout(*random_policies(batched("IsaacLab"), SLOTS))
    (note,) = messages.take().notes
    assert "bootstrapped from the value before that step" in note


@pytest.mark.parametrize(
    ("name", "key", "values"), [("IsaacLab", "log/Episode/height", {1.5}), ("ManiSkill", "success", {0, 1})]
)
def test_a_simulator_s_info_reaches_its_episodes(name, key, values):
    episodes = greedy_rollout(*random_policies(batched(name), SLOTS)).episodes
    assert set(episodes.infos[key]) == values
    assert set(episodes.lengths) == {4, 7, 8}
