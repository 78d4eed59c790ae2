import json
import os
import random
import signal
import time
from contextlib import suppress

import psutil

from rlops.models.policy_set import load_tensors, read_policy_set
from tests.tracking.server import wait_until
from tests.tracking.stores import history
from tests.training.drills import BATCH, wait_until_gone

KILLS = 20


def saved_steps(drill):
    return sorted(int(path.name[5:]) for path in drill.run.checkpoints.glob("step-*"))


def files_being_saved(drill):
    with suppress(FileNotFoundError):
        return len(os.listdir(drill.run.checkpoints / ".partial"))
    return 0


def freeze_inside_a_save(drill, files):
    job = psutil.Process(drill.command.pid)
    while True:
        if files_being_saved(drill) >= files:
            job.suspend()
            wait_until(lambda: job.status() == psutil.STATUS_STOPPED)
            if files_being_saved(drill):
                return
            job.resume()
        assert drill.command.code is None
        time.sleep(0.001)


def assert_all_of_one_moment(checkpoint):
    """Each file counts the steps in its own way, so a mix of two saves cannot agree."""
    progress = json.loads((checkpoint.path / "progress.json").read_text())
    (optimizer,) = load_tensors(checkpoint.path / "learner.pt")["agent"]["optimizers"].values()
    assert progress["env_steps"] == checkpoint.env_steps
    assert read_policy_set(checkpoint.path).policies["agent"].moments.count == checkpoint.env_steps
    # The first batch only measures the observations.
    assert {int(each["step"]) for each in optimizer.values()} == {checkpoint.env_steps // BATCH - 1}


def test_a_run_killed_at_twenty_moments_always_resumes_from_a_whole_checkpoint(drill):
    dice = random.Random(7)
    drill.start("policy.hidden=[384,384]", "checkpoint.every_s=0.001", "env.normalize_obs=true")
    drill.trains(3)
    drill.order("spawn")
    drill.command.until((drill.run.spool / "run.json").exists)
    simulator = psutil.Process(drill.command.until(lambda: drill.log("children"))[0]["child"])
    for kill in range(KILLS):
        command = drill.command
        # In turn: inside a save, while training, inside a save, while starting.
        if kill % 4 == 3:
            time.sleep(dice.uniform(0, 0.6))
        else:
            last = saved_steps(drill)[-1]
            command.until(lambda last=last: saved_steps(drill)[-1] > last)
            if kill % 2:
                time.sleep(dice.uniform(0, 0.2))
            else:
                freeze_inside_a_save(drill, dice.randint(1, 4))
        if kill == 1:
            # As when the machine is lost: the sender goes too, and cannot mark the run.
            command.kill()
        else:
            os.kill(command.pid, signal.SIGKILL)
        command.wait(-signal.SIGKILL)
        if kill == 0:
            wait_until_gone([simulator])
            wait_until(lambda: drill.has_status("killed"))
            assert wait_until(lambda: drill.run.result.exists() and drill.result)["status"] == "killed"
        assert "damaged" not in command.stderr
        checkpoint = drill.checkpoint
        assert checkpoint.env_steps == saved_steps(drill)[-1]
        assert_all_of_one_moment(checkpoint)
        drill.resume()
        if (kill + 1) % 4 != 3:
            drill.says("Resuming at step")
            assert f"Resuming at step {checkpoint.env_steps:,}." in drill.command.stdout
    # A job that finishes no further than a lost attempt adds its last values at that attempt's step.
    drill.command.until(lambda: saved_steps(drill)[-1] > checkpoint.env_steps + BATCH)
    drill.finishes()

    assert_all_of_one_moment(drill.checkpoint)
    assert len(os.listdir(drill.run.checkpoints)) <= 4
    every_step = list(range(BATCH, drill.result["env_steps"] + 1, BATCH))
    assert [point["env_steps"] for point in drill.points] == every_step
    assert [step for step, _ in history(drill.uri, drill.result["mlflow_run_id"], "episodes")] == every_step
    wait_until_gone([each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(drill.folder)])
