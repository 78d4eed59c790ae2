"""How far a run has come: its counters, returns, score and task schedule, and their file in a checkpoint."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rlops.config.schema import Config, TasksConfig
from rlops.errors import Failure
from rlops.models.policy_set import PolicySet
from rlops.runs.checkpoints import PROGRESS
from rlops.runs.folder import require_format, write_json
from rlops.sampling.tasks import TaskSchedule
from rlops.sampling.transitions import Episodes, RecentMeans
from rlops.training.score_check import ScoreCheck
from rlops.utils import format_number

log = logging.getLogger(__name__)

# Version 1 holds the last episodes to end. Their mean is biased, so only its counters are read.
FORMAT_VERSION = 2
WINDOW = 100
# One lucky episode must not end a run.
FEWEST_EPISODES = 20
_MOST_INFO_KEYS = 200
_MOST_EMPTY_ITERATIONS = 1000


class Estimate(NamedTuple):
    """A value of a curve, and what it is good for."""

    value: float
    may_stop: bool = True
    """It rests on enough episodes."""
    is_current: bool = True
    """It is of the policies in training, and not kept from earlier."""


class RecentReturns:
    """The curves that are means over episodes. Each task weighs as the schedule says, however long it is."""

    def __init__(self, assignment: Mapping[str, str], tasks: TasksConfig, multi_agent: bool) -> None:
        self._assignment = assignment
        self._multi_agent = multi_agent
        self._task_counts = dict.fromkeys(tasks.pool, 0)
        self._one_at_a_time = tasks.name in ("phases", "curriculum")
        self._mix = np.array([(tasks.weights or {}).get(name, 1) for name in tasks.pool] or [1], float)
        share = WINDOW if self._one_at_a_time else math.ceil(WINDOW / np.count_nonzero(self._mix))
        self._recent = RecentMeans(len(self._mix), max(share, FEWEST_EPISODES))
        """Its columns: each agent's return, the length, and for each info key its value and its presence."""
        self.info_keys: list[str] = []
        self.episodes = 0
        self._ended, self._ended_return, self._has_warned = 0, 0.0, False

    def add(self, episodes: Episodes, task: int = 0) -> None:
        """`task` is the one in play, if the schedule has one at a time."""
        self.episodes += len(episodes.lengths)
        self._ended += len(episodes.lengths)
        self._ended_return += float(episodes.returns.sum())
        counts = np.bincount(episodes.tasks, minlength=len(self._mix)).tolist()
        for name, count in zip(self._task_counts, counts, strict=False):
            self._task_counts[name] += count
        new = [k for k, each in episodes.infos.items() if k not in self.info_keys and np.isfinite(each).any()]
        self.info_keys = (self.info_keys + new)[:_MOST_INFO_KEYS]
        columns = [episodes.returns, episodes.lengths]
        for key in self.info_keys:
            values = episodes.infos.get(key, np.full(len(episodes.lengths), np.nan))
            columns += [np.where(np.isfinite(values), values, 0), np.isfinite(values)]
        if self._one_at_a_time:
            self._mix = self._only(task)
        self._recent.add(episodes, np.column_stack(columns), self._mix.nonzero()[0].tolist())
        if self._recent.overdue and not self._has_warned:
            self._has_warned = True
            log.warning(f"there is no mean return for now. {self.why_absent()}")

    @property
    def mean(self) -> float | None:
        """Summed over agents."""
        return self._curves(self._mix).get("return_mean")

    @property
    def by_agent(self) -> dict[str, float]:
        return dict(zip(self._assignment, self._means(self._mix), strict=False))

    @property
    def by_task(self) -> dict[str, float]:
        totals = self._recent.means[:, : len(self._assignment)].sum(axis=1).tolist()
        tasks = zip(self._task_counts, totals, self._recent.counts, strict=False)
        return {task: total for task, total, count in tasks if count}

    @property
    def info_means(self) -> dict[str, float]:
        curves = self._curves(self._mix)
        return {key: curves[f"info/{key}"] for key in self.info_keys if f"info/{key}" in curves}

    @property
    def names(self) -> list[str]:
        """Of the means that the run has, or will have once enough episodes have ended."""
        names = ["return_mean", "episode_length_mean", *(f"task_return/{task}" for task in self._task_counts)]
        for agent, policy in self._assignment.items() if self._multi_agent else ():
            names += [f"agent_return/{agent}", f"policy_return/{policy}"]
        return names + [f"info/{key}" for key in self.info_keys]

    def metrics(self) -> dict[str, float]:
        metrics = {"episodes": self.episodes} | self._curves(self._mix)
        metrics |= {f"task_return/{task}": value for task, value in self.by_task.items()}
        return metrics | {f"task_episodes/{task}": count for task, count in self._task_counts.items()}

    def estimate(self, names: Sequence[str]) -> Estimate | None:
        """The sum of some of `names`, as a goal: a good result on an earlier phase or level is none."""
        mix = self._only(-1) if self._one_at_a_time else self._mix
        kind, _, key = names[0].partition("/")
        if kind == "task_return":
            mix, names = self._only(list(self._task_counts).index(key)), ["return_mean"]
        if names[0] not in (curves := self._curves(mix)):
            return None
        played = mix > 0
        count = mix.sum() ** 2 / (mix[played] ** 2 / self._recent.counts[played]).sum()
        if kind == "info":
            count *= self._means(mix)[len(self._assignment) + 2 * self.info_keys.index(key) + 2]
        is_current = bool(self._recent.is_current[played].all())
        return Estimate(
            sum(curves[name] for name in names), bool(round(count, 6) >= FEWEST_EPISODES), is_current
        )

    def why_absent(self) -> str:
        """For a person, when there is no `mean`."""
        recent = self._recent
        if recent.overdue:
            return (
                "The episode in slot {} has lasted {:,} steps, far longer than any that ended. ".format(
                    *recent.overdue
                )
                + "If episodes can go on for ever, set env.max_episode_steps."
            )
        if not self._ended:
            return "No episode has ended since the launch."
        tasks = zip(self._task_counts, self._mix, recent.counts, strict=False)
        missing = ", ".join([task for task, weight, count in tasks if weight and not count][:5])
        if recent.waiting:
            cause = f"{recent.waiting:,} of {recent.slots:,} slots have yet to finish an episode"
            cause += f" of {missing}" if missing else ""
        else:
            cause = f"No episode of {missing} has ended" if missing else "Restarts have cut episodes short"
        return (
            f"{cause}. Episodes that did end: {self._ended:,}, with a mean return of "
            f"{format_number(self._ended_return / self._ended)}, which favours short ones."
        )

    def state(self) -> dict[str, Any]:
        tasks = {task: {"episodes": count} for task, count in self._task_counts.items()}
        means = self._recent.state() | {"info_keys": self.info_keys, "mix": self._mix.tolist()}
        return {"episodes": self.episodes, "tasks": tasks, "estimate": means}

    def restore(self, state: dict[str, Any]) -> None:
        self.episodes = state["episodes"]
        self._task_counts |= {task: saved["episodes"] for task, saved in state["tasks"].items()}
        if saved := state.get("estimate"):
            self._recent.restore(saved)
            self.info_keys = saved["info_keys"]
            self._mix = np.array(saved["mix"]) if self._one_at_a_time else self._mix

    def _only(self, task: int) -> np.ndarray:
        mix = np.zeros(len(self._mix))
        mix[task] = 1
        return mix

    def _means(self, mix: np.ndarray) -> list[float]:
        """Of each column; none while a task of the mix has no mean."""
        return (mix @ self._recent.means / mix.sum()).tolist() if self._recent.counts[mix > 0].all() else []

    def _curves(self, mix: np.ndarray) -> dict[str, float]:
        if not (means := self._means(mix)):
            return {}
        by_agent = dict(zip(self._assignment, means, strict=False))
        length, *infos = means[len(by_agent) :]
        curves = {"return_mean": sum(by_agent.values()), "episode_length_mean": length}
        by_policy = defaultdict(list)
        for agent, value in by_agent.items() if self._multi_agent else ():
            curves[f"agent_return/{agent}"] = value
            by_policy[self._assignment[agent]].append(value)
        curves |= {f"policy_return/{policy}": fmean(values) for policy, values in by_policy.items()}
        pairs = zip(self.info_keys, infos[::2], infos[1::2], strict=False)
        return curves | {f"info/{key}": total / share for key, total, share in pairs if share}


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
    """A run's counters, clock, recent returns, score and task schedule."""

    def __init__(self, config: Config, policies: PolicySet) -> None:
        self._config = config
        self._empty_iterations = 0
        self.env_steps = 0
        self.iterations = 0
        self.seconds = 0.0
        """Of training, over all launches, without start-up and evaluation."""
        self.this_launch = Stopwatch()
        self.since_last_point = Stopwatch()
        agents = list(policies.assignment)
        learning = [agent for agent in agents if policies.assignment[agent] in policies.trained]
        self.returns = RecentReturns(policies.assignment, config.tasks, policies.multi_agent)
        self.schedule = TaskSchedule(config.tasks, [agents.index(agent) for agent in learning])
        own = ["return_mean"] if learning == agents else [f"agent_return/{agent}" for agent in learning]
        is_auto = config.score.metric == "auto"
        self._scored = [config.score.metric] if not is_auto else ["elo"] if config.self_play.is_on else own
        """The curves whose sum is the score."""
        evaluated = [f"evaluation/{name}" for name in (["points"] if config.evaluation.opponent else own)]
        self._ranked = evaluated if is_auto and ranks_by_evaluation(config) else self._scored
        """The same for a checkpoint's score."""
        self.score_name = " + ".join(self._scored)
        self._adds_curve = self.score_name != "return_mean"
        self._sign = 1 if config.score.mode == "max" else -1
        self._score: Estimate | None = None
        self.checkpoint_score: float | None = None
        """Of the weights as they are now. The checkpoint with the highest is the best."""
        self._check = None if is_auto else ScoreCheck(config, self.returns.names)
        """Until `score.metric` has appeared."""
        if learning != agents and config.stop.return_mean is not None:
            log.warning("stop.return_mean adds the returns of frozen policies. stop.score leaves them out.")
        self.start_clock()

    @property
    def score(self) -> float | None:
        """The newest value of `score.metric`."""
        return self._score.value if self._score else None

    @property
    def share_done(self) -> float:
        """Of the way to the nearer of the step and time limits."""
        stop = self._config.stop
        by_steps, by_time = (
            self.env_steps / (stop.env_steps or math.inf),
            self.seconds / (stop.minutes or math.inf),
        )
        return min(1, max(by_steps, by_time / 60))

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
        request = self.schedule.request(self.env_steps) if self._config.tasks.pool else None
        self.env_steps += env_steps
        self.iterations += 1
        self.seconds += seconds
        self.last_episodes = episodes
        self.returns.add(episodes, request.tasks[0] if request else 0)
        self.read_score({})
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
        return unknown | self.returns.metrics() | clock

    def update_score(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """From this iteration's curves. Returns the curves to add."""
        curves = {f"time/{phase}": share for phase, share in self.since_last_point.shares().items()} | {
            **metrics
        }
        if self._check:
            mean, is_last = self.returns.estimate(["return_mean"]), bool(self.stop_reached())
            has_episodes = mean is not None and mean.is_current and (mean.may_stop or is_last)
            if self._check.has_appeared([*curves, *self.returns.names], has_episodes, is_last):
                self._check = None
        self.read_score(curves)
        ranked = self._score if self._ranked == self._scored else _sum_of(self._ranked, curves)
        self.checkpoint_score = self._sign * ranked.value if ranked and ranked.is_current else None
        # A callback's own curve named `score` stays as it is.
        self._adds_curve &= "score" not in metrics
        return (
            {"score": self._score.value}
            if self._adds_curve and self._score and self._score.is_current
            else {}
        )

    def read_score(self, curves: Mapping[str, float]) -> float | None:
        """Takes the score from the curves that this iteration has so far, or keeps the one from before."""
        if self._scored[0] in self.returns.names:
            self._score = self.returns.estimate(self._scored)
        else:
            kept = self._score and self._score._replace(is_current=False)
            self._score = _sum_of(self._scored, curves) or kept
        return self.score

    def stop_reached(self) -> str | None:
        stop = self._config.stop
        if stop.return_mean is not None and _reaches(
            self.returns.estimate(["return_mean"]), stop.return_mean
        ):
            return f"stop.return_mean={stop.return_mean:g}"
        if stop.score is not None and _reaches(self._score, stop.score, self._sign):
            return f"stop.score={stop.score:g}"
        if stop.env_steps and self.env_steps >= stop.env_steps:
            return f"stop.env_steps={stop.env_steps}"
        if stop.minutes and self.seconds >= stop.minutes * 60:
            return f"stop.minutes={stop.minutes:g}"
        return None

    def write(self, folder: Path) -> None:
        counters = {"env_steps": self.env_steps, "iterations": self.iterations, "seconds": self.seconds}
        parts = {"returns": self.returns.state(), "schedule": self.schedule.state()}
        score = {
            "score": {"name": self.score_name, "value": self.score, "has_appeared": not self._check},
            "ranked_by": f"{self._config.score.mode} {' + '.join(self._ranked)}",
        }
        write_json(folder / PROGRESS, {"format_version": FORMAT_VERSION, **counters, **parts, **score})

    def read(self, folder: Path) -> None:
        saved = json.loads((folder / PROGRESS).read_bytes())
        require_format(folder / PROGRESS, saved.get("format_version"), FORMAT_VERSION)
        self.env_steps, self.iterations = saved["env_steps"], saved["iterations"]
        self.seconds = saved["seconds"]
        self.returns.restore(saved["returns"])
        self.schedule.restore(saved["schedule"])
        if (score := saved.get("score")) and score["name"] == self.score_name:
            self._score = None if score["value"] is None else Estimate(score["value"])
            self._check = None if score["has_appeared"] else self._check
        self.read_score({})


def ranks_by_evaluation(config: Config) -> bool:
    """Whether evaluation during training scores the checkpoints. A game against itself shows nothing."""
    evaluation, metric = config.evaluation, config.score.metric
    if metric != "auto" or not evaluation.every_steps:
        return metric.startswith("evaluation/")
    return evaluation.opponent is not None or not config.self_play.is_on


def _sum_of(names: Sequence[str], curves: Mapping[str, float]) -> Estimate | None:
    total = float(sum(curves.get(name, math.nan) for name in names))
    return Estimate(total) if math.isfinite(total) else None


def _reaches(estimate: Estimate | None, goal: float, sign: int = 1) -> bool:
    return estimate is not None and estimate.may_stop and sign * estimate.value >= sign * goal
