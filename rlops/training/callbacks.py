"""rlops's own callbacks: the task schedule, evaluation, checkpoints and tracking."""

import json
import logging
import math
import pickle
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ray import cloudpickle

from rlops.algorithms.learner_group import LearnerBroken
from rlops.errors import Failure, user_traceback
from rlops.models.policy_set import write_policy_set
from rlops.runs import checkpoints
from rlops.runs.folder import require_format
from rlops.tracking.tracker import Tracker
from rlops.training.callback import Callback
from rlops.training.progress import Stopwatch
from rlops.training.rllib_callbacks import RLlibCallbacks
from rlops.training.trainer import Trainer
from rlops.utils import write_atomically

log = logging.getLogger(__name__)

METRICS_FORMAT_VERSION = 1
STATE_FORMAT_VERSION = 1
_STATE_FILE = "callbacks.pkl"


def all_callbacks(trainer: Trainer, tracker: Tracker, users: Sequence[Callback]) -> list[Callback]:
    """In the order of their calls. The user's come early, so that what they log or stop is saved at once."""
    config = trainer.config
    has_rllib_callbacks = any(key.startswith(("callbacks", "on_")) for key in config.algo.rllib)
    return [
        *([TaskScheduling()] if config.tasks.pool else []),
        *([RLlibCallbacks(trainer)] if has_rllib_callbacks and config.sampler == "array" else []),
        *users,
        *([Evaluation(trainer)] if config.evaluation.every_steps else []),
        Scoring(),
        Checkpointing(trainer, users),
        Tracking(tracker),
    ]


class TaskScheduling(Callback):
    """Tells the workers which tasks new episodes get."""

    def on_start(self, trainer: Trainer) -> None:
        trainer.tasks = trainer.progress.schedule.request(trainer.env_steps)

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.tasks and len(trainer.tasks.tasks) == 1:
            trainer.log({"task": trainer.tasks.tasks[0]})
        trainer.progress.schedule.observe(trainer.progress.last_episodes)
        self.on_start(trainer)


class Evaluation(Callback):
    """Scores the policies every `evaluation.every_steps`, and at the end."""

    def __init__(self, trainer: Trainer) -> None:
        from rlops.evaluation.periodic import PeriodicEvaluator

        config = trainer.config
        model = trainer.services.model(config, trainer.plan, "cpu")
        self._evaluator = PeriodicEvaluator(config, model, trainer.plan.workers + 1)
        self._every = config.evaluation.every_steps or 1
        self._done = trainer.env_steps // self._every

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        before, self._done = self._done, trainer.env_steps // self._every
        if trainer.stop_reason or self._done > before:
            with trainer.progress.paused():
                scores = self._evaluator.score(trainer.policies, trainer.host.check)
            trainer.log(scores)
            trainer.emit("on_evaluation", scores)

    def on_end(self, trainer: Trainer) -> None:
        self._evaluator.close()


class Scoring(Callback):
    """Reads the run's score once every other callback has logged, since any curve can be the score."""

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        trainer.log(trainer.progress.update_score(metrics))
        if reason := trainer.progress.stop_reached():
            trainer.stop(reason)


class Checkpointing(Callback):
    """Saves every `checkpoint.every_s`, after each evaluation, and however the run ends if it is sound."""

    def __init__(self, trainer: Trainer, users: Sequence[Callback]) -> None:
        self._saved_at = time.monotonic()
        self._stateful: dict[str, Callback] = {}
        """By class name, and by number where that repeats."""
        seen: Counter[str] = Counter()
        for callback in users:
            name = type(callback).__name__
            seen[name] += 1
            if type(callback).state_dict is not Callback.state_dict:
                self._stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        if trainer.checkpoint and (file := trainer.checkpoint.path / _STATE_FILE).exists():
            self._read_states(file)

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        every_s = trainer.config.checkpoint.every_s or math.inf
        is_due = "evaluation/return_mean" in metrics or time.monotonic() - self._saved_at >= every_s
        if (is_due or trainer.stop_reason) and not self._save(trainer) and trainer.stop_reason:
            raise LearnerBroken(
                "The last checkpoint could not be written. Free some space, then resume the run."
            )

    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        if not isinstance(error, LearnerBroken):
            self._save(trainer)

    def _save(self, trainer: Trainer) -> bool:
        """A failed save leaves the earlier checkpoints as they were, and training may go on."""
        steps, config, earlier = trainer.env_steps, trainer.config, trainer.checkpoint
        if steps == (earlier.env_steps if earlier else 0):
            return True
        score = trainer.progress.checkpoint_score
        states, problem = self._states()

        def write(folder: Path) -> None:
            write_policy_set(trainer.policies, folder)
            trainer.learners.write_state(folder)
            trainer.progress.write(folder)
            if states:
                saved = {"format_version": STATE_FORMAT_VERSION, "states": states}
                (folder / _STATE_FILE).write_bytes(pickle.dumps(saved))

        try:
            trainer.checkpoint = checkpoints.save(trainer.folder, steps, score, write)
        except (OSError, LearnerBroken) as error:
            kept = f"The last good one is {earlier.path}." if earlier else "There is no earlier one."
            log.warning(f"the checkpoint at step {steps} could not be written: {error}. {kept}")
            return False
        finally:
            self._saved_at = time.monotonic()
        trainer.learners.write_replay(trainer.checkpoint.path)
        checkpoints.prune(trainer.folder, config.checkpoint.keep, trainer.checkpoint)
        trainer.emit("on_checkpoint", trainer.checkpoint.path)
        if problem:
            raise Failure(problem)
        return True

    def _states(self) -> tuple[dict[str, bytes], str]:
        """Each is pickled apart, so that one that fails costs neither the others nor the weights."""
        states, problem = {}, ""
        for name, callback in self._stateful.items():
            try:
                states[name] = cloudpickle.dumps(callback.state_dict())
            except Exception as error:
                problem = f"The checkpoint lacks {name}.state_dict(), which failed:\n{user_traceback(error)}"
        return states, problem

    def _read_states(self, file: Path) -> None:
        saved = pickle.loads(file.read_bytes())
        require_format(file, saved["format_version"], STATE_FORMAT_VERSION)
        for name, state in saved["states"].items():
            if name in self._stateful:
                self._stateful[name].load_state_dict(pickle.loads(state))
            else:
                log.warning(f"The run had the callback {name}, and goes on without it and its saved state.")


class Tracking(Callback):
    """Writes the curves to metrics.jsonl and MLflow, and mirrors the checkpoints there.

    A point holds the newest value of each curve since the point before, and the mean speed.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._pending: dict[str, float] = {}
        self._checkpoints: set[Path] = set()
        self._written = {"env_steps"}
        """The curves that have a value at the step of the last point."""

    def on_start(self, trainer: Trainer) -> None:
        self._checkpoints = set(trainer.folder.checkpoints.glob("step-*"))
        self._file = trainer.folder.metrics
        _drop_points_after(self._file, trainer.env_steps)
        self._write_point(trainer)

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._pending |= metrics
        since = trainer.progress.since_last_point
        if trainer.iteration == 1 or not since.env_steps or since.wall >= trainer.config.run.log_every_s:
            self._write_point(trainer)

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        self._write_point(trainer)
        self._tracker.log_artifact(path)
        self._tracker.log_artifact(self._file)
        before, self._checkpoints = self._checkpoints, set(path.parent.glob("step-*"))
        for pruned in before - self._checkpoints:
            self._tracker.remove_artifact(pruned)

    def on_end(self, trainer: Trainer) -> None:
        self._write_point(trainer)

    def _write_point(self, trainer: Trainer) -> None:
        point, self._pending = self._pending | trainer.metrics, {}
        if (since := trainer.progress.since_last_point).env_steps:
            point |= {f"time/{phase}": share for phase, share in since.shares().items()}
            point["env_steps_per_s"] = since.env_steps / since.wall
            if model := trainer.services.shared_model:
                point |= model.metrics()
            trainer.progress.since_last_point, self._written = Stopwatch(), {"env_steps"}
        point = {
            name: value for name, value in point.items() if name not in self._written and math.isfinite(value)
        }
        if not point:
            return
        self._written |= point.keys()
        self._tracker.log_metrics(point, trainer.env_steps)
        line = {"format_version": METRICS_FORMAT_VERSION, "env_steps": trainer.env_steps, **point}
        # A full disk is reported by the next checkpoint.
        with suppress(OSError), self._file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, default=float) + "\n")


def _drop_points_after(file: Path, env_steps: int) -> None:
    """Those steps are about to be taken again. A kill may also have left half a line."""
    if not file.exists():
        return
    kept = []
    for line in file.read_text(encoding="utf-8", errors="replace").splitlines():
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["env_steps"] <= env_steps:
                kept.append(line + "\n")
    write_atomically(file, "".join(kept))
