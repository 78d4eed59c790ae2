"""A policy's actions as the env wants them."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlops.errors import Refusal


class ActionCodec:
    """A policy counts choices from 0, and gives each bounded Box entry in [-1, 1]."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.choices: list[int] = []
        """How many values each discrete entry has; empty for a Box."""
        self.policy_space: spaces.Space
        if isinstance(space, spaces.Discrete):
            self.choices = [int(space.n)]
            self.policy_space = spaces.Discrete(self.choices[0])
            self._start = torch.tensor(int(space.start))
        elif isinstance(space, spaces.MultiDiscrete):
            self.choices = space.nvec.ravel().tolist()
            self.policy_space = spaces.MultiDiscrete(self.choices)
            self._start = torch.tensor(space.start.ravel().tolist())
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.policy_space = spaces.Box(-1, 1, (math.prod(space.shape),))
            low, high = (torch.tensor(side.ravel()) for side in (space.low, space.high))
            bounded = low.isfinite() & high.isfinite()
            self.bounded = bool(bounded.all())
            centre, radius = low / 2 + high / 2, high / 2 - low / 2
            self._scaling = torch.stack([centre.where(bounded, 0), radius.where(bounded, 1), low, high])
        else:
            raise Refusal(
                f"The action space is {space!r}. Use Gymnasium's Discrete, MultiDiscrete or a Box of "
                "floats; a gymnasium.ActionWrapper can turn those into what the env takes."
            )

    def decode(self, actions: Tensor) -> Tensor:
        """[count, *policy_space.shape] as a new [count, *space.shape]."""
        if self.choices:
            if self._start.device != actions.device:
                self._start = self._start.to(actions.device)
            decoded = actions + self._start
        else:
            if self._scaling.device != actions.device:
                self._scaling = self._scaling.to(actions.device)
            centre, radius, low, high = self._scaling
            decoded = (centre + radius * actions.to(radius.dtype)).clamp(low, high)
        return decoded.reshape(-1, *(self.space.shape or ()))

    def to_numpy(self, actions: Tensor) -> np.ndarray:
        return self.decode(actions).cpu().numpy().astype(self.space.dtype, copy=False)

    def one_by_one(self, actions: Tensor) -> Any:
        """Indexed by slot, it gives what one env's `step` takes."""
        decoded = self.to_numpy(actions)
        return decoded.tolist() if isinstance(self.space, spaces.Discrete) else decoded
