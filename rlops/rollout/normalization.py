"""Running statistics of observations.

A worker reports the moments of its new observations alone, and only the driver adds them up. So each
observation counts once, however many workers there are.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_CLIP = 10.0
_EPSILON = 1e-8


@dataclass(frozen=True)
class Moments:
    count: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, size: int) -> "Moments":
        """Leaves observations as they are."""
        return cls(0, np.zeros(size), np.ones(size))

    @classmethod
    def of(cls, obs: Tensor) -> "Moments":
        """Of [rows, size] observations."""
        if not len(obs):
            return cls.empty(obs.shape[1])
        variance, mean = torch.var_mean(obs.double(), dim=0, correction=0)
        return cls(len(obs), mean.cpu().numpy(), variance.cpu().numpy())

    def __add__(self, other: "Moments") -> "Moments":
        if not other.count:
            return self
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(count, self.mean + share * gap, variance)


class Normalizer:
    """Frozen statistics, applied to [..., size] observations."""

    def __init__(self, moments: Moments, device: torch.device | str = "cpu") -> None:
        self._mean = torch.tensor(moments.mean, dtype=torch.float32, device=device)
        self._scale = torch.tensor((moments.variance + _EPSILON) ** -0.5, dtype=torch.float32, device=device)

    def __call__(self, obs: Tensor) -> Tensor:
        return ((obs - self._mean) * self._scale).clamp(-_CLIP, _CLIP)
