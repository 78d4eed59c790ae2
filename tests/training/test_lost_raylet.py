"""Ray ends a driver that owns an object in the store of a raylet that has gone."""

import time

import psutil
import pytest

import rlops
from rlops.processes.host import find_raylet
from tests.tracking.server import wait_until


class EndRaylet(rlops.Callback):
    """Keeps the job from saving until Ray has learnt of the loss."""

    def on_iteration(self, trainer, metrics):
        if trainer.iteration == 2:
            raylet = find_raylet()
            raylet.terminate()
            wait_until(lambda: raylet.status() == psutil.STATUS_ZOMBIE)
            time.sleep(2)


ARGS = ("parallel=workers", "parallel.workers=1", f"callbacks=[{__name__}:EndRaylet]")


@pytest.mark.parametrize("width", [64, 512])
def test_the_job_saves_its_last_iteration(drill, width):
    drill.start(*ARGS, f"policy.hidden=[{width},{width}]")
    drill.ends(1, "failed", "raylet on this machine has died")
    assert drill.checkpoint.env_steps == drill.result["env_steps"] == 128


def test_weights_that_need_the_object_store_are_left_to_the_standby(drill):
    drill.start(*ARGS, "policy.hidden=[2600,2600]").wait(1)
    wait_until(lambda: drill.run.result.exists() and drill.has_status("killed"))
    assert drill.result["status"] == "killed" and "raylet" in drill.result["reason"]
    assert drill.checkpoint.env_steps == drill.result["env_steps"] >= 64
