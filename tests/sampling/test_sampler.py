import numpy as np
import pytest
import torch

from rlops.errors import Failure
from rlops.sampling.tasks import TaskRequest
from tests.envs.zoo import AGENTS, PRESENT, Walk, code
from tests.sampling.rigs import SEED, Rule, env_of, rows_of, sampler_of, zoo

KINDS = {
    "copies": [zoo("Walk")],
    "next-step": ["env=batched", zoo("vector_walk")],
    "same-step": ["env=batched", zoo("vector_walk"), "+env.kwargs.mode=SameStep"],
    "same-step wrapped": ["env=batched", zoo("wrapped_walk")],
    "disabled": ["env=batched", zoo("vector_walk"), "+env.kwargs.mode=Disabled"],
    "same-step torch": ["env=batched", zoo("TorchVectorWalk")],
    "undeclared same-step": ["env=batched", zoo("TorchVectorWalk"), "+env.kwargs.declared=false"],
    "batched numpy": ["env=batched", zoo("BatchedWalk")],
    "batched torch": ["env=batched", zoo("BatchedWalk"), "+env.kwargs.tensors=true"],
    "batched, one task": ["env=batched", zoo("OneTaskWalk")],
}
POOL = ["tasks=round_robin", *(f"+tasks.pool.t{level}.level={level}" for level in range(3))]
FRAGMENTS = (1, 7, 2, 20, 1, 13)


def plain_loop(seed, steps):
    """The rows, and each finished episode's return and length."""
    env, rows, episodes, running = Walk(), [], [], []
    obs = env.reset(seed=seed)[0].tolist()
    for _ in range(steps):
        action = int(Rule().outputs(torch.tensor([obs]), None)[0].argmax())
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, following.tolist(), terminated))
        running.append(reward)
        obs = following.tolist()
        if terminated or truncated:
            episodes.append((round(sum(running), 4), len(running)))
            obs, running = env.reset()[0].tolist(), []
    return rows, episodes


@pytest.mark.parametrize("kind", KINDS)
def test_transitions_and_returns_equal_a_plain_gymnasium_loop(kind):
    sampler = sampler_of(env_of(*KINDS[kind]), first_slot=5)
    rollouts = [sampler.sample(count) for count in FRAGMENTS]
    rows = [row for each in rollouts for row in rows_of(each.transitions["agent"])]
    assert len(rows) == sum(each.env_steps for each in rollouts)
    expected_episodes = []
    for seed in range(SEED + 5, SEED + 8):
        own = [row for row in rows if row[0][0] == seed]
        assert len(own) == sum(FRAGMENTS) or (kind == "next-step" and len(own) > 30)
        expected, episodes = plain_loop(seed, len(own))
        assert own == expected
        expected_episodes += episodes
    recorded = [
        (round(total, 4), length)
        for each in rollouts
        for total, length in zip(
            each.episodes.returns[:, 0].tolist(), each.episodes.lengths.tolist(), strict=True
        )
    ]
    assert sorted(recorded) == sorted(expected_episodes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "task_request", [TaskRequest((0, 1, 2)), TaskRequest((0, 1, 2), (1, 0, 3))], ids=["turns", "weights"]
)
def test_a_task_never_changes_within_an_episode(kind, task_request):
    sampler = sampler_of(env_of(*KINDS[kind], *POOL, "tasks.observe=true"))
    rollouts = [sampler.sample(count, task_request) for count in FRAGMENTS * 6]
    rows = [row for each in rollouts for row in rows_of(each.transitions["agent"])]
    for obs, _, _, following, _ in rows:
        assert obs[4] == following[4]
        assert obs[5:] == following[5:] == [obs[4] == task for task in range(3)]
    ended = [row[0][4] for row in rows if row[4] or row[3][2] == 6]
    recorded = np.concatenate([each.episodes.tasks for each in rollouts])
    counts = np.bincount(recorded, minlength=3)
    assert sorted(recorded) == sorted(ended)
    if task_request.weights:
        assert counts[1] == 0 and counts[2] > 1.5 * counts[0] > 0
    else:
        assert counts.max() - counts.min() <= 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("truncate", [True, False])
def test_a_new_phase_truncates_or_drains_the_episodes_in_flight(kind, truncate):
    sampler = sampler_of(env_of(*KINDS[kind], *POOL, slots=8))
    sampler.sample(3, TaskRequest((0,), truncate=truncate))
    rollout = sampler.sample(30, TaskRequest((1,), truncate=truncate))
    rows = rows_of(rollout.transitions["agent"])
    assert {row[0][4] for row in rows} == ({1} if truncate else {0, 1})
    assert all(row[0][4] == row[3][4] for row in rows)
    assert rollout.episodes.lengths.max() <= 6


@pytest.mark.parametrize("target", ["Relay", "rllib_relay", "BatchedRelay"])
@pytest.mark.parametrize("shared", [False, True])
def test_nothing_reaches_the_wrong_slot_or_agent(target, shared):
    assignment = {agent: "both" if shared and agent != "late" else agent for agent in AGENTS}
    sampler = sampler_of(env_of("env=multi_agent", zoo(target)), assignment)
    rollouts = [sampler.sample(count) for count in (1, 4, 7)]
    for policy in set(assignment.values()):
        rows = [row for each in rollouts for row in rows_of(each.transitions[policy])]
        expected = [
            (code(slot, agent, step),) * 2 + (code(slot, agent, step + 1), (agent, step) == ("early", 2))
            for slot in range(3)
            for agent in AGENTS
            for step in PRESENT[agent]
            if assignment[agent] == policy
        ]
        assert sorted((obs[0], reward, after[0], end) for obs, _, reward, after, end in rows) == sorted(
            expected * 2
        )
    returns = [
        [sum(code(slot, agent, step) for step in PRESENT[agent]) for agent in AGENTS] for slot in range(3)
    ]
    assert rollouts[-1].episodes.returns.tolist() == returns * 2


@pytest.mark.parametrize("fragment", [1, 2, 3, 14])
def test_a_move_earns_every_reward_until_the_next_turn(fragment):
    sampler = sampler_of(env_of("env=multi_agent", zoo("Turns"), slots=1), memory=True)
    rollouts = [sampler.sample(min(fragment, 14 - done)) for done in range(0, 14, fragment)]
    for first, agent in enumerate("abc"):
        moves = range(first, 7, 3)
        expected = [
            ([t], sum(2.0**k for k in range(t, min(t + 3, 7))), [min(t + 3, 7)], t + 3 >= 7) for t in moves
        ]
        parts = [each.transitions[agent] for each in rollouts]
        assert [(obs, *rest) for each in parts for obs, _, *rest in rows_of(each)] == expected * 2
        # Memory holds the agent's own moves of this episode, and no others.
        memories = [sum(t + 1 for t in moves[:index]) for index in range(len(moves))]
        assert torch.cat([each.rows["state"] for each in parts])[:, 0].tolist() == memories * 2
    assert np.concatenate([each.episodes.returns for each in rollouts]).tolist() == [[127] * 3] * 2


def test_memory_is_cleared_only_where_an_episode_ended():
    sampler = sampler_of(env_of(*KINDS["next-step"]), memory=True)
    for count in FRAGMENTS:
        rows = sampler.sample(count).transitions["agent"].rows
        assert rows["state"][:, 0].tolist() == ((rows["obs"][:, 0] + 1) * rows["obs"][:, 2]).tolist()


class Spoiled(Walk):
    def __init__(self, env_config):
        super().__init__()
        self.what, self.left = env_config["what"], 12 if env_config.vector_index == 1 else -1

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.left -= 1
        if self.left == 0:
            obs, reward = (
                (obs * [1, 1, np.nan, 1, 1], reward) if self.what == "observation" else (obs, np.inf)
            )
        return obs, reward, *rest


@pytest.mark.parametrize(
    "what, shown", [("observation", "observation nan in column 2"), ("reward", "reward inf")]
)
def test_a_value_that_is_not_finite_names_its_slot_and_step(what, shown):
    sampler = sampler_of(env_of(f"env.target={__name__}:Spoiled", f"+env.kwargs.what={what}"), first_slot=10)
    sampler.sample(10)
    with pytest.raises(Failure, match=f"{shown} in slot 11, at that slot's step 12"):
        sampler.sample(10)
