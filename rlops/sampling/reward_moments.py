"""The statistics that rewards are normalised by, which tell a glitch from a large reward that recurs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from rlops.sampling.moments import Measured, Moments, Outlier
from rlops.sampling.transitions import Transitions

# Level L holds the sizes from 2 ** (L - _LOWEST - 1) up to twice that, which covers float32.
_LEVELS, _LOWEST = 280, 150
# Rewards count in full up to this many levels above the highest one that is typical or recurs.
_HEADROOM = 4
_FEWEST_OCCASIONS = 4
# Beyond this many times the typical size, a reward needs more occasions: as the root of its size.
_PLAUSIBLE_RATIO = 10_000
_ROWS_FOR_OCCASIONS = 1_000_000
# Only a reward that is this many times the limit is worth a warning.
_REPORTED = 3


@dataclass(frozen=True)
class RewardMoments(Moments):
    """Moments of three columns: the reward, whether it is not 0, and whether the episode terminated there.

    The first leaves out rewards above `limit`. They stay in `levels`, and count again once they recur.
    """

    levels: np.ndarray
    """[4, levels]: the rewards' count, sum and sum of squares, and the occasions that reached the level."""

    @classmethod
    def empty(cls, size: int = 3) -> "RewardMoments":
        return cls(**vars(Moments.empty(size)), levels=np.zeros((4, _LEVELS)))

    @classmethod
    def of_levels(cls, moments: Moments, levels: np.ndarray) -> "RewardMoments":
        """Takes the first column from `levels`, and the others from `moments`."""
        _, total, squares, _ = levels[:, : _highest_level(levels, moments.count) + 1].sum(axis=1)
        mean = total / moments.count
        variance = max(0, squares / moments.count - mean**2)
        return cls(
            moments.count, np.r_[mean, moments.mean[1:]], np.r_[variance, moments.variance[1:]], levels
        )

    def updated(self, parts: Sequence[Measured]) -> "RewardMoments":
        new = [each.moments for each in parts if isinstance(each.moments, RewardMoments)]
        return self.of_levels(sum(new, self), self.levels + sum(each.levels for each in new)) if new else self

    @cached_property
    def limit(self) -> float:
        """The largest size that a reward is learned at."""
        return 2.0 ** (_highest_level(self.levels, self.count) - _LOWEST)


def measure_rewards(before: Moments, transitions: Transitions) -> Measured:
    """Returns what the transitions add to `before`, which is a policy's reward statistics."""
    rewards = transitions.rows["rewards"]
    moments = Moments.of(torch.stack([rewards, rewards != 0, transitions.rows["terminateds"]], dim=1))
    if not isinstance(before, RewardMoments):
        return Measured(moments)
    values = rewards.double().cpu().numpy()
    own = Measured(RewardMoments.of_levels(moments, _by_level(values, transitions.steps.cpu().numpy())))
    row = int(np.abs(values).argmax())
    is_glitch = abs(values[row]) > _REPORTED * before.updated([own]).limit
    return own._replace(outlier=Outlier(row, 0, values[row])) if is_glitch else own


def reward_limit(moments: Moments) -> float:
    return moments.limit if isinstance(moments, RewardMoments) else math.inf


def reward_unit(size: Callable[[Moments], float], *moments: Moments) -> float:
    """Returns what normalised rewards are divided by: the size of the first `moments` with any reward."""
    return next((size(each) for each in moments if each.mean[1]), 1)


def _by_level(rewards: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """An occasion is a stretch of steps in a row, so one burst counts once however many slots it hits."""
    paid = rewards != 0
    rewards, steps = rewards[paid], steps[paid]
    levels = np.frexp(rewards)[1].astype(np.int64) + _LOWEST
    highest = np.full(steps.max(initial=0) + 2, -1)
    np.maximum.at(highest, steps + 1, levels)
    rises = highest[1:] > highest[:-1]
    first, beyond = (np.bincount(each[rises] + 1, None, _LEVELS) for each in (highest[:-1], highest[1:]))
    sums = (np.bincount(levels, weights, _LEVELS) for weights in (None, rewards, rewards**2))
    return np.stack([*sums, (first - beyond).cumsum()]).astype(np.float64)


def _highest_level(levels: np.ndarray, rows: int) -> int:
    counts, _, _, occasions = levels
    below = counts.cumsum()
    typical = int(below.searchsorted(below[-1] / 2))
    # The typical reward may be only rounding, so a ratio counts from 1 at least.
    ratios = 2.0 ** (np.arange(_LEVELS) - max(typical, _LOWEST))
    needed = _FEWEST_OCCASIONS * np.sqrt(ratios / _PLAUSIBLE_RATIO)
    recurs = (counts > 0) & (occasions >= np.maximum(_FEWEST_OCCASIONS, needed))
    # A long run collects glitches, so the count must also keep pace with its length.
    recurs &= below[-1] - below + counts >= needed * rows / _ROWS_FOR_OCCASIONS
    return int(np.flatnonzero(recurs).max(initial=typical)) + _HEADROOM
