"""RLlib's replay buffer, holding blocks of rows that are written and sampled in bulk."""

import math

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.replay_buffers import ReplayBuffer

from rlops.sampling.columns import Arrays, length

_BLOCKS = 32
_MASK = "next_action_mask"


class BlockReplayBuffer(ReplayBuffer):
    """When it is full, the oldest block of 1/32 of the capacity makes way at once."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity=capacity, storage_unit="fragments")
        self._block_rows = math.ceil(capacity / _BLOCKS)
        self._newest = 0
        self._filled = self._block_rows
        """Rows in use in the newest block."""

    @property
    def rows(self) -> int:
        return (len(self._storage) - 1) * self._block_rows + self._filled

    def add_rows(self, columns: Arrays) -> None:
        if _MASK in columns:
            for block in self._storage:
                if _MASK not in block:
                    block[_MASK] = self._blank(_MASK, columns[_MASK])
        start = 0
        while start < length(columns):
            if self._filled == self._block_rows:
                like = self._storage[0] if self._storage else columns
                self._newest, self._filled = self._next_idx, 0
                self.add(SampleBatch({name: self._blank(name, values) for name, values in like.items()}))
            count = min(length(columns) - start, self._block_rows - self._filled)
            for name, values in columns.items():
                self._storage[self._newest][name][self._filled : self._filled + count] = values[
                    start : start + count
                ]
            self._filled += count
            start += count

    def sample_rows(self, count: int, random: np.random.Generator) -> Arrays:
        """Uniformly, with replacement."""
        return self._gather(random.integers(self.rows, size=count))

    def all_rows(self) -> Arrays:
        """Oldest first."""
        return self._gather(np.arange(self.rows))

    def _gather(self, ages: np.ndarray) -> Arrays:
        blocks, rows = np.divmod(ages, self._block_rows)
        blocks = (blocks + self._newest + 1) % len(self._storage)
        result = {
            name: np.empty((len(ages), *each.shape[1:]), each.dtype)
            for name, each in self._storage[0].items()
        }
        for index, block in enumerate(self._storage):
            places = (blocks == index).nonzero()[0]
            for name, values in result.items():
                values[places] = block[name][rows[places]]
        return result

    def _blank(self, name: str, like: np.ndarray) -> np.ndarray:
        """A row that comes without a mask allows every action."""
        return (np.ones if name == _MASK else np.zeros)((self._block_rows, *like.shape[1:]), like.dtype)
