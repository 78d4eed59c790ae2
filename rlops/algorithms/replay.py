"""Replay buffers whose rows are written and sampled in bulk."""

import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlops.algorithms.base import Algorithm, ReplayAlgorithm
from rlops.models.policy_set import PolicySet, load_tensors, save_tensors
from rlops.sampling.columns import Arrays, Columns, length, to_arrays, to_tensors
from rlops.sampling.policy import Normalizer

_FILE = "replay.pt"
_BLOCKS = 32
_MASK = "next_action_mask"


class BlockReplayBuffer:
    """A ring of blocks of rows. When it is full, the oldest block, 1/32 of the capacity, makes way."""

    def __init__(self, capacity: int) -> None:
        self._block_rows = math.ceil(capacity / _BLOCKS)
        self._blocks: deque[Arrays] = deque(maxlen=math.ceil(capacity / self._block_rows))
        self._filled = self._block_rows
        """Rows in use in the newest block."""

    @property
    def rows(self) -> int:
        return (len(self._blocks) - 1) * self._block_rows + self._filled

    def add_rows(self, columns: Arrays) -> None:
        for block in self._blocks:
            block |= {name: self._blank(name, columns[name]) for name in columns.keys() - block.keys()}
        start = 0
        while start < length(columns):
            if self._filled == self._block_rows:
                like = self._blocks[0] if self._blocks else columns
                self._blocks.append({name: self._blank(name, values) for name, values in like.items()})
                self._filled = 0
            count = min(length(columns) - start, self._block_rows - self._filled)
            for name, values in columns.items():
                self._blocks[-1][name][self._filled : self._filled + count] = values[start : start + count]
            self._filled += count
            start += count

    def sample_rows(self, count: int, random: np.random.Generator) -> Arrays:
        """Uniformly, with replacement."""
        return self._gather(random.integers(self.rows, size=count))

    def all_rows(self) -> Arrays:
        """Oldest first."""
        return self._gather(np.arange(self.rows))

    def _gather(self, indices: np.ndarray) -> Arrays:
        blocks, rows = np.divmod(indices, self._block_rows)
        like = self._blocks[0]
        result = {name: np.empty((len(indices), *each.shape[1:]), each.dtype) for name, each in like.items()}
        for index, block in enumerate(self._blocks):
            places = (blocks == index).nonzero()[0]
            for name, values in result.items():
                values[places] = block[name][rows[places]]
        return result

    def _blank(self, name: str, like: np.ndarray) -> np.ndarray:
        """A row that comes without a mask allows every action."""
        return (np.ones if name == _MASK else np.zeros)((self._block_rows, *like.shape[1:]), like.dtype)


class ReplayBuffers:
    """A buffer for each learning policy, and their file in a checkpoint."""

    def __init__(self, algorithm: Algorithm, policies: Sequence[str]) -> None:
        assert isinstance(algorithm, ReplayAlgorithm)
        self._algorithm = algorithm
        self._buffers = {name: BlockReplayBuffer(algorithm.replay_capacity) for name in policies}

    def add(self, batches: dict[str, Columns]) -> None:
        for name, batch in batches.items():
            self._buffers[name].add_rows(to_arrays(batch))

    def draw(self, policies: PolicySet, steps_before: int, steps_after: int, seed: int) -> dict[str, Columns]:
        """[updates, rows, ...] for each policy: the minibatches that fall due between the two step counts."""
        updates = self._algorithm.updates_by(steps_after) - self._algorithm.updates_by(steps_before)
        rows, random, batches = self._algorithm.train_batch_size, np.random.default_rng(seed), {}
        for name, buffer in self._buffers.items():
            if updates and buffer.rows:
                batch = to_tensors(buffer.sample_rows(updates * rows, random))
                if moments := policies.policies[name].moments:
                    batch |= {key: Normalizer(moments)(batch[key]) for key in ("obs", "new_obs")}
                batches[name] = {key: values.unflatten(0, (updates, rows)) for key, values in batch.items()}
        return batches

    def write(self, folder: Path) -> None:
        filled = {name: to_tensors(each.all_rows()) for name, each in self._buffers.items() if each.rows}
        save_tensors(filled, folder / _FILE)

    def read(self, folder: Path) -> None:
        self.add(load_tensors(folder / _FILE))
