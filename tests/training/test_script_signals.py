"""Signals to a script that calls `rlops.train`."""

import os
import signal
import sys
from pathlib import Path

import pytest

import rlops
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from tests.commands import Command, result_of
from tests.tracking.inline import INLINE
from tests.tracking.server import wait_until
from tests.training import signs


def main(args):
    """The script. It gets its signal in the second of four iterations."""
    number, handler = getattr(signal, args[0]), args[1]

    def handle(*_):
        print("saved:", checkpoints.find(RunFolder(RunFolder(folder).standby)).env_steps, flush=True)
        if handler == "exit":
            sys.exit(7)

    class Send(rlops.Callback):
        def on_iteration(self, trainer, metrics):
            if trainer.iteration == 2:
                os.kill(os.getpid(), number)

    if handler != "default":
        signal.signal(number, signal.SIG_IGN if handler == "ignore" else handle)
    before, folder = signal.getsignal(number), Path("run")
    rlops.train(*signs.ARGS, "run.dir=run", "stop.env_steps=1024", callbacks=[Send])
    return int(signal.getsignal(number) is not before)


@pytest.mark.parametrize(
    ("name", "handler", "code", "status", "steps"),
    [
        ("SIGTERM", "default", -signal.SIGTERM, "stopped", 512),
        ("SIGHUP", "default", -signal.SIGHUP, "stopped", 512),
        ("SIGTERM", "exit", 7, "stopped", 512),
        ("SIGTERM", "return", 0, "finished", 1024),
        ("SIGTERM", "ignore", 0, "finished", 1024),
    ],
)
def test_the_run_is_saved_and_then_the_signal_does_what_was_asked(
    tmp_path, name, handler, code, status, steps
):
    command = Command(__name__, tmp_path, name, handler, environment={INLINE: "1"}).wait(code)
    assert command.stdout.count("saved: 512") == (handler in ("exit", "return"))
    result = result_of(tmp_path)
    assert (result["status"], result["env_steps"]) == (status, steps)
    assert checkpoints.find(RunFolder(tmp_path / "run")).env_steps == steps


def test_a_killed_script_leaves_its_standby_and_a_result(tmp_path):
    Command(__name__, tmp_path, "SIGKILL", "default").wait(-signal.SIGKILL)
    wait_until((tmp_path / "run/result.json").exists)
    result = result_of(tmp_path)
    assert (result["status"], result["env_steps"]) == ("killed", 256)
