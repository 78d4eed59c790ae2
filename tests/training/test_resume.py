import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from rlops.data.replay_file import read_buffers
from rlops.models.policy_set import load_tensors, read_policy_set
from rlops.runs.commands import program
from rlops.runs.folder import RunFolder
from tests.commands import Command
from tests.tracking.stores import history
from tests.training.drills import BATCH

FROZEN = "algo.lr=1e-12"
CURRICULUM = (
    "tasks=curriculum",
    *(f"+tasks.pool.{name}.level={level}" for level, name in enumerate(("easy", "medium", "hard"))),
    "tasks.threshold={easy:0,medium:1e9}",
)


def state_of(checkpoint):
    learner = load_tensors(checkpoint.path / "learner.pt")["agent"]
    return read_policy_set(checkpoint.path).policies["agent"], learner


def adam_steps(learner):
    return {int(each["step"]) for optimizer in learner["optimizers"].values() for each in optimizer.values()}


def assert_same_weights(before, after):
    for name, values in before.weights.items():
        np.testing.assert_allclose(after.weights[name], values, atol=1e-7)


def test_ppo_goes_on_with_all_of_its_state_by_folder_moved_folder_and_id(drill):
    settings = ("env.normalize_obs=true", "algo.kl_target=1000", "algo.kl_coeff=1")
    drill.start(*settings, *CURRICULUM, "algo.lr=[[0,0.01],[6400,0.0036]]", f"stop.env_steps={6 * BATCH}")
    drill.ends(0, "finished")
    run_id, first_seeds = drill.result["mlflow_run_id"], drill.log("seeds")
    kl_coeff = float(state_of(drill.checkpoint)[1]["state"]["kl_weight"])
    assert kl_coeff == 0.5**5

    drill.resume(f"stop.env_steps={7 * BATCH}")
    drill.ends(0, "finished", "Resuming at step 384.")
    point, (policy, learner) = drill.points[-1], state_of(drill.checkpoint)
    assert point["learner/kl_coeff"] == kl_coeff
    assert point["learner/lr"] == pytest.approx(0.01 - 1e-6 * 7 * BATCH)
    assert point["episodes"] > drill.points[-2]["episodes"]
    assert point["training_seconds"] > drill.points[-2]["training_seconds"]
    assert adam_steps(learner) == {6}
    assert policy.moments.count == 7 * BATCH
    later_seeds = drill.log("seeds")[len(first_seeds) :]
    # Before training, each slot is tried out on the first task.
    assert [each["task"] for each in later_seeds] == [0, 0, 1, 1]
    assert not {each["seed"] for each in later_seeds} & {each["seed"] for each in first_seeds}

    drill.run = RunFolder(drill.run.path.rename(drill.folder / "moved"))
    drill.resume(f"stop.env_steps={8 * BATCH}", FROZEN, "parallel.envs_per_worker=4")
    drill.ends(0, "finished", "1 worker x 4")
    assert drill.result["checkpoint"] == str(drill.checkpoint.path)
    assert_same_weights(policy, state_of(drill.checkpoint)[0])

    shutil.rmtree(drill.run.path)
    drill.run = RunFolder(drill.folder / "downloaded")
    cache = {"XDG_CACHE_HOME": str(drill.folder / "cache")}
    drill.launch(
        f"resume={run_id}", f"run.dir={drill.run.path}", f"stop.env_steps={9 * BATCH}", environment=cache
    )
    drill.ends(0, "finished", "Resuming at step 512.")
    assert_same_weights(policy, state_of(drill.checkpoint)[0])
    every_step = list(range(BATCH, 10 * BATCH, BATCH))
    assert [point["env_steps"] for point in drill.points] == every_step
    assert [step for step, _ in history(drill.uri, run_id, "episodes")] == every_step


def test_sac_goes_on_with_its_replay_buffer_targets_and_alpha(drill):
    sizes = ("algo.train_batch_size=16", "algo.training_intensity=4", "policy.hidden=[16]", "algo.lr=0.01")
    early = "algo.num_steps_sampled_before_learning_starts=64"
    drill.launch(
        "algo=sac", "env.id=Pendulum-v1", *sizes, early, "stop.env_steps=192", f"run.dir={drill.run.path}"
    )
    drill.ends(0, "finished")
    first = drill.checkpoint
    drill.resume("stop.env_steps=256", FROZEN, "algo.tau=1e-12")
    drill.ends(0, "finished")

    (policy, before), (later_policy, after) = state_of(first), state_of(drill.checkpoint)
    assert_same_weights(policy, later_policy)
    assert abs(before["state"]["log_alpha"]) > 0.05
    torch.testing.assert_close(after["state"]["log_alpha"], before["state"]["log_alpha"])
    torch.testing.assert_close(after["targets"], before["targets"])
    assert (adam_steps(before), adam_steps(after)) == ({32}, {48})
    old, new = (read_buffers(each.path, 1000)[0]["agent"] for each in (first, drill.checkpoint))
    assert (old.rows, new.rows) == (192, 256)
    assert np.array_equal(new.take(np.arange(192))["obs"], old.take(np.arange(192))["obs"])


def test_refusals_leave_a_run_alone_and_a_damaged_checkpoint_falls_back(drill):
    running = drill.start("checkpoint.every_s=0.001", "checkpoint.keep=2")
    drill.trains(4)
    assert "Another process is writing" in drill.resume().wait(2).stderr
    assert "still running" in drill.resume("run.dir=copy").wait(2).stderr
    assert not (drill.folder / "copy").exists()
    drill.commands.append(running)
    os.killpg(running.pid, signal.SIGINT)
    drill.ends(130, "stopped", f"Continue: {program()} launch")
    assert drill.checkpoint.env_steps == drill.result["env_steps"]

    def contents():
        paths = (path for path in drill.run.path.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path: path.read_bytes() for path in paths}

    before = contents()
    assert "already holds config.yaml" in drill.start().wait(2).stderr
    assert "Cannot resume with policy.hidden" in drill.resume("policy.hidden=[8]").wait(2).stderr
    assert "observations Box" in drill.resume("+env.kwargs.width=3").wait(2).stderr
    assert contents() == before and drill.has_status("stopped")

    newest = drill.checkpoint
    weights = newest.path / "policies.pt"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    drill.resume()
    drill.says(f"Resuming at step {newest.env_steps - BATCH:,}.")
    drill.command.until(lambda: drill.points[-1]["env_steps"] > newest.env_steps)
    os.kill(drill.command.pid, signal.SIGTERM)
    drill.ends(143, "stopped", f"damaged checkpoint {newest.path}: policies.pt does not match its checksum")
    assert drill.checkpoint.env_steps == drill.result["env_steps"]

    for manifest in drill.run.checkpoints.glob("*/manifest.json"):
        manifest.write_text("")
    assert "no whole checkpoint" in drill.resume().wait(2).stderr


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_in_every_released_format_still_evaluates_and_resumes(drill, version):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"run-format-{version}", drill.run.path)
    saved = drill.result
    Command("evaluate", drill.folder / "scoring", f"run={drill.run.path}", "episodes=10", "out=out").wait()
    summary = json.loads((drill.folder / "scoring" / "out" / "summary.json").read_text())
    # Untrained, it would score about 10 to 20.
    assert summary["return_mean"] > 100

    # Enough steps for each slot to finish an episode.
    drill.resume(f"stop.env_steps={saved['env_steps'] + 4096}", "stop.return_mean=null")
    drill.ends(0, "finished", f"Resuming at step {saved['env_steps']:,}.")
    assert drill.result["env_steps"] > saved["env_steps"]
    assert drill.result["return_mean"] > 0.8 * saved["return_mean"]
    if version == 2:
        # Its callback counts iterations, in the state that the checkpoint holds.
        assert drill.points[-1]["seen"] == drill.result["env_steps"] / 2048
