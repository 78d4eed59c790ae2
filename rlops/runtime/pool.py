"""Child processes that start quickly, ignore Ctrl-C and never outlive their parent.

    parent -> warden -> children, and whatever they start

The warden leads a session of its own and runs no user code. So it can always fork safely, say how a child
ended, and kill the whole session once the parent is gone, even if a child is stuck in native code.
"""

import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TextIO

import torch

from rlops.errors import ConfigError, Failure, user_traceback


class ProcessFault(Exception):
    """Another process raised or died. The message is complete, and follows the name of a worker."""


def attempt(function: Callable[..., Any], *arguments: Any, subject: str = "its env") -> bytes:
    try:
        return succeeded(function(*arguments))
    except (ConfigError, Failure, ProcessFault) as error:
        return failed(error)
    except Exception as error:
        # As text: the user's exception class may not pickle, or be importable on the other side.
        return failed(ProcessFault(f"{subject} raised:\n{user_traceback(error)}"))


def succeeded(result: Any) -> bytes:
    return pickle.dumps((result, None), protocol=5)


def failed(error: Exception) -> bytes:
    return pickle.dumps((None, error))


def unwrap(message: bytes) -> Any:
    result, error = pickle.loads(message)
    if error:
        raise error
    return result


Job = Callable[[Connection], None]

_WATCH_S = 0.05
_PR_SET_PDEATHSIG = 1
_BOOT = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
function, arguments = pickle.load(sys.stdin.buffer)
function(*arguments)
"""


def can_fork() -> bool:
    """CUDA does not survive a fork, nor do macOS's system libraries."""
    return sys.platform == "linux" and not torch.cuda.device_count()


class ProcessPool:
    def __init__(self, jobs: Sequence[Job], fork: bool, files: Sequence[int] = ()) -> None:
        """One child per job. Without `fork` the warden is a new interpreter, which takes seconds to import.

        The children can use the descriptors in `files`.
        """
        pairs = [Pipe() for _ in jobs]
        self.lines = [ours for ours, _ in pairs]
        ends = [theirs.fileno() for _, theirs in pairs]
        arguments = (os.getpid(), jobs, ends)
        self._spawned = None if fork else _spawn(arguments, [*ends, *files])
        self._warden = self._spawned.pid if self._spawned else _fork(arguments, self.lines)
        for _, theirs in pairs:
            theirs.close()

    def send(self, child: int, message: bytes) -> None:
        # If it is dead, `receive` says how it died.
        with suppress(ConnectionError):
            self.lines[child].send_bytes(message)

    def receive(self, child: int) -> Any:
        """Signal handlers run while this waits."""
        try:
            return unwrap(self.lines[child].recv_bytes())
        except (EOFError, ConnectionError):
            raise ProcessFault("one of its child processes died.") from None

    def close(self, grace_s: float = 0) -> None:
        """The children have `grace_s` to end by themselves."""
        lines, self.lines = self.lines, []
        if not lines:
            return
        try:
            deadline = time.monotonic() + grace_s
            for line in lines if grace_s else ():
                with suppress(EOFError, OSError):
                    while line.poll(max(0, deadline - time.monotonic())):
                        line.recv_bytes()
        finally:
            self._kill()
            for line in lines:
                line.close()

    def _kill(self) -> None:
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError, PermissionError):
                kill(self._warden, signal.SIGKILL)
        if self._spawned:
            self._spawned.wait()
        else:
            with suppress(ChildProcessError):
                os.waitpid(self._warden, 0)


def _spawn(arguments: tuple[Any, ...], files: list[int]) -> subprocess.Popen[bytes]:
    # With this, asking whether there is a GPU does not spoil CUDA for the warden's forks.
    environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    orders = pickle.dumps(sys.path) + pickle.dumps((_keep_watch, arguments))
    command = [sys.executable, "-P", "-c", _BOOT]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, pass_fds=files, env=environment, start_new_session=True
    )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(orders)
    return process


def _fork(arguments: tuple[Any, ...], parents_lines: list[Connection]) -> int:
    def become_warden() -> None:
        os.setsid()
        # The parent's garbage is not ours to finalise, nor its buffered output ours to write.
        gc.freeze()
        for line in parents_lines:
            line.close()
        with redirect_stdout(_fresh_stream(1)), redirect_stderr(_fresh_stream(2)):
            _keep_watch(*arguments)

    return _in_fork(become_warden)


def _fresh_stream(descriptor: int) -> TextIO:
    return open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)


def _keep_watch(parent: int, jobs: Sequence[Job], ends: list[int]) -> None:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        lines = [Connection(end) for end in ends]
        living = {_start(job, line, lines): line for job, line in zip(jobs, lines, strict=True)}
        while living and os.getppid() == parent:
            child, status = os.waitpid(-1, os.WNOHANG)
            if child:
                _report_end(living.pop(child), os.waitstatus_to_exitcode(status))
            else:
                time.sleep(_WATCH_S)
    except Exception:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)


def _report_end(line: Connection, code: int) -> None:
    how = f"with exit code {code}" if code >= 0 else f"of signal {-code} ({signal.strsignal(-code)})"
    with suppress(OSError), line:
        # The parent may not be reading.
        os.set_blocking(line.fileno(), False)
        line.send_bytes(failed(ProcessFault(f"one of its child processes died {how}.")))


def _start(job: Job, own: Connection, lines: list[Connection]) -> int:
    def become_child() -> None:
        if sys.platform == "linux":
            # Ray kills a worker's direct children when it ends, and so the warden before it can act.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        for line in lines:
            if line is not own:
                line.close()
        torch.set_num_threads(1)
        with suppress(EOFError, ConnectionError):
            job(own)
        sys.stdout.flush()

    return _in_fork(become_child)


def _in_fork(function: Callable[[], None]) -> int:
    """The fork never returns into its parent's stack, or runs its exit handlers."""
    if process := os.fork():
        return process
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
