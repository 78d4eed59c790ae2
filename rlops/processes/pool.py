"""The one process pool, for subprocess envs, autotuning trials and evaluation workers.

    parent -> supervisor -> children, and whatever they start

The supervisor leads a session of its own and runs no user code. So it can always fork safely, report how a
child ended, and kill the whole session once the parent is gone, even if a child is stuck in native code.

A job is a function of the child's end of a connection. It reads what `ProcessPool.send` sent with
`connection.recv()`, and answers with `connection.send_bytes(reply)`, where `encode_call` or `encode_result`
makes the reply. Ray actors answer with the same replies.
"""

import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self, TextIO

import ray
import torch

# Ray's copy, so that a class pickled by value is still one class after it has also passed through Ray.
from ray import cloudpickle

from rlops.errors import ConfigError, Failure, user_traceback
from rlops.processes.fault_origin import fault_outside_env
from rlops.utils import watch_parent

Job = Callable[[Connection], None]

_WATCH_S = 0.05
_PR_SET_PDEATHSIG = 1
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)
# Unlike multiprocessing's spawn, this does not import the parent's `__main__`, so no script runs again.
_BOOT = """
import importlib, pickle, sys
sys.path[:], modules = pickle.load(sys.stdin.buffer)
for module in modules:
    importlib.import_module(module)
pickle.load(sys.stdin.buffer)()
"""


class ProcessFault(Exception):
    """Another process raised or died. The message is complete, and follows the name of a worker."""


class ChildDied(ProcessFault):
    """A pool's child ended. A negative `exit_code` is a signal, and None means that it is not known."""

    def __init__(self, exit_code: int | None) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code

    @property
    def cause(self) -> str:
        """What follows the word "died"."""
        if (code := self.exit_code) is None:
            return ""
        return f" with exit code {code}" if code >= 0 else f" of signal {-code} ({signal.strsignal(-code)})"

    def __str__(self) -> str:
        return f"one of its child processes died{self.cause}."


def pickle_by_value(value: Any) -> bytes:
    """For a process with another `__main__`: classes and functions with no import path are sent whole."""
    try:
        return cloudpickle.dumps(value)
    except _PICKLING_ERRORS as error:
        raise ConfigError(
            f"An object cannot be sent to another process: {error}. Create it inside the env rather than "
            "passing it or using it as a global, or move the code that uses it into an importable module."
        ) from None


def _pickle_by_name(value: Any) -> bytes:
    """By name where possible, which is faster, and keeps a class's identity across a fork."""
    try:
        return pickle.dumps(value, protocol=5)
    except _PICKLING_ERRORS:
        return pickle_by_value(value)


def encode_result(result: Any) -> bytes:
    return _pickle_by_name((result, None))


def encode_error(error: Exception) -> bytes:
    return _pickle_by_name((None, error))


def encode_call(function: Callable[..., Any], *arguments: Any, culprit: str = "its env") -> bytes:
    """Call the function, and encode its result or its error. An unexpected error is blamed on `culprit`."""
    try:
        return encode_result(function(*arguments))
    except (ConfigError, Failure, ProcessFault) as error:
        return encode_error(error)
    except Exception as error:
        if culprit == "its env" and (fault := fault_outside_env(error)):
            return encode_error(fault)
        # As text: the user's exception class may not pickle, or be importable on the other side.
        return encode_error(ProcessFault(f"{culprit} raised:\n{user_traceback(error)}"))


def decode_reply(reply: bytes) -> Any:
    """Return the encoded result, or raise the encoded error."""
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def run_until_terminated(serve: Callable[[], None]) -> None:
    """For a job that must clean up: the pool's SIGTERM interrupts `serve`, and nothing after it."""
    with suppress(KeyboardInterrupt, EOFError):
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            serve()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def can_fork() -> bool:
    """CUDA does not survive a fork, nor do Ray's threads or macOS's system libraries."""
    return sys.platform == "linux" and not torch.cuda.device_count() and not ray.is_initialized()


class ProcessPool:
    """One child process per job, numbered from 0. Children ignore Ctrl-C and never outlive this process.

    Each starts with one torch thread. Any thread may create a pool, and may end before the pool does.
    """

    def __init__(self, jobs: Sequence[Job], fork: bool, descriptors: Sequence[int] = ()) -> None:
        """Without `fork` (see `can_fork`) the supervisor is a new interpreter, which takes seconds to start.

        The children can use the open files in `descriptors`.
        """
        pairs = [Pipe() for _ in jobs]
        self._connections = [ours for ours, _ in pairs]
        self._pickle = _pickle_by_name if fork else pickle_by_value
        ends = [theirs.fileno() for _, theirs in pairs]
        self._spawned = None if fork else _spawn_supervisor(jobs, ends, descriptors)
        self._pid = self._spawned.pid if self._spawned else _fork_supervisor(jobs, ends, self._connections)
        for _, theirs in pairs:
            theirs.close()

    def __len__(self) -> int:
        """The number of children, or 0 once closed."""
        return len(self._connections)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, child: int, message: Any) -> None:
        # If the child is dead, `receive` says how it died.
        with suppress(ConnectionError):
            self._connections[child].send_bytes(self._pickle(message))

    def wait(self, timeout_s: float, children: Iterable[int] | None = None) -> list[int]:
        """Those of `children` (by default all) that have replied or died. Empty after the timeout."""
        watched = range(len(self)) if children is None else children
        by_connection: dict[Any, int] = {self._connections[child]: child for child in watched}
        return sorted(by_connection[each] for each in wait(list(by_connection), max(0, timeout_s)))

    def receive(self, child: int) -> Any:
        """Wait for the child's next reply, and decode it. Raises ChildDied if it has ended instead."""
        try:
            reply = self._connections[child].recv_bytes()
        except (EOFError, OSError):
            raise ChildDied(None) from None
        return decode_reply(reply)

    def terminate(self) -> None:
        """Send SIGTERM to each child, but not to what it started. A job may handle it to clean up."""
        if self._connections:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)

    def close(self, grace_s: float = 0) -> None:
        """Give the children `grace_s` to end by themselves, then kill them and all that they started."""
        connections, self._connections = self._connections, []
        if not connections:
            return
        try:
            deadline = time.monotonic() + grace_s
            for connection in connections if grace_s else ():
                with suppress(EOFError, OSError):
                    while (left := deadline - time.monotonic()) > 0 and connection.poll(left):
                        connection.recv_bytes()
        finally:
            self._kill()
            for connection in connections:
                connection.close()

    def _kill(self) -> None:
        # A supervisor that has only just been forked does not lead a process group yet.
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)
        if self._spawned:
            self._spawned.wait()
        else:
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)


def _spawn_supervisor(jobs: Sequence[Job], ends: list[int], shared: Sequence[int]) -> subprocess.Popen[bytes]:
    # The supervisor imports our own modules once for all. Only children unpickle jobs, which runs user code.
    modules = {__name__, *(getattr(job, "func", job).__module__ for job in jobs)}
    own_modules = sorted(each for each in modules if each.startswith("rlops."))
    pickled_jobs = [partial(_run_pickled, pickle_by_value(job)) for job in jobs]
    supervise = partial(_supervise, os.getpid(), pickled_jobs, ends)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT],
        stdin=subprocess.PIPE,
        pass_fds=[*ends, *shared],
        # With this, asking whether there is a GPU does not spoil CUDA for the supervisor's forks.
        env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        start_new_session=True,
    )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(pickle.dumps((sys.path, own_modules)) + pickle.dumps(supervise))
    return process


def _run_pickled(job: bytes, connection: Connection) -> None:
    pickle.loads(job)(connection)


def _fork_supervisor(jobs: Sequence[Job], ends: list[int], parents_ends: list[Connection]) -> int:
    parent = os.getpid()
    pid: Future[int] = Future()

    def become_supervisor() -> None:
        os.setsid()
        # The parent's garbage is not ours to finalise, nor its buffered output ours to write.
        gc.freeze()
        for connection in parents_ends:
            connection.close()
        with redirect_stdout(_fresh_stream(1)), redirect_stderr(_fresh_stream(2)):
            _supervise(parent, jobs, ends)

    def fork() -> None:
        try:
            pid.set_result(_run_in_fork(become_supervisor))
        except Exception as error:
            pid.set_exception(error)

    # OpenMP keeps a thread pool per thread. The fork of a thread that has run torch hangs when it next uses
    # several cores, as it waits for pool threads that were not copied. A new thread has no pool.
    threading.Thread(target=fork, daemon=False).start()
    return pid.result()


def _fresh_stream(descriptor: int) -> TextIO:
    return open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)


def _supervise(parent: int, jobs: Sequence[Job], ends: list[int]) -> None:
    """The supervisor's whole life. It ends by killing its process group."""
    living: dict[int, Connection] = {}

    def forward_signal(number: int, _: object) -> None:
        for child in living:
            with suppress(ProcessLookupError):
                os.kill(child, number)

    try:
        # An event loop in the parent, such as a notebook's, would otherwise be told of our signals.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        # Held back until there is a handler, and children to forward it to.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        connections = [Connection(end) for end in ends]
        for job, own in zip(jobs, connections, strict=True):
            living[_run_in_fork(partial(_run_job, job, own, connections))] = own
        signal.signal(signal.SIGTERM, forward_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for _ in watch_parent(parent, _WATCH_S):
            while living and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _report_death(living.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
            if not living:
                break
    except Exception:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)


def _report_death(connection: Connection, exit_code: int) -> None:
    with suppress(OSError), connection:
        # The parent may not be reading.
        os.set_blocking(connection.fileno(), False)
        connection.send_bytes(encode_error(ChildDied(exit_code)))


def _run_job(job: Job, own: Connection, connections: list[Connection]) -> None:
    if sys.platform == "linux":
        # Die with the supervisor: when a Ray worker ends, Ray kills the supervisor before it can act. Linux
        # sends this signal when the forking thread ends, and that is the supervisor's main thread.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for connection in connections:
        if connection is not own:
            connection.close()
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):
        job(own)
    sys.stdout.flush()


def _run_in_fork(function: Callable[[], None]) -> int:
    """Returns the fork's pid. The fork never returns into its parent's stack, or runs its exit handlers."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        function()
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
