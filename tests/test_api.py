"""`rlops.train`, `open_run` and `Run`, as a script or a notebook uses them."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import rlops
from tests.array_env import Table
from tests.commands import ROOT, TINY, Command
from tests.envs.zoo import Spot
from tests.forking.warm import script_path

pytestmark = pytest.mark.usefixtures("project")


def cartpole_class():
    class Pole(gymnasium.Wrapper):
        def __init__(self, length=0.5):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.unwrapped.length = length

    return Pole


@pytest.mark.parametrize("scenario", ["strategies", "thread"])
def test_a_script_trains_its_own_classes_and_its_process_is_left_alone(scenario):
    command = [sys.executable, ROOT / "tests" / "api_script.py", scenario]
    environment = os.environ | {"PYTHONPATH": script_path(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.stdout == "the script began\nthe script ended\n", done.stderr


def global_state():
    generators = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()


def test_a_run_gives_its_result_curves_policy_evaluation_and_export(project):
    before = global_state()
    settings = {"algo": {"lr": 3e-4}, "env": {"kwargs": {"length": 0.7}}, "run": {"log_every_s": 0}}
    run = rlops.train(*TINY, settings, env=cartpole_class())
    assert global_state() == before
    assert run.dir.parent == project / "runs"
    assert (run.result["status"], run.result["env_steps"]) == ("finished", 512)
    assert run.metrics["env_steps"].tolist() == [256, 512]
    assert run.metrics["learner/lr"].tolist() == pytest.approx([3e-4] * 2)
    assert run.evaluate(episodes=3)["episodes"] == 3

    observation = np.array([0, 0.5, 0.1, 1], np.float32)
    model = onnxruntime.InferenceSession(next(run.export("out", formats=["onnx"]).glob("*.onnx")))
    assert model.run(None, {model.get_inputs()[0].name: observation[None]})[0][0] == run.policy().act(
        observation
    )
    assert rlops.open_run(run.result["mlflow_run_id"]).result["return_mean"] == run.result["return_mean"]


def test_an_array_reaches_the_workers_and_comes_back_from_mlflow(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    table = np.arange(300_000, dtype=np.int32).reshape(600, 500)
    run = rlops.train(*TINY, "parallel=workers", "parallel.workers=1", {"env.kwargs.table": table}, env=Table)
    run_id = run.result["mlflow_run_id"]
    assert run.result["return_mean"] == pytest.approx(299_999)
    assert run.evaluate({"env.kwargs.table": -table}, episodes=2)["return_mean"] == -299_999
    shutil.rmtree(run.dir)
    assert rlops.open_run(run_id).evaluate(episodes=2)["return_mean"] == 299_999
    resumed = rlops.train({"resume": run_id, "parallel": "vector", "stop.env_steps": 768})
    assert resumed.metrics["sampling/largest_reward"].iloc[-1] == 299_999


def test_an_env_without_an_import_path_must_be_given_again(project):
    pole = cartpole_class()
    folder = rlops.train(*TINY, env=pole).dir
    resume = (f"resume={folder}", "stop.env_steps=768")
    for call in (rlops.open_run(folder).evaluate, lambda: rlops.train(*resume)):
        with pytest.raises(rlops.ConfigError, match=r"given Pole as a Python object.*env=Pole"):
            call()
    assert "no import path" in Command("evaluate", project, f"run={folder}").wait(2).stderr
    assert rlops.open_run(folder).policy().act(np.zeros(4)) in (0, 1)
    first = rlops.open_run(folder, env=pole).evaluate(episodes=2)
    assert first["return_mean"] == rlops.open_run(folder).evaluate(episodes=2, env=pole)["return_mean"]
    assert rlops.train(*resume, env=pole).result["env_steps"] == 768


def test_an_env_with_an_import_path_is_found_again():
    folder = rlops.train(*TINY, env=Spot).dir
    assert f"{ROOT}/tests/envs/zoo.py:Spot" in (folder / "config.yaml").read_text()
    assert rlops.open_run(folder).evaluate(episodes=2)["episodes"] == 2


@pytest.mark.parametrize(
    "args, keywords, message",
    [
        (["algo.lrr=1"], {}, "Did you mean algo.lr"),
        ([{"stop": {"env_steps": -1}}], {}, "stop.env_steps=-1"),
        ([Spot], {}, "is not an override"),
        ([], {"env": Spot()}, "Give its class"),
        ([], {"callbacks": [print]}, "not an rlops.Callback"),
        (["-m", "seed=0"], {}, "Call it in a loop"),
        (["dry_run=true"], {}, "no finished run"),
        (["cluster=ray"], {"callbacks": [rlops.Callback()]}, "cannot be sent callback objects"),
    ],
)
def test_bad_input_is_a_config_error_that_leaves_nothing(project, args, keywords, message):
    with pytest.raises(rlops.ConfigError, match=message):
        rlops.train(*args, **keywords)
    assert not (project / "runs").exists()


def faulty_env(fault):
    class Faulty(cartpole_class()):
        steps = 0

        def step(self, action):
            Faulty.steps += 1
            if Faulty.steps == 300:
                fault()
            return super().step(action)

    return Faulty


def test_a_failure_is_a_training_error_with_the_saved_run():
    with pytest.raises(rlops.TrainingError, match="ZeroDivisionError") as caught:
        rlops.train(*TINY, "watchdog.max_restarts=0", env=faulty_env(lambda: 1 / 0))
    result = caught.value.run.result
    assert (result["status"], result["checkpoint"][-3:]) == ("failed", "256")


def test_a_secret_in_an_envs_error_stays_out_of_the_log(capsys):
    def leak():
        raise ValueError("hunter2hunter2")

    env = faulty_env(leak)
    rlops.train(*TINY, "+env.kwargs.password=hunter2hunter2", env=lambda password: env())
    log = capsys.readouterr().err
    assert "ValueError: ***" in log and "hunter2" not in log


def test_ctrl_c_saves_and_then_raises(project):
    with pytest.raises(KeyboardInterrupt):
        rlops.train(*TINY, "run.dir=run", env=faulty_env(lambda: os.kill(os.getpid(), signal.SIGINT)))
    result = rlops.open_run("run").result
    assert (result["status"], result["env_steps"], result["checkpoint"][-3:]) == ("stopped", 256, "256")


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_hung_env_is_replaced(in_thread):
    def hang():
        while True:
            time.sleep(0.05 if in_thread else 1000)

    runs = []
    worker = threading.Thread(
        target=lambda: runs.append(rlops.train(*TINY, "watchdog.stall_s=1", env=faulty_env(hang)))
    )
    worker.start() or worker.join() if in_thread else worker.run()
    assert runs[0].metrics["workers/restarts"].max() == 1
