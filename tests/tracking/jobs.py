"""Small stand-ins for a training job."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from rlops.config.schema import TrackingConfig
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from rlops.tracking.tracker import Tracker

ROOT = Path(__file__).parents[2]


def run_folder(path):
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.config.write_text("seed: 1\n")
    return folder


def begun(folder, uri, params=None, tags=None, *, experiment="tests", parent=None, **continuing):
    config = TrackingConfig(uri=uri, experiment=experiment, tags=tags or {}, parent_run_id=parent)
    tracker = Tracker(folder, config)
    tracker.begin("it's a; $run", params or {}, {}, **continuing)
    return tracker


def log_steps(tracker, steps, value=1.0):
    for step in steps:
        tracker.log_metrics({"return": value}, step)


def save_checkpoint(folder, step):
    return checkpoints.save(folder, step, 1.0, lambda path: (path / "weights").write_text(str(step))).path


def deliver(folder, uri):
    from rlops.tracking.client import MlflowStore
    from rlops.tracking.delivery import send_rest

    send_rest(folder, MlflowStore(uri))


def sender_of(pid):
    (sender,) = [each for each in psutil.Process(pid).children() if "rlops.tracking.sender" in each.cmdline()]
    return sender


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def job(folder, uri, mode="tracked"):
    """A process that has logged steps 0 to 4, and stops on Ctrl-C."""
    command = [sys.executable, "-m", "tests.tracking.jobs", str(folder.path), uri, mode]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, process_group=0) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def _main(path, uri, mode):
    if mode == "no sender":
        from rlops.tracking.tracker import SenderProcess

        SenderProcess.keep_alive = lambda self: None
    tracker = begun(RunFolder(Path(path)), uri)
    log_steps(tracker, range(5))
    status = "finished"
    try:
        print("ready", flush=True)
        sys.stdin.readline()
    except KeyboardInterrupt:
        status = "stopped"
    assert tracker.close(status)
    assert "mlflow" not in sys.modules


if __name__ == "__main__":
    _main(*sys.argv[1:])
