"""How far a run has come: its counters, recent returns and task schedule, and their file in a checkpoint."""

import json
from pathlib import Path
from statistics import fmean

from rlops.algorithms.engine import Iteration
from rlops.config.schema import Config
from rlops.models.policy_set import PolicySet
from rlops.runs.folder import require_format, write_json
from rlops.sampling.tasks import TaskSchedule
from rlops.training.returns import RecentReturns

FORMAT_VERSION = 1
_FILE = "progress.json"
# One lucky episode must not end a run.
_FEWEST_EPISODES = 20


class Progress:
    def __init__(self, config: Config, policy_set: PolicySet) -> None:
        self._config = config
        self.env_steps = 0
        self.iterations = 0
        self.seconds = 0.0
        """Of training, over all launches, without start-up."""
        self.returns = RecentReturns(policy_set.assignment, policy_set.tasks)
        self.schedule = TaskSchedule(config.tasks)

    def add(self, iteration: Iteration, seconds: float) -> None:
        self.env_steps += iteration.env_steps
        self.iterations += 1
        self.seconds += seconds
        self.returns.add(iteration.episodes)
        self.schedule.observe(iteration.episodes)

    def stop_reached(self) -> str | None:
        stop = self._config.stop
        if stop.return_mean is not None and self._return_reaches(stop.return_mean):
            return f"stop.return_mean={stop.return_mean:g}"
        if stop.env_steps and self.env_steps >= stop.env_steps:
            return f"stop.env_steps={stop.env_steps}"
        if stop.minutes and self.seconds >= stop.minutes * 60:
            return f"stop.minutes={stop.minutes:g}"
        return None

    def _return_reaches(self, goal: float) -> bool:
        mean = self.returns.mean
        if mean is None or mean < goal or self.returns.episodes < _FEWEST_EPISODES:
            return False
        if self._config.tasks.name not in ("phases", "curriculum"):
            return True
        # A good return on an earlier task is no reason to end the run.
        on_last = self.returns.recent_of(list(self._config.tasks.pool)[-1])
        return len(on_last) >= _FEWEST_EPISODES and fmean(on_last) >= goal

    def write(self, folder: Path) -> None:
        counters = {"env_steps": self.env_steps, "iterations": self.iterations, "seconds": self.seconds}
        parts = {"returns": self.returns.state(), "schedule": self.schedule.state()}
        write_json(folder / _FILE, {"format_version": FORMAT_VERSION, **counters, **parts})

    def read(self, folder: Path) -> None:
        saved = json.loads((folder / _FILE).read_bytes())
        require_format(folder / _FILE, saved.get("format_version"), FORMAT_VERSION)
        self.env_steps, self.iterations, self.seconds = (
            saved["env_steps"],
            saved["iterations"],
            saved["seconds"],
        )
        self.returns.restore(saved["returns"])
        self.schedule.restore(saved["schedule"])
