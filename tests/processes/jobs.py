"""What the children of these tests run. It imports little, so that they start quickly."""

import ctypes
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

from rlops.processes import supervisor


def exit_with_what_is_sent(connection):
    connection.send((os.environ.get("GREETING"), sys.path, "torch" in sys.modules))
    print("printed")
    return connection.recv()


def hold_the_gil():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def record(path, reason="no reason"):
    Path(path).write_text(reason)


def supervised_job(folder, hangs, connection):
    """Starts a simulator, then waits to be killed, or hangs in a thread that no signal handler can reach."""
    with supervisor.supervised() as own:
        own.remove_later(folder / "scratch")
        own.expect_result(folder / "result", partial(record, folder / "result"))
        own.on_gil_hang(partial(record, folder / "result"))
        connection.send(subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)
        if hangs:
            with own.watching_gil(1):
                threading.Thread(target=hold_the_gil).start()
                connection.recv()
        connection.recv()
