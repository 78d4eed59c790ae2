"""A frame and the actions for it, in memory that several processes share."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from typing import BinaryIO

import torch
from torch import Tensor

from rlops.envs.contract import AgentSpec, Frame

_ALIGNMENT = 64


def nameless_file() -> BinaryIO:
    """It leaves nothing behind after a kill, and does not count against a container's small /dev/shm."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlops-board"), "r+b")
    return tempfile.TemporaryFile()


class Board:
    def __init__(self, descriptor: int, agents: Sequence[AgentSpec], slots: int) -> None:
        """The first one on a file sizes it, and starts with a blank frame."""
        blank = Frame.blank(agents, slots)
        contents = {each.name: getattr(blank, each.name) for each in fields(blank)}
        actions = [_blank_actions(agent, slots) for agent in agents]
        tensors = [each for value in (*contents.values(), actions) for each in _listed(value)]
        size = sum(_padded(each) for each in tensors)
        self._is_new, self._offset = not os.fstat(descriptor).st_size, 0
        if self._is_new:
            os.ftruncate(descriptor, size)
        self._memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        self.frame = Frame(
            **{
                name: [self._place(each) for each in value] if isinstance(value, list) else self._place(value)  # type: ignore[arg-type]
                for name, value in contents.items()
            }
        )
        self.actions = [self._place(each) for each in actions]

    def _place(self, like: Tensor) -> Tensor:
        placed = self._memory[self._offset : self._offset + like.nbytes].view(like.dtype).view(like.shape)
        self._offset += _padded(like)
        return placed.copy_(like) if self._is_new else placed


def _blank_actions(agent: AgentSpec, slots: int) -> Tensor:
    dtype = torch.int64 if agent.action.choices else torch.float32
    return torch.zeros(slots, *(agent.action.policy_space.shape or ()), dtype=dtype)


def _listed(value: Tensor | list[Tensor]) -> list[Tensor]:
    return value if isinstance(value, list) else [value]


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
