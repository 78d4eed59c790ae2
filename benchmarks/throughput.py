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
        return contenders | {"rlops, copies": rlops(*overrides, "env.target=benchmarks.tag:TagEnv")}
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


def _on_two_cores(seed=0, *more):
    workload, own = WORKLOADS["network"], (f"seed={seed}", *more)
    return {
        "SB3, 1 thread": peer("sb3", "network", f"--seed={seed}"),
        "SB3, 2 threads": peer("sb3", "network", f"--seed={seed}", "--threads=2"),
        "rlops, vector": rlops(*workload.overrides(), *own),
        "rlops, overlap, 1 worker": rlops(*workload.overrides(), *own, "parallel.overlap=true"),
        "rlops, overlap, 2 workers": rlops(*workload.overrides(2), *own, "parallel.overlap=true"),
    }


def overlap(options):
    rates = race(_on_two_cores(), options, CORES[:2])
    best = max(rates["SB3, 1 thread"], rates["SB3, 2 threads"], key=lambda each: each.median)
    rows = [[name, f"{rate:,.0f}", f"{rate / best:.2f}"] for name, rate in rates.items()]
    table("DNN env, two cores", ["", "Steps/s", "Against SB3's best"], rows)


def returns(options):
    """What the contenders of `overlap` learn. Each round is a seed."""
    first, last = (iterations * WORKLOADS["network"].batch for iterations in (90, 120))
    rows = []
    for name in options.only or ("SB3, 2 threads", "rlops, vector", "rlops, overlap, 2 workers"):
        # A point at every iteration, as SB3 writes them.
        runs = (_on_two_cores(seed, "run.log_every_s=0")[name] for seed in range(options.rounds))
        means = [_mean_return(run, first, last) for run in runs]
        rows.append([name, f"{np.mean(means):.1f}", ", ".join(f"{each:.1f}" for each in means)])
    table(f"DNN env, training returns from step {first:,} to {last:,}", ["", "Mean", "By seed"], rows)


def _mean_return(contender, first, last):
    with contender:
        contender.until(lambda: any(each["env_steps"] >= last for each in contender.points()[-1:]))
        points = contender.points()
    return np.mean([each["return_mean"] for each in points if first < each["env_steps"] <= last])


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
