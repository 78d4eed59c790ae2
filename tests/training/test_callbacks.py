import math
import os
import signal

import pytest
import torch

import rlops
from rlops.models.policy_set import read_policy_set
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from tests.commands import ROOT, TINY, points_of, result_of, train
from tests.tracking.stores import history

pytestmark = pytest.mark.usefixtures("project")
FILE = ROOT / "tests" / "training" / "extensions.py"
EVERY_POINT = "run.log_every_s=0"


def in_mlflow(run, key):
    return history(os.environ["MLFLOW_TRACKING_URI"], run.result["mlflow_run_id"], key)


def test_every_hook_is_called_in_order_and_what_each_logs_is_kept():
    calls = []

    def hook(name):
        def method(self, trainer, *given):
            calls.append((name, trainer.env_steps, *given))
            trainer.log({name: torch.tensor(trainer.iteration)})
            if trainer.iteration == 2:
                trainer.stop("enough")

        return method

    names = ("on_start", "on_iteration", "on_evaluation", "on_checkpoint", "on_error", "on_end")
    watch = type("Watch", (rlops.Callback,), {name: hook(name) for name in names})
    run = rlops.train(
        *TINY, "stop.env_steps=1e6", "evaluation.every_steps=1e5", EVERY_POINT, callbacks=[watch]
    )
    assert [call[:2] for call in calls] == [
        ("on_start", 0),
        ("on_iteration", 256),
        *((name, 512) for name in ("on_iteration", "on_evaluation", "on_checkpoint", "on_end")),
    ]
    assert (run.result["status"], run.result["reason"]) == ("finished", "enough")
    last = run.metrics.iloc[-1]
    assert calls[2][2]["return_mean"] == last["return_mean"] == run.result["return_mean"]
    assert calls[3][2]["evaluation/return_mean"] == last["evaluation/return_mean"]
    assert str(calls[4][2]) == run.result["checkpoint"]
    assert in_mlflow(run, "on_start") == [(0, 0)]
    assert in_mlflow(run, "on_iteration") == [(256, 1), (512, 2)]
    assert all(in_mlflow(run, name) == [(512, 2)] for name in ("on_evaluation", "on_checkpoint", "on_end"))


def test_the_return_is_nan_until_an_episode_ends_and_is_not_recorded():
    class Gap(rlops.Callback):
        def on_iteration(self, trainer, metrics):
            assert math.isnan(metrics["return_mean"])
            trainer.log({"gap": 500 - metrics["return_mean"]})

    assert not {"gap", "return_mean"} & set(rlops.train(*TINY, env="Pendulum-v1", callbacks=[Gap()]).metrics)


def test_a_callback_from_the_config_keeps_its_state_over_a_resume(tmp_path):
    train(tmp_path, *TINY, f"callbacks=[{FILE}:Count]", EVERY_POINT)
    train(tmp_path, f"resume={tmp_path / 'run'}", "stop.env_steps=1024")
    assert [point["seen"] for point in points_of(tmp_path)] == [1, 2, 3, 4]
    dropped = train(tmp_path, f"resume={tmp_path / 'run'}", "stop.env_steps=1280", "callbacks=[]")
    assert "had the callback Count" in dropped.stderr
    assert result_of(tmp_path)["env_steps"] == 1280


class Raises(rlops.Callback):
    def on_iteration(self, trainer, metrics):
        raise OSError("my logger lost its connection")


class LogsText(rlops.Callback):
    def on_iteration(self, trainer, metrics):
        trainer.log({"note": "fine"})


class CallsNothing(rlops.Callback):
    def on_iteration(self, trainer, metrics):
        trainer.call_envs("set_wind", 1)


class Unsavable(rlops.Callback):
    def state_dict(self):
        return (each for each in ())


@pytest.mark.parametrize(
    "callback, message",
    [
        (Raises, "lost its connection"),
        (LogsText, "note is 'fine'. Log one number"),
        (CallsNothing, "set_wind"),
        (Unsavable, r"lacks Unsavable.state_dict"),
    ],
)
def test_a_faulty_callback_fails_the_run_and_the_weights_are_saved(callback, message):
    with pytest.raises(rlops.TrainingError, match=message) as caught:
        rlops.train(*TINY, "stop.env_steps=256", callbacks=[callback()])
    assert checkpoints.find(RunFolder(caught.value.run.dir)).env_steps == 256


def test_a_misspelt_hook_is_refused():
    with pytest.raises(rlops.ConfigError, match=r"on_iterations would never be called.*on_iteration"):
        rlops.train(callbacks=[type("Typo", (rlops.Callback,), {"on_iterations": print})])


class Rig(rlops.Callback):
    """Makes the policy always push left, which ends an episode in about 9 steps."""

    def on_start(self, trainer):
        trainer.call_envs("set_bonus", bonus=5)
        self.on_iteration(trainer, {})

    def on_iteration(self, trainer, metrics):
        trainer.modules["agent"].pi.net.mlp[0].bias.data[:] = torch.tensor([50, -50])


@pytest.mark.parametrize("where", ["parallel=vector", "sampler=rllib", "algo.num_learners=1"])
def test_a_change_to_a_module_reaches_the_workers_and_the_checkpoint(tmp_path, where):
    (tmp_path / "rig.py").write_text(f"from {__name__} import Rig")
    train(tmp_path, *TINY, where, f"env.target={FILE}:Winner", "callbacks=[rig.py:Rig]")
    assert result_of(tmp_path)["return_mean"] < 11
    saved = read_policy_set(checkpoints.find(RunFolder(tmp_path / "run")).path)
    assert saved.policies["agent"].weights["pi.net.mlp.0.bias"].tolist() == [50, -50]


class KillsAWorker(rlops.Callback):
    def on_start(self, trainer):
        trainer.call_envs("set_bonus", 5)
        os.kill(trainer.call_envs("process_id")[0], signal.SIGKILL)

    def on_iteration(self, trainer, metrics):
        bonuses = trainer.call_envs("get_bonus")
        trainer.log({"envs": len(bonuses), "least": min(bonuses)})


def test_an_env_that_replaces_a_lost_one_gets_the_earlier_calls(tmp_path):
    (tmp_path / "kill.py").write_text(f"from {__name__} import KillsAWorker")
    layout = ("parallel=workers", "parallel.workers=2", "parallel.envs_per_worker=2", "parallel.overlap=true")
    train(tmp_path, *TINY, *layout, f"env.target={FILE}:Winner", "callbacks=[kill.py:KillsAWorker]")
    last = points_of(tmp_path)[-1]
    assert (last["workers/restarts"], last["envs"], last["least"]) == (1, 4, 5)


@pytest.mark.parametrize("sampler, callback", [("array", "OnResult"), ("rllib", "OnEpisode")])
def test_what_an_rllib_callback_or_learner_logs_is_recorded_and_rllibs_own_is_not(
    tmp_path, sampler, callback
):
    users = (f"+algo.rllib.callbacks={FILE}:{callback}", f"algo.learner={FILE}:Logging")
    command = train(tmp_path, *TINY, f"sampler={sampler}", f"env.target={FILE}:Winner", *users)
    last = points_of(tmp_path)[-1]
    expected = {"in_logger": 2, "modules": 1, "learner/seven": 7}
    expected |= {"env_runners/num_wins": 1} if sampler == "rllib" else {"in_result": last["return_mean"]}
    for key, value in expected.items():
        assert last[key] == value
        assert history(command.uri, result_of(tmp_path)["mlflow_run_id"], key)[-1] == (
            last["env_steps"],
            value,
        )
    usual = {
        "format_version",
        "env_steps",
        "env_steps_per_s",
        "training_seconds",
        "workers/restarts",
        "episodes",
        "sampling/largest_reward",
    }
    usual |= {"return_mean", "episode_length_mean", "in_result", "learner/total_loss", "info/is_success"}
    usual |= {
        f"learner/{key}" for key in ("policy_loss", "value_loss", "entropy", "kl", "explained_variance", "lr")
    }
    assert {key for key in last if not key.startswith("time/")} - usual - set(expected) == set()
