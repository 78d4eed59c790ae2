"""From encoded observations to actions. Training, evaluation and export all act through this."""

from typing import NamedTuple, Protocol

import torch
from torch import Generator, Tensor

from rlops.rollout.distributions import Distribution, apply_mask
from rlops.rollout.normalization import Moments, Normalizer


class Network(Protocol):
    """`obs` is [n, size], normalised or uint8. `state` is [n, S], or None without memory."""

    initial_state: Tensor | None
    """[S]"""

    def outputs(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The distribution's [n, width] inputs, and the next state."""

    def values(self, obs: Tensor, state: Tensor | None) -> Tensor:
        """[n]"""

    def move_to(self, device: torch.device) -> None: ...


class Decision(NamedTuple):
    actions: Tensor
    dist_inputs: Tensor
    state: Tensor | None
    """After the decision."""


class Policy:
    def __init__(self, network: Network, distribution: Distribution, moments: Moments | None = None) -> None:
        self.network = network
        self.distribution = distribution
        self.device = torch.device("cpu")
        self.set_moments(moments)

    def set_moments(self, moments: Moments | None) -> None:
        self.moments = moments
        self._normalizer = moments and Normalizer(moments, self.device)

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.network.move_to(device)
        self.set_moments(self.moments)

    def normalize(self, obs: Tensor) -> Tensor:
        return self._normalizer(obs) if self._normalizer else obs

    def initial_state(self, count: int) -> Tensor | None:
        state = self.network.initial_state
        return None if state is None else state.expand(count, -1)

    def decide(
        self, obs: Tensor, mask: Tensor | None, state: Tensor | None, generator: Generator | None
    ) -> Decision:
        """Greedy without a generator. All tensors are on the policy's device."""
        inputs, state = self.network.outputs(self.normalize(obs), state)
        inputs = apply_mask(inputs, mask)
        if generator is None:
            return Decision(self.distribution.greedy(inputs), inputs, state)
        return Decision(self.distribution.sample(inputs, generator), inputs, state)
