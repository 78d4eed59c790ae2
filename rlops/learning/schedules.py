"""The settings that follow the run's env steps: learning rates, and any key that is given as a schedule."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlops.config.types import Schedule

SCHEDULE = "lr_schedule"
"""The key under which an optimiser's parameter group holds the schedule of its rate."""


def value_at(schedule: Schedule, env_steps: int) -> float:
    if not isinstance(schedule, list):
        return schedule
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, values))


class Schedules:
    """One algorithm's clock. Values are tensors, since a compiled step is compiled again for a new float."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.env_steps = 0
        self._sampled_at = 0
        self._device = device
        self._tensors: dict[str, tuple[Schedule, Tensor]] = {}
        self._optimizers: list[torch.optim.Optimizer] = []

    def advance(self, sampled_at: int, env_steps: int) -> None:
        """Moves to a batch from `sampled_at`, where the schedules are read, to `env_steps`."""
        self._sampled_at, self.env_steps = sampled_at, env_steps
        for schedule, tensor in self._tensors.values():
            tensor.fill_(value_at(schedule, sampled_at))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = value_at(group[SCHEDULE], sampled_at)

    def tensor(self, key: str, schedule: Schedule) -> Tensor:
        if key not in self._tensors:
            value = value_at(schedule, self._sampled_at)
            self._tensors[key] = schedule, torch.tensor(value, device=self._device)
        return self._tensors[key][1]

    def adam(self, parameters: Iterable[Tensor], lr: Schedule, **options: Any) -> torch.optim.Adam:
        optimizer = torch.optim.Adam(list(parameters), value_at(lr, self._sampled_at), **options)
        if isinstance(lr, list):
            self._optimizers.append(optimizer)
            for group in optimizer.param_groups:
                group[SCHEDULE] = lr
        return optimizer
