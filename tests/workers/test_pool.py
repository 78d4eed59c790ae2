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
from rlops.processes.pool import (
    ChildDied,
    ProcessFault,
    ProcessPool,
    encode_call,
    encode_result,
    run_until_terminated,
)
from tests.workers.support import is_gone, until


def serve(connection):
    """Calls each function that it is sent."""
    while True:
        connection.send_bytes(encode_call(connection.recv(), culprit="the job"))


def call(pool, function, child=0):
    pool.send(child, function)
    assert pool.wait(60) == [child]
    return pool.receive(child)


def test_only_children_that_replied_are_ready_and_an_error_ends_nothing():
    with ProcessPool([serve] * 3, fork=True) as pool:
        assert len(pool) == 3 and pool.wait(0) == []
        pids = [call(pool, os.getpid, child) for child in range(3)]
        with pytest.raises(ProcessFault, match=r"(?s)the job raised.*ZeroDivisionError"):
            call(pool, lambda: 1 / 0, 1)
        pool.send(1, os.getpid)
        assert pool.wait(60) == [1] and pool.wait(0, [0, 2]) == []
        assert pool.receive(1) == pids[1]
    assert len({*pids, os.getpid()}) == 4 and len(pool) == 0
    until(lambda: all(map(is_gone, pids)))


def test_a_death_is_reported_though_a_grandchild_holds_the_connection_open():
    def fork_and_die():
        if not os.fork():
            signal.pause()
        os.kill(os.getpid(), signal.SIGKILL)

    with ProcessPool([serve] * 2, fork=True) as pool:
        with pytest.raises(ChildDied, match="died of signal 9") as death:
            call(pool, fork_and_die, 1)
        assert death.value.exit_code == -9


def test_terminate_lets_a_busy_job_clean_up(tmp_path):
    def job(connection):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            connection.send_bytes(encode_result("busy"))
            connection.recv()
        except KeyboardInterrupt:
            (tmp_path / "closed").touch()

    with ProcessPool([job], fork=True) as pool:
        assert pool.receive(0) == "busy"
        pool.terminate()
        pool.close(60)
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("is_serving", [True, False])
def test_sigterm_ends_the_serving_and_never_the_clean_up(capfd, is_serving):
    def job(connection):
        def serve():
            if is_serving:
                signal.raise_signal(signal.SIGTERM)
                connection.send_bytes(encode_result("still serving"))
            raise EOFError

        run_until_terminated(serve)
        signal.raise_signal(signal.SIGTERM)
        connection.send_bytes(encode_result("cleaned up"))

    with ProcessPool([job], fork=True) as pool:
        assert pool.receive(0) == "cleaned up"
    assert "Traceback" not in capfd.readouterr().err


def test_a_fork_can_use_several_threads_after_its_parent_has():
    def total():
        torch.set_num_threads(2)
        return torch.ones(2**22).exp().log().sum().item()

    threads = torch.get_num_threads()
    try:
        expected = total()
        with ProcessPool([serve], fork=True) as pool:
            assert call(pool, total) == expected
    finally:
        torch.set_num_threads(threads)


def test_a_pool_outlives_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(ProcessPool, [serve], fork=True).result()
    with pool:
        assert call(pool, partial(pow, 2, 3)) == 8


def test_a_job_that_cannot_be_pickled_is_refused():
    with pytest.raises(ConfigError, match=r"to another process: cannot pickle '_thread\.lock'"):
        ProcessPool([partial(serve, threading.Lock())], fork=False)


def test_a_script_with_no_guard_runs_once_and_its_classes_keep_their_identity(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from dataclasses import dataclass
        from rlops.processes.pool import ProcessPool, encode_result

        print("started", flush=True)

        @dataclass
        class Wind:
            speed: int

        def double(connection):
            wind = connection.recv()
            connection.send_bytes(encode_result((isinstance(wind, Wind), Wind(2 * wind.speed))))

        for fork in (True, False):
            with ThreadPoolExecutor(1) as thread:
                pool = thread.submit(ProcessPool, [double], fork).result()
            with pool:
                pool.send(0, Wind(3))
                print(pool.receive(0) == (True, Wind(6)))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["started", "True", "True"], "")
