"""The training loop, and the checkpoints that it writes."""

import sys
import time
from pathlib import Path

from rlops.algorithms.engine import LearnerBroken
from rlops.cli.progress import Display
from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure
from rlops.models.policy_set import write_policy_set
from rlops.plan.model import Plan
from rlops.runs import checkpoints
from rlops.runs.checkpoints import Checkpoint
from rlops.runs.folder import RunFolder
from rlops.tracking.tracker import Tracker
from rlops.training.curves import Curves, Stopwatch
from rlops.training.progress import Progress
from rlops.training.session import Session
from rlops.training.signals import Stopped, StopRequest

_MOST_EMPTY_ITERATIONS = 1000


class Loop:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        session: Session,
        folder: RunFolder,
        tracker: Tracker,
        resumed: Checkpoint | None,
    ) -> None:
        self._config = config
        self._session = session
        self._engine = session.engine
        self._folder = folder
        self._tracker = tracker
        self.progress = Progress(config, self._engine.policy_set)
        if resumed:
            self.progress.read(resumed.path)
        self.checkpoint = resumed
        self.stopwatch = Stopwatch()
        self._curves = Curves(folder, tracker)
        self._saved_at = time.monotonic()
        self._evaluator = None
        if config.evaluation.every_steps:
            from rlops.evaluation.periodic import PeriodicEvaluator

            self._evaluator = PeriodicEvaluator(config, session.services.model(config, plan, "cpu"))

    def run(self, stop: StopRequest) -> str:
        """Returns the stop that was reached. However it ends, what was learned is saved if it is sound."""
        self._curves.drop_after(self.progress.env_steps)
        try:
            with Display(self._config.stop) as display:
                return self._train(stop, display)
        except LearnerBroken:
            self._write_point({})
            raise
        except (Stopped, Failure, ConfigError):
            self._write_point({})
            self._try_to_save(None)
            raise
        finally:
            if self._evaluator:
                self._evaluator.close()

    def _train(self, stop: StopRequest, display: Display) -> str:
        config, progress = self._config, self.progress
        reached, empty, started = progress.stop_reached(), 0, time.perf_counter()
        while reached is None:
            stop.check()
            before = progress.env_steps
            order = progress.schedule.order(before)
            iteration = self._engine.iterate(before, order)
            seconds = time.perf_counter() - started
            started += seconds
            for each in (progress, self.stopwatch, self._curves):
                each.add(iteration, seconds)
            empty = 0 if iteration.env_steps else empty + 1
            if empty == _MOST_EMPTY_ITERATIONS:
                raise Failure(
                    f"No agent has acted for {empty} iterations. The env must end, or give one its turn."
                )
            reached = progress.stop_reached()

            every = config.evaluation.every_steps
            scores: dict[str, float] = {}
            if self._evaluator and every and (reached or progress.env_steps // every > before // every):
                scores = self._evaluator.score(self._engine.policy_set, stop.check)
                started = time.perf_counter()
            every_s = config.checkpoint.every_s
            save = bool(reached or scores or (every_s and time.monotonic() - self._saved_at >= every_s))
            if save or progress.iterations == 1 or self._curves.pending.wall >= config.run.log_every_s:
                self._write_point(
                    scores | ({"task": order.tasks[0]} if order and len(order.tasks) == 1 else {})
                )
            if save and not self._try_to_save(scores.get("evaluation/return_mean")) and reached:
                raise Failure(
                    "The last checkpoint could not be written. Free some space, then resume the run."
                )
            display.show(progress, last=reached is not None)
        return reached

    def _write_point(self, metrics: dict[str, float]) -> None:
        if self._curves.pending.env_steps:
            progress = self.progress
            metrics |= (
                progress.returns.metrics(self._engine.policy_set.multi_agent)
                | self._session.services.metrics()
            )
            self._curves.write_point(progress.env_steps, metrics | {"training_seconds": progress.seconds})

    def _try_to_save(self, evaluated: float | None) -> bool:
        """A failed save leaves the earlier checkpoints as they were, and training may go on."""
        steps = self.progress.env_steps
        if steps == (self.checkpoint.env_steps if self.checkpoint else 0):
            return True
        score = evaluated if self._evaluator else self.progress.returns.mean
        try:
            self.checkpoint = checkpoints.save(self._folder, steps, score, self._write_checkpoint)
        except (OSError, LearnerBroken) as error:
            kept = (
                f"The last good one is {self.checkpoint.path}."
                if self.checkpoint
                else "There is no earlier one."
            )
            print(
                f"rlops: the checkpoint at step {steps} could not be written: {error}. {kept}",
                file=sys.stderr,
            )
            return False
        finally:
            self._saved_at = time.monotonic()
        self._tracker.log_artifact(self.checkpoint.path)
        self._tracker.log_artifact(self._folder.metrics)
        for path in checkpoints.prune(self._folder, self._config.checkpoint.keep, self.checkpoint):
            self._tracker.remove_artifact(path)
        return True

    def _write_checkpoint(self, folder: Path) -> None:
        write_policy_set(self._engine.policy_set, folder)
        self._engine.write_state(folder)
        self.progress.write(folder)
