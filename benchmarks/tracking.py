"""What tracking costs, and training speed while the MLflow server is down."""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import Samples, rlops, table
from benchmarks.workloads import WORKLOADS
from tests.tracking.server import MlflowServer


def outage(options):
    rates = {"up": [], "down": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        MlflowServer(Path(folder)) as server,
        rlops(*WORKLOADS["batched"].overrides(), f"tracking.uri={server.uri}") as job,
    ):
        job.warm_up()
        for _ in range(options.rounds):
            for state, change in (("up", server.stop), ("down", server.start)):
                job.resume()
                rates[state].append(job.rate(2 * options.seconds))
                change()
    up = Samples(rates["up"])
    rows = [[state, f"{Samples(each):,.0f}", f"{Samples(each) / up:.2f}"] for state, each in rates.items()]
    table("Batched CartPole", ["Server", "Steps/s", "Against up"], rows)


def sender(options):
    with rlops(*WORKLOADS["batched"].overrides()) as job:
        job.warm_up()
        (process,) = (each for each in job.processes() if "rlops.tracking.sender" in each.cmdline())
        time.sleep(5)
        start_s = sum(process.cpu_times()[:2])
        percent = process.cpu_percent(10 * options.rounds)
        row = [f"{start_s:.1f}", f"{percent:.0f}%", f"{process.memory_info().rss / 2**20:.0f}"]
    table("The sender, with a new SQLite store", ["CPU seconds to start", "Then, of a core", "MB"], [row])
