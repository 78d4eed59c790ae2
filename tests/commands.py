"""Runs rlops's commands in real processes, forked from one that has imported torch and RLlib already."""

import importlib
import json
import os
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from rlops.backends.local import QUIET_RAY
from rlops.cli.process import run_command
from tests.forking import FORKS
from tests.forking.warm import WARM, warm_children, warm_python
from tests.tracking.inline import INLINE, inline_delivery
from tests.tracking.stores import fresh_store

ROOT = Path(__file__).parents[1]
TINY = ("algo.train_batch_size=256", "algo.minibatch_size=128", "algo.num_epochs=1", "stop.env_steps=512")
_MARK = "RLOPS_TEST_COMMAND"

os.environ.update(QUIET_RAY)


def _main(module, args, folder, log, python, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_APPEND), descriptor)
    if INLINE in environment:
        inline_delivery()
    warm_children(python)
    sys.argv = [module, *args]
    run_command(importlib.import_module(module).main)


class Command:
    """`python -m rlops.NAME ARGS`, or a test's `main`, in `folder`, tracked in that folder's own store."""

    def __init__(self, name, folder, *args, environment=None):
        self.folder = Path(folder)
        store = self.folder / "store"
        if not store.exists():
            store.mkdir(parents=True)
            (store / "uri").write_text(fresh_store(store))
        self.uri = (store / "uri").read_text()
        self._id = uuid.uuid4().hex
        self._log = str(store / self._id)
        for suffix in (".out", ".err"):
            Path(self._log + suffix).touch()
        own = {"MLFLOW_TRACKING_URI": self.uri, "PYTHONPATH": str(ROOT), _MARK: self._id}
        arguments = (
            name if name.startswith("tests.") else f"rlops.{name}",
            [str(each) for each in args],
            str(folder),
            self._log,
            warm_python() if WARM in os.environ else None,
        )
        self._process = FORKS.Process(
            target=_main, args=(*arguments, {**os.environ, **own, **(environment or {})})
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return Path(self._log + ".out").read_text()

    @property
    def stderr(self):
        return Path(self._log + ".err").read_text()

    @property
    def code(self):
        """None while it runs; -N after signal N."""
        return self._process.exitcode

    def wait(self, code=0, timeout=240):
        self._process.join(timeout)
        found = self.code
        if found is None:
            self.kill()
        assert found == code, f"exit code {found}, not {code}\n{self.stdout}\n{self.stderr}"
        return self

    def until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert self.code is None and time.monotonic() < deadline, (
                f"{self.code}\n{self.stdout}\n{self.stderr}"
            )
            time.sleep(0.02)
        return result

    def descendants(self):
        """The live processes that it started, even those that have lost their parent."""
        found = set()
        with suppress(psutil.Error):
            found.update(psutil.Process(self.pid).children(recursive=True))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._id:
                    found.add(process)
        return list(found)

    def kill(self):
        for process in self.descendants():
            with suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.join()


def train(folder, *args, code=0):
    """A launch into `folder`/run, waited for. Returns the command."""
    return Command("launch", folder, f"run.dir={Path(folder) / 'run'}", *args).wait(code)


def result_of(folder):
    return json.loads((Path(folder) / "run" / "result.json").read_text())


def points_of(folder):
    return [json.loads(line) for line in (Path(folder) / "run" / "metrics.jsonl").read_text().splitlines()]
