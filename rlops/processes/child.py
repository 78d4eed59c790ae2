"""The one way to start a Python child process. It imports neither Ray nor torch, so a child can be light.

`multiprocessing` is not used for this, since its new interpreters run the user's script again.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TextIO

import psutil

Target = Callable[[Connection], int | None]
"""What a child runs. It gets the child's end of the connection, and may return an exit code."""

SIDECAR_FLAG = "--rlops-sidecar"
_BOOT = "import pickle, sys; sys.path[:0] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"


class Child:
    """A process that runs `target`, and the `connection` to it. The terminal's Ctrl-C does not reach it."""

    def __init__(
        self,
        target: Target,
        *,
        fork: bool = False,
        sidecar: bool = False,
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        output: BinaryIO | None = None,
    ) -> None:
        """Starts a fork of this process, or else a new interpreter, to which the other arguments apply.

        Args:
            sidecar: It cleans up after this process, so it ignores the signals that stop a job. It cannot
                import the user's files, of which an mlflow.py would stand in for the library.
            descriptors: Open files that the child may use.
            environment: Variables to add to this process's.
            output: A file for what the child prints.
        """
        self.connection, theirs = Pipe()
        with theirs:
            if fork:
                self._process = psutil.Process(_fork_in_thread(partial(self._run_forked, target, theirs)))
                return
            path = [str(Path(__file__).parents[2])] if sidecar else sys.path
            boot = pickle.dumps(path) + pickle.dumps(partial(_run_spawned, target, theirs.fileno(), sidecar))
            # The name is for `ps`.
            name = getattr(target, "func", target).__module__
            self._process = process = psutil.Popen(
                [sys.executable, "-P", "-c", _BOOT, name, *[SIDECAR_FLAG] * sidecar],
                stdin=subprocess.PIPE,
                stdout=output or (subprocess.DEVNULL if sidecar else None),
                stderr=output,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**os.environ, **(environment or {})},
                # Linux weighs a process's niceness only against the others of its session.
                process_group=0 if sidecar else None,
                start_new_session=not sidecar,
            )
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(boot)

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: Any) -> None:
        """Sends a message, which is dropped if the child has ended."""
        with suppress(OSError):
            self.connection.send(message)

    def wait(self, timeout_s: float | None = None) -> int | None:
        """Returns the exit code, which is -N after signal N, or None if the child outlasts the timeout."""
        try:
            return int(self._process.wait(timeout_s) or 0)
        except psutil.TimeoutExpired:
            return None

    def send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.wait()
        self.connection.close()

    def _run_forked(self, target: Target, connection: Connection) -> None:
        os.setsid()
        self.connection.close()
        # The parent's garbage is not ours to finalise, nor its buffered output ours to write.
        gc.freeze()
        with redirect_stdout(_fresh_stream(1)), redirect_stderr(_fresh_stream(2)):
            _run_and_exit(partial(target, connection))


def listen(connection: Connection, parent: int, every_s: float) -> Iterator[Any]:
    """In a child, yields the parent's messages, and None after `every_s` of silence, until the parent dies.

    The connection alone would not show the death, since the parent's forks keep it open.
    """
    with suppress(EOFError, OSError):
        while os.getppid() == parent or connection.poll():
            yield connection.recv() if connection.poll(every_s) else None


def run_in_fork(function: Callable[[], int | None]) -> int:
    """Forks the calling thread, and returns the pid. It is for a `Child` that has run no user code."""
    return os.fork() or _run_and_exit(function)


def shared_file() -> BinaryIO:
    """Opens a file for sharing memory with a child. It has no name, and takes no room in /dev/shm."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlops"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _run_spawned(target: Target, descriptor: int, sidecar: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if sidecar else ():
        signal.signal(number, signal.SIG_IGN)
    _run_and_exit(partial(target, Connection(descriptor)))


def _run_and_exit(function: Callable[[], int | None]) -> NoReturn:
    """Skips Python's shutdown: a fork's exit handlers are its parent's, and unloading modules is slow."""
    code = 1
    try:
        code = function() or 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            sys.stdout.flush()
        os._exit(code)


def _fork_in_thread(function: Callable[[], None]) -> int:
    pid: Future[int] = Future()

    def fork() -> None:
        try:
            pid.set_result(run_in_fork(function))
        except Exception as error:
            pid.set_exception(error)

    # OpenMP keeps a thread pool per thread. The fork of a thread that has run torch hangs when it next uses
    # several cores, as it waits for pool threads that were not copied. A new thread has no pool.
    threading.Thread(target=fork, daemon=False).start()
    return pid.result()


def _fresh_stream(descriptor: int) -> TextIO:
    return open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)
