"""`make cluster-up`, `cluster-status` and `cluster-down`.

Each target is a module with `start(record, options, again)`, which remembers the record before it starts
anything, and `stop(record)`, which returns where the runs are kept.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from filelock import FileLock, Timeout

from rlops.backends.dev_cluster import compose, kind, kuberay, local
from rlops.backends.dev_cluster.health import mlflow_answers, ray_nodes
from rlops.backends.dev_cluster.options import Options
from rlops.backends.jobs_api import JobsApi
from rlops.backends.record import Record, forget, record_path, remembered, state_folder
from rlops.errors import EXIT_FAILED, ConfigError, Failure

_TARGETS = {"local": local, "compose": compose, "kind": kind, "kuberay": kuberay}
_CHECKPOINT_S = 60


def up(options: Options) -> int:
    with _alone():
        earlier = remembered()
        record = _same_cluster(earlier, options) if earlier else _new_cluster(options)
        options.check_for(record.target)
        record.options |= options.target_settings()
        options = replace(options, **record.options)
        try:
            _TARGETS[record.target].start(record, options, again=earlier is not None)
        except Failure as error:
            hint = "\n`make cluster-down` removes what was started." if remembered() else ""
            raise Failure(f"{error}{hint}") from None
    code = status()
    print("Train on it:  python -m rlops.launch cluster=ray")
    return code


def status() -> int:
    if not (record := remembered()):
        print("No cluster is up. Start one with `make cluster-up`.")
        return EXIT_FAILED
    nodes, tracks = ray_nodes(record), mlflow_answers(record)
    cpus, gpus = (sum(node["resources_total"].get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
    size = f"nodes: {len(nodes)}, CPUs: {cpus:g}, GPUs: {gpus:g}"
    print(f"Target:       {record.target}")
    print(f"Dashboard:    {record.address}  ({size if nodes else 'not answering'})")
    print(f"MLflow:       {record.mlflow}  ({'answering' if tracks else 'not answering'})")
    print(f"Token:        in {record_path()}")
    if nodes and tracks:
        return 0
    print("`make cluster-up` starts what is missing.")
    return EXIT_FAILED


def down() -> int:
    with _alone():
        if not (record := remembered()):
            print("No cluster is up.")
            return 0
        # A RayCluster that was there before up is not ours to empty.
        if not record.context or record.owns_kind_cluster or "RayCluster/rlops" in record.created:
            _stop_jobs(record)
        runs = _TARGETS[record.target].stop(record)
        forget()
    print(f"The {record.target} cluster is down. Its runs are kept in {runs}.")
    return 0


def _new_cluster(options: Options) -> Record:
    target = options.target
    if not target:
        target = "compose" if compose.find_compose() else "local"
        reason = "A container engine answers" if target == "compose" else "No container engine answers"
        print(f"{reason}, so this is TARGET={target}.", flush=True)
    dashboard, mlflow = options.dashboard_port or 8265, options.mlflow_port or 5000
    if dashboard == mlflow:
        raise ConfigError(f"DASHBOARD_PORT and MLFLOW_PORT are both {mlflow}. Give each its own.")
    return Record(target, secrets.token_hex(16), secrets.token_hex(32), dashboard, mlflow)


def _same_cluster(record: Record, options: Options) -> Record:
    fixed = {name: getattr(record, name) for name in ("target", "dashboard_port", "mlflow_port", "context")}
    if record.target == "local":
        fixed["cpus"] = record.options.get("cpus", "all")
    for name, current in fixed.items():
        asked = getattr(options, name)
        if asked not in (None, current):
            raise ConfigError(
                f"{name.upper()}={asked}: a cluster is up with {current}. Run `make cluster-down`."
            )
    return record


def _stop_jobs(record: Record) -> None:
    """Let running jobs write a checkpoint while MLflow is still there to take it."""
    api = JobsApi(record.address, record.token)

    def unfinished() -> list[str]:
        return [job["submission_id"] for job in api.jobs() if job["status"] in ("PENDING", "RUNNING")]

    with suppress(Failure, ConfigError, ValueError):
        for name in unfinished():
            print(f"Stopping the job {name}.", flush=True)
            api.stop(name)
        deadline = time.monotonic() + _CHECKPOINT_S
        while unfinished() and time.monotonic() < deadline:
            time.sleep(0.5)


@contextmanager
def _alone() -> Iterator[None]:
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with FileLock(state_folder() / "cluster.lock", timeout=0):
            yield
    except Timeout:
        raise ConfigError("Another cluster-up or cluster-down is running. Wait for it to end.") from None
