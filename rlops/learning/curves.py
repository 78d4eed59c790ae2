"""What an algorithm logs while it learns, kept on its device until the iteration ends."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Totals = dict[str, tuple[float, float]]
"""By curve: a weighted sum, and its weight. Those of several learners add up."""


class Curves:
    """One policy's values in one iteration. Those of a gradient step weigh as its rows."""

    def __init__(self) -> None:
        self.is_reporting = True
        self.in_loss: dict[str, Any] | None = None
        """What the loss has logged, while it runs."""
        self._of_steps: list[tuple[Mapping[str, Any], Any]] = []
        self._others: list[tuple[Mapping[str, Any], Any]] = []

    def log(self, values: Mapping[str, Any]) -> None:
        if self.in_loss is not None:
            self.in_loss.update(values)
        # A learner may have no rows.
        elif found := {key: each for key, each in values.items() if torch.as_tensor(each).numel()}:
            means = {
                key: each.detach().float().mean() if isinstance(each, Tensor) else float(each)
                for key, each in found.items()
            }
            self._others.append((means, 1))

    def add_step(self, means: Mapping[str, Tensor], rows: Tensor | int) -> None:
        self._of_steps.append((means, rows))

    @contextmanager
    def epoch(self, report: bool) -> Iterator[None]:
        """Keeps the values of the steps inside in place of the earlier steps', or else drops them."""
        if report:
            self._of_steps.clear()
        self.is_reporting = report
        try:
            yield
        finally:
            self.is_reporting = True

    def totals(self) -> Totals:
        series = defaultdict(list)
        for means, weight in self._of_steps + self._others:
            for name, value in means.items():
                series[name].append((value, weight))
        return {name: _total(*zip(*pairs, strict=True)) for name, pairs in series.items()}

    def clear(self) -> None:
        self._of_steps, self._others, self.in_loss = [], [], None


def _total(values: Sequence[Any], weights: Sequence[Any]) -> tuple[float, float]:
    values, weights = _as_floats(values), _as_floats(weights)
    return sum(value * weight for value, weight in zip(values, weights, strict=True)), sum(weights)


def _as_floats(values: Sequence[Any]) -> list[float]:
    """Tensors come from their device all at once."""
    are_alike = all(isinstance(each, Tensor) and each.device == values[0].device for each in values)
    return torch.stack(list(values)).tolist() if are_alike else list(map(float, values))


def row_mean(value: Any, mask: Tensor | None) -> Tensor:
    """Returns a number as a tensor, or the mean of values per row without the padding of sequences."""
    value = value if isinstance(value, Tensor) else torch.tensor(float(value))
    if not value.is_floating_point() or value.dtype == torch.bfloat16:
        value = value.float()
    if mask is not None and value.shape[: mask.ndim] == mask.shape:
        rows = value if value.ndim == mask.ndim else value.reshape(*mask.shape, -1).mean(-1)
        return rows.where(mask, 0).sum() / mask.sum()
    return value.mean() if value.ndim else value


def sum_of_means(terms: list[Any], mask: Tensor | None) -> Tensor:
    """Returns the total loss. Terms of one shape are added first, which saves a small network time."""
    first, *others = terms
    alike = [each for each in others if getattr(each, "shape", None) == getattr(first, "shape", ())]
    rest = [each for each in others if getattr(each, "shape", None) != getattr(first, "shape", ())]
    total = row_mean(sum(alike, first), mask)
    return total + sum_of_means(rest, mask) if rest else total
