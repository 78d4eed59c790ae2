import multiprocessing
import os
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.envs.build import EnvShard, build_env, build_model
from rlops.errors import ConfigError, Failure
from rlops.processes.faults import Fault
from rlops.processes.pool import can_fork
from rlops.workers.sharded_env import split_slots
from rlops.workers.subprocess_env import SubprocessEnv
from tests.algorithms.rigs import trainer_of
from tests.workers.support import DUEL, NETWORK, TASKS, WALK, is_gone, planned, play, reports, until

SHARD = EnvShard(slots=5, seed=7, first_slot=10, worker_index=3, num_workers=4)


def sharded(*settings, processes=2, fork=True):
    config, _ = planned("parallel=subprocess", *settings)
    return SubprocessEnv(config, SHARD, processes, fork and can_fork())


def troubled(folder, trouble):
    env = sharded(WALK, f"+env.kwargs.trouble={trouble} +env.kwargs.reports={folder}")
    env.restart(np.arange(5), None)
    return closing(env)


def step(env):
    env.step([torch.zeros(5, 2)])


@settings(derandomize=True)
@given(st.integers(1, 300), st.integers(0, 300))
def test_shards_cover_the_slots_evenly(shards, more):
    rows = [range(shards + more)[each] for each in split_slots(shards + more, shards)]
    assert [slot for each in rows for slot in each] == list(range(shards + more))
    assert len(rows) == shards and max(map(len, rows)) - min(map(len, rows)) <= 1


@pytest.mark.parametrize(
    ("overrides", "processes", "fork"),
    [(f"{WALK} {TASKS}", 2, True), (f"{WALK} {NETWORK}", 3, True), (DUEL, 5, True), (DUEL, 2, False)],
    ids=["tasks", "network", "agents", "new interpreter"],
)
def test_frames_equal_those_of_one_process(overrides, processes, fork):
    config, _ = planned(overrides)
    tasks = len(config.tasks.pool)
    expected = play(build_env(config, SHARD, build_model(config, "cpu")), tasks=tasks)
    found = play(sharded(overrides, processes=processes, fork=fork), tasks=tasks)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_children_have_one_thread_ignore_ctrl_c_and_close_their_envs(tmp_path):
    with troubled(tmp_path, "null") as env:
        built = reports(tmp_path, "env")
        children = {each["pid"] for each in built}
        for child in children:
            os.kill(child, signal.SIGINT)
        step(env)
    assert len(children - {os.getpid()}) == 2 and {each["threads"] for each in built} == {1}
    assert len(reports(tmp_path, "closed")) == 5
    until(lambda: all(map(is_gone, children)))


def test_an_exception_arrives_with_the_users_traceback(tmp_path):
    with troubled(tmp_path, "divide") as env, pytest.raises(Fault) as caught:
        step(env)
    text = str(caught.value)
    assert "return 1 / 0" in text and text.endswith("ZeroDivisionError: division by zero")
    assert "rlops/envs" not in text


def test_a_failure_arrives_as_such(tmp_path):
    with (
        troubled(tmp_path, "misshape") as env,
        pytest.raises(Failure, match=r"observation of shape \(3, 4\)"),
    ):
        step(env)


def test_a_death_says_how(tmp_path):
    with troubled(tmp_path, "crash") as env, pytest.raises(Fault, match="died of signal 9"):
        step(env)


@pytest.mark.parametrize(
    ("overrides", "error", "text"),
    [
        (f"{WALK} +env.kwargs.trouble=build", Failure, "died with exit code 3"),
        (f"{WALK} +env.kwargs.trouble=spaces", ConfigError, "slots 0 and 1 differ"),
        ("env.id=Nowhere-v0", ConfigError, "env.id=Nowhere-v0"),
        (
            "env=multi_agent env.target=rlops.envs.examples.red_blue:RedBlueTag",
            ConfigError,
            "RedBlueTag steps all of its slots in one call. Use parallel=workers",
        ),
    ],
    ids=["death", "unlike spaces", "unknown id", "batched"],
)
def test_a_bad_start_leaves_no_process(overrides, error, text):
    before = set(psutil.Process().children())
    with pytest.raises(error, match=text):
        sharded(overrides, processes=5)
    assert set(psutil.Process().children()) <= before


def test_a_signal_handler_breaks_into_a_hang_and_closing_ends_it(tmp_path):
    def interrupt(*_):
        if reports(tmp_path, "hung"):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    with troubled(tmp_path, "hang") as env:
        previous = signal.signal(signal.SIGALRM, interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            with pytest.raises(KeyboardInterrupt):
                step(env)
        finally:
            signal.signal(signal.SIGALRM, previous)
            signal.setitimer(signal.ITIMER_REAL, *timer)
    (hung,) = reports(tmp_path, "hung")
    until(lambda: is_gone(hung["pid"]) and is_gone(hung["simulator"]))


def test_nothing_outlives_a_killed_parent(tmp_path):
    def parent():
        with troubled(tmp_path, "hang") as env:
            step(env)

    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    try:
        until(lambda: reports(tmp_path, "hung"))
        descendants = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
    finally:
        process.kill()
    assert len(descendants) == 4
    until(lambda: all(map(is_gone, descendants)))
    process.join()


@pytest.mark.parametrize(
    ("settings", "processes"),
    [("+env.kwargs.wait_s=0.05", 4), ("+env.kwargs.wait_s=0.05 parallel.env_processes=2", 2), ("", 2)],
)
def test_an_env_that_waits_gets_more_processes_and_the_same_transitions(tmp_path, settings, processes):
    def batch_of(*layout):
        sizes = "algo.train_batch_size=16 algo.minibatch_size=16 parallel.envs_per_worker=4"
        with trainer_of(*planned(WALK, sizes, *layout), tmp_path) as job:
            return job.batch()

    found = batch_of("parallel=subprocess", settings, f"+env.kwargs.reports={tmp_path}")
    assert len({each["pid"] for each in reports(tmp_path, "env")[-4:]}) == processes
    torch.testing.assert_close(found, batch_of("parallel=vector"), rtol=0, atol=0)
