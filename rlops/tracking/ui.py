"""MLflow's UI on a store that has no server of its own."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress

from rlops.errors import ConfigError, Failure
from rlops.tracking.destination import (
    artifact_root,
    check_destination,
    is_missing,
    is_server,
    runs_page,
    scrub,
    without_credentials,
)
from rlops.tracking.server import HOST, server_command


def show(uri: str, port: int) -> None:
    """Serve until Ctrl-C. The server's own output is shown only if it fails."""
    check_destination(uri)
    shown = without_credentials(uri)
    if is_server(uri):
        print(f"These runs are on a server, which has its own UI: {shown}")
        return
    _require_free(port)
    print(f"Starting MLflow on {shown}{', which has no runs yet' if is_missing(uri) else ''}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    command = server_command(shown, artifact_root(uri), port)
    environment = {**os.environ, "MLFLOW_TRACKING_URI": uri}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server,
        suppress(KeyboardInterrupt),
    ):
        try:
            _announce(server, port)
            server.wait()
            log.seek(0)
            raise Failure(f"The MLflow server ended:\n{scrub(log.read(), uri)[-2000:]}")
        finally:
            server.terminate()


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise ConfigError(
            f"port={port} cannot be used ({os.strerror(error.errno or 0)}). If the UI is already running, "
            f"open http://{HOST}:{port}; else choose another, such as port={port % 65535 + 1}."
        ) from None


def _announce(server: subprocess.Popen[bytes], port: int) -> None:
    """Print the address of the newest experiment's runs, once the server answers."""
    import requests

    address = f"http://{HOST}:{port}"
    session = requests.Session()
    session.trust_env = False  # A proxy cannot reach this machine's loopback.
    query = {"max_results": "1", "order_by": "creation_time DESC"}
    while server.poll() is None:
        with suppress(requests.RequestException):
            found = session.get(
                f"{address}/api/2.0/mlflow/experiments/search", params=query, timeout=60
            ).json()
            page = "".join(runs_page(each["experiment_id"]) for each in found.get("experiments", []))
            print(f"Open {address}{page}\nCtrl-C stops it.", flush=True)
            return
        time.sleep(0.25)
