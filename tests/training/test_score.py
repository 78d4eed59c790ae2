"""The score of real runs: what stops them, promotes them, picks their best checkpoint and ranks them."""

import json
import math
import shutil
from pathlib import Path

import pytest

import rlops
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from tests.algorithms.rigs import job_of
from tests.commands import ROOT, TINY, points_of, result_of, train

pytestmark = pytest.mark.usefixtures("project")
FILE = Path(__file__).with_name("scored.py")
TOLL = ("env=batched", f"env.target={FILE}:Toll", "run.log_every_s=0")
FIXED = (*TOLL, *TINY, "+env.kwargs.length=4")
CHEAP = ("algo.num_epochs=1", "algo.minibatch_size=2048")
TWO_TASKS = ("+tasks.pool.a.toll=1", "+tasks.pool.b.toll=2")
DUEL = ("env=multi_agent", f"env.target={FILE}:ZeroSum", "+policies.rival.frozen=true", *TINY)


def best_step(folder):
    return checkpoints.find(RunFolder(folder), "best").env_steps


class Logs(rlops.Callback):
    """Logs each iteration's entry of each list, unless it is None."""

    def __init__(self, **curves):
        self.curves = curves

    def on_iteration(self, trainer, metrics):
        now = {name: values[trainer.iteration - 1] for name, values in self.curves.items()}
        trainer.log({name: value for name, value in now.items() if value is not None})


def test_the_episodes_that_end_first_do_not_reach_a_goal():
    run = rlops.train(
        *TOLL, *CHEAP, "parallel.envs_per_worker=256", "stop.return_mean=-30", "stop.env_steps=150000"
    )
    assert run.result["reason"] == "stop.env_steps=150000"
    curves = run.metrics.dropna(subset="return_mean")
    assert 10 < len(curves) < len(run.metrics) - 10
    # One episode's standard deviation is 49.5.
    assert (curves["return_mean"] + 50).abs().max() < 4 * 49.5 / math.sqrt(256)
    assert list(curves["info/paid"]) == list(curves["episode_length_mean"]) == list(-curves["return_mean"])


@pytest.mark.parametrize("threshold, level", [(-30, 0), (-70, 1)])
def test_a_curriculum_moves_on_the_true_mean(tmp_path, threshold, level):
    tasks = ("tasks=curriculum", f"tasks.threshold={threshold}", *TWO_TASKS, "+tasks.pool.c.toll=3")
    with job_of(
        tmp_path, *TOLL, *CHEAP, *tasks, "parallel.envs_per_worker=128", "stop.env_steps=200000"
    ) as job:
        assert job.train() == pytest.approx(-50 * (level + 1), rel=0.3)
        assert job.tasks.tasks == (level,)


@pytest.mark.parametrize("env", ["Toll", "SharedToll"])
@pytest.mark.parametrize(
    "schedule, mean", [(["tasks=round_robin"], -6), (["tasks=weighted", "+tasks.weights.b=3"], -7)]
)
def test_the_tasks_weigh_as_the_schedule_says(tmp_path, env, schedule, mean):
    args = (f"env.target={FILE}:{env}", "+env.kwargs.length=4", "parallel.envs_per_worker=128", *TWO_TASKS)
    with job_of(
        tmp_path, *TOLL, *CHEAP, *args, *schedule, "stop.return_mean=-5", "stop.env_steps=10240"
    ) as job:
        assert job.train() == mean
        assert job.stop_reason == "stop.env_steps=10240"
        assert job.progress.returns.by_task == {"a": -4, "b": -8}


@pytest.mark.parametrize("truncate", [True, False])
def test_phases_too_short_for_the_long_episodes_give_no_mean(tmp_path, truncate):
    tasks = (
        "tasks=phases",
        "tasks.steps=4096",
        "tasks.repeat=true",
        f"tasks.truncate={truncate}",
        *TWO_TASKS,
    )
    with job_of(tmp_path, *TOLL, *CHEAP, *tasks, "parallel.envs_per_worker=128") as job:
        assert all(math.isnan(job.iterate()["return_mean"]) for _ in range(12))
        assert job.metrics["episodes"] > 200 and not job.progress.returns.by_task


@pytest.mark.parametrize(
    "where", ["parallel=vector", "parallel=workers parallel.workers=2", "sampler=rllib parallel=vector"]
)
def test_a_slot_with_short_episodes_weighs_no_more_than_another(tmp_path, where):
    layout = (*where.split(), "parallel.envs_per_worker=4", "run.log_every_s=0")
    small = (
        "algo.train_batch_size=64",
        "algo.minibatch_size=64",
        "algo.num_epochs=1",
        "stop.env_steps=640",
    )
    train(tmp_path, f"env.target={FILE}:Uneven", *layout, *small)
    assert "return_mean" not in points_of(tmp_path)[0]
    assert {point["return_mean"] for point in points_of(tmp_path) if "return_mean" in point} == {11.5}
    assert result_of(tmp_path)["info_means"] == {"steps": 11.5}


def test_the_score_leaves_out_a_frozen_opponent(tmp_path):
    command = train(tmp_path, *DUEL, "stop.score=3", "stop.return_mean=1", "evaluation.every_steps=1e5")
    result = result_of(tmp_path)
    assert (result["reason"], result["score"], result["return_mean"]) == ("stop.score=3", 3, 0)
    assert points_of(tmp_path)[-1]["score"] == checkpoints.find(RunFolder(tmp_path / "run")).score == 3
    for words in ("return 0  score 3 ", "score 3 (agent_return/hero): reached", "stop.score=null"):
        assert words in command.stdout
    assert "stop.return_mean adds the returns of frozen policies" in command.stderr


def test_a_run_too_short_for_a_mean_says_what_it_has_seen(tmp_path):
    small = ("algo.train_batch_size=32", "algo.minibatch_size=32", "stop.env_steps=32")
    command = train(tmp_path, f"env.target={FILE}:Uneven", "parallel.envs_per_worker=4", *small)
    assert "1 of 4 slots have yet to finish an episode" in command.stdout
    assert "did end: 12, with a mean return of 2, " in command.stdout
    assert result_of(tmp_path)["return_mean"] is result_of(tmp_path)["score"] is None


@pytest.mark.parametrize(
    "metric, goal, steps, score",
    [
        ("info/paid", 4, 256, 4),
        ("evaluation/info/paid", 4, 1280, 4),
        ("mine", 2, 768, 1),
        ("time/env", 1, 256, None),
    ],
)
def test_any_curve_stops_a_run(metric, goal, steps, score):
    args = (f"score.metric={metric}", "score.mode=min", f"stop.score={goal}", "evaluation.every_steps=1280")
    run = rlops.train(*FIXED, *args, "stop.env_steps=2048", callbacks=[Logs(mine=[math.nan, 3, *[1] * 6])])
    assert (run.result["reason"], run.result["env_steps"]) == (f"stop.score={goal}", steps)
    assert run.result["score"] == run.metrics["score"].iloc[-1] == (score or run.metrics[metric].iloc[-1])


def test_the_best_checkpoint_follows_the_score_over_resumes_that_change_it():
    logs = Logs(a=[5, 9, None, 1, 2, 3, 0, 0], b=[0, 0, 0, 0, 0, 0, -7, -8], score=[42] * 8)
    saving = ("checkpoint.every_s=1e-9", "checkpoint.keep=1")
    run = rlops.train(*FIXED, *saving, "score.metric=a", "stop.env_steps=768", callbacks=[logs])
    assert (best_step(run.dir), run.result["score"], set(run.metrics["score"])) == (512, 9, {42})
    rlops.train(f"resume={run.dir}", "score.mode=min", "stop.env_steps=1536", callbacks=[logs])
    assert best_step(run.dir) == 1024
    # The old score, 3, is past this goal.
    changes = ("score.metric=b", "score.mode=max", "stop.score=0", "stop.env_steps=2048")
    rlops.train(f"resume={run.dir}", *changes, callbacks=[logs])
    assert (best_step(run.dir), run.result["score"]) == (1792, -8)


@pytest.mark.parametrize(
    "metric, steps, words",
    [
        ("retrun_mean", [768], "Did you mean return_mean"),
        ("learner/loss", [768], "learner/value_loss"),
        ("info/success", [256], "last info of every episode"),
        # Training may go on while the first evaluation runs, until the second is due.
        ("evaluation/info/success", range(1024, 2049), "evaluation/info/paid"),
    ],
)
def test_a_curve_that_never_appears_fails_the_run_early(metric, steps, words):
    with pytest.raises(rlops.TrainingError, match=f"score.metric={metric} is not a curve") as caught:
        rlops.train(*FIXED, f"score.metric={metric}", "evaluation.every_steps=1024", "stop.env_steps=1e5")
    assert words in str(caught.value) and "info/paid, " in str(caught.value)
    assert checkpoints.find(RunFolder(caught.value.run.dir)).env_steps in steps


def test_a_score_from_evaluation_is_refused_without_evaluation():
    with pytest.raises(rlops.ConfigError, match=r"Set evaluation\.every_steps"):
        rlops.train(*FIXED, "score.metric=evaluation/return_mean")


@pytest.mark.parametrize(
    "args",
    [
        "score.metric=info/paid +env.kwargs.length=40",
        "score.metric=learner/q_loss algo=dqn algo.num_steps_sampled_before_learning_starts=1500",
    ],
)
def test_a_curve_that_comes_late_is_waited_for(args):
    sizes = () if "dqn" in args else TINY
    run = rlops.train(*TOLL, *sizes, *args.split(), "parallel.envs_per_worker=32", "stop.env_steps=2048")
    assert run.metrics["score"].isna().sum() >= 4 and run.result["score"] is not None


def test_a_stored_mean_of_version_2_is_kept_and_one_of_version_1_stops_nothing(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "old")
    saved = json.loads((old / "result.json").read_text())
    limits = ("stop.return_mean=50", f"stop.env_steps={saved['env_steps'] + 1}")
    assert saved["return_mean"] > 50
    run = rlops.train(f"resume={old}", *limits)
    assert run.result["reason"] == limits[1]

    (tmp_path / "progress.json").write_bytes((ROOT / "tests/fixtures/progress-format-2.json").read_bytes())
    with job_of(
        tmp_path, *FIXED, "tasks=round_robin", *TWO_TASKS, "score.metric=info/paid", "stop.score=6"
    ) as job:
        job.progress.read(tmp_path)
        assert (job.progress.returns.by_task, job.progress.stop_reached()) == (
            {"a": -4, "b": -8},
            "stop.score=6",
        )


def test_a_tiny_return_is_not_rounded_away(tmp_path):
    env = ("env=batched", f"env.target={FILE}:Toll", "+env.kwargs={toll:1e-6,length:3}")
    assert "mean return -3e-06: reached" in train(tmp_path, *env, *TINY).stdout
