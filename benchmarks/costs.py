"""The costs that the estimate for many workers rests on."""

import os
import tempfile
import time
from dataclasses import replace

import numpy as np
import torch
from torch import distributed, multiprocessing

from benchmarks.harness import rlops, table
from benchmarks.workloads import WORKLOADS
from rlops import Callback
from rlops.learning.gradient_sync import Peers
from rlops.learning.minibatches import own_minibatches
from rlops.learning.shared_sum import open_shared_sum

_WEIGHTS, _REPEATS = 9_155, 300


class DriverCpu(Callback):
    def on_iteration(self, trainer, metrics):
        trainer.log({"driver_cpu": time.process_time(), "iteration": trainer.iteration})


def _driver_ms(strategy, workers):
    tiny = replace(WORKLOADS["batched"], slots=workers, steps=2, minibatch=2 * workers, epochs=1)
    with rlops(*tiny.overrides(workers, strategy), f"callbacks=[{__name__}:DriverCpu]") as job:
        job.warm_up()
        count = len(job.points())
        job.until(lambda: len(job.points()) >= count + 3)
        first, *_, last = job.points()[count:]
    return 1000 * (last["driver_cpu"] - first["driver_cpu"]) / (last["iteration"] - first["iteration"])


def _exchange(rank, count, file, results):
    """Between exchanges each learner computes, so that the cores are busy as in training."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=count)
    message, work = torch.zeros(_WEIGHTS), torch.ones(384, 384)
    for shared in (open_shared_sum("this"), None):
        peers, spent = Peers(shared), np.zeros(2)
        for _ in range(_REPEATS):
            work @ work
            spent -= time.perf_counter(), time.process_time()
            peers.sum(message)
            spent += time.perf_counter(), time.process_time()
        if not rank:
            results.put(1000 * spent / _REPEATS)
    distributed.barrier()
    distributed.destroy_process_group()


def _exchange_ms(count):
    """The first learner's wall and CPU time, by shared memory and by gloo."""
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(_exchange, (count, f"{folder}/store", results), nprocs=count)
    return results.get(), results.get()


def _shuffle_ms(rows=512_000):
    started = time.perf_counter()
    list(own_minibatches({"obs": torch.zeros(512, 4)}, 0, torch.randperm(rows).tensor_split(4)))
    return 1000 * (time.perf_counter() - started)


def costs(options):
    rows = []
    for strategy in ("workers", "data_parallel"):
        few, many = (_driver_ms(strategy, workers) for workers in (2, 6))
        rows.append([f"the driver's CPU for each worker and iteration, `{strategy}`", (many - few) / 4])
    (shared, gloo), (_, of_eight) = _exchange_ms(2), _exchange_ms(8)
    rows.append(["an exchange between two learners, by shared memory", shared[0]])
    rows.append(["the same by gloo", gloo[0]])
    rows.append(["the first learner's CPU for each further learner in it", (of_eight[1] - gloo[1]) / 6])
    rows.append(["a learner's shuffle of 512,000 rows", min(_shuffle_ms() for _ in range(options.rounds))])
    table("Costs of more workers", ["", "ms"], [[what, f"{each:.2f}"] for what, each in rows])
