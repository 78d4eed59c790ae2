"""Spreads blocks of episodes over worker processes, or runs them in this process."""

import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from rlops.envs.build import build_model
from rlops.envs.seeding import preserve_random_state
from rlops.errors import ConfigError, Failure
from rlops.evaluation.evaluator import (
    Block,
    Episode,
    Evaluator,
    EvaluatorSettings,
    OnStep,
    SlotLayout,
)
from rlops.games.players import Player
from rlops.processes.pool import (
    ChildDied,
    ProcessFault,
    ProcessPool,
    can_fork,
    encode_call,
    encode_result,
    run_until_terminated,
)
from rlops.runs.output import SecretMasker, guard_output

_POLL_S = 1
_GRACE_S = 5
# Evaluations in this process take turns, since each seeds the global generators and sets the thread counts.
_IN_PROCESS = threading.RLock()

Candidate = tuple[EvaluatorSettings, Player]
"""Policies to evaluate, and how."""


class EvaluationWorker:
    """Evaluates one candidate at a time in the process that holds it."""

    def __init__(self, candidates: Sequence[Candidate], worker_index: int = 0, num_workers: int = 0) -> None:
        self._candidates = candidates
        self._worker_index, self._num_workers = worker_index, num_workers
        self._evaluator: Evaluator | None = None

    def open(self, candidate: int) -> SlotLayout:
        """Build the env and the policies of the candidate with this index, in place of any earlier ones."""
        self.close()
        settings, player = self._candidates[candidate]
        model = build_model(settings.config, settings.device)
        self._evaluator = Evaluator(settings, model, self._worker_index, self._num_workers)
        self._evaluator.load(player)
        return self._evaluator.layout

    def run(self, blocks: Sequence[Block], on_step: OnStep) -> list[Episode]:
        assert self._evaluator
        return self._evaluator.run(blocks, on_step)

    def close(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator:
            evaluator.close()


class EvaluationPool:
    """An `EvaluationWorker` in each of several processes. Whichever is free takes the next block."""

    def __init__(self, candidates: Sequence[Candidate], workers: int, threads: int) -> None:
        jobs = [partial(_serve, candidates, index, workers, threads) for index in range(1, workers + 1)]
        self._pool = ProcessPool(jobs, can_fork())

    def open(self, candidate: int) -> SlotLayout:
        for child in range(len(self._pool)):
            self._pool.send(child, candidate)
        layouts = {self._receive()[1] for _ in range(len(self._pool))}
        if len(layouts) > 1:
            raise ConfigError("The env has another number of slots in each worker. Use workers=1.")
        return layouts.pop()

    def run(self, blocks: Sequence[Block], on_step: OnStep) -> list[Episode]:
        waiting, idle = deque(blocks), deque(range(len(self._pool)))
        episodes: list[Episode] = []
        while waiting or len(idle) < len(self._pool):
            while waiting and idle:
                self._pool.send(idle.popleft(), waiting.popleft())
            child, reply = self._receive()
            if isinstance(reply, int):
                on_step(reply)
            else:
                episodes += reply
                idle.append(child)
        return sorted(episodes, key=lambda episode: episode.number)

    def close(self) -> None:
        self._pool.terminate()
        self._pool.close(_GRACE_S)

    def _receive(self) -> tuple[int, Any]:
        """The next reply from any worker, and that worker's index in the pool."""
        while not (ready := self._pool.wait(_POLL_S)):
            pass
        child = ready[0]
        try:
            return child, self._pool.receive(child)
        except ChildDied as death:
            code = death.exit_code or 0
            cause = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            hint = "It may have run out of memory. " if code == -signal.SIGKILL else ""
            raise Failure(
                f"Evaluation worker {child + 1} died {cause}. {hint}Use workers=1 to play in one process, "
                "where a debugger works."
            ) from None
        except ProcessFault as fault:
            raise Failure(f"Evaluation worker {child + 1}: {fault}") from None


@contextmanager
def open_workers(
    candidates: Sequence[Candidate], workers: int, threads: int
) -> Iterator[EvaluationWorker | EvaluationPool]:
    """One worker is this process, so that a debugger works. Its global state is put back afterwards."""
    if workers > 1:
        with closing(EvaluationPool(candidates, workers, threads)) as pool:
            yield pool
    else:
        worker = EvaluationWorker(candidates)
        with _IN_PROCESS, preserve_random_state(), thread_limit(threads), closing(worker):
            yield worker


@contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Sums round differently on another number of threads, so it must not follow the cores or the workers."""
    before = torch.get_num_threads()
    try:
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)


def _serve(
    candidates: Sequence[Candidate], worker_index: int, num_workers: int, threads: int, connection: Connection
) -> None:
    """A worker process. It is sent a candidate's index or a block, and reports episode counts as it runs."""

    def on_step(ended: int) -> None:
        if ended:
            connection.send_bytes(encode_result(ended))

    def serve() -> None:
        while True:
            message = connection.recv()
            if isinstance(message, Block):
                connection.send_bytes(encode_call(worker.run, [message], on_step))
            else:
                connection.send_bytes(encode_call(worker.open, message))

    guard_output(SecretMasker(*(settings.config for settings, _ in candidates)))
    worker = EvaluationWorker(candidates, worker_index, num_workers)
    with thread_limit(threads):
        run_until_terminated(serve)
    worker.close()
