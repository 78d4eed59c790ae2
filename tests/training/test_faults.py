"""Faults of an env that runs in the launcher's own process, and of the disk."""

import os
import resource
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.training.drills import wait_until_gone


def test_passing_faults_cost_a_restart_and_an_env_that_keeps_raising_ends_the_run(drill):
    drill.start("watchdog.stall_s=2", "parallel.envs_per_worker=8")
    drill.trains()
    # One step of all eight slots now takes twice the limit.
    drill.order("slow", how="always")
    drill.command.until(lambda: len(drill.log("slow")) > 9)
    (drill.post / "always-0").unlink()
    drill.trains()
    assert "restarting" not in drill.command.stderr

    for order, words in (("raise", "turned down"), ("exit", "sys.exit(0)"), ("hang", "watchdog.stall_s=2")):
        drill.order(order)
        drill.says(words)
        drill.trains()
    assert "time.sleep(1000)" in drill.command.stderr
    assert drill.points[-1]["workers/restarts"] == 3
    seeds = [each["seed"] for each in drill.log("seeds")]
    tried, trained = seeds[:8], seeds[8:]
    assert len(set(trained)) == len(trained) == 4 * 8 and tried == trained[:8]

    drill.order("raise", how="always")
    drill.ends(1, "failed", "used up watchdog.max_restarts=5")
    last_words = drill.command.stderr.rpartition("used up")[2]
    assert "in obey" in last_words and "ValueError: the simulator turned down" in last_words
    assert "sampler.py" not in last_words
    assert drill.checkpoint.env_steps == drill.result["env_steps"]


def test_values_that_are_not_finite_end_the_run_and_never_reach_a_checkpoint(drill):
    drill.start("algo.normalize_rewards=false")
    for order, words in (
        ("nan_observation", "observation nan in column 0 in slot 0, at that slot's step"),
        ("nan_reward", "reward nan in slot 0, at that slot's step"),
    ):
        drill.trains()
        drill.order(order, how="always")
        drill.ends(1, "failed", words)
        (drill.post / "always-0").unlink()
        good = drill.checkpoint
        assert good.env_steps == drill.result["env_steps"]
        drill.resume()
    drill.trains()
    drill.order("huge_reward", how="always")
    drill.ends(1, "failed", "loss of policy agent is not finite at env step")
    assert drill.checkpoint.env_steps == drill.result["env_steps"] > good.env_steps
    (drill.post / "always-0").unlink()
    drill.resume()
    drill.trains()
    drill.finishes()


def test_a_deadlock_in_native_code_ends_the_run(drill):
    drill.start("watchdog.stall_s=1")
    drill.trains()
    drill.order("deadlock")
    drill.ends(1, "failed", "cannot be interrupted", "pthread_mutex_lock")
    assert drill.checkpoint.env_steps == drill.result["env_steps"]


def test_a_deadlock_that_holds_the_gil_ends_the_run_and_a_longer_suspension_does_not(drill):
    drill.start("watchdog.stall_s=1")
    drill.trains()
    drill.order("slow")
    os.kill(drill.command.pid, signal.SIGSTOP)
    time.sleep(13)
    os.kill(drill.command.pid, signal.SIGCONT)
    drill.trains()

    drill.order("deadlock_with_gil")
    drill.ends(1, "failed", "hung for 11 seconds in native code that holds the GIL")
    assert "in obey" in drill.result["reason"]
    assert drill.checkpoint.env_steps == drill.result["env_steps"] == drill.points[-1]["env_steps"]


@pytest.mark.parametrize("learners", [0, 1])
def test_the_weights_outlive_the_raylet(drill, learners):
    drill.start("parallel=workers", "parallel.workers=1", f"algo.num_learners={learners}")
    drill.trains()
    (raylet,) = [each for each in drill.command.descendants() if each.name() == "raylet"]
    raylet.kill()
    drill.ends(1, "failed", "raylet on this machine has died")
    assert drill.checkpoint.env_steps == drill.result["env_steps"] == drill.points[-1]["env_steps"]
    assert "Traceback" not in drill.command.stderr


def test_sigterm_is_obeyed_by_an_env_that_hangs_will_not_close_and_leaves_threads_and_processes(drill):
    drill.start()
    drill.trains()
    for order in ("spawn", "cling", "hang"):
        drill.order(order)
    simulator = psutil.Process(drill.log("children")[0]["child"])
    os.killpg(drill.command.pid, signal.SIGTERM)
    drill.ends(143, "stopped", "Stopped at")
    assert drill.checkpoint.env_steps == drill.result["env_steps"]
    wait_until_gone([simulator])


@pytest.fixture
def set_full(drill):
    """Fills a small disk under the run, or where none can be mounted, limits the size of its files."""
    drill.run.path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", drill.run.path]
    if subprocess.run(mount, capture_output=True).returncode:

        def limit(full):
            with suppress(psutil.NoSuchProcess):
                size = 200_000 if full else resource.RLIM_INFINITY
                psutil.Process(drill.command.pid).rlimit(
                    resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY)
                )

        yield limit
        return

    def fill(full):
        with (
            suppress(OSError),
            (drill.run.path / "ballast").open("ab" if full else "wb", buffering=0) as file,
        ):
            while full:
                file.write(bytes(4096))

    yield fill
    drill.clean_up()
    subprocess.run(["umount", "--lazy", drill.run.path], check=True)


def test_a_full_disk_keeps_the_last_good_checkpoint_and_is_no_success(drill, set_full):
    drill.start("checkpoint.every_s=0.001", "checkpoint.keep=1", "policy.hidden=[128,128]")
    drill.trains(3)
    drill.command.until((drill.run.spool / "run.json").exists)
    drill.command.until(lambda: set_full(True) or "could not be written" in drill.command.stderr)
    set_full(True)
    good = drill.checkpoint
    drill.order("jackpot", how="always")
    drill.ends(1, "failed", f"The last good one is {good.path}", "Free some space")
    assert drill.checkpoint == good

    set_full(False)
    drill.resume()
    drill.ends(0, "finished", f"Resuming at step {good.env_steps:,}.")
