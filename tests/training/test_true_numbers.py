"""A number that stops, ranks or compares runs is true, through resumes and copies too."""

import json
import shutil

import pytest

import rlops
from rlops.evaluation import compare_runs
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from tests.algorithms.rigs import job_of
from tests.commands import ROOT
from tests.config.support import refusal
from tests.tracking.inline import inline_delivery
from tests.tracking.stores import client_for, history
from tests.training import signs

pytestmark = pytest.mark.usefixtures("project")
SWAPPED = f"env.wrappers=[{{_target_:{signs.__name__}.Swapped}}]"


@pytest.fixture(autouse=True)
def quick_delivery():
    with inline_delivery():
        yield


@pytest.fixture
def uri(project):
    return f"sqlite:///{project}/mlflow/mlflow.db"


def train(name, steps, *args, **options):
    return rlops.train(*signs.ARGS, f"run.dir={name}", f"stop.env_steps={steps}", *args, **options)


def test_each_compared_run_sees_what_it_trained_on():
    views = {
        "plain": [],
        "swapped": [SWAPPED],
        "stacked": ["env.frame_stack=2"],
        "keys": ["+env.kwargs.keys=1"],
    }
    for name, args in views.items():
        train(name, 1024, *args)
    groups = compare_runs([f"runs=[{','.join(views)}]", "episodes=8"])["groups"]
    assert [each["mean"] for each in groups] == [1] * 4
    assert "env.kwargs.keys=1" in groups[3]["name"] and "env.kwargs={}" not in str(groups)


def test_a_flag_that_only_successes_have_is_false_for_the_others():
    run = train("run", 1024, "score.metric=info/won", "stop.score=0.9")
    assert run.result["reason"] == "stop.env_steps=1024"
    for means in (run.result["info_means"], run.evaluate(episodes=100)["info_means"]):
        assert (means["won"], means["time"]) == (pytest.approx(0.3, abs=0.15), pytest.approx(7.5))


def test_the_scores_key_is_kept_past_the_limit_which_is_named(capsys):
    run = train("run", 256, "+env.kwargs.keys=250", "score.metric=info/k249")
    assert run.result["score"] == 2
    assert capsys.readouterr().err.count("more than 200 numbers") == 1


def test_scores_from_before_the_env_changed_neither_stop_nor_rank():
    steps = train("run", 4096, "stop.score=0.9").result["env_steps"]
    assert rlops.train("resume=run").result["env_steps"] == steps
    run = rlops.train("resume=run", "+env.kwargs.flip=true", f"stop.env_steps={steps + 256}")
    assert (run.result["env_steps"], run.result["reason"]) == (steps + 256, f"stop.env_steps={steps + 256}")
    assert run.result["score"] < 0.5
    assert checkpoints.find(RunFolder(run.dir), "best").env_steps == steps + 256
    assert checkpoints.saved_steps(RunFolder(run.dir)) == [steps, steps + 256]


def test_a_run_saved_before_marks_existed_also_drops_its_score():
    shutil.copytree(ROOT / "tests/fixtures/run-format-2", "run")
    steps = rlops.open_run("run").result["env_steps"]
    result = rlops.train("resume=run", "env.max_episode_steps=3", f"stop.env_steps={steps}").result
    assert (result["env_steps"], result["return_mean"]) == (steps, None)


@pytest.mark.parametrize(
    ("first", "key", "curve"),
    [
        (["algo.adaptive_lr=true", "algo.num_epochs=1"], "algo.lr=1e-5", "learner/lr"),
        (["algo.kl_coeff=0.2"], "algo.kl_coeff=50", "learner/kl_coeff"),
    ],
)
def test_a_new_first_value_restarts_an_adapted_one(first, key, curve):
    train("run", 256, *first)
    found = rlops.train("resume=run", "stop.env_steps=512", key).metrics[curve].iloc[-1]
    assert found == pytest.approx(float(key.partition("=")[2]), rel=0.51)


def test_sacs_temperature_restarts_too():
    sac = ("algo=sac", "env.id=Pendulum-v1", "algo.num_steps_sampled_before_learning_starts=60")
    rlops.train(*sac, "run.dir=run", "stop.env_steps=64")
    run = rlops.train("resume=run", "stop.env_steps=128", "algo.initial_alpha=0.001")
    assert run.metrics["learner/alpha"].iloc[-1] == pytest.approx(0.001, rel=0.1)


def test_a_key_that_a_resume_cannot_heed_is_named(capsys):
    rlops.train("algo=dqn", "run.dir=run", "stop.env_steps=256")
    assert "algo.rllib.num_atoms" in refusal(rlops.train, "resume=run", "+algo.rllib.num_atoms=5")
    rlops.train("resume=run", "tracking.experiment=other")
    assert "tracking.experiment=other has no effect on a resume" in capsys.readouterr().err


def assert_tracked_as_saved(run, uri):
    points = run.metrics[["env_steps", "return_mean"]].to_numpy().tolist()
    assert history(uri, run.result["mlflow_run_id"], "return_mean") == list(map(tuple, points))


@pytest.mark.parametrize("by_hand", [False, True])
def test_each_copy_of_a_run_has_an_mlflow_run_of_its_own(uri, by_hand):
    base = train("base", 512).result["mlflow_run_id"]
    for name in ("a", "b") * by_hand:
        shutil.copytree("base", name)
    first, second = (
        rlops.train(f"resume={name if by_hand else 'base'}", f"run.dir={name}", *args)
        for name, *args in (("a", "stop.env_steps=1024"), ("b", "stop.env_steps=768", "algo.lr=1e-9"))
    )
    assert (first.result["mlflow_run_id"] == base) == by_hand
    assert client_for(uri).get_run(second.result["mlflow_run_id"]).data.tags["rlops.forked_from"] == base
    for run in (first, second):
        assert_tracked_as_saved(run, uri)
        steps = run.result["env_steps"]
        run_id = run.result["mlflow_run_id"]
        shutil.rmtree(run.dir)
        assert rlops.open_run(run_id).result["env_steps"] == steps


def test_mlflows_latest_value_is_not_that_of_a_lost_attempt(uri):
    train("run", 256)
    shutil.rmtree(rlops.train("resume=run", "stop.env_steps=1536").result["checkpoint"])
    result = rlops.train("resume=run", "stop.env_steps=512", "+env.kwargs.flip=true").result
    latest = client_for(uri).get_run(result["mlflow_run_id"]).data.metrics
    assert latest["return_mean"] == latest["0 main/return"] == result["return_mean"] < 0.5


def test_after_a_failed_last_save_the_result_describes_the_last_checkpoint(monkeypatch):
    before = train("run", 256).result

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints, "save", full)
    with pytest.raises(rlops.TrainingError) as caught:
        rlops.train("resume=run", "stop.env_steps=1024")
    after = caught.value.run.result
    assert (after["env_steps"], after["return_mean"]) == (256, before["return_mean"])


def test_a_time_limit_cuts_a_slow_batch_short_and_its_progress_shows(tmp_path):
    args = ("+env.kwargs.pause_s=0.02", "algo.train_batch_size=4096", "stop.minutes=0.001")
    with job_of(tmp_path, *signs.ARGS, *args) as job:
        job.while_sampling.append((seen := []).append)
        job.train()
    assert 8 <= job.env_steps <= 64 and job.stop_reason == "stop.minutes=0.001"
    assert seen == list(range(0, job.env_steps, 8))


class Curriculum(rlops.Callback):
    def on_start(self, trainer):
        trainer.call_envs("set_level", 10)

    def on_iteration(self, trainer, metrics):
        for _ in range(75):
            trainer.call_envs("harder")


@pytest.mark.parametrize("callbacks", [[], [Curriculum]])
def test_what_a_callback_set_on_the_envs_outlasts_a_resume(callbacks):
    train("run", 512, callbacks=[Curriculum])
    run = rlops.train("resume=run", "stop.env_steps=768", callbacks=callbacks)
    assert run.metrics["info/level"].tolist() == [10, 85, 160]


def test_a_run_of_the_newest_formats_evaluates_and_resumes(monkeypatch):
    monkeypatch.setenv("SIGNS_KEY", "made-up-key")
    run = rlops.open_run(shutil.copytree(ROOT / "tests/fixtures/run-format-6", "run"))
    before = run.result
    assert run.evaluate(episodes=20)["return_mean"] == 1
    result = rlops.train("resume=run", f"stop.env_steps={before['env_steps'] + 256}").result
    assert result["info_means"]["level"] == 10 + 75 * before["env_steps"] // 256
    assert result["return_mean"] > 0.9
    assert json.loads((run.dir / result["checkpoint"] / "progress.json").read_text())["env_changed_at"] == 0
