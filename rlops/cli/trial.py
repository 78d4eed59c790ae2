"""One job of a sweep, in a process of its own. Its config comes as one line on standard input."""

import json
import os
import signal
import sys
import threading

from rlops.cli.launch import launch
from rlops.cli.process import run_command
from rlops.config.stored import from_dict


def main(_: list[str]) -> int:
    config = from_dict(json.loads(sys.stdin.readline()))
    # The job's own children must not hold the pipe, nor wait on it.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_stop_with_the_sweep, args=(pipe,), daemon=True).start()
    return launch(config)


def _stop_with_the_sweep(pipe: int) -> None:
    """The pipe closes when the sweep wants this job to stop, and also when the sweep is killed."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    run_command(main)
