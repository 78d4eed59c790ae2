"""Gymnasium spaces: observations as flat rows, actions as the env wants them, and both as JSON."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlops.errors import ConfigError

MASK_KEY = "action_mask"


def as_tensor(values: Any) -> Tensor:
    """Shares memory where it can, so the caller copies what it keeps."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if not (array.flags.c_contiguous and array.flags.writeable) or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


@dataclass(frozen=True)
class Leaf:
    """One Box or discrete space within an observation, and the columns of the flat row that it fills."""

    path: tuple[str | int, ...]
    space: spaces.Space
    columns: slice
    hot_columns: np.ndarray | None
    """One-hot leaves: the column within the leaf that each entry's value 0 would set."""

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class ObservationCodec:
    """Encodes observations as flat rows of [size], with one-hot columns for discrete values.

    It flattens as `gymnasium.spaces.flatten` does, but leaves out an action mask and keeps images as uint8.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        self.leaves: list[Leaf] = []
        self.size = 0
        for path, part in _parts(space, ()):
            if path[:1] != (MASK_KEY,):
                width = spaces.flatdim(part)
                self.leaves.append(Leaf(path, part, slice(self.size, self.size + width), _hot_columns(part)))
                self.size += width
        if not self.size:
            raise ConfigError(f"The observation space {space} holds nothing for a policy to read.")
        only = self.leaves[0].space if len(self.leaves) == 1 else None
        self.box = only if isinstance(only, spaces.Box) else None
        """The one Box that makes up the observation, if there is just that."""
        is_image = self.box is not None and self.box.dtype == np.uint8 and len(self.box.shape) > 1
        self.dtype = torch.uint8 if is_image and self.box and self.box.high.max() == 255 else torch.float32

    def write_one(self, observation: Any, row: np.ndarray) -> None:
        """Encode one observation into the first `size` entries of `row`."""
        for leaf in self.leaves:
            value = leaf.pick(observation)
            value = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
            target = row[leaf.columns]
            if leaf.hot_columns is None:
                target[:] = value.reshape(target.shape)
                continue
            hot = value.reshape(leaf.hot_columns.shape).astype(np.int64) + leaf.hot_columns
            if hot.min() < 0:
                raise IndexError(f"{value} is below the start of {leaf.space}")
            target[:] = 0
            target[hot] = 1

    def encode(self, observations: Any, count: int) -> Tensor:
        """`count` observations, batched leaf by leaf, as [count, size]. It may share their memory."""
        return self.join([as_tensor(leaf.pick(observations)) for leaf in self.leaves], count)

    def join(self, values: list[Tensor], count: int) -> Tensor:
        """One batched tensor per leaf as [count, size]."""
        blocks = []
        for leaf, value in zip(self.leaves, values, strict=True):
            width = leaf.columns.stop - leaf.columns.start
            if value.shape[0] != count:
                raise ValueError(f"its first axis has {value.shape[0]} entries for {count} slots")
            if leaf.hot_columns is None:
                blocks.append(value.reshape(count, width).to(self.dtype))
            else:
                offsets = torch.as_tensor(leaf.hot_columns, device=value.device)
                hot = value.reshape(count, len(offsets)).long() + offsets
                blocks.append(torch.zeros(count, width, device=value.device).scatter(1, hot, 1.0))
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def mask_in(self, observation: Any, info: Any) -> Any | None:
        """The action mask that came with an observation, single or batched."""
        if self.has_mask:
            return observation[MASK_KEY]
        return info.get(MASK_KEY) if isinstance(info, dict) else None


def _parts(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[tuple[tuple, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from _parts(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _parts(part, (*path, index))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        if math.prod(space.shape or ()):
            yield path, space
    else:
        raise ConfigError(
            f"The observation space holds {space!r}. Use Gymnasium's Box, Discrete, MultiDiscrete or "
            "MultiBinary, alone or in a Dict or Tuple."
        )


def _hot_columns(space: spaces.Space) -> np.ndarray | None:
    if isinstance(space, spaces.Discrete):
        return np.array([-int(space.start)], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec.ravel().astype(np.int64)
        return sizes.cumsum() - sizes - space.start.ravel()
    return None


class ActionCodec:
    """Decodes a policy's actions into the env's action space.

    A policy counts choices from 0, and gives each bounded Box entry in [-1, 1].
    """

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
            raise ConfigError(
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


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {
            "kind": "box",
            "shape": list(space.shape),
            "dtype": space.low.dtype.name,
            "low": _bound_to_json(space.low),
            "high": _bound_to_json(space.high),
        }
    if isinstance(space, spaces.Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "multi_discrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "multi_binary", "shape": list(space.shape)}
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "parts": [space_to_json(part) for part in space.spaces]}
    assert isinstance(space, spaces.Dict)
    return {"kind": "dict", "parts": [[key, space_to_json(part)] for key, part in space.spaces.items()]}


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    match data["kind"]:
        case "box":
            low, high = (_bound_from_json(data[side], data) for side in ("low", "high"))
            return spaces.Box(low, high, tuple(data["shape"]), data["dtype"])
        case "discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "multi_discrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"])
        case "multi_binary":
            return spaces.MultiBinary(data["shape"])
        case "tuple":
            return spaces.Tuple(space_from_json(part) for part in data["parts"])
        case _:
            return spaces.Dict([(key, space_from_json(part)) for key, part in data["parts"]])


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """One value stands for all when they are equal. JSON has no infinity, so that becomes text."""
    values = bound.ravel()
    if (values == values[0]).all():
        values = values[:1]
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def _bound_from_json(values: list[Any], box: dict[str, Any]) -> np.ndarray:
    bound = np.array([float(each) if isinstance(each, str) else each for each in values], box["dtype"])
    return np.resize(bound, box["shape"])
