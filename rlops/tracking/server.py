"""An MLflow server on loopback that is light enough to sit beside a training job, as a process of its own."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rlops.tracking.destination import mlflow_environment, with_known_credentials

HOST = "127.0.0.1"


def server_command(store_uri: str, artifacts: Path, port: int) -> list[str]:
    """A command that needs no special environment. SIGTERM stops it and its one worker."""
    return [sys.executable, "-m", "rlops.tracking.server", store_uri, str(artifacts.absolute()), str(port)]


def _serve(store_uri: str, artifacts: Path, port: int) -> None:
    """Create the store if need be, mark its killed runs, and serve it until a signal comes."""
    # The job runner is several more processes, and rlops uses neither it nor the gateway.
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    # Not on the command line, where every user of the machine could read its password.
    os.environ["MLFLOW_BACKEND_STORE_URI"] = store_uri
    os.environ.update(mlflow_environment())
    from mlflow.cli import cli

    from rlops.tracking.client import MlflowStore
    from rlops.tracking.delivery import mark_killed_runs

    store = MlflowStore(store_uri)
    with suppress(Exception):  # The runs can be shown all the same.
        mark_killed_runs(store)
    options = {
        "host": HOST,
        "port": port,
        "workers": 1,
        "artifacts-destination": artifacts.absolute().as_uri(),
        "uvicorn-opts": "--log-level warning --timeout-graceful-shutdown 3",
    }
    cli(["server", *(f"--{name}={value}" for name, value in options.items())], prog_name="mlflow")


if __name__ == "__main__":
    _serve(with_known_credentials(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
