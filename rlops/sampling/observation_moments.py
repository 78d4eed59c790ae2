"""Observation statistics that a glitch or a sentinel value cannot spoil. docs/learning.md has the rules.

There are two defences. A worker leaves outliers out of what it measures. A burst that fills a batch looks
like a change of scale and is followed, so the driver undoes a jump that does not last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlops.sampling.moments import Measured, Moments, Outlier

# An outlier lies this many spreads from the rest. Only one that is much further is worth a warning.
_FENCE, _REPORTED = 20, 100
# Far values are a signal once a batch has this share of different ones, and this many.
_SIGNAL_SHARE, _SIGNAL_COUNT = 1 / 8, 20
_FEWEST_FOR_SPREAD = 8
_MOST_SORTED_ROWS = 4096
_MOST_BYTES = 1024
_LONG_TAIL_COUNT = 16
# A smaller spread, relative to the mean, is float64's rounding.
_ROUNDING = 1e-14
# A jump multiplies the spread by this in one iteration, and is a glitch if it is over within so many rows.
_JUMP, _LONGEST_GLITCH = 5, 10_000
_MOST_UNDONE_SHARE = 0.05
# The first rows were a glitch if they spread this many times wider than the next ones.
_FALSE_START, _START_ROWS = 1000, 4096


@dataclass(frozen=True)
class ObservationMoments(Moments):
    """The moments of each column's usual values. All arrays are [size]."""

    steady_mean: np.ndarray
    steady_variance: np.ndarray
    """From before a jump that may yet be undone. 0 where there is none."""
    jumped_at: np.ndarray
    """The count at that time."""
    undone: np.ndarray
    """How many rows have been taken back."""
    distinct_outliers: int

    @classmethod
    def empty(cls, size: int) -> "ObservationMoments":
        zeros = np.zeros(size)
        return cls(0, zeros, np.ones(size), zeros, zeros, zeros, zeros, 0)

    @property
    def scaling_variance(self) -> np.ndarray:
        """A constant column has no spread to go by, so a change in it counts relative to its value."""
        return np.where(_varies(self), self.variance, np.maximum(1, self.mean**2))

    @property
    def has_long_tails(self) -> bool:
        return self.distinct_outliers >= _LONG_TAIL_COUNT

    def measure(self, rows: Tensor) -> Measured:
        whole = Moments.of(rows)
        # Pixels cannot stray far, and have too many columns to look through.
        if (rows.dtype == torch.uint8 and rows.shape[1] > _MOST_BYTES) or not len(rows):
            return Measured(whole)
        spreads = np.sqrt(self.variance) * (_varies(self) & (self.count > 0))
        lows, highs = (each.double().cpu().numpy() for each in (rows.amin(dim=0), rows.amax(dim=0)))
        furthest = np.maximum(highs - self.mean, self.mean - lows)
        outlier, worst, distinct = None, float(_REPORTED), 0
        for column in np.flatnonzero(furthest > _FENCE * spreads).tolist():
            values = rows[:, column].double().cpu().numpy()
            if (usual := _usual(values, self.mean[column], spreads[column], self.count > 0)).all():
                continue
            mean, spread = self.mean[column], spreads[column]
            if usual.any():
                mean, spread = values[usual].mean(), (values[usual] - values[usual][0]).std()
            whole.mean[column], whole.variance[column] = mean, spread**2
            distinct = max(distinct, len(np.unique(values[~usual])) - 1)
            # A column that was constant, such as a contact force, may only be showing its first value.
            sizes = np.abs(values - mean) * ~usual / (max(spread, spreads[column]) or 10 * max(1, abs(mean)))
            if sizes.max() > worst:
                row = int(sizes.argmax())
                outlier, worst = Outlier(row, column, values[row]), sizes[row]
        return Measured(whole, outlier, distinct)

    def updated(self, parts: Sequence[Measured]) -> "ObservationMoments":
        new = sum((each.moments for each in parts), Moments.empty(len(self.mean)))
        if not new.count:
            return self
        merged = self + new
        distinct = self.distinct_outliers + sum(each.distinct_outliers for each in parts)
        result = replace(self, **vars(merged), distinct_outliers=distinct)
        return self._without_bursts(result, new) if self.count else result

    def _without_bursts(self, merged: "ObservationMoments", new: Moments) -> "ObservationMoments":
        """Returns `merged`, which is this plus `new`, less the bursts that `new` shows to be over."""
        is_open, length = self.steady_variance > 0, self.count - self.jumped_at
        is_over = _mean_square(new, self.steady_mean) < _JUMP**2 * self.steady_variance
        # A column that jumps again and again, as with each episode's phases, really has that range.
        is_rare = (self.undone == 0) | (self.undone + length < _MOST_UNDONE_SHARE * self.count)
        undoes = is_over & is_rare
        restarts = _varies(new) & (_mean_square(self, new.mean) > _FALSE_START**2 * new.variance)
        restarts &= (self.undone == 0) & ~is_open & (self.count <= max(_START_ROWS, new.count))
        jumps = ~is_open & ~restarts & _varies(self) & (merged.variance > _JUMP**2 * self.variance)
        stays_open = is_open & ~is_over & (length < max(_LONGEST_GLITCH, 3 * new.count))
        return replace(
            merged,
            mean=np.select([undoes, restarts], [self.steady_mean, new.mean], merged.mean),
            variance=np.select([undoes, restarts], [self.steady_variance, new.variance], merged.variance),
            steady_mean=np.where(jumps, self.mean, self.steady_mean),
            steady_variance=np.select([jumps, stays_open], [self.variance, self.steady_variance], 0),
            jumped_at=np.where(jumps, self.count, self.jumped_at),
            undone=self.undone + undoes * length + restarts * self.count,
        )


def _varies(moments: Moments) -> np.ndarray:
    return np.sqrt(moments.variance) > _ROUNDING * np.maximum(1, np.abs(moments.mean))


def _mean_square(moments: Moments, centre: np.ndarray) -> np.ndarray:
    return moments.variance + (moments.mean - centre) ** 2


def _usual(values: np.ndarray, mean: float, spread: float, has_history: bool) -> np.ndarray:
    """Which of one column's new values are near its history, near the batch's bulk, or a signal."""
    usual = np.abs(values - mean) <= _FENCE * spread if has_history else np.zeros(len(values), bool)
    follows_history = bool(spread) and usual.mean() > 0.25
    centre, own_spread = _bulk(values[:: -(-len(values) // _MOST_SORTED_ROWS)], follows_history)
    if own_spread:
        usual |= np.abs(values - centre) <= _FENCE * own_spread
    elif not spread:
        centre = mean if has_history else centre
        usual |= np.abs(values - centre) <= _FENCE * max(1, abs(centre))
    elif (values == values.round()).all():
        # A rare flag or count has a tiny spread, and its steps are 1 all the same.
        usual |= np.abs(values - mean) <= _FENCE
    far = np.unique(values[~usual])
    if len(far) >= max(_SIGNAL_COUNT, _SIGNAL_SHARE * len(values)):
        usual |= np.abs(values - centre) <= _FENCE * np.median(np.abs(far - centre))
    return usual


def _bulk(values: np.ndarray, needs_variety: bool) -> tuple[float, float]:
    """Returns a median, and a median distance from it, which is 0 if too few values show one.

    No value weighs more than a tenth of the rows, so a sentinel is not the bulk however common it is.
    """
    distinct, counts = np.unique(values, return_counts=True)
    weights = np.minimum(counts, max(1, len(values) / 10))
    centre = _lower_median(distinct, weights)
    others = distinct != centre
    if (others if needs_variety else counts[others]).sum() < min(_FEWEST_FOR_SPREAD, len(values) / 2):
        return centre, 0
    return centre, _lower_median(np.abs(distinct[others] - centre), weights[others])


def _lower_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort()
    totals = weights[order].cumsum()
    return float(values[order[totals.searchsorted(totals[-1] / 2)]])
