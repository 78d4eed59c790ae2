"""Deals tasks to the episodes that begin on one worker."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TaskOrder:
    """What the driver's schedule wants of new episodes. It comes with every request, so no worker lags."""

    tasks: tuple[int, ...]
    """Indices into the pool."""
    weights: tuple[float, ...] | None = None
    """None: each slot takes them in turn."""
    truncate: bool = False
    """Episodes in flight on any other task are cut off at once."""


class Dealer:
    def __init__(self, first_turns: np.ndarray, seed: int) -> None:
        """Slots start their turns at different tasks, so that every batch holds all of them."""
        self._turns = first_turns.copy()
        self._random = np.random.default_rng(seed)

    def deal(self, order: TaskOrder, slots: np.ndarray) -> np.ndarray:
        if order.weights is not None:
            return self._random.choice(
                order.tasks, len(slots), p=np.divide(order.weights, sum(order.weights))
            )
        turns = self._turns[slots]
        self._turns[slots] += 1
        return np.array(order.tasks)[turns % len(order.tasks)]
