"""Merges concurrent calls of one model into one forward pass.

`torch.vmap` does the merging. It adds an axis that the model cannot see, so each caller gets what a call of
its own would give, with or without a batch axis, and even from a model that mixes the rows of a batch.
"""

import logging
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rlops.envs.build import Model
from rlops.processes.faults import Fault
from rlops.processes.replies import encode_call, encode_reply
from rlops.workers.shared_model.concurrent_calls import ConcurrentCalls
from rlops.workers.shared_model.serialization import PackedValue, join_tensors, split_tensors

log = logging.getLogger(__name__)

explain_model_error = partial(Fault.raised, "the shared model")


@dataclass(frozen=True)
class _QueuedCall:
    """A call that waits for its forward pass. The times are those of `perf_counter`."""

    inputs: PackedValue
    arrived: float
    deadline: float
    reply: Future[bytes] = field(default_factory=Future)


@dataclass
class _BatcherStats:
    """Totals since the metrics were last read."""

    requests: int = 0
    passes: int = 0
    queued_s: float = 0


class DynamicBatcher:
    """A queue of calls to one model, and the thread that answers them in as few passes as it can."""

    def __init__(self, model: Model, device: str, threads: int, clients: int) -> None:
        """`clients` is the most calls that can be under way at once."""
        self._model, self._device, self._clients = model, device, clients
        self._queue: list[_QueuedCall] = []
        self._changed = threading.Condition()
        self._unmergeable: set[Any] = set()
        self._stats = _BatcherStats()
        self._concurrent = ConcurrentCalls(model, threads if device == "cpu" else 1, clients)
        # Always the same thread: each one that runs torch gets a thread pool of its own.
        threading.Thread(target=self._serve, args=(threads,), daemon=True).start()

    def call(self, inputs: PackedValue, wait_s: float) -> bytes:
        """Returns the encoded reply, after waiting up to `wait_s` for others. Any thread may call it."""
        now = perf_counter()
        if self._concurrent.suit(inputs):
            with self._concurrent.turn():
                self._count(1, 1, perf_counter() - now)
                return encode_call(explain_model_error, self._run_one, inputs)
        request = _QueuedCall(inputs, now, now + wait_s)
        with self._changed:
            self._queue.append(request)
            self._changed.notify()
        return request.reply.result()

    def metrics(self) -> dict[str, float]:
        """Returns the curves of the time since the last call."""
        with self._changed:
            stats, self._stats = self._stats, _BatcherStats()
        if not stats.passes:
            return {}
        return {
            "model/calls_per_pass": stats.requests / stats.passes,
            "model/batch_fill": min(1, stats.requests / stats.passes / self._clients),
            "model/queue_ms": 1000 * stats.queued_s / stats.requests,
        }

    @torch.no_grad()
    def _serve(self, threads: int) -> None:
        torch.set_num_threads(threads)
        while True:
            by_signature = defaultdict(list)
            for request in self._gather():
                by_signature[request.inputs.signature].append(request)
            for signature, requests in by_signature.items():
                self._answer(signature, requests)

    def _gather(self) -> list[_QueuedCall]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            while len(self._queue) < self._clients:
                left = min(each.deadline for each in self._queue) - perf_counter()
                if left <= 0:
                    break
                self._changed.wait(left)
            requests, self._queue = self._queue, []
        return requests

    def _answer(self, signature: Any, requests: list[_QueuedCall]) -> None:
        queued_s = perf_counter() - fmean(each.arrived for each in requests)
        calls = [each.inputs for each in requests]
        merged = self._try_merged(signature, calls)
        replies = merged or [encode_call(explain_model_error, self._run_one, each) for each in calls]
        self._concurrent.after_pass()
        self._count(len(requests), 1 if merged else len(requests), queued_s)
        for request, reply in zip(requests, replies, strict=True):
            request.reply.set_result(reply)

    def _count(self, requests: int, passes: int, queued_s: float) -> None:
        with self._changed:
            self._stats.requests += requests
            self._stats.passes += passes
            self._stats.queued_s += queued_s * requests

    def _try_merged(self, signature: Any, calls: list[PackedValue]) -> list[bytes] | None:
        if len(calls) == 1 or signature in self._unmergeable:
            return None
        try:
            return [encode_reply(each) for each in self._run_merged(calls)]
        except Exception as error:
            # One caller's bad input is not the model's fault, and must not end the merging.
            if all(self._works(each) for each in calls):
                self._unmergeable.add(signature)
                log.warning(f"torch.vmap cannot merge the shared model's calls: {error}")
            return None

    def _works(self, inputs: PackedValue) -> bool:
        try:
            self._run_one(inputs)
        except Exception:
            return False
        return True

    def _run_one(self, inputs: PackedValue) -> PackedValue:
        return PackedValue.of(*self._forward(inputs.structure, inputs.tensors(self._device)))

    def _run_merged(self, calls: list[PackedValue]) -> list[PackedValue]:
        structure = b""

        def forward(*tensors: Tensor) -> list[Tensor]:
            nonlocal structure
            structure, outputs = self._forward(calls[0].structure, list(tensors))
            return outputs

        columns = zip(*(each.tensors("cpu") for each in calls), strict=True)
        stacked = [torch.stack(column).to(self._device) for column in columns]
        outputs = [each.cpu() for each in torch.vmap(forward, randomness="different")(*stacked)]
        return [PackedValue.of(structure, [each[index] for each in outputs]) for index in range(len(calls))]

    def _forward(self, structure: bytes, tensors: list[Tensor]) -> tuple[bytes, list[Tensor]]:
        arguments, keywords = join_tensors(structure, tensors)
        return split_tensors(self._model(*arguments, **keywords))
