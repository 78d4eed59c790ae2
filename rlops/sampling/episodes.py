"""Whole-episode returns and lengths, however many fragments an episode spans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Episodes(NamedTuple):
    """E finished episodes, oldest first."""

    returns: np.ndarray
    """[E, A]"""
    lengths: np.ndarray
    tasks: np.ndarray
    ended_at: np.ndarray
    """The step within the fragment."""


def merge_episodes(parts: Sequence[Episodes]) -> Episodes:
    merged = Episodes(*map(np.concatenate, zip(*parts, strict=True)))
    order = merged.ended_at.argsort(kind="stable")
    return Episodes(*(column[order] for column in merged))


class EpisodeStats:
    def __init__(self, agents: int, slots: int) -> None:
        self._running = np.zeros((slots, agents + 1))
        """Each agent's return so far, then the length."""

    def clear(self) -> None:
        self._running[:] = 0

    def book(
        self, rewards: np.ndarray, stepped: np.ndarray, finished: np.ndarray, tasks: np.ndarray
    ) -> Episodes:
        """`rewards` is [T, A, N]; the others are [T, N]."""
        gains = np.concatenate([rewards, stepped[:, None]], axis=1).transpose(2, 0, 1)
        totals = gains.cumsum(axis=1, dtype=np.float64) + self._running[:, None]
        slot, step = finished.T.nonzero()
        at_end = totals[slot, step]
        episodes = at_end.copy()
        follows = slot[1:] == slot[:-1]
        episodes[1:][follows] -= at_end[:-1][follows]
        self._running = totals[:, -1].copy()
        newest = np.append(~follows, True)[: len(slot)]
        self._running[slot[newest]] -= at_end[newest]
        return merge_episodes(
            [Episodes(episodes[:, :-1], episodes[:, -1].astype(np.int64), tasks[step, slot], step)]
        )
