"""What a RayJob loses when its pods are deleted at random, and how long a stop takes.

Both need what `make test-pods` does.
"""

import json
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import Samples, table

SEED, DELETIONS, CALM_S = 0, 10, 10
# Two worker pods, each of whose lines is shown.
SETTINGS = (
    "parallel=workers",
    "parallel.workers=2",
    "cluster.pod_cpus=1",
    "+cluster.env_vars.RAY_DEDUP_LOGS=0",
)


def evictions(options):
    from tests.backends.kuberay.pod_cluster import MLFLOW, SELECTORS, pod_cluster

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        pod_cluster(Path(folder)) as cluster,
        cluster.endless_job("spot", *SETTINGS, every_s=None) as job,
    ):
        chance, losses = random.Random(SEED), {role: [] for role in SELECTORS}
        _await_recovery(job, 0)
        for _ in range(DELETIONS):
            time.sleep(chance.uniform(0, CALM_S))
            role, before = chance.choice(list(SELECTORS)), len(job.iterations())
            starts = job.launcher.output().count("stepping on")
            job.delete_pod(chance.choice(job.pods(role)))
            _await_recovery(job, starts, workers=1 if role == "worker" else 2)
            losses[role].append(_loss(job.iterations(), before))
        print(job.finish())
        (run_id,) = cluster.runs("spot")
        history = f"{MLFLOW}/api/2.0/mlflow/metrics/get-history?run_id={run_id}&metric_key=return_mean"
        points = sorted(json.loads(cluster.node.host.fetch(history))["metrics"], key=lambda e: e["timestamp"])
        assert all(earlier["step"] < later["step"] for earlier, later in pairwise(points))
        cluster.mlflow.check_finished(run_id)
    rows = [
        [role, len(each), max(steps for steps, _ in each), f"{Samples([s for _, s in each]):.1f}"]
        for role, each in losses.items()
        if each
    ]
    table(
        f"One MLflow run, with {len(points)} points in order", ["Pod", "Times", "Most steps", "Seconds"], rows
    )


def stopping(options):
    from tests.backends.kuberay.pod_cluster import pod_cluster
    from tests.backends.project import TINY
    from tests.backends.tools import CLUSTER, LAUNCH

    seconds, standing = [], ("cluster=kuberay", "cluster.ray_cluster=rlops", *TINY, "stop.env_steps=1e9")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pod_cluster(Path(folder)) as cluster:
        for name in (f"job-{each}" for each in range(options.rounds)):
            with cluster.start(name, *LAUNCH, *standing, f"cluster.job_name={name}") as launcher:
                launcher.wait_for_text("steps/s")
                began = time.monotonic()
                cluster.run(*CLUSTER, "stop", name, "cluster=kuberay")
                assert "Stopped at" in launcher.finish(expect=143)
                while "RUNNING" in cluster.run(*CLUSTER, "jobs"):
                    time.sleep(0.1)
                seconds.append(time.monotonic() - began)
    table("A stop on an existing cluster", ["Seconds"], [[f"{Samples(seconds):.1f}"]])


def _await_recovery(job, starts, workers=2):
    """Until that many new workers have stepped each of their two envs."""
    job.launcher.wait_until(lambda: job.launcher.output().count("stepping on") >= starts + 2 * workers)
    job.train(10)


def _loss(iterations, first):
    """The steps that were trained twice, and how much longer than usual the longest iteration took."""
    gaps = [(t1 - t0, s1 - s0) for (t0, s0), (t1, s1) in pairwise(iterations)]
    usual_s, batch = map(statistics.median, zip(*gaps, strict=True))
    since = gaps[first - 1 :]
    return round(sum(batch - steps for _, steps in since)), max(seconds for seconds, _ in since) - usual_s
