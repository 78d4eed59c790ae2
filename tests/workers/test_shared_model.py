import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rlops.processes.faults import Fault
from rlops.processes.local_socket import LocalSocket
from rlops.processes.replies import decode_reply
from rlops.workers.shared_model.batcher import DynamicBatcher
from rlops.workers.shared_model.serialization import PackedValue, join_tensors, split_tensors

# No test could outwait this, so one that passes did not wait for the deadline.
FOR_EVER = 10_000
Pair = namedtuple("Pair", "state extra")
LINEAR, CELL, LSTM = torch.nn.Linear(4, 3), torch.nn.GRUCell(4, 3), torch.nn.LSTM(4, 3)


def call(batcher, *arguments, wait_s=FOR_EVER, **keywords):
    reply = decode_reply(batcher.call(PackedValue.of(*split_tensors((arguments, keywords))), wait_s))
    return join_tensors(reply.structure, reply.tensors("cpu"))


def at_once(batcher, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return [pool.submit(call, batcher, each) for each in inputs]


def nested(x):
    return {"pair": Pair(CELL(x), None), "flags": (x > 0, x.bfloat16(), x[:0], x.sum()), "count": len(x)}


@pytest.mark.parametrize(
    ("model", "shapes", "passes"),
    [
        (LINEAR, [(4,)] * 3, 1),
        (LINEAR, [(5, 4)] * 3, 1),
        (LINEAR, [(5, 4), (4,), (5, 4)], 2),
        (lambda x: x - x.mean(0), [(5, 4)] * 3, 1),
        (lambda x: x.cumsum(0), [(4,)] * 3, 1),
        (nested, [(2, 4)] * 3, 1),
        (lambda x: x if x.sum() > 0 else -x, [(4,)] * 3, 3),
        (lambda x: torch.from_numpy(x.numpy() * 2), [(4,)] * 3, 3),
    ],
    ids=[
        "no batch axis",
        "batch",
        "unlike",
        "mixes rows",
        "elementwise shape",
        "nested",
        "branches",
        "numpy",
    ],
)
def test_each_caller_gets_what_a_call_of_its_own_gives(model, shapes, passes):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    batcher = DynamicBatcher(model, "cpu", 1, clients=3)
    for _ in range(2):
        torch.testing.assert_close(
            [each.result() for each in at_once(batcher, inputs)], list(map(model, inputs))
        )
        metrics = batcher.metrics()
        assert metrics["model/calls_per_pass"] == 3 / passes
        assert metrics["model/batch_fill"] == pytest.approx(1 / passes)
    assert batcher.metrics() == {}


def test_a_state_whose_batch_axis_is_not_the_first():
    inputs = [torch.full((1, 2, 4), value) for value in (0.0, 1.0)]
    found = at_once(DynamicBatcher(LSTM, "cpu", 1, clients=2), inputs)
    torch.testing.assert_close([each.result() for each in found], list(map(LSTM, inputs)))


def test_calls_that_differ_in_a_plain_argument_are_not_mixed_up():
    batcher = DynamicBatcher(lambda x, y, scale: (x + y["bias"]) * scale, "cpu", 1, clients=2)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda by: call(batcher, torch.ones(1), {"bias": torch.ones(1)}, scale=by), (2, 3))
    assert [each.item() for each in found] == [4, 6]


def test_merged_callers_draw_noise_of_their_own():
    batcher = DynamicBatcher(torch.randn_like, "cpu", 1, clients=2)
    first, second = (each.result() for each in at_once(batcher, [torch.zeros(4)] * 2))
    assert not torch.equal(first, second) and batcher.metrics()["model/batch_fill"] == 1


def test_a_lone_call_goes_ahead_after_its_wait():
    batcher = DynamicBatcher(torch.neg, "cpu", 1, clients=4)
    assert call(batcher, torch.ones(1), wait_s=0.05).item() == -1
    metrics = batcher.metrics()
    assert metrics["model/batch_fill"] == 0.25 and metrics["model/queue_ms"] >= 50


def test_a_bad_call_fails_alone_and_merging_goes_on():
    batcher = DynamicBatcher(lambda index: torch.arange(3.0).index_select(0, index), "cpu", 1, clients=2)
    good, bad = at_once(batcher, [torch.tensor([2]), torch.tensor([9])])
    assert good.result().item() == 2
    with pytest.raises(Fault, match=r"(?s)the shared model raised.*test_shared_model.py.*out of range"):
        bad.result()
    batcher.metrics()
    at_once(batcher, [torch.tensor([2]), torch.tensor([1])])
    assert batcher.metrics()["model/batch_fill"] == 1


class Meeting(torch.nn.Module):
    """Unless it `changes` itself, its calls of 64 rows end only once two are under way."""

    barrier = threading.Barrier(2)

    def __init__(self, changes):
        super().__init__()
        self.linear, self.changes = torch.nn.Linear(4, 3), changes
        self.scratch, self.random = torch.zeros(1), np.random.default_rng(0)

    def forward(self, x):
        if self.changes == "a tensor":
            self.scratch.add_(1)
        elif self.changes == "an attribute":
            self.scratch = torch.zeros(1)
        elif self.changes == "a generator":
            self.random.random()
        elif len(x) >= 64:
            self.barrier.wait(60)
        return self.linear(x)


@pytest.mark.parametrize("changes", [None, "a tensor", "an attribute", "a generator"])
def test_large_calls_run_side_by_side_if_the_model_changes_nothing(changes):
    model, inputs = Meeting(changes), [torch.zeros(64, 4), torch.ones(64, 4)]
    batcher = DynamicBatcher(model, "cpu", threads=2, clients=2)
    call(batcher, torch.ones(1, 4), wait_s=0)
    batcher.metrics()
    outputs = [each.result() for each in at_once(batcher, inputs)]
    torch.testing.assert_close(outputs, list(map(model.linear, inputs)))
    assert batcher.metrics()["model/calls_per_pass"] == (2 if changes else 1)


def test_a_local_socket_answers_only_who_has_its_key():
    socket = LocalSocket()
    assert socket.call(b"early") is None
    socket.serve(bytes.upper)
    assert LocalSocket(socket.address).call(b"stranger") is None
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(socket.call, [b"a", b"b", b"c"] * 9)) == [b"A", b"B", b"C"] * 9
