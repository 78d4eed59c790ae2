"""Agents that come and go, envs with a slot count of their own, and a `switch_task()` with no argument."""

import pytest

import rlops
from rlops.errors import Failure
from tests.commands import TINY, result_of, train
from tests.envs import guests
from tests.envs.libraries import OldVector
from tests.envs.quick_runs import QuickRun, guest
from tests.sampling.rigs import env_of, sampler_of

POOL = {"tasks": {"pool": {"one": {}, "ten": {}, "hundred": {}}}}
RETURNS = {"one": 6, "ten": 60, "hundred": 600}


def five_poles():
    return OldVector(5)


@pytest.mark.parametrize("strategy", ["vector", "subprocess"])
def test_unlisted_agents_get_the_policy_of_their_pattern(tmp_path, strategy):
    args = ("env=multi_agent", f"parallel={strategy}", "parallel.envs_per_worker=2", *TINY)
    run = QuickRun(tmp_path, *args, *guest("Arrivals"), "+policies.all.agents=[guest_*]")
    assert run.metrics["return_mean"] == run.evaluated_return(2) == 33
    assert list(run.policy().act({"guest_99": guests.UNIT.low})) == ["guest_99"]


def test_an_unlisted_agent_with_no_pattern_is_named():
    with pytest.raises(Failure, match=r"'guest_1'.*pattern"):
        sampler_of(env_of("env=multi_agent", *guest("Arrivals"))).sample(2)


@pytest.mark.parametrize(
    ("name", "steps", "paid"),
    [("Returns", 6, {"guest": 4, "host": 6}), ("PaysAll", 4, {"early": 1, "late": 4})],
)
def test_what_is_reported_is_what_is_learned_from(name, steps, paid):
    env = env_of("env=multi_agent", f"env.target=tests.envs.guests:{name}", slots=1)
    rollout = sampler_of(env).sample(steps)
    assert rollout.episodes.returns.tolist() == [list(paid.values())]
    assert {agent: each.rows["rewards"].sum().item() for agent, each in rollout.transitions.items()} == paid


def test_an_env_s_own_slot_count_is_taken_unless_another_is_set(tmp_path):
    args = ("env=batched", f"env.target={__name__}:five_poles", "parallel=vector", *TINY)
    assert "parallel.envs_per_worker=5" in train(tmp_path, *args, "parallel.envs_per_worker=4", code=2).stderr
    command = train(tmp_path, *args)
    assert "the count that the env sets itself" in (tmp_path / "run/plan.txt").read_text()
    assert "one after another" in command.stderr and "parallel=subprocess" in command.stderr
    assert result_of(tmp_path)["env_steps"] % 5 == 0


def test_a_switch_with_no_argument_follows_strict_phases_across_a_resume(project):
    args = ("tasks=phases", "tasks.steps=512", "parallel.envs_per_worker=4", *TINY[:-1])
    run = rlops.train(*args, POOL, "stop.env_steps=768", env=guests.Circle)
    assert run.result["task_returns"] == {"one": 6, "ten": 60}
    run = rlops.train(f"resume={run.dir}", "stop.env_steps=1536")
    assert run.result["task_returns"] == RETURNS


def test_it_follows_a_round_robin_in_training_and_evaluation(tmp_path):
    pool = "+tasks.pool={one:{},ten:{},hundred:{}}"
    run = QuickRun(tmp_path, *guest("Circle"), "tasks=round_robin", pool, "parallel.envs_per_worker=4", *TINY)
    assert {task: run.metrics[f"task_return/{task}"] for task in RETURNS} == RETURNS
    assert run.evaluated_return(6) == 222


def test_with_no_pool_it_is_called_between_episodes():
    env = env_of("env.target=tests.envs.guests:Circle", "tasks=round_robin", slots=1)
    assert sampler_of(env).sample(24).episodes.returns[:, 0].tolist() == [6, 60, 600, 6]
