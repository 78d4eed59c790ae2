"""What the learner is given each iteration: the new batch itself, or draws from a replay buffer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rlops.algorithms.replay import BlockReplayBuffer
from rlops.config.algos import ReplayConfig
from rlops.models.policy_set import PolicySet, load_tensors, save_tensors
from rlops.runtime.worker import Fragment
from rlops.sampling.columns import Columns, concatenate, to_arrays, to_tensors
from rlops.sampling.policy import Normalizer

_REPLAY_FILE = "replay.pt"


def _by_policy(fragments: list[Fragment], policy_set: PolicySet) -> Iterator[tuple[str, Columns]]:
    for name in policy_set.trained:
        if parts := [
            to_tensors(fragment.batches[name]) for fragment in fragments if name in fragment.batches
        ]:
            yield name, concatenate(parts)


class FreshFeed:
    def batches(
        self,
        fragments: list[Fragment],
        policy_set: PolicySet,
        measuring: set[str],
        before: int,
        after: int,
        seed: int,
    ) -> dict[str, Columns]:
        return {name: batch for name, batch in _by_policy(fragments, policy_set) if name not in measuring}

    def write_state(self, folder: Path) -> None:
        """It keeps nothing between iterations."""

    def read_state(self, folder: Path) -> None: ...


class ReplayFeed:
    def __init__(self, algo: ReplayConfig, policies: Sequence[str]) -> None:
        self._algo = algo
        self._buffers = {name: BlockReplayBuffer(algo.replay_capacity) for name in policies}

    def batches(
        self,
        fragments: list[Fragment],
        policy_set: PolicySet,
        measuring: set[str],
        before: int,
        after: int,
        seed: int,
    ) -> dict[str, Columns]:
        """[updates, rows, ...]. The updates follow from the step counts alone, whatever the parallelism."""
        for name, batch in _by_policy(fragments, policy_set):
            self._buffers[name].add_rows(to_arrays(batch))
        updates, rows = self._updates_by(after) - self._updates_by(before), self._algo.train_batch_size
        random, batches = np.random.default_rng(seed), {}
        for name, buffer in self._buffers.items():
            if updates and buffer.rows:
                batch = to_tensors(buffer.sample_rows(updates * rows, random))
                if moments := policy_set.policies[name].moments:
                    batch |= {key: Normalizer(moments)(batch[key]) for key in ("obs", "new_obs")}
                batches[name] = {key: values.unflatten(0, (updates, rows)) for key, values in batch.items()}
        return batches

    def write_state(self, folder: Path) -> None:
        filled = {
            name: to_tensors(buffer.all_rows()) for name, buffer in self._buffers.items() if buffer.rows
        }
        save_tensors(filled, folder / _REPLAY_FILE)

    def read_state(self, folder: Path) -> None:
        for name, rows in load_tensors(folder / _REPLAY_FILE).items():
            self._buffers[name].add_rows(to_arrays(rows))

    def _updates_by(self, env_steps: int) -> int:
        algo = self._algo
        learning_steps = max(0, env_steps - algo.num_steps_sampled_before_learning_starts)
        return int(learning_steps * algo.training_intensity / algo.train_batch_size)
