"""Whole launches that must learn, on real Ray workers and a real store."""

import json

import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

from rlops.config.stored import load_saved_config
from rlops.models.assignment import new_policy_set
from rlops.models.policy_set import read_policy_set
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from tests.commands import Command, points_of, result_of, train
from tests.evaluation.support import run_episodes
from tests.sampling.rigs import zoo
from tests.tracking.stores import client_for, history

TWO_WORKERS = ("parallel=workers", "parallel.workers=2")


def policy_set_of(folder):
    return read_policy_set(checkpoints.find(RunFolder(folder / "run")).path)


def test_a_policy_from_the_world_model_is_tracked_and_balances_the_real_cartpole(tmp_path):
    launch = train(tmp_path, "env=batched", *TWO_WORKERS)
    result = result_of(tmp_path)
    assert result["status"] == "finished" and result["return_mean"] >= 450
    assert launch.stderr == "" and "Bottleneck: " in launch.stdout

    client, run_id = client_for(launch.uri), result["mlflow_run_id"]
    run = client.get_run(run_id)
    assert (run.info.status, run.data.params["parallel.workers"]) == ("FINISHED", "2")
    assert {"learner/value_loss", "env_steps_per_s", "time/env", "time/waiting"} <= set(run.data.metrics)
    curve = [
        (each["env_steps"], each["return_mean"]) for each in points_of(tmp_path) if "return_mean" in each
    ]
    assert history(launch.uri, run_id, "return_mean") == curve
    artifacts = {each.path for each in client.list_artifacts(run_id)}
    assert {"config.yaml", "plan.txt", "packages.txt", "result.json", "checkpoints"} <= artifacts

    real = ("env=single", "env.id=CartPole-v1", "episodes=20")
    Command("evaluate", tmp_path, f"run={run_id}", f"out={tmp_path / 'scores'}", *real).wait()
    assert json.loads((tmp_path / "scores" / "summary.json").read_text())["return_mean"] >= 475


def test_normalisation_stays_true_over_two_overlapping_workers(tmp_path):
    args = (
        "env=batched",
        zoo("Noise"),
        "env.normalize_obs=true",
        "algo.num_epochs=1",
        "stop.env_steps=20480",
    )
    train(tmp_path, *args, *TWO_WORKERS, "parallel.overlap=true")
    moments = policy_set_of(tmp_path).policies["agent"].moments
    assert moments.count == 20480
    np.testing.assert_allclose(moments.mean, 100, atol=0.3)
    np.testing.assert_allclose(moments.variance**0.5, 10, atol=0.2)


def test_dqn_learns_both_tasks_of_the_chain_on_four_workers(tmp_path):
    args = ("algo=dqn", "algo.epsilon=[[0,1],[5000,0]]", "stop.env_steps=9000")
    train(tmp_path, "env=task_switching", "parallel=workers", "parallel.workers=4", *args)
    assert result_of(tmp_path)["task_returns"] == pytest.approx({"small_prize": 1, "big_prize": 2})


def test_red_and_blue_lstms_train_on_a_batched_object_per_worker_with_tasks(tmp_path):
    tasks = ("tasks=round_robin", "+tasks.pool.still.blue_speed=0", "+tasks.pool.slow.blue_speed=0.01")
    algo = ("algo.num_epochs=4", "algo.minibatch_size=512", "algo.lr=0.003", "stop.env_steps=40000")
    train(tmp_path, "env=multi_agent", "policy=lstm", *TWO_WORKERS, *tasks, *algo, "run.log_every_s=0")
    points = points_of(tmp_path)
    first, last = next(each for each in points if "agent_return/red" in each), points[-1]
    assert last["agent_return/red"] == -last["policy_return/blue"] > max(0.3, first["agent_return/red"] + 0.5)
    assert {"learner/red/entropy", "learner/blue/entropy", "task_episodes/slow"} <= set(last)


class CountSteps(RLlibCallback):
    def on_episode_step(self, **kwargs):
        with open("steps.txt", "a") as file:
            file.write(".")


def test_the_stock_sampler_calls_per_step_callbacks_and_resumes(tmp_path):
    args = ("sampler=rllib", f"+algo.rllib.callbacks={__name__}:CountSteps", "env.id=CartPole-v1")
    train(tmp_path, *args, "algo.train_batch_size=1024", "stop.env_steps=3000")
    first = result_of(tmp_path)
    assert len((tmp_path / "steps.txt").read_text()) == first["env_steps"]
    Command("launch", tmp_path, f"resume={tmp_path / 'run'}", "stop.env_steps=6000").wait()
    assert result_of(tmp_path)["return_mean"] > max(40, first["return_mean"])


@pytest.mark.parametrize(
    "line",
    [
        "algo=dqn env.id=CartPole-v1 algo.training_intensity=4",
        "algo=sac env.id=Pendulum-v1 algo.training_intensity=8",
        "algo=appo env.id=CartPole-v1 algo.train_batch_size=256 algo.minibatch_size=256 "
        "parallel=workers parallel.workers=1",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_stock_sampler_updates_and_evaluates_the_other_algorithms(tmp_path, line):
    train(tmp_path, "sampler=rllib", *line.split(), "stop.env_steps=2048")
    assert result_of(tmp_path)["env_steps"] >= 2048
    trained = policy_set_of(tmp_path)
    config = load_saved_config(RunFolder(tmp_path / "run").config)
    new = (
        new_policy_set(config, [trained.policies["agent"].spec.agent], False, None).policies["agent"].weights
    )
    moved = max(abs(each - new[key]).max() for key, each in trained.policies["agent"].weights.items())
    assert moved > 1e-4
    assert len(run_episodes(config, trained, 2)[0]) == 2
