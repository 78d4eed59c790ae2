"""rlops's own callbacks: the task schedule, the score, diagnoses, checkpoints and tracking."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlops.algorithms.learner_group import LearnerBroken
from rlops.errors import Failure
from rlops.runs import checkpoints, recovery
from rlops.runs.points import append_point, read_points, write_points
from rlops.tracking.layout import IMAGES_TAG, image_paths
from rlops.tracking.tensorboard import TensorBoardCurves
from rlops.tracking.tracker import Tracker
from rlops.training.callback import Callback
from rlops.training.diagnosis import Point, diagnose
from rlops.training.progress import Stopwatch
from rlops.training.saving import CallbackStates, write_after_fault, write_checkpoint
from rlops.training.trainer import Trainer

log = logging.getLogger(__name__)

# Standby checkpoints may take this share of the time, and some seconds more, which covers a short run.
_STANDBY_SHARE, _STANDBY_CREDIT_S = 0.005, 0.1
_MOST_POINTS = 512


class TaskScheduling(Callback):
    """Tells the workers which tasks new episodes get."""

    def on_start(self, trainer: Trainer) -> None:
        trainer.tasks = trainer.progress.schedule.request(trainer.env_steps)

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.tasks and len(trainer.tasks.tasks) == 1:
            trainer.log({"task": trainer.tasks.tasks[0]})
        trainer.progress.schedule.observe(trainer.progress.last_episodes)
        self.on_start(trainer)


class Scoring(Callback):
    """Reads the run's score once every other callback has logged, since any curve can be the score."""

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        trainer.log(trainer.progress.update_score(metrics))
        if reason := trainer.progress.stop_reached():
            trainer.stop(reason)


class Diagnosing(Callback):
    """Warns of what the curves show: once when it is clear during the run, and again at its end."""

    def __init__(self, trainer: Trainer) -> None:
        earlier = read_points(trainer.folder.metrics)
        self._points: list[Point] = [
            point | {"env_steps": step} for step, point in earlier.items() if step <= trainer.env_steps
        ]
        self._said: set[str] = set()
        self._pending: dict[str, float] = {}
        self._every, self._next_look = 1, trainer.iteration + 10

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._pending = _with_largest_rewards(self._pending, metrics)
        if trainer.stop_reason or not trainer.iteration % self._every:
            self._points.append(self._pending)
            self._pending = {}
        # A long run keeps fewer and fewer of its points, and is looked at less often.
        if len(self._points) > _MOST_POINTS:
            first, *rest = self._points
            self._points = [
                first,
                *map(_with_largest_rewards, rest[::2], rest[1::2]),
                *rest[len(rest) // 2 * 2 :],
            ]
            self._every *= 2
        if trainer.iteration >= self._next_look:
            self._next_look += 10 + trainer.iteration // 10
            for name, text in self._diagnose(trainer, is_over=False).items():
                if name not in self._said and not trainer.stop_reason:
                    self._said.add(name)
                    log.warning(text)

    def on_end(self, trainer: Trainer) -> None:
        trainer.diagnoses = list(self._diagnose(trainer, is_over=True).values())
        for text in trainer.diagnoses:
            log.warning(text)

    def _diagnose(self, trainer: Trainer, is_over: bool) -> dict[str, str]:
        # A run that has met its goal needs no advice.
        if (trainer.stop_reason or "").startswith(("stop.return_mean", "stop.score")):
            return {}
        return diagnose(self._points, trainer.config, trainer.policies, trainer.plan.slots, is_over)


def _with_largest_rewards(earlier: Point, later: Point) -> dict[str, float]:
    """`later`, standing for both: a reward that came only once must not be lost."""
    largest = [name for name in earlier if name.endswith("largest_reward")]
    return {**later, **{name: max(earlier[name], later.get(name, 0)) for name in largest}}


class Checkpointing(Callback):
    """Saves every `checkpoint.every_s`, for each evaluation, and however the run ends.

    The weights are on disk, and on their way to MLflow, before the replay buffer is touched.
    """

    def __init__(self, trainer: Trainer, users: Sequence[Callback], tracking: "Tracking") -> None:
        self._tracking = tracking
        self._states = CallbackStates(trainer, users)
        self._saved_at = self._standby_at = time.monotonic()
        self._standby_credit_s = _STANDBY_CREDIT_S
        self._is_due = self._awaits_score = False
        self._score: tuple[int, float | None] = (0, None)
        """An iteration, and the score of its weights."""

    def save_soon(self, awaits_score: bool) -> None:
        """In this iteration. One that awaits its score may be the best, so nothing is pruned meanwhile."""
        self._is_due, self._awaits_score = True, awaits_score

    def set_score(self, trainer: Trainer, env_steps: int, score: float | None) -> None:
        self._awaits_score = False
        path = trainer.folder.checkpoint_at(env_steps)
        try:
            trainer.watched(partial(recovery.write_score, path, score), "The save")
        except OSError as error:
            log.warning(f"checkpoint=best cannot choose step {env_steps}: {error}.")
            return
        assert trainer.checkpoint
        if trainer.checkpoint.env_steps == env_steps:
            trainer.checkpoint = replace(trainer.checkpoint, score=score)
        self._tracking.tracker.log_artifact(path / checkpoints.MANIFEST)
        self._prune(trainer)

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._score = (trainer.iteration, trainer.progress.checkpoint_score)
        now, every_s = time.monotonic(), trainer.config.checkpoint.every_s or math.inf
        is_due, self._is_due = self._is_due or now - self._saved_at >= every_s, False
        if is_due or trainer.stop_reason:
            if (
                not self._save(trainer, partial(write_checkpoint, trainer, self._states))
                and trainer.stop_reason
            ):
                raise Failure(
                    "The last checkpoint could not be written. Free some space, then resume the run."
                )
        elif trainer.host.is_supervised:
            self._keep_standby(trainer, now)

    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        self._awaits_score = False
        is_sound = not isinstance(error, LearnerBroken)
        # Ray ends a process that calls it once its raylet is dead.
        can_answer = trainer.learners.is_local or not trainer.host.ray_is_lost()
        write = partial(write_after_fault, trainer, self._states, is_sound and can_answer)
        # The batch that broke the learner is in the buffer.
        self._save(trainer, write, with_buffer=is_sound)

    def rescue(self, trainer: Trainer) -> None:
        """From another thread, while the job's own is stuck. It runs none of the user's code."""
        write = partial(write_after_fault, trainer, self._states, trainer.learners.is_local)
        earlier = trainer.checkpoint
        if self._is_unsaved(trainer) and (path := self._save_weights(trainer, write)) and earlier:
            recovery.link_optional_files(earlier.path, path)
        self._tracking.on_end(trainer)

    def _is_unsaved(self, trainer: Trainer) -> bool:
        return trainer.env_steps != (trainer.checkpoint.env_steps if trainer.checkpoint else 0)

    def _own_score(self, trainer: Trainer) -> float | None:
        """None if the iteration was cut short before its weights were scored."""
        iteration, score = self._score
        return score if iteration == trainer.iteration else None

    def _save(self, trainer: Trainer, write: Callable[[Path], None], with_buffer: bool = True) -> bool:
        """A failed save leaves the earlier checkpoints as they were, and training may go on."""
        if not self._is_unsaved(trainer):
            return True
        # First, since a run resumed from this checkpoint never comes back to this step.
        self._tracking.write_point(trainer)
        problem, earlier = self._states.refresh(trainer), trainer.checkpoint
        try:
            if not (path := trainer.watched(partial(self._save_weights, trainer, write), "The save")):
                return False
            if not (with_buffer and self._save_buffer(trainer, path)) and earlier:
                recovery.link_optional_files(earlier.path, path)
        finally:
            self._saved_at = time.monotonic()
        # A cluster's job is retried on another node, from what MLflow has.
        if trainer.config.cluster.name != "local":
            self._tracking.mirror_buffer(path)
        if not self._awaits_score:
            self._prune(trainer)
        trainer.emit("on_checkpoint", path)
        if problem:
            raise Failure(problem)
        return True

    def _save_weights(self, trainer: Trainer, write: Callable[[Path], None]) -> Path | None:
        steps, earlier = trainer.env_steps, trainer.checkpoint
        try:
            trainer.checkpoint = checkpoints.save(trainer.folder, steps, self._own_score(trainer), write)
        except (OSError, MemoryError) as error:
            kept = f"The last good one is {earlier.path}." if earlier else "There is no earlier one."
            log.warning(f"the checkpoint at step {steps} could not be written: {_cause(error)}. {kept}")
            return None
        self._tracking.tracker.log_artifact(trainer.checkpoint.path)
        return trainer.checkpoint.path

    def _save_buffer(self, trainer: Trainer, path: Path) -> bool:
        try:
            trainer.watched(partial(trainer.learners.write_replay, path), "It")
        except Exception as error:
            log.warning(
                f"the replay buffer could not be saved at step {trainer.env_steps}: {_cause(error)}. The "
                "weights are saved. A resumed run starts with an earlier buffer, or an empty one."
            )
            return False
        return True

    def _prune(self, trainer: Trainer) -> None:
        assert trainer.checkpoint
        folder, keep = trainer.folder, trainer.config.checkpoint.keep
        before = set(folder.checkpoints.glob("step-*"))
        try:
            trainer.watched(partial(checkpoints.prune, folder, keep, trainer.checkpoint), "Pruning")
        except OSError as error:
            log.warning(f"an old checkpoint could not be removed: {error}.")
        for path in before - set(folder.checkpoints.glob("step-*")):
            self._tracking.tracker.remove_artifact(path)

    def _keep_standby(self, trainer: Trainer, now: float) -> None:
        """For a process that is killed or crashes, and so cannot save."""
        earned_s = (now - self._standby_at) * _STANDBY_SHARE
        if self._standby_credit_s + earned_s <= 0:
            return
        # The next real checkpoint reports what is wrong.
        with suppress(OSError, MemoryError):
            self._states.refresh(trainer)
            write = partial(write_checkpoint, trainer, self._states)
            steps, score = trainer.env_steps, self._own_score(trainer)
            trainer.watched(partial(recovery.save_standby, trainer.folder, steps, score, write), "The save")
        self._standby_at = time.monotonic()
        credit_s = min(self._standby_credit_s + earned_s, _STANDBY_CREDIT_S)
        self._standby_credit_s = credit_s - (self._standby_at - now)


class Tracking(Callback):
    """Writes the curves to metrics.jsonl, MLflow and TensorBoard.

    A point holds the newest value of each curve since the point before, and the mean speed.
    """

    def __init__(self, trainer: Trainer, tracker: Tracker) -> None:
        self.tracker = tracker
        self._pending: dict[str, float] = {}
        self._buffer_in_mlflow: Path | None = None
        self._file, self._first_checkpoint = trainer.folder.metrics, trainer.checkpoint
        self._folder = trainer.folder
        self._tensorboard: TensorBoardCurves | None = None
        self._written = {"env_steps"}
        """The curves that have a value at the step of the last point."""

    def on_start(self, trainer: Trainer) -> None:
        # Later steps are about to be taken again.
        if self._file.exists():
            points = read_points(self._file)
            write_points(self._file, {step: points[step] for step in points if step <= trainer.env_steps})
        if trainer.config.tracking.tensorboard:
            self._tensorboard = TensorBoardCurves(self._folder, self.tracker)
        self.write_point(trainer)

    def on_iteration(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._pending |= metrics
        since = trainer.progress.since_last_point
        if trainer.iteration == 1 or not since.env_steps or since.wall >= trainer.config.run.log_every_s:
            self.write_point(trainer)

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        self.write_point(trainer)
        self.tracker.log_artifact(self._file)

    def on_end(self, trainer: Trainer) -> None:
        self.write_point(trainer)
        if trainer.checkpoint and trainer.checkpoint != self._first_checkpoint:
            self.mirror_buffer(trainer.checkpoint.path)
        if self._tensorboard:
            self._tensorboard.close()

    def mirror_buffer(self, checkpoint: Path) -> None:
        """A checkpoint's own upload leaves the replay buffer out."""
        if checkpoint != self._buffer_in_mlflow:
            self._buffer_in_mlflow = checkpoint
            for path in recovery.optional_files(checkpoint):
                self.tracker.log_artifact(path)

    def write_late(self, curves: dict[str, float], env_steps: int) -> None:
        """Adds to the point of an earlier iteration, so that the file stays in the order of steps."""
        point = {name: value for name, value in curves.items() if math.isfinite(value)}
        self._send(point, env_steps)
        with suppress(OSError):
            points = read_points(self._file)
            points.setdefault(env_steps, {}).update(point)
            write_points(self._file, points)

    def write_video(self, video: bytes, env_steps: int) -> None:
        with suppress(OSError):
            self._folder.images.mkdir(exist_ok=True)
            for path in image_paths(self._folder, "evaluation/episode", env_steps):
                path.write_bytes(video)
                self.tracker.log_artifact(path)
            self.tracker.set_tags({IMAGES_TAG: "True"})

    def write_point(self, trainer: Trainer) -> None:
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
        self._send(point, trainer.env_steps)
        # A full disk is reported by the next checkpoint.
        with suppress(OSError):
            append_point(self._file, trainer.env_steps, point)

    def _send(self, point: dict[str, float], env_steps: int) -> None:
        self.tracker.log_metrics(point, env_steps)
        if self._tensorboard:
            self._tensorboard.add(point, env_steps)


def _cause(error: BaseException) -> str:
    return str(error) or type(error).__name__
