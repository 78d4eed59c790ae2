"""Means, interquartile means and bootstrap intervals over [runs, episodes] scores.

A resample draws runs, and draws episodes within each task, since the tasks' shares were fixed beforehand.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

_RESAMPLES = 2000
_VALUES_AT_ONCE = 2**21

Interval = tuple[float, float] | None
"""95%. None when there is nothing to resample."""


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis: the mean without the lowest and the highest quarter."""
    count = values.shape[-1]
    return np.sort(values, axis=-1)[..., count // 4 : count - count // 4].mean(axis=-1)


def describe(scores: np.ndarray, tasks: Sequence[Hashable]) -> dict[str, float | Interval]:
    """`scores` is [episodes], or [runs, episodes]. `tasks` holds each episode's."""
    scores = np.atleast_2d(scores)
    mean, iqm = _intervals(scores, tasks, [_mean, interquartile_mean])
    return {
        "mean": float(scores.mean()),
        "mean_interval": mean,
        "iqm": float(interquartile_mean(scores.ravel())),
        "iqm_interval": iqm,
        "std": float(scores.std()),
        "min": float(scores.min()),
        "max": float(scores.max()),
    }


def improvement(ours: np.ndarray, theirs: np.ndarray, tasks: Sequence[Hashable]) -> tuple[float, Interval]:
    """The chance that one of our runs beats one of theirs on the same episode. A tie counts half."""
    wins = (np.sign(ours[:, None] - theirs[None]) + 1) / 2
    return float(wins.mean()), _intervals(wins, tasks, [_mean])[0]


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=-1)


def _intervals(
    scores: np.ndarray, tasks: Sequence[Hashable], measures: Sequence[Callable[[np.ndarray], np.ndarray]]
) -> list[Interval]:
    if scores.size == len(set(tasks)):
        return [None] * len(measures)
    found = np.hstack([[measure(batch) for measure in measures] for batch in _resamples(scores, tasks)])
    return [(low, high) for low, high in np.percentile(found, [2.5, 97.5], axis=1).T.tolist()]


def _resamples(scores: np.ndarray, tasks: Sequence[Hashable]) -> Iterator[np.ndarray]:
    """Batches of flattened resamples. Each axis of `scores` is drawn on its own; the last is the episodes."""
    generator = np.random.default_rng(0)
    strata = [np.flatnonzero([each == task for each in tasks]) for task in dict.fromkeys(tasks)]
    step = max(1, _VALUES_AT_ONCE // scores.size)
    for done in range(0, _RESAMPLES, step):
        count = min(step, _RESAMPLES - done)
        picks = [generator.integers(size, size=(count, size)) for size in scores.shape[:-1]]
        picks.append(np.hstack([generator.choice(each, (count, len(each))) for each in strata]))
        axes = range(1, scores.ndim + 1)
        grid = [
            np.expand_dims(pick, [each for each in axes if each != axis])
            for axis, pick in enumerate(picks, 1)
        ]
        yield scores[tuple(grid)].reshape(count, -1)
