"""Runs a shared model's large calls side by side on a CPU.

Merging them saves no arithmetic there, and every caller idles until the slowest has called and been answered.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from rlops.envs.build import Model
from rlops.workers.shared_model.serialization import PackedValue, split_tensors

# From here on, a matrix product's time goes into arithmetic, and not into reading the weights.
_LARGE_ROWS = 64


class ConcurrentCalls:
    """Divides the model's threads among callers, once a pass has shown that it changes nothing in itself."""

    def __init__(self, model: Model, threads: int, clients: int) -> None:
        count = min(threads, clients)
        self._model, self._threads, self._free = model, threads // count, threading.Semaphore(count)
        self._before = _fingerprint(model) if count > 1 else None
        self._is_safe = False

    def suit(self, inputs: PackedValue) -> bool:
        return self._is_safe and any(each.ndim > 1 and len(each) >= _LARGE_ROWS for each in inputs.arrays)

    def after_pass(self) -> None:
        if before := self._before:
            after, self._before = _fingerprint(self._model), None
            self._is_safe = after is not None and after[0] == before[0]

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._free, torch.no_grad():
            torch.set_num_threads(self._threads)
            yield


def _fingerprint(model: Model) -> tuple[Any, list[torch.Tensor]] | None:
    """Returns a value that changes with any attribute, and the tensors, so that their ids stay taken."""
    # A module may hold anything, so pickling it may raise anything.
    with suppress(Exception):
        if isinstance(model, torch.nn.Module):
            structure, tensors = split_tensors(model)
            return (zlib.crc32(structure), [(id(each), each._version) for each in tensors]), tensors
    return None
