"""Elo ratings that best explain a table of results: the Bradley-Terry model, with an advantage for side 0."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

Results = Mapping[tuple[int, int], Sequence[float]]
"""By the players on side 0 and on side 1: the wins, draws and losses of the first."""

_ELO_PER_LOGIT = 400 / math.log(10)
# The spread of a weak prior, which keeps the rating of a player who wins every game finite.
_PRIOR_LOGITS = 600 / _ELO_PER_LOGIT
_MOST_STEPS, _TOLERANCE = 100, 1e-6
# More than the usual two, since a run looks at its rating again after every iteration.
_STANDARD_ERRORS = 3
_HALVINGS = 14


class RatingFit:
    """The most probable ratings. A draw is half a win."""

    def __init__(self, results: Results, expected: Mapping[int, float], fixed: Collection[int]) -> None:
        """`expected` has each player's rating before these games. Those in `fixed` keep it."""
        self._pairs = list(results)
        self._column = {
            player: index for index, player in enumerate(each for each in expected if each not in fixed)
        }
        counts = np.array(list(results.values()), float).reshape(-1, 3)
        self._games, self._points = counts.sum(axis=1), counts[:, 0] + counts[:, 1] / 2
        # The last column is the advantage, and the one before it collects the fixed players.
        self._design = np.zeros((len(results), len(self._column) + 2))
        for side, sign in enumerate((1, -1)):
            self._design[np.arange(len(results)), [self._column.get(pair[side], -2) for pair in results]] += (
                sign
            )
        self._design[:, -2:] = 0, 1
        self._gaps = self._gaps_of(expected)
        self._change = self._solve()
        self.ratings = dict(expected) | {
            player: expected[player] + float(self._change[index]) * _ELO_PER_LOGIT
            for player, index in self._column.items()
        }

    def margin(self, player: int, fixed_margins: Mapping[int, float]) -> float:
        """Returns how far below its rating the player's true one may lie, by three standard errors.

        It follows the likelihood, which is far from a bell for a player who wins nearly every game.
        """
        index, weights = self._column[player], self._weights(self._change)
        covariance = np.linalg.inv(self._curvature(weights))[index]
        direction, best = covariance / covariance[index], self._log_posterior(self._change)
        near, far = 0.0, _STANDARD_ERRORS * _PRIOR_LOGITS
        for _ in range(_HALVINGS):
            middle = (near + far) / 2
            is_ruled_out = (
                best - self._log_posterior(self._change - middle * direction) > _STANDARD_ERRORS**2 / 2
            )
            near, far = (near, middle) if is_ruled_out else (middle, far)
        # A fixed rating was itself an estimate, and its error passes on to those measured against it.
        shifts = self._gaps_of(
            {each: 0 if each in self._column else fixed_margins.get(each, 0) for each in self.ratings}
        )
        return math.hypot(far, covariance @ self._design.T @ (weights * shifts)) * _ELO_PER_LOGIT

    def _solve(self) -> np.ndarray:
        change = np.zeros(self._design.shape[1])
        for _ in range(_MOST_STEPS):
            surplus = self._points - self._games * self._chances(change)
            gradient = self._design.T @ surplus - change / _PRIOR_LOGITS**2
            step = np.linalg.solve(self._curvature(self._weights(change)), gradient)
            # Newton's method overshoots where the logistic curve is flat.
            change += step / max(1, size := np.abs(step).max())
            if size < _TOLERANCE:
                break
        return change

    def _gaps_of(self, ratings: Mapping[int, float]) -> np.ndarray:
        return np.array([ratings[first] - ratings[second] for first, second in self._pairs]) / _ELO_PER_LOGIT

    def _chances(self, change: np.ndarray) -> np.ndarray:
        return (1 + np.tanh((self._gaps + self._design @ change) / 2)) / 2

    def _weights(self, change: np.ndarray) -> np.ndarray:
        chances = self._chances(change)
        return self._games * chances * (1 - chances)

    def _curvature(self, weights: np.ndarray) -> np.ndarray:
        return (self._design.T * weights) @ self._design + np.eye(self._design.shape[1]) / _PRIOR_LOGITS**2

    def _log_posterior(self, change: np.ndarray) -> float:
        logits = self._gaps + self._design @ change
        likelihood = self._points @ logits - self._games @ np.logaddexp(0, logits)
        return float(likelihood - change @ change / (2 * _PRIOR_LOGITS**2))


def fit_ratings(results: Results, expected: Mapping[int, float], fixed: Collection[int]) -> dict[int, float]:
    return RatingFit(results, expected, fixed).ratings
