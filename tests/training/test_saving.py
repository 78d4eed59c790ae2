"""What reaches the checkpoints and the curves when evaluation is late, or a part of a save fails."""

import json
import os
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rlops
from rlops.backends import local
from rlops.config.loading import load_config
from rlops.data.samples import BatchSource
from rlops.models.policy_set import load_tensors, read_policy_set
from rlops.plan.model import Capacity, Node
from rlops.plan.planner import make_plan
from rlops.runs import checkpoints, recovery
from rlops.runs.folder import RunFolder, read_result
from rlops.runs.points import read_points
from rlops.tracking.killed import record_killed
from rlops.training.evaluation import has_free_core
from tests.commands import TINY
from tests.tracking.jobs import run_folder, save_checkpoint
from tests.tracking.stores import client_for, history

pytestmark = pytest.mark.usefixtures("project")


def test_a_late_score_belongs_to_the_step_and_the_checkpoint_of_its_weights(project, monkeypatch):
    monkeypatch.setattr(local, "_cores", lambda: 4)
    built, unpicklable = [], threading.Lock()

    class OnePerProcess(gymnasium.Env):
        """Returns 5 for always taking action 1. Evaluation waits until training is two iterations ahead."""

        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, env_config):
            with unpicklable:
                assert not built
                built.append(self)
            self.evaluates, self.episodes = env_config.worker_index > 0, 0

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return 0, {}

        def step(self, action):
            while self.evaluates and not (project / f"go-{self.episodes}").exists():
                time.sleep(0.01)
            self.t += 1
            self.episodes += self.t == 5
            return 0, float(action), self.t == 5, False, {}

    class GoodAtSix(rlops.Callback):
        def on_iteration(self, trainer, metrics):
            bias = [-50, 50] if trainer.iteration == 6 else [50, -50]
            trainer.modules["agent"].pi.net.mlp[0].bias.data[:] = torch.tensor(bias)
            if trainer.iteration % 3 == 2:
                (project / f"go-{trainer.iteration // 3 - 1}").touch()
            if trainer.iteration == 12:
                (project / "go-3").touch()

    run = rlops.train(
        *("parallel=serial", "algo.train_batch_size=32", "algo.minibatch_size=32", "algo.num_epochs=1"),
        *("stop.env_steps=384", "evaluation.every_steps=96", "evaluation.episodes=1"),
        *("checkpoint.every_s=0.001", "checkpoint.keep=1"),
        env=OnePerProcess,
        callbacks=[GoodAtSix],
    )
    expected = [(96, 0), (192, 5), (288, 0), (384, 0)]
    curve = run.metrics.set_index("env_steps")["evaluation/return_mean"].dropna()
    uri, run_id = os.environ["MLFLOW_TRACKING_URI"], run.result["mlflow_run_id"]
    assert list(curve.items()) == history(uri, run_id, "evaluation/return_mean") == expected
    mirror = Path(client_for(uri).get_run(run_id).info.artifact_uri.removeprefix("file://"))
    for folder in map(RunFolder, (run.dir, mirror)):
        best = checkpoints.find(folder, "best")
        assert (best.env_steps, best.score) == (192, 5)
        assert read_policy_set(best.path).policies["agent"].weights["pi.net.mlp.0.bias"].tolist() == [-50, 50]
        assert len(list(folder.checkpoints.iterdir())) == 2


@pytest.mark.parametrize(
    "line, cores, is_free",
    [
        ("parallel=vector", 1, False),
        ("parallel=vector", 2, True),
        ("parallel=vector parallel.threads=2", 2, False),
        ("parallel=workers parallel.workers=4", 4, False),
        ("parallel=workers parallel.workers=3", 4, True),
        ("parallel=workers parallel.workers=3 parallel.overlap=true", 4, False),
        ("parallel=subprocess parallel.env_processes=4", 4, False),
    ],
)
def test_evaluation_takes_only_a_core_that_training_leaves(line, cores, is_free):
    capacity = Capacity((Node(cores),))
    assert has_free_core(make_plan(load_config(line.split()), capacity), capacity) == is_free


def test_nan_that_makes_the_update_raise_reaches_no_checkpoint():
    seen = []

    def loss(module, batch, outputs):
        if not all(each.isfinite().all() for each in module.parameters()):
            raise ValueError("the logits are invalid")
        return outputs["action_dist_inputs"].sum() * (np.nan if len(seen) == 2 else 0)

    class Note(rlops.Callback):
        def on_iteration(self, trainer, metrics):
            seen.append(trainer.policies.policies["agent"].weights)

    with pytest.raises(rlops.TrainingError, match="logits are invalid") as caught:
        rlops.train(*TINY, "stop.env_steps=1e4", {"+algo.losses.nan": loss}, callbacks=[Note])
    last = checkpoints.find(RunFolder(caught.value.run.dir))
    assert last.env_steps == 512
    np.testing.assert_equal(read_policy_set(last.path).policies["agent"].weights, seen[-1])
    assert load_tensors(last.path / "learner.pt")["agent"]["optimizers"] == {}


def test_a_buffer_that_cannot_be_saved_costs_no_weights_and_only_the_last_goes_to_mlflow(monkeypatch):
    def write_replay(self, folder):
        steps = checkpoints.find(RunFolder(folder.parents[1])).env_steps
        if steps == 768:
            raise MemoryError
        (folder / "buffer").write_text(str(steps))

    monkeypatch.setattr(BatchSource, "write", write_replay)
    run = rlops.train(*TINY, "stop.env_steps=768", "checkpoint.every_s=0.001")
    assert (run.result["status"], run.result["env_steps"]) == ("finished", 768)
    assert [path.read_text() for path in sorted(run.dir.glob("checkpoints/*/buffer"))] == [
        "256",
        "512",
        "512",
    ]
    record = client_for(os.environ["MLFLOW_TRACKING_URI"]).get_run(run.result["mlflow_run_id"])
    mirror = RunFolder(Path(record.info.artifact_uri.removeprefix("file://")))
    assert checkpoints.find(mirror, 256)
    assert [path.parent for path in mirror.checkpoints.glob("*/buffer")] == [checkpoints.find(mirror).path]


@pytest.mark.parametrize("standby, last", [(5, 10), (20, 20)])
def test_a_dead_job_gets_a_result_and_the_newer_of_its_checkpoints(tmp_path, standby, last):
    folder = run_folder(tmp_path / "run")
    (save_checkpoint(folder, 10) / "buffer").write_text("rows")
    recovery.save_standby(folder, standby, None, lambda path: (path / "weights").write_text(str(standby)))
    record_killed(folder, "it died")
    result, found = read_result(folder), checkpoints.find(folder)
    assert (result["status"], result["env_steps"], result["checkpoint"]) == ("killed", last, str(found.path))
    assert [(found.path / name).read_text() for name in ("weights", "buffer")] == [str(last), "rows"]
    record_killed(folder, "another reason")
    assert json.loads(folder.result.read_bytes())["reason"] == "it died" and not folder.standby.exists()


def test_a_point_is_written_before_its_checkpoint(monkeypatch):
    save, has_point = checkpoints.save, []

    def noting(folder, env_steps, *args):
        has_point.append(env_steps in read_points(folder.metrics))
        return save(folder, env_steps, *args)

    monkeypatch.setattr(checkpoints, "save", noting)
    rlops.train(*TINY, "stop.env_steps=2048", "checkpoint.every_s=1e-9", "run.log_every_s=600")
    assert len(has_point) > 2 and all(has_point)
