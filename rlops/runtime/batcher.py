"""Merges concurrent calls of one model into one forward pass.

`torch.vmap` does the merging. It adds an axis that the model cannot see, so each caller gets what a call of
its own would give, with or without a batch axis, and even from a model that mixes the rows of a batch.
"""

import io
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlops.envs.build import Model
from rlops.runtime.pool import encode_call, encode_result


def take_apart(value: Any) -> tuple[bytes, list[Tensor]]:
    tensors: list[Tensor] = []
    shell = io.BytesIO()
    _Packer(shell, tensors).dump(value)
    return shell.getvalue(), tensors


def put_together(shell: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpacker(shell, tensors).load()


class Parcel(NamedTuple):
    shell: bytes
    arrays: list[np.ndarray]
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, shell: bytes, tensors: Sequence[Tensor]) -> "Parcel":
        # Numpy has no bfloat16.
        plain = [each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in tensors]
        return cls(shell, [each.numpy(force=True) for each in plain], tuple(each.dtype for each in tensors))

    def tensors(self, device: torch.device | str) -> list[Tensor]:
        return [
            torch.from_numpy(array).view(dtype).to(device)
            for array, dtype in zip(self.arrays, self.dtypes, strict=True)
        ]

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for parcels that differ only in the values of their tensors."""
        return self.shell, self.dtypes, *(each.shape for each in self.arrays)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self._tensors.append(value)
        return len(self._tensors) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, shell: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(shell))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


@dataclass(frozen=True)
class _Request:
    parcel: Parcel
    arrived: float
    deadline: float
    reply: Future[bytes] = field(default_factory=Future)


@dataclass
class _Tally:
    requests: int = 0
    passes: int = 0
    queued_s: float = 0


class DynamicBatcher:
    def __init__(self, model: Model, device: str, threads: int, clients: int) -> None:
        """`clients` is the most calls that can be under way at once."""
        self._model, self._device, self._clients = model, device, clients
        self._queue: list[_Request] = []
        self._changed = threading.Condition()
        self._unmergeable: set[Any] = set()
        self._tally = _Tally()
        # Always the same thread: each one that runs torch gets a thread pool of its own.
        threading.Thread(target=self._serve, args=(threads,), daemon=True).start()

    def call(self, parcel: Parcel, wait_s: float) -> bytes:
        """From any thread. The call waits up to `wait_s` for others. `decode_reply` opens the reply."""
        now = perf_counter()
        request = _Request(parcel, now, now + wait_s)
        with self._changed:
            self._queue.append(request)
            self._changed.notify()
        return request.reply.result()

    def metrics(self) -> dict[str, float]:
        """Since the last call."""
        with self._changed:
            tally, self._tally = self._tally, _Tally()
        if not tally.passes:
            return {}
        return {
            "model/calls_per_pass": tally.requests / tally.passes,
            "model/batch_fill": min(1, tally.requests / tally.passes / self._clients),
            "model/queue_ms": 1000 * tally.queued_s / tally.requests,
        }

    @torch.no_grad()
    def _serve(self, threads: int) -> None:
        torch.set_num_threads(threads)
        while True:
            by_form = defaultdict(list)
            for request in self._gather():
                by_form[request.parcel.form].append(request)
            for form, requests in by_form.items():
                self._answer(form, requests)

    def _gather(self) -> list[_Request]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            while len(self._queue) < self._clients:
                left = min(each.deadline for each in self._queue) - perf_counter()
                if left <= 0:
                    break
                self._changed.wait(left)
            requests, self._queue = self._queue, []
        return requests

    def _answer(self, form: Any, requests: list[_Request]) -> None:
        queued_s = perf_counter() - fmean(each.arrived for each in requests)
        parcels = [each.parcel for each in requests]
        merged = self._try_together(form, parcels)
        replies = merged or [encode_call(self._alone, each, culprit="the shared model") for each in parcels]
        with self._changed:
            self._tally.requests += len(requests)
            self._tally.passes += 1 if merged else len(requests)
            self._tally.queued_s += queued_s * len(requests)
        for request, reply in zip(requests, replies, strict=True):
            request.reply.set_result(reply)

    def _try_together(self, form: Any, parcels: list[Parcel]) -> list[bytes] | None:
        if len(parcels) == 1 or form in self._unmergeable:
            return None
        try:
            return [encode_result(each) for each in self._together(parcels)]
        except Exception as error:
            # One caller's bad input is not the model's fault, and must not end the merging.
            if all(self._works(each) for each in parcels):
                self._unmergeable.add(form)
                print(f"rlops: torch.vmap cannot merge the shared model's calls: {error}", file=sys.stderr)
            return None

    def _works(self, parcel: Parcel) -> bool:
        try:
            self._alone(parcel)
        except Exception:
            return False
        return True

    def _alone(self, parcel: Parcel) -> Parcel:
        return Parcel.of(*self._forward(parcel.shell, parcel.tensors(self._device)))

    def _together(self, parcels: list[Parcel]) -> list[Parcel]:
        shell = b""

        def forward(*tensors: Tensor) -> list[Tensor]:
            nonlocal shell
            shell, outputs = self._forward(parcels[0].shell, list(tensors))
            return outputs

        columns = zip(*(each.tensors("cpu") for each in parcels), strict=True)
        stacked = [torch.stack(column).to(self._device) for column in columns]
        outputs = [each.cpu() for each in torch.vmap(forward, randomness="different")(*stacked)]
        return [Parcel.of(shell, [each[index] for each in outputs]) for index in range(len(parcels))]

    def _forward(self, shell: bytes, tensors: list[Tensor]) -> tuple[bytes, list[Tensor]]:
        arguments, keywords = put_together(shell, tensors)
        return take_apart(self._model(*arguments, **keywords))
