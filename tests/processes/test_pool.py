import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from rlops.errors import ConfigError
from rlops.processes.faults import Crash, Fault
from rlops.processes.pool import ProcessPool, Server
from tests.workers.support import is_gone, until


class Caller(Server):
    """Calls each function that it is sent, and notes in `folder` that it has closed."""

    def __init__(self, folder=None, is_interruptible=False):
        self.folder, self.is_interruptible = folder, is_interruptible

    def call(self, function):
        return function()

    def hang(self):
        self.notify("busy")
        signal.pause()

    def close(self):
        signal.raise_signal(signal.SIGTERM)
        (self.folder / "closed").touch()


def call(pool, function, child=0):
    pool.send(child, ("call", function))
    assert pool.wait(60) == [child]
    return pool.receive(child)


def test_only_children_that_replied_are_ready_and_an_error_ends_nothing():
    with ProcessPool([Caller()] * 3, fork=True) as pool:
        assert len(pool) == 3 and pool.wait(0) == []
        pids = [call(pool, os.getpid, child) for child in range(3)]
        with pytest.raises(Fault, match=r"(?s)a child process raised.*ZeroDivisionError"):
            call(pool, lambda: 1 / 0, 1)
        pool.send(1, ("call", os.getpid))
        assert pool.wait(60) == [1] and pool.wait(0, [0, 2]) == []
        assert pool.receive(1) == pids[1]
    assert len({*pids, os.getpid()}) == 4 and len(pool) == 0
    until(lambda: all(map(is_gone, pids)))


def test_a_death_is_reported_though_a_grandchild_holds_the_connection_open():
    def fork_and_die():
        if not os.fork():
            signal.pause()
        os.kill(os.getpid(), signal.SIGKILL)

    with ProcessPool([Caller()] * 2, fork=True) as pool, pytest.raises(Crash, match=r"signal 9.*memory"):
        call(pool, fork_and_die, 1)


@pytest.mark.parametrize("is_interruptible", [True, False])
def test_terminate_lets_only_an_interruptible_server_clean_up(tmp_path, capfd, is_interruptible):
    with ProcessPool([Caller(tmp_path, is_interruptible)], fork=True) as pool:
        pool.send(0, ("hang",))
        assert pool.receive(0) == "busy"
        pool.terminate(60)
    assert (tmp_path / "closed").exists() == is_interruptible
    assert "Traceback" not in capfd.readouterr().err


def test_an_idle_server_cleans_up_though_a_later_fork_holds_its_connection(tmp_path):
    with ProcessPool([Caller(tmp_path)], fork=True) as pool, ProcessPool([Caller()], fork=True):
        pool.close(60)
    assert (tmp_path / "closed").exists()


def test_a_fork_can_use_several_threads_after_its_parent_has():
    def total():
        torch.set_num_threads(2)
        return torch.ones(2**22).exp().log().sum().item()

    threads = torch.get_num_threads()
    try:
        expected = total()
        with ProcessPool([Caller()], fork=True) as pool:
            assert call(pool, total) == expected
    finally:
        torch.set_num_threads(threads)


def test_a_pool_outlives_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(ProcessPool, [Caller()], fork=True).result()
    with pool:
        assert call(pool, partial(pow, 2, 3)) == 8


def test_a_job_that_cannot_be_pickled_is_refused():
    with pytest.raises(ConfigError, match=r"to another process: cannot pickle '_thread\.lock'"):
        ProcessPool([Caller(threading.Lock())], fork=False)


def test_a_script_with_no_guard_runs_once_and_its_classes_keep_their_identity(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from dataclasses import dataclass
        from rlops.processes.pool import ProcessPool, Server

        print("started", flush=True)

        @dataclass
        class Wind:
            speed: int

        class Doubler(Server):
            def double(self, wind):
                return isinstance(wind, Wind), Wind(2 * wind.speed)

        for fork in (True, False):
            with ThreadPoolExecutor(1) as thread:
                pool = thread.submit(ProcessPool, [Doubler()], fork).result()
            with pool:
                pool.send(0, ("double", Wind(3)))
                print(pool.receive(0) == (True, Wind(6)))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["started", "True", "True"], "")
