"""Observations of any supported space as flat rows of numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlops.errors import Refusal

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
    """A space with no parts, and the columns of a row that it fills."""

    path: tuple[str | int, ...]
    space: spaces.Space
    columns: slice
    hot_columns: np.ndarray | None
    """One-hot leaves: the column within the leaf that each entry's value 0 would light."""

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class ObservationCodec:
    """Flattens as `gymnasium.spaces.flatten` does, leaves out an action mask, and keeps images as uint8."""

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
            raise Refusal(f"The observation space {space} holds nothing for a policy to read.")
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
        raise Refusal(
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
