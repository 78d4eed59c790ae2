"""Evaluation and export as functions, inside someone else's process."""

import json
import logging
import os
import pickle
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

from rlops.config.targets import ObjectTarget, given_objects
from rlops.deploy import export_run
from rlops.errors import ConfigError
from rlops.evaluation import evaluate_run
from tests.commands import Command
from tests.evaluation.envs import Noisy
from tests.evaluation.support import ENVS, random_policies, rows_of, save_run, summary_of
from tests.tracking.stores import fresh_store


@pytest.fixture(scope="module")
def args(tmp_path_factory):
    """A saved run whose env draws from every global generator, and a store to log to."""
    folder = tmp_path_factory.mktemp("library")
    save_run(folder / "run", *random_policies(f"env.target={ENVS}:Noisy policy=lstm"))
    return [f"run={folder / 'run'}", f"tracking.uri={fresh_store(folder)}"]


@pytest.fixture(autouse=True)
def no_terminal_log(monkeypatch):
    """As in a program that has not set up logging. The test suite prints the log, as the commands do."""
    monkeypatch.setattr(logging.getLogger("rlops"), "handlers", [])


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "rlops", "ray._common.deprecation")]
    return {
        # torch's exporter sets this one itself.
        "environment": {key: value for key, value in os.environ.items() if key != "TORCHINDUCTOR_CACHE_DIR"},
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        "logging": [(each.level, each.handlers[:], each.filters[:]) for each in loggers],
        "disabled": logging.root.manager.disable,
        "streams": (sys.stdout, sys.stderr),
        "threads": torch.get_num_threads(),
        "random": pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())),
    }


def test_it_gives_the_commands_episodes_from_any_thread_and_changes_nothing(args, tmp_path, capfd):
    line = [*args, "episodes=6", "stochastic=true"]
    Command("evaluate", tmp_path, *line, "out=command").wait()
    threads = set()

    def hook(env, step):
        threads.update([torch.get_num_threads(), *(each["num_threads"] for each in threadpool_info())])

    torch.set_num_threads(2)
    before = process_state()
    summary = evaluate_run([*line, f"out={tmp_path / 'main'}"], hook)
    with ThreadPoolExecutor() as executor:
        executor.submit(evaluate_run, [*line, f"out={tmp_path / 'thread'}"]).result()
    assert process_state() == before and threads == {1}
    torch.set_num_threads(1)

    assert summary == summary_of(tmp_path / "main") and summary["mlflow_run_id"]
    assert rows_of(tmp_path / "command") == rows_of(tmp_path / "main") == rows_of(tmp_path / "thread")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("fork", [True, False])
def test_workers_get_an_env_and_a_hook_that_have_no_import_path(args, tmp_path, monkeypatch, fork):
    class Tagged(Noisy):
        factor = 3

    def evaluate():
        target = ObjectTarget.of(Tagged)
        line = [*args, f"env.target={target}", "episodes=4", "workers=2", f"out={tmp_path}"]
        with given_objects({"env.target": target}):
            return evaluate_run(line, lambda env, step: {"paid": env.factor * step.reward})

    monkeypatch.setattr("rlops.evaluation.pool.can_fork", lambda: fork)
    with ThreadPoolExecutor() as executor:
        summary = executor.submit(evaluate).result()
    assert summary["hook"]["paid"]["sum"] == pytest.approx(3 * summary["return_mean"])


def test_an_export_returns_its_folder_and_changes_nothing(args, tmp_path, capfd):
    before = process_state()
    assert export_run([*args, f"out={tmp_path}"]) == tmp_path
    assert process_state() == before and capfd.readouterr() == ("", "")
    files = json.loads((tmp_path / "export.json").read_text())["policies"]["agent"]["files"]
    assert len(files) == 3 and all((tmp_path / each).exists() for each in files.values())


@pytest.mark.parametrize(
    ("extra", "hook", "message"),
    [
        ("cluster=ray", None, "only `rlops evaluate` submits"),
        ("cluster.detach=true", None, "would be ignored"),
        (f"hook={ENVS}:note", lambda env, step: None, "Leave one out"),
        ("episodes=1", lambda step: None, "two arguments"),
    ],
)
def test_bad_input_is_refused(args, tmp_path, extra, hook, message):
    with pytest.raises(ConfigError, match=message):
        evaluate_run([*args, extra, f"out={tmp_path / 'out'}"], hook)
    assert not (tmp_path / "out").exists()
