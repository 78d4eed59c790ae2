"""Wall-clock times from the start of the process."""

from benchmarks.harness import Samples, peer, rlops, table
from benchmarks.workloads import WORKLOADS


def _seconds(makers, options, reached):
    times = {name: [] for name in makers}
    for seed in range(options.rounds):
        for name, make in makers.items():
            with make(seed) as contender:
                times[name].append(contender.until(lambda each=contender: reached(each)))
    return {name: Samples(values) for name, values in times.items()}


def startup(options):
    """Each with a new SQLite store."""
    workload, stock = WORKLOADS["plain"], "stock RLlib, MLflow, 2 workers"
    makers = {
        stock: lambda _: peer("stock", "plain", "--workers=2", "--mlflow=sqlite:///mlflow.db"),
        "rlops, 2 workers": lambda _: rlops(*workload.overrides(2)),
        "rlops, vector": lambda _: rlops(*workload.overrides()),
    }
    times = _seconds(makers, options, lambda each: each.points())
    instant = {
        f"rlops, `{arg}`": lambda _, arg=arg: rlops(arg) for arg in ("--help", "dry_run=true", "algo.lrr=1")
    }
    times |= _seconds(instant, options, lambda each: each.process.poll() is not None)
    rows = [[name, f"{each:.1f}", f"{each / times[stock]:.2f}"] for name, each in times.items()]
    table("To the end of the first iteration, or to the answer", ["", "Seconds", "Against stock"], rows)


def solve(options):
    """The same settings for all, and a seed per round."""
    makers = {
        "rlops": lambda seed: rlops(
            *WORKLOADS["defaults"].overrides(), f"seed={seed}", "run.log_every_s=0.5"
        ),
        "SB3": lambda seed: peer("sb3", "defaults", f"--seed={seed}"),
        "stock RLlib": lambda seed: peer("stock", "defaults", f"--seed={seed}"),
    }
    times = _seconds(
        makers, options, lambda each: any((p.get("return_mean") or 0) >= 475 for p in each.points())
    )
    rows = [[name, f"{each:.0f}"] for name, each in times.items()]
    table("To a mean return of 475 on CartPole-v1, start-up included", ["", "Seconds"], rows)
