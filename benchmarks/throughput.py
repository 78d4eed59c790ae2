"""Training speed beside stock RLlib, Stable-Baselines3 and a bare PyTorch loop."""

from dataclasses import replace

import numpy as np

from benchmarks.harness import CORES, peer, race, rlops, table
from benchmarks.workloads import WORKLOADS

STOCK = "stock RLlib"


def contenders_of(name):
    overrides = WORKLOADS[name].overrides()
    contenders = {"rlops": rlops(*overrides, "parallel.threads=1"), STOCK: peer("stock", name)}
    if name == "agents":
        return contenders | {"rlops, copies": rlops(*overrides, "env.target=benchmarks.tag:TagWorld")}
    if name == "network":
        contenders[f"{STOCK}, a copy per slot"] = peer("stock", name, "--copies")
    return contenders | {"SB3": peer("sb3", name), "bare loop": peer("bare", name)}


def throughput(options):
    for name in options.only or ("batched", "network", "plain", "agents"):
        rates = race(contenders_of(name), options, CORES[:1])
        rows = [
            [each, f"{rate:,.0f}", f"{rate / rates[STOCK]:.2f}", f"{rates['rlops'] / rate:.2f}"]
            for each, rate in rates.items()
        ]
        table(
            f"{WORKLOADS[name].title}, one core", ["", "Steps/s", "Against stock", "rlops against it"], rows
        )


def overlap(options):
    """On two cores. Then the returns, each after the same number of steps."""
    workload, steps = WORKLOADS["network"], 40 * WORKLOADS["network"].batch

    racing = {
        "SB3, 1 thread": peer("sb3", "network"),
        "SB3, 2 threads": peer("sb3", "network", "--threads=2"),
        "rlops, vector": rlops(*workload.overrides()),
        "rlops, overlap, 1 worker": rlops(*workload.overrides(), "parallel.overlap=true"),
        "rlops, overlap, 2 workers": rlops(*workload.overrides(2), "parallel.overlap=true"),
    }
    returns = {}
    rates = race(
        racing, options, CORES[:2], then=lambda name, each: returns.update({name: _return_at(each, steps)})
    )
    best = max(rates["SB3, 1 thread"], rates["SB3, 2 threads"], key=lambda each: each.median)
    rows = [
        [name, f"{rate:,.0f}", f"{rate / best:.2f}", f"{returns[name]:.1f}"] for name, rate in rates.items()
    ]
    table("DNN env, two cores", ["", "Steps/s", "Against SB3's best", f"Return at {steps:,} steps"], rows)


def _return_at(contender, steps):
    contender.resume()
    contender.until(lambda: contender.points()[-1]["env_steps"] >= steps)
    contender.pause()
    points = [each for each in contender.points() if each.get("return_mean") is not None]
    return np.interp(steps, [each["env_steps"] for each in points], [each["return_mean"] for each in points])


def scale(options):
    base = WORKLOADS["batched"]
    sizes = [base, replace(base, slots=2560), replace(base, steps=320)]
    memory, learning = {}, {}

    def note(size, contender):
        memory[size] = contender.peak_memory()
        learning[size] = np.median([each["time/learning"] for each in contender.points()])

    rates = race({each: rlops(*each.overrides()) for each in sizes}, options, CORES[:1], then=note)
    header = ["Slots", "Batch", "µs per step", "Of that, learning", "Against the first", "Peak MB"]
    rows = []
    for size, rate in rates.items():
        times = [f"{1e6 / rate.median:.1f}", f"{learning[size]:.0%}", f"{rates[base] / rate:.2f}"]
        rows.append([size.slots, f"{size.batch:,}", *times, f"{memory[size]:,.0f}"])
    table("Batched CartPole, one core", header, rows)
