"""TorchRL's envs, which take and give TensorDicts, and reset the slots that a `_reset` mask marks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlops.envs.adapters.arrays import ManualResetEnv, take_rows
from rlops.envs.contract import SINGLE_AGENT
from rlops.envs.layers import base_names
from rlops.envs.options import EnvOptions
from rlops.envs.own_rewards import RewardTap
from rlops.envs.spaces import torch_box
from rlops.errors import ConfigError

# What TorchRL's transforms add to the observation for the trainer, and not for the policy.
_BOOKKEEPING = ("step_count", "episode_reward", "is_init", "info")


class TorchRlEnv(ManualResetEnv):
    """The adapter of a TorchRL env with one agent. Its batch may have one axis, or none."""

    seeds_per_slot = False

    @staticmethod
    def count_slots(env: Any) -> int | None:
        return math.prod(env.batch_size) if {"EnvBase", "Module"} <= base_names(env) else None

    def __init__(self, env: Any, taps: Sequence[RewardTap], options: EnvOptions) -> None:
        if (
            len(env.batch_size) > 1
            or list(env.reward_keys) != ["reward"]
            or list(env.reset_keys) != ["_reset"]
        ):
            raise ConfigError(
                f"{type(env).__name__} has groups of agents, or a batch of several axes, and rlops takes "
                "TorchRL envs with one agent. Give it the PettingZoo or VMAS env within, "
                "with env=multi_agent."
            )
        self._axes = len(env.batch_size)
        seen = {key: spec for key, spec in env.full_observation_spec.items() if key not in _BOOKKEEPING}
        self._observed = list(seen)
        self._reported = set(env.full_observation_spec.keys()) - {*seen, "is_init"}
        self._actions = dict(env.full_action_spec.items(include_nested=True, leaves_only=True))
        observation = spaces.Dict({key: self._space(spec, False) for key, spec in seen.items()})
        parts = [(str(key), self._space(spec, True)) for key, spec in self._actions.items()]
        action = parts[0][1] if len(parts) == 1 else spaces.Dict(parts)
        self._is_lone = len(seen) == 1
        pair = observation[self._observed[0]] if self._is_lone else observation, action
        super().__init__(env, taps, replace(options, multi_agent=False), {SINGLE_AGENT: pair})

    def close(self) -> None:
        self.env.close(raise_if_closed=False)

    def _space(self, spec: Any, is_action: bool) -> spaces.Space:
        kinds, shape = base_names(spec), tuple(spec.shape[self._axes :])
        if "Composite" in kinds:
            return spaces.Dict({key: self._space(each, is_action) for key, each in spec.items()})
        if "Binary" in kinds or ("OneHot" in kinds and not is_action):
            return spaces.MultiBinary(shape)
        if "MultiOneHot" in kinds or "MultiCategorical" in kinds:
            counts = np.asarray(spec.nvec)
            return spaces.MultiDiscrete(counts[0] if counts.ndim > len(shape) else counts)
        if "OneHot" in kinds or ("Categorical" in kinds and not shape):
            return spaces.Discrete(spec.space.n)
        if "Categorical" in kinds:
            return spaces.MultiDiscrete(np.full(shape, spec.space.n))
        if "Bounded" in kinds:
            low, high = (
                side.expand(spec.shape).reshape(-1, *shape)[0].cpu() for side in (spec.low, spec.high)
            )
            return spaces.Box(low.numpy(), high.numpy(), shape, low.numpy().dtype)
        return torch_box(torch.empty(shape, dtype=spec.dtype)) if "Unbounded" in kinds else spec

    def _restart_env(self, seeds: np.ndarray, tasks: np.ndarray | None) -> tuple[Any, Any]:
        self._set_tasks(np.arange(self.slots), tasks)
        self.env.set_seed(int(seeds[0]))
        self._data = self.env.reset()
        return self._observations(self._data), {}

    def _reset_env(self, slots: np.ndarray) -> tuple[Any, Any]:
        rows = torch.as_tensor(slots)
        if self._axes:
            mask = torch.zeros_like(self._data["done"])
            mask[rows] = True
            self._data.set("_reset", mask)
        self._data = self.env.reset(self._data if self._axes else None)
        return take_rows(self._observations(self._data), rows, self.slots), {}

    def _step_env(self, actions: Any) -> Any:
        for key, spec in self._actions.items():
            self._data.set(key, _encoded(spec, actions[str(key)] if len(self._actions) > 1 else actions))
        stepped = self.env.step(self._data)
        result, self._data = stepped["next"], self.env.step_mdp(stepped)
        done, terminated = result["done"], result.get("terminated", result["done"])
        info = {key: self._plain(result[key]) for key in self._reported}
        return self._observations(result), result["reward"], terminated, done, info.pop("info", {}) | info

    def _observations(self, data: Any) -> Any:
        if self._is_lone:
            return self._plain(data[self._observed[0]])
        return {key: self._plain(data[key]) for key in self._observed}

    def _plain(self, value: Any) -> Any:
        """Dicts of [N, ...] tensors."""
        if isinstance(value, Tensor):
            return value if self._axes else value[None]
        return {key: self._plain(each) for key, each in value.items()} if hasattr(value, "items") else value


def _encoded(spec: Any, actions: Tensor) -> Tensor:
    kinds = base_names(spec)
    if "OneHot" in kinds:
        counts = (
            np.asarray(spec.nvec).reshape(-1, actions.shape[-1])[0] if "MultiOneHot" in kinds else [spec.n]
        )
        choices = zip(actions.reshape(len(actions), -1).unbind(1), counts, strict=True)
        actions = torch.cat([torch.nn.functional.one_hot(each, int(count)) for each, count in choices], dim=1)
    return actions.reshape(spec.shape).to(spec.dtype)
