"""CartPole inside a learned model: every step of every slot is one forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from torch import Tensor, nn

from rlops.envs.batched import BatchedEnv
from rlops.runs.folder import cache_folder

# Cart position and velocity, pole angle and angular velocity.
_RANGE = torch.tensor([2.6, 3.5, 0.26, 3.5])
_CHANGE = torch.tensor([0.04, 0.2, 0.04, 0.3])
_FIT_STEPS = 1500


class CartPoleWorldModel(BatchedEnv):
    """CartPole with a network in place of its physics. States are [N, 4] tensors, and actions [N]."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 500

    def __init__(self, num_envs: int, model: Callable[[Tensor, Tensor], Tensor], device: str = "cpu") -> None:
        super().__init__(num_envs)
        self.model = model
        self.state = torch.zeros(num_envs, 4, device=device)

    def reset_slots(self, slots: np.ndarray) -> Tensor:
        start = torch.as_tensor(self.random(slots, 4) * 0.1 - 0.05, device=self.state.device)
        self.state[slots] = start
        return start

    def step_slots(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.state = self.model(self.state, actions)
        fallen = (self.state[:, 0].abs() > 2.4) | (self.state[:, 2].abs() > 0.2095)
        return self.state, torch.ones_like(self.state[:, 0]), fallen


class Dynamics(nn.Module):
    """A network from [N, 4] states and [N] actions to the [N, 4] next states."""

    range: Tensor
    change: Tensor

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(5, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
        )
        self.register_buffer("range", _RANGE.clone())
        self.register_buffer("change", _CHANGE.clone())

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([states / self.range, actions[:, None] * 2.0 - 1], dim=1)
        return states + self.net(inputs) * self.change


def fitted_dynamics() -> Dynamics:
    """Fitted on first use, then read from the user's cache."""
    folder = cache_folder()
    path = folder / "cartpole-dynamics-1.pt"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                torch.save(_fit().state_dict(), path.with_suffix(".partial"))
                path.with_suffix(".partial").replace(path)
    except OSError:
        # No writable cache. The fit is seeded, so every process still gets the same weights.
        return _fit()
    model = Dynamics()
    model.load_state_dict(torch.load(path))
    return model


def _fit() -> Dynamics:
    torch.manual_seed(0)
    count = 50_000
    states, actions = (torch.rand(count, 4) * 2 - 1) * _RANGE, torch.randint(2, (count,))
    real: Any = CartPoleVectorEnv(count)
    real.reset(seed=0)
    real.state = states.double().numpy().T.copy()
    following = torch.as_tensor(real.step(actions.numpy())[0].copy())
    model = Dynamics()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=_FIT_STEPS)
    for rows in torch.randint(count, (_FIT_STEPS, 128)):
        error = (model(states[rows], actions[rows]) - following[rows]) / _CHANGE
        optimizer.zero_grad()
        error.square().mean().backward()
        optimizer.step()
        schedule.step()
    return model
