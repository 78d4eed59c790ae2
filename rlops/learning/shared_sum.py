"""Sums small tensors over the learners of one machine, through shared memory.

Gloo passes each message through two threads, which takes a millisecond or more when all cores are busy.
"""

import mmap
import os
import platform
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np
import torch
from torch import Tensor, distributed

# Each learner reads every message, so gloo's ring is faster for large ones.
_ALL_MESSAGES_BYTES = 4 * 2**20
_CACHE_LINE = 64
_SPIN_S, _SLEEP_S = 0.005, 0.0005


class SharedSum:
    """Two sets of messages, used in turn, and for each learner a count of those that it has written."""

    def __init__(self, memory: mmap.mmap, rank: int, count: int) -> None:
        self._rank = rank
        self._written = np.frombuffer(memory, np.int64, count * _CACHE_LINE // 8)[:: _CACHE_LINE // 8]
        self.most_bytes = _ALL_MESSAGES_BYTES // count // _CACHE_LINE * _CACHE_LINE
        messages = np.frombuffer(memory, np.uint8, 2 * count * self.most_bytes, count * _CACHE_LINE)
        self._messages = messages.reshape(2, count, -1)

    def sum(self, values: Tensor, check: Callable[[], None]) -> None:
        """In place, and in the same order on each learner. `check` may raise to end the wait."""
        own, turn = values.numpy(), self._written[self._rank] + 1
        messages = self._messages[turn % 2, :, : own.nbytes].view(own.dtype)
        messages[self._rank] = own.reshape(-1)
        self._written[self._rank] = turn
        started = time.perf_counter()
        while self._written.min() < turn:
            check()
            os.sched_yield() if time.perf_counter() - started < _SPIN_S else time.sleep(_SLEEP_S)
        own[...] = messages.sum(axis=0).reshape(own.shape)


def open_shared_sum(node: str) -> SharedSum | None:
    """Called by all of the default process group. None unless all of them are on this `node`."""
    rank, count = distributed.get_rank(), distributed.get_world_size()
    # Only there does a count become visible after the message that was written before it.
    is_ordered = sys.platform == "linux" and platform.machine() == "x86_64"
    size, memory = count * _CACHE_LINE + 2 * _ALL_MESSAGES_BYTES, None
    with ExitStack() as stack:
        offer = [node, ""]
        if is_ordered and not rank:
            file = stack.enter_context(open(os.memfd_create("rlops-gradients"), "r+b"))
            file.truncate(size)
            offer[1] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        distributed.broadcast_object_list(offer, device=torch.device("cpu"))
        if offer[0] == node:
            with suppress(OSError), open(offer[1], "r+b") as theirs:
                memory = mmap.mmap(theirs.fileno(), size)
        distributed.all_reduce(opened := torch.tensor(int(memory is not None)))
    return SharedSum(memory, rank, count) if memory and opened == count else None
