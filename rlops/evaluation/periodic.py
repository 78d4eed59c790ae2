"""Evaluation during training, in a process of its own and under the watchdog."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rlops.config.schema import Config
from rlops.envs.build import Model, build_model
from rlops.envs.contract import derive_seed
from rlops.errors import ConfigError, Failure, UnusableEnv, user_traceback
from rlops.evaluation.evaluator import EnvRaised, Evaluator, EvaluatorSettings, make_blocks, most_slots
from rlops.evaluation.inputs import MAX_STEPS, require_no_connectors
from rlops.evaluation.matches import MatchResult, match_metrics
from rlops.evaluation.pool import thread_limit
from rlops.evaluation.summary import metrics_of, summarise
from rlops.evaluation.video import render_offscreen
from rlops.games.players import Player, open_player
from rlops.models.policy_set import PolicySet
from rlops.processes.pool import (
    ChildDied,
    ProcessFault,
    ProcessPool,
    can_fork,
    decode_reply,
    encode_call,
    encode_error,
    encode_result,
    run_until_terminated,
)
from rlops.runs.output import SecretMasker, guard_output
from rlops.utils import in_thread
from rlops.workers.services import unplanned_env_device
from rlops.workers.watchdog import RestartBudget, Timeouts, stack_text

log = logging.getLogger(__name__)

_TICK_S = 0.25
_CLOSE_S = 10
# For a new interpreter to import torch and RLlib.
_START_S = 600

Scores = dict[str, float]


class Evaluated(NamedTuple):
    """What one evaluation gives."""

    scores: Scores
    was_capped: bool
    """An episode was cut off."""
    video: bytes | None
    """The first episode, as an animated WebP."""


class PeriodicEvaluator:
    """Scores the policies in training, always on the same episodes, which `rlops.evaluate` does not use.

    The env lives in a child process. If it raises, exits or hangs, a new process scores the same weights.
    """

    def __init__(self, config: Config) -> None:
        """Make it before any env is built here: a fork would copy that env's state, and not its threads."""
        require_no_connectors(config, "Unset evaluation.every_steps.")
        episodes, tasks = config.evaluation.episodes, len(config.tasks.pool)
        if episodes < tasks:
            raise ConfigError(f"evaluation.episodes={episodes} cannot cover {tasks} tasks. Raise it.")
        given = config.evaluation.opponent
        opponent = open_player(given, "evaluation.opponent", config, config.tracking.uri) if given else None
        self._job = partial(_serve, config, opponent)
        self._timeouts = Timeouts.of_one_process(config)
        self._budget = RestartBudget(config.watchdog, "Evaluation")
        self._pool = ProcessPool([self._job], can_fork())
        self._closed = threading.Event()
        self._work: Future[Any] | None = None
        self._warned = False

    def open(self, shared_model: Model | None, worker_index: int, threads: int) -> Future[None]:
        """Builds the env. `worker_index` is one that no training env has: an env may take a port from it."""
        self._shared_model = shared_model
        self._opening = ("open", shared_model is not None, worker_index, threads)
        return self._in_thread(self._open_first)

    def submit(self, policy_set: PolicySet) -> Future[Evaluated]:
        """One at a time."""
        return self._in_thread(partial(self._score, policy_set))

    def close(self) -> None:
        """Ends an evaluation in progress. The env gets some seconds to close."""
        self._closed.set()
        if self._work:
            wait([self._work], _CLOSE_S)
        self._pool.terminate()
        self._pool.close(_CLOSE_S)

    def _in_thread(self, work: Callable[[], Any]) -> Future[Any]:
        self._work = in_thread(work)
        return self._work

    def _open_first(self) -> None:
        try:
            self._call(self._opening, self._timeouts.build_s, _START_S)
        except ProcessFault as fault:
            raise Failure(f"Evaluation could not start: {fault}") from None

    def _score(self, policy_set: PolicySet) -> Evaluated:
        while True:
            try:
                if not len(self._pool):
                    self._pool = self._replacement()
                    self._call(self._opening, self._timeouts.build_s, _START_S)
                evaluated = self._call(("score", policy_set), self._timeouts.step_s)
                break
            except (ProcessFault, EnvRaised, UnusableEnv) as fault:
                has_hung = isinstance(fault, _Silent)
                self._pool.terminate()
                self._pool.close(1 if has_hung else _CLOSE_S)
                self._budget.spend(str(fault), raised=not has_hung)
        self._budget.recovered()
        if evaluated.was_capped and not self._warned:
            self._warned = True
            log.warning(
                f"an evaluation episode was cut off after {MAX_STEPS:,} steps. "
                "Set env.max_episode_steps to end it sooner."
            )
        return evaluated

    def _replacement(self) -> ProcessPool:
        """A new interpreter, since this process has built envs by now, unless the env does not pickle."""
        try:
            return ProcessPool([self._job], fork=False)
        except ConfigError:
            if not can_fork():
                raise
            return ProcessPool([self._job], fork=True)

    def _call(self, request: tuple[Any, ...], limit_s: float | None, first_word_s: float = 0) -> Any:
        """Silence is counted in ticks, so a job that was suspended has not hung."""
        pool, beats, where, quiet_s = self._pool, None, "", -first_word_s
        _send_aside(pool, lambda: request)
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                kind, *content = pool.receive(0) if pool.wait(_TICK_S) else ("nothing",)
            except ChildDied as death:
                raise ProcessFault(f"its process died{death.cause}.") from None
            quiet_s += min(time.monotonic() - began, 2 * _TICK_S)
            if kind == "reply":
                return decode_reply(content[0])
            if kind == "model":
                _send_aside(pool, partial(self._run_model, *content))
            elif kind == "status":
                quiet_s = quiet_s if content[0] == beats else 0
                beats, where = content
            # A status may be one tick old.
            if limit_s and quiet_s > limit_s + 2 * _TICK_S and "pydevd" not in sys.modules:
                raise _Silent(self._timeouts.hang(where))
        raise Failure("The evaluation was cut short.")

    def _run_model(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[str, bytes]:
        assert self._shared_model
        call = partial(self._shared_model, *arguments, **keywords)
        return "model", encode_call(call, culprit="the shared model")


class _Silent(ProcessFault):
    """The evaluation's process has hung."""


def _send_aside(pool: ProcessPool, message: Callable[[], Any]) -> None:
    """In a thread: a child that has hung does not read, and a shared model may not answer."""

    def send() -> None:
        # The pool may have been closed meanwhile.
        with suppress(OSError, IndexError):
            pool.send(0, message())

    threading.Thread(target=send, daemon=True).start()


class _DriversModel:
    """The shared model as the evaluation's process calls it: through the driver, which has Ray."""

    def __init__(self, send: Callable[..., None], connection: Connection) -> None:
        self._send, self._connection = send, connection

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._send("model", arguments, keywords)
        return decode_reply(self._connection.recv()[1])


class _EvaluationServer:
    """The child's side. A thread reports how the env gets on, as long as a request lasts."""

    def __init__(self, config: Config, opponent: Player | None, connection: Connection) -> None:
        self._config, self._opponent, self._connection = config, opponent, connection
        self._evaluator: Evaluator | None = None
        self._scratch: TemporaryDirectory[str] | None = None
        self._sending = threading.Lock()
        self._steps = 0

    def serve(self) -> None:
        while True:
            name, *arguments = self._connection.recv()
            replies: queue.Queue[bytes] = queue.Queue()
            threading.Thread(target=self._report, args=(threading.get_ident(), replies), daemon=True).start()
            try:
                replies.put(encode_call(getattr(self, name), *arguments))
            except SystemExit as request:
                replies.put(
                    encode_error(ProcessFault(f"its env called sys.exit:\n{user_traceback(request)}"))
                )

    def open(self, has_shared_model: bool, worker_index: int, threads: int) -> None:
        config, self._threads = self._config, threads
        episodes, tasks = config.evaluation.episodes, range(len(config.tasks.pool))
        slots, stochastic = min(episodes, most_slots(config)), isinstance(self._opponent, PolicySet)
        device = unplanned_env_device(config)
        settings = EvaluatorSettings(
            config, episodes, slots, stochastic, opponent=self._opponent, device=device
        )
        if config.evaluation.video:
            render_offscreen()
            self._scratch = TemporaryDirectory(prefix="rlops-video-")
            settings = replace(settings, videos=1, video_format="webp", scratch=Path(self._scratch.name))
        model = (
            _DriversModel(self._send, self._connection) if has_shared_model else build_model(config, device)
        )
        self._evaluator = Evaluator(settings, model, worker_index)
        self._blocks = make_blocks(episodes, derive_seed(config.seed), self._evaluator.layout, tasks)
        if config.evaluation.video:
            self._evaluator.require_rendering(self._blocks[0])

    def score(self, policy_set: PolicySet) -> Evaluated:
        assert self._evaluator
        with thread_limit(self._threads):
            self._evaluator.load(policy_set)
            episodes = self._evaluator.run(self._blocks, self._count_step)
        scores = metrics_of(summarise(episodes, policy_set.multi_agent))
        if self._opponent is not None:
            scores |= match_metrics(MatchResult(episodes, self._config).summary())
        video = next(Path(self._scratch.name).iterdir()).read_bytes() if self._scratch else None
        return Evaluated(scores, any(episode.ending == "capped" for episode in episodes), video)

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()
        if self._evaluator:
            self._evaluator.close()

    def _count_step(self, _: int) -> None:
        self._steps += 1

    def _report(self, thread: int, replies: queue.Queue[bytes]) -> None:
        with suppress(OSError):
            while True:
                beats = self._steps + (self._evaluator.env_calls if self._evaluator else 0)
                self._send("status", beats, stack_text(sys._current_frames().get(thread)))
                with suppress(queue.Empty):
                    return self._send("reply", replies.get(timeout=_TICK_S))

    def _send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send_bytes(encode_result(message))


def _serve(config: Config, opponent: Player | None, connection: Connection) -> None:
    guard_output(SecretMasker(config))
    server = _EvaluationServer(config, opponent, connection)
    run_until_terminated(server.serve)
    with suppress(Exception):
        server.close()
