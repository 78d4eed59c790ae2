"""Who plays the blocks: this process, or worker processes that never outlive it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch

from rlops.envs.build import build_model
from rlops.errors import ConfigError, Failure
from rlops.evaluation.dealing import Block
from rlops.evaluation.player import Episode, Layout, Player, Pulse, Setup, in_order
from rlops.models.policy_set import PolicySet

_POLL_S = 0.25
_GRACE_S = 5
# A fork saves each worker the seconds that importing torch and RLlib takes. The parent runs no user code.
_PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class Solo:
    def __init__(self, threads: int, worker_index: int = 0, num_workers: int = 0) -> None:
        torch.set_num_threads(threads)
        self._place = worker_index, num_workers
        self._player: Player | None = None

    def open(self, setup: Setup, policy_set: PolicySet) -> Layout:
        """Builds the env, in place of any earlier one."""
        self.close()
        self._player = Player(setup, build_model(setup.config, "cpu"), *self._place)
        self._player.equip(policy_set)
        return self._player.layout

    def play(self, blocks: Sequence[Block], heartbeat: Pulse) -> list[Episode]:
        assert self._player
        return [episode for block in blocks for episode in self._player.play(block, heartbeat)]

    def close(self) -> None:
        player, self._player = self._player, None
        if player:
            player.close()


class Workers:
    """As `Solo`. Whoever is free takes the next block."""

    def __init__(self, threads: int, count: int) -> None:
        self._processes: dict[Connection, Any] = {}
        for index in range(1, count + 1):
            ours, theirs = _PROCESSES.Pipe()
            process = _PROCESSES.Process(
                target=_serve, args=(theirs, os.getpid(), threads, index, count), name=f"worker {index}"
            )
            process.start()
            theirs.close()
            self._processes[ours] = process

    def open(self, setup: Setup, policy_set: PolicySet) -> Layout:
        for pipe in self._processes:
            self._send(pipe, "open", (setup, policy_set))
        layouts = {self._answer(lambda _: None)[1] for _ in self._processes}
        if len(layouts) > 1:
            raise ConfigError("The env has another number of slots in each worker. Use workers=1.")
        return layouts.pop()

    def play(self, blocks: Sequence[Block], heartbeat: Pulse) -> list[Episode]:
        waiting, episodes = deque(blocks), []
        for pipe in list(self._processes)[: len(blocks)]:
            self._send(pipe, "play", waiting.popleft())
        for _ in blocks:
            pipe, played = self._answer(heartbeat)
            episodes += played
            if waiting:
                self._send(pipe, "play", waiting.popleft())
        return in_order(episodes)

    def close(self) -> None:
        processes = self._processes.values()
        helpers = [each for process in processes if process.is_alive() for each in _descendants(process.pid)]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _GRACE_S
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        _kill(helpers)

    def _send(self, pipe: Connection, kind: str, content: Any) -> None:
        try:
            pipe.send((kind, content))
        except OSError:
            raise self._death(pipe) from None

    def _answer(self, heartbeat: Pulse) -> tuple[Connection, Any]:
        while True:
            ready: list[Any] = wait(list(self._processes), _POLL_S)
            # A process that the env started can hold a dead worker's pipe open.
            for pipe, process in self._processes.items():
                if not process.is_alive() and not pipe.poll():
                    raise self._death(pipe)
            for pipe in ready:
                try:
                    kind, content = pipe.recv()
                except (EOFError, OSError):
                    raise self._death(pipe) from None
                if kind == "raised":
                    raise content
                if kind == "answer":
                    return pipe, content
                heartbeat(content)

    def _death(self, pipe: Connection) -> Failure:
        process = self._processes[pipe]
        process.join(_GRACE_S)
        code = process.exitcode or 0
        cause = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
        hint = "It may have run out of memory. " if code == -signal.SIGKILL else ""
        return Failure(
            f"Evaluation {process.name} died {cause}. {hint}Use workers=1 to play in one process, where a "
            "debugger works."
        )


Crew = Solo | Workers


@contextmanager
def open_crew(workers: int, threads: int) -> Iterator[Crew]:
    crew = Solo(threads) if workers == 1 else Workers(threads, workers)
    try:
        yield crew
    finally:
        crew.close()


def _serve(pipe: Connection, parent: int, threads: int, index: int, count: int) -> None:
    # Ctrl-C reaches the whole process group, and it is the parent that answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    solo = Solo(threads, index, count)

    def heartbeat(ended: int) -> None:
        if ended:
            pipe.send(("ended", ended))

    with suppress(KeyboardInterrupt, EOFError):
        while True:
            kind, content = pipe.recv()
            try:
                pipe.send(
                    ("answer", solo.open(*content) if kind == "open" else solo.play([content], heartbeat))
                )
            except (ConfigError, Failure) as error:
                pipe.send(
                    ("raised", (ConfigError if isinstance(error, ConfigError) else Failure)(str(error)))
                )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    solo.close()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    _kill([*_descendants(os.getpid()), psutil.Process()])


def _descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
