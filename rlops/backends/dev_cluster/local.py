"""TARGET=local: a Ray head and an MLflow server as plain processes, on loopback."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from rlops.backends.dev_cluster import host
from rlops.backends.dev_cluster.health import healthy
from rlops.backends.dev_cluster.options import Options
from rlops.backends.local import private_ray_environment
from rlops.backends.record import Record, forget, remember, state_folder
from rlops.tracking.destination import QUIET_ENVIRONMENT, sqlite_uri
from rlops.tracking.server import server_command


def start(record: Record, options: Options, again: bool) -> None:
    if again and healthy(record):
        print("It is up already.")
        return
    stop(record)
    host.require_free_ports(record)
    # Not under the state folder: the paths of Ray's sockets have to be short.
    record.scratch = tempfile.mkdtemp(prefix="rlops-", dir="/tmp")
    remember(record)
    runs = _runs()
    mlflow = server_command(sqlite_uri(runs / "mlflow.db"), runs / "artifacts", record.mlflow_port)
    try:
        processes = {
            "mlflow": host.spawn(record, "mlflow", mlflow),
            "ray": host.spawn(record, "ray", _ray_command(record, options.cpus), ray_environment(record)),
        }
        host.wait_until(lambda: healthy(record), "Ray or MLflow does not answer", options.wait_s, processes)
    except BaseException:
        stop(record)
        forget()
        raise


def stop(record: Record) -> str:
    host.end_processes(record)
    if record.scratch:
        shutil.rmtree(record.scratch, ignore_errors=True)
    return str(_runs())


def ray_environment(record: Record) -> dict[str, str]:
    assert record.scratch
    return {
        **{name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
        **QUIET_ENVIRONMENT,
        **private_ray_environment(Path(record.scratch)),
        # Even with its statistics off, a head from `ray start` reports that they are off.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": record.token,
        "MLFLOW_TRACKING_URI": record.mlflow,
        # A job's `python` must be this one.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
    }


def _runs() -> Path:
    return state_folder() / "mlflow"


def _ray_command(record: Record, cpus: int | None) -> list[str]:
    options = {
        "node-ip-address": "127.0.0.1",
        "dashboard-host": "127.0.0.1",
        "dashboard-port": record.dashboard_port,
        "temp-dir": record.scratch,
        # Not Ray's usual ports, which another Ray on this machine may hold.
        "port": host.free_port(),
        "dashboard-agent-listen-port": host.free_port(),
        "ray-client-server-port": host.free_port(),
        "min-worker-port": 0,
        "max-worker-port": 0,
        **({"num-cpus": cpus} if cpus else {}),
    }
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    return [*start, *(f"--{name}={value}" for name, value in options.items())]
