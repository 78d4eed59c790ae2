"""Memory and disk over ten times the default steps: `python -m tests.training.long_run [KEY=VALUE ...]`."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from rlops.runs.folder import RunFolder
from tests.commands import Command
from tests.tracking.server import wait_until
from tests.training.drills import lines_of

STEPS = 5_000_000


class Footprint(NamedTuple):
    memory: dict[str, int]
    """Private resident bytes of the driver and of each worker."""
    checkpoints: int
    disk: int


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        with suppress(FileNotFoundError):
            total += sum(Path(parent, name).stat().st_size for name in names)
    return total


def workers_of(command):
    for process in command.descendants():
        with suppress(psutil.NoSuchProcess):
            if "ray::WorkerActor" in " ".join(process.cmdline()):
                yield process.pid


def footprint(command, run, workers):
    processes = {"driver": psutil.Process(command.pid)}
    processes |= {f"worker {pid}": psutil.Process(pid) for pid in workers}
    memory = {name: (info := each.memory_info()).rss - info.shared for name, each in processes.items()}
    return Footprint(memory, len(list(run.checkpoints.glob("step-*"))), size_of(run.path))


def main(folder, overrides):
    run = RunFolder(folder / "run")
    settings = ("env=batched", "parallel=workers", "parallel.workers=2", "checkpoint.every_s=5")
    stop = ("stop.env_steps=null", "stop.return_mean=null", "stop.minutes=600")
    command = Command("launch", folder, *settings, *stop, f"run.dir={run.path}", *overrides)
    try:
        for goal in (STEPS // 10, STEPS // 4, STEPS // 2, STEPS * 3 // 4, STEPS):
            wait_until(lambda goal=goal: command.code is not None or steps_of(run) >= goal, 36_000)
            assert command.code is None, command.stderr
            now = footprint(command, run, workers_of(command))
            memory = ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in now.memory.items())
            disk = f"run folder {now.disk / 1e6:.2f} MB, store {size_of(folder / 'store') / 1e6:.2f} MB"
            print(f"{goal:>9,} steps: {memory}; {now.checkpoints} checkpoints, {disk}", flush=True)
    finally:
        psutil.Process(command.pid).terminate()
        command.wait(143)


def steps_of(run):
    return max((point["env_steps"] for point in lines_of(run.metrics)), default=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
