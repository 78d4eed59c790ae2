"""Real launches of the troubled env, and what they leave behind."""

import json
from contextlib import suppress
from pathlib import Path

import psutil

from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from rlops.utils import write_atomically
from tests.commands import Command
from tests.tracking.server import wait_until
from tests.tracking.stores import client_for

ENV = f"env.target={Path(__file__).with_name('troubled.py')}:Troubled"
BATCH = 64
SMALL = (f"algo.train_batch_size={BATCH}", f"algo.minibatch_size={BATCH}", "algo.num_epochs=1")
ENDLESS = ("stop.env_steps=null", "stop.return_mean=1000", "run.log_every_s=0")
_MLFLOW = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "killed": "KILLED"}


def lines_of(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes):
    wait_until(lambda: not any(map(is_alive, processes)), 60)


class Drill:
    """One run, through any number of launches. Unless told otherwise it trains until the `jackpot` order."""

    def __init__(self, folder):
        self.folder = folder
        self.post = folder / "post"
        self.post.mkdir(parents=True)
        self.run = RunFolder(folder / "run")
        self.commands = []
        self.uri = None

    @property
    def command(self):
        return self.commands[-1]

    def start(self, *args, sizes=SMALL, **options):
        own = (ENV, f"+env.kwargs.post={self.post}", "+env.kwargs.pause_s=0.001", f"run.dir={self.run.path}")
        return self.launch(*own, *sizes, *ENDLESS, "parallel.envs_per_worker=2", *args, **options)

    def resume(self, *args):
        return self.launch(f"resume={self.run.path}", *args)

    def launch(self, *args, **options):
        self.commands.append(Command("launch", self.folder, *args, **options))
        self.uri = self.uri or self.command.uri
        return self.command

    def order(self, order, worker=0, how="once"):
        write_atomically(self.post / f"{how}-{worker}", order)
        if how == "once":
            self.command.until(lambda: not (self.post / f"once-{worker}").exists())

    def log(self, name):
        return lines_of(self.post / f"{name}.jsonl")

    @property
    def points(self):
        return lines_of(self.run.metrics)

    @property
    def result(self):
        return json.loads(self.run.result.read_text())

    @property
    def checkpoint(self):
        return checkpoints.find(self.run)

    def trains(self, iterations=2):
        goal = len(self.points) + iterations
        self.command.until(lambda: len(self.points) >= goal)

    def says(self, words):
        self.command.until(lambda: words in self.command.stdout + self.command.stderr)

    def tracked(self):
        """The store's one run."""
        client = client_for(self.uri)
        (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
        return run

    def has_status(self, status):
        with suppress(ValueError):
            run = self.tracked()
            return (run.info.status, run.data.tags.get("rlops.status")) == (_MLFLOW[status], status)
        return False

    def ends(self, code, status, *words):
        """The exit code, the message, the result and MLflow agree, and no process is left."""
        command = self.command.wait(code)
        for each in words:
            assert each in command.stdout + command.stderr
        assert self.result["status"] == status
        assert self.has_status(status)
        assert self.result["mlflow_run_id"] == self.tracked().info.run_id
        wait_until_gone(command.descendants())

    def finishes(self):
        self.order("jackpot", how="always")
        self.ends(0, "finished", "reached stop.return_mean")
        (self.post / "always-0").unlink()

    def clean_up(self):
        for command in self.commands:
            if command.code is None:
                command.kill()
