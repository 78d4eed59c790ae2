"""Episodes are dealt beforehand into blocks, which do not depend on who plays them.

A block is one restart of an env, in which each slot plays one episode to its end. No slot's second episode
counts, so short episodes are not favoured.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlops.envs.seeding import derive_seed

# Keeps these seeds apart from those that training derives from the same number.
_STREAM = 0xE7A1
# Enough blocks to spread over workers. A batched env pays for a step whatever its width, so it gets fewer.
_BLOCKS_OF_COPIES, _BLOCKS_OF_BATCHES = 24, 6


@dataclass(frozen=True)
class Block:
    episodes: range
    """Played by the first slots. Any other slot plays filler, which counts for nothing."""
    seeds: np.ndarray
    """One per slot, as are the tasks."""
    tasks: np.ndarray | None


def slots_for(episodes: int, batched: bool, most: int) -> int:
    """The width of a block. One that divides `episodes` needs no filler."""
    widest = min(most, max(1, episodes // (_BLOCKS_OF_BATCHES if batched else _BLOCKS_OF_COPIES)))
    even = next(width for width in range(widest, 0, -1) if episodes % width == 0)
    return widest if batched and 2 * even < widest else even


def deal(episodes: int, seed: int, slots: int, tasks: Sequence[int], tasks_per_slot: bool) -> list[Block]:
    """Each task gets a run of consecutive episodes, and the runs differ in length by one at most."""
    first_seed = derive_seed(_STREAM, seed)
    quotas = [len(range(index, episodes, len(tasks))) for index in range(len(tasks))]
    task_of = np.repeat(tasks, quotas)
    ends = np.cumsum(quotas).tolist() if tasks and not tasks_per_slot else [episodes]
    blocks = []
    for start, end in zip([0, *ends], ends, strict=False):
        for first in range(start, end, slots):
            numbers = first + np.arange(slots)
            dealt = task_of[np.minimum(numbers, end - 1)] if tasks else None
            blocks.append(Block(range(first, min(first + slots, end)), first_seed + numbers, dealt))
    return blocks
