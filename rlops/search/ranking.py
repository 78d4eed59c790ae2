"""Which candidate is better, and whether fresh seeds bear that out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from rlops.config.schema import Config
from rlops.search.state import START, SearchState, Trial

_LEVEL = 0.05

Bounds = tuple[float, float]


def sign_of(config: Config) -> int:
    """A score times this is better when it is higher."""
    return 1 if config.score.mode == "max" else -1


def standing(config: Config, trials: Sequence[Trial]) -> tuple[float, ...] | None:
    """Of one candidate's seeds. Higher is better; None if one has no score.

    Those that went further before they were pruned come first, then those that reached the goal sooner.
    """
    scores = [each.score for each in trials if each.score is not None and each.status != "failed"]
    if len(scores) < len(trials) or any(each.is_open for each in trials):
        return None
    reached = fmean(each.reached_goal for each in trials)
    steps = fmean(each.env_steps or 0 for each in trials) if reached else 0
    distance = fmean(1 if each.status == "finished" else each.until or 0 for each in trials)
    return distance, reached, -steps, sign_of(config) * fmean(scores)


def ranked(config: Config, state: SearchState) -> list[int]:
    """The candidates that have a standing, best first."""
    standings = {index: standing(config, trials) for index, trials in state.by_candidate().items()}
    return sorted(
        (index for index in standings if standings[index]), key=lambda i: standings[i] or (), reverse=True
    )


def ranked_finishers(config: Config, state: SearchState) -> list[int]:
    """As `ranked`, but only those with a trial that ran to its end."""
    finishers = {
        trial.candidate for trial in state.trials if trial.status == "finished" and not trial.is_rerun
    }
    return [index for index in ranked(config, state) if index in finishers]


@dataclass(frozen=True)
class Rerun:
    """One candidate's results on fresh seeds."""

    candidate: int
    values: list[float]
    """Empty if a run failed or had no score: the others alone would flatter it."""

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def interval(self) -> Bounds:
        """Student's, at 95%."""
        count = len(self.values)
        return _around(self.mean, variance(self.values) / count, count - 1, _LEVEL)


@dataclass(frozen=True)
class Verdict:
    """What the runs on fresh seeds say."""

    by_steps: bool
    """The values are env steps to the goal, and not scores."""
    reruns: list[Rerun]
    """Best first."""
    gain: float | None = None
    """By how much the best finalist is better than the start. None if either has no values."""
    gain_interval: Bounds | None = None

    @property
    def is_better(self) -> bool:
        return self.gain_interval is not None and self.gain_interval[0] > 0


def judge(config: Config, state: SearchState) -> Verdict | None:
    groups = state.by_candidate(reruns=True)
    trials = [trial for group in groups.values() for trial in group]
    if not trials or any(trial.is_open for trial in trials):
        return None
    by_steps, longest = any(each.reached_goal for each in trials), max(each.env_steps or 0 for each in trials)
    sign = -1 if by_steps else sign_of(config)

    def values_of(group: list[Trial]) -> list[float]:
        values = [
            (each.env_steps if each.reached_goal else longest) if by_steps else each.score for each in group
        ]
        found = [
            value
            for value, each in zip(values, group, strict=True)
            if value is not None and each.status == "finished"
        ]
        return found if len(found) == len(group) else []

    reruns = [Rerun(index, values_of(group)) for index, group in groups.items()]
    # The start wins a tie.
    reruns.sort(key=lambda each: (-sign * each.mean if each.values else math.inf, each.candidate))
    finalists = [each for each in reruns if each.candidate != START]
    start = next(each for each in reruns if each.candidate == START)
    if not (start.values and finalists and finalists[0].values):
        return Verdict(by_steps, reruns)
    gain = sign * (finalists[0].mean - start.mean)
    # The best of several is higher by chance alone, so they share the error rate (Bonferroni).
    return Verdict(
        by_steps, reruns, gain, _welch(gain, finalists[0].values, start.values, _LEVEL / len(finalists))
    )


def _welch(difference: float, ours: Sequence[float], theirs: Sequence[float], level: float) -> Bounds:
    parts = [(variance(each) / len(each), len(each) - 1) for each in (ours, theirs)]
    total = sum(part for part, _ in parts)
    freedom = 1 / sum((part / total) ** 2 / degrees for part, degrees in parts) if total else 1
    return _around(difference, total, freedom, level)


def _around(centre: float, its_variance: float, freedom: float, level: float) -> Bounds:
    from scipy.special import stdtrit

    margin = float(stdtrit(freedom, 1 - level / 2)) * math.sqrt(its_variance)
    return centre - margin, centre + margin
