"""How far a run has come: its counters, recent returns and task schedule, and their file in a checkpoint."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlops.config.schema import Config
from rlops.errors import Failure
from rlops.models.policy_set import PolicySet
from rlops.runs.folder import require_format, write_json
from rlops.sampling.tasks import TaskSchedule
from rlops.sampling.transitions import Episodes

FORMAT_VERSION = 1
WINDOW = 100
_FILE = "progress.json"
# One lucky episode must not end a run.
_FEWEST_EPISODES = 20
_MOST_INFO_KEYS = 200
_MOST_EMPTY_ITERATIONS = 1000


class RecentReturns:
    """Mean returns over the most recent episodes: in all, by agent, by policy and by task."""

    def __init__(self, assignment: Mapping[str, str], tasks: Sequence[str]) -> None:
        self._assignment = assignment
        self._recent = np.empty((0, len(assignment) + 1))
        """Each agent's return, then the length."""
        self._by_task: dict[str, list[float]] = {task: [] for task in tasks}
        self._task_counts = dict.fromkeys(tasks, 0)
        self._by_info_key: dict[str, list[float]] = {}
        self.episodes = 0

    def add(self, episodes: Episodes) -> None:
        self.episodes += len(episodes.lengths)
        rows = np.column_stack([episodes.returns, episodes.lengths])
        self._recent = np.vstack([self._recent, rows])[-WINDOW:]
        for index, task in enumerate(self._by_task):
            totals = episodes.returns[episodes.tasks == index].sum(axis=1)
            self._by_task[task] = (self._by_task[task] + totals[-WINDOW:].tolist())[-WINDOW:]
            self._task_counts[task] += len(totals)
        for key, values in episodes.infos.items():
            given = values[np.isfinite(values)][-WINDOW:].tolist()
            if given and (key in self._by_info_key or len(self._by_info_key) < _MOST_INFO_KEYS):
                self._by_info_key[key] = (self._by_info_key.get(key, []) + given)[-WINDOW:]

    @property
    def mean(self) -> float | None:
        """Summed over agents."""
        return sum(self.by_agent.values()) if len(self._recent) else None

    @property
    def by_agent(self) -> dict[str, float]:
        if not len(self._recent):
            return {}
        return dict(zip(self._assignment, self._recent[:, :-1].mean(axis=0).tolist(), strict=True))

    @property
    def by_task(self) -> dict[str, float]:
        return {task: float(np.mean(totals)) for task, totals in self._by_task.items() if totals}

    @property
    def info_means(self) -> dict[str, float]:
        return {key: fmean(values) for key, values in self._by_info_key.items()}

    def recent_of(self, task: str) -> list[float]:
        return self._by_task[task]

    def metrics(self, multi_agent: bool) -> dict[str, float]:
        metrics: dict[str, float] = {"episodes": self.episodes}
        if self.mean is not None:
            metrics |= {"return_mean": self.mean, "episode_length_mean": float(self._recent[:, -1].mean())}
        by_agent = self.by_agent if multi_agent else {}
        metrics |= {f"agent_return/{agent}": value for agent, value in by_agent.items()}
        for policy in {self._assignment[agent] for agent in by_agent}:
            own = [value for agent, value in by_agent.items() if self._assignment[agent] == policy]
            metrics[f"policy_return/{policy}"] = float(np.mean(own))
        metrics |= {f"task_return/{task}": value for task, value in self.by_task.items()}
        metrics |= {f"info/{key}": value for key, value in self.info_means.items()}
        return metrics | {f"task_episodes/{task}": count for task, count in self._task_counts.items()}

    def state(self) -> dict[str, Any]:
        tasks = {
            task: {"returns": totals, "episodes": self._task_counts[task]}
            for task, totals in self._by_task.items()
        }
        return {
            "episodes": self.episodes,
            "recent": self._recent.tolist(),
            "tasks": tasks,
            "infos": self._by_info_key,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.episodes = state["episodes"]
        self._by_info_key = state.get("infos", {})
        self._recent = np.array(state["recent"]).reshape(-1, self._recent.shape[1])
        for task, saved in state["tasks"].items():
            self._by_task[task], self._task_counts[task] = saved["returns"], saved["episodes"]


@dataclass
class Stopwatch:
    """The env steps and wall-clock seconds of some iterations, and the seconds by phase."""

    env_steps: int = 0
    wall: float = 0
    phases: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, env_steps: int, wall: float, phases: Mapping[str, float]) -> None:
        self.env_steps += env_steps
        self.wall += wall
        for phase, seconds in phases.items():
            self.phases[phase] += seconds

    def shares(self) -> dict[str, float]:
        """They add up to more than 1 when sampling and learning overlap."""
        shares = {phase: seconds / self.wall for phase, seconds in self.phases.items()}
        return shares and shares | {"waiting": max(0.0, 1 - sum(shares.values()))}


class Progress:
    """A run's counters, clock, recent returns and task schedule."""

    def __init__(self, config: Config, policies: PolicySet) -> None:
        self._config = config
        self._multi_agent = policies.multi_agent
        self._empty_iterations = 0
        self.env_steps = 0
        self.iterations = 0
        self.seconds = 0.0
        """Of training, over all launches, without start-up and evaluation."""
        self.this_launch = Stopwatch()
        self.since_last_point = Stopwatch()
        self.returns = RecentReturns(policies.assignment, policies.tasks)
        self.schedule = TaskSchedule(config.tasks)
        self.score: float | None = None
        self.checkpoint_score: float | None = None
        """Of the weights as they are now. The checkpoint with the highest is the best."""
        self.start_clock()

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.perf_counter()
        yield
        self._clock += time.perf_counter() - paused_at

    def add(self, env_steps: int, episodes: Episodes, phases: Mapping[str, float]) -> dict[str, float]:
        """Counts one iteration, and returns its curves."""
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        self.env_steps += env_steps
        self.iterations += 1
        self.seconds += seconds
        self.last_episodes = episodes
        self.returns.add(episodes)
        for stopwatch in (self.this_launch, self.since_last_point):
            stopwatch.add(env_steps, seconds, phases)
        self._empty_iterations = 0 if env_steps else self._empty_iterations + 1
        if self._empty_iterations == _MOST_EMPTY_ITERATIONS:
            raise Failure(
                f"No agent has acted for {self._empty_iterations} iterations. The env must end, or give one "
                "its turn."
            )
        unknown = dict.fromkeys(("return_mean", "episode_length_mean"), math.nan)
        clock = {
            "env_steps": self.env_steps,
            "env_steps_per_s": env_steps / seconds,
            "training_seconds": self.seconds,
        }
        return unknown | self.returns.metrics(self._multi_agent) | clock

    def update_score(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """From this iteration's curves. Returns the curves to add."""
        self.score = self.returns.mean
        evaluates = self._config.evaluation.every_steps
        self.checkpoint_score = metrics.get("evaluation/return_mean") if evaluates else self.score
        return {}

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
        self.env_steps, self.iterations = saved["env_steps"], saved["iterations"]
        self.seconds = saved["seconds"]
        self.returns.restore(saved["returns"])
        self.schedule.restore(saved["schedule"])
