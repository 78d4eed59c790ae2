"""Quick tries of a tracking store, without MLflow. Each returns what is wrong and its remedy, or None."""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

PATIENCE_S = 8.0


def sqlite_problem(path: Path, experiment: str | None) -> str | None:
    if path.is_dir():
        return f"{path} is a folder. Name a file, such as {path / 'mlflow.db'}."
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        return f"{folder} is not a folder that you can write to. Choose another place."
    if not path.exists() or not path.stat().st_size:
        return None
    if not os.access(path, os.R_OK | os.W_OK):
        return f"you cannot write to {path}. Change its permissions, or name another file."
    try:
        with closing(sqlite3.connect(path, timeout=0.2)) as database:
            query = "SELECT lifecycle_stage FROM experiments WHERE name = ?"
            stages = database.execute(query, [experiment]).fetchall()
    except sqlite3.Error as error:
        if error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            return None
        return f"{path} is not an MLflow store ({error}). Name another file."
    return _deleted(experiment) if ("deleted",) in stages else None


def server_problem(uri: str, experiment: str | None) -> str | None:
    return _within_patience(lambda: _ask_server(uri, experiment))


def database_problem(uri: str) -> str | None:
    return _within_patience(lambda: _ask_database(uri))


def _within_patience(ask: Callable[[], str | None]) -> str | None:
    """On a thread, because a name look-up and some database drivers have no timeout."""
    answers: list[str | None] = []

    def attempt() -> None:
        try:
            answers.append(ask())
        except Exception as error:
            answers.append(f"it cannot be reached ({_root_cause(error)}). Check the address, or start it.")

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(PATIENCE_S)
    return answers[0] if answers else f"no answer came in {PATIENCE_S:g} s. Check the address."


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error).strip().partition("\n")[0]


def _ask_server(uri: str, experiment: str | None) -> str | None:
    import requests

    # /health would pass where clients are turned away, so ask what a client asks.
    response = requests.get(
        f"{uri}/api/2.0/mlflow/experiments/get-by-name",
        params={"experiment_name": experiment or "Default"},
        timeout=2 * PATIENCE_S,
        **_access_from_environment(),
    )
    if response.status_code == 403 and "host header" in response.text.lower():
        return "the server does not accept this host name (403). Add it to the server's --allowed-hosts."
    if response.status_code in (401, 403):
        if _has_other_credentials():
            return None
        return (
            f"the server refused access ({response.status_code}). Set MLFLOW_TRACKING_TOKEN, "
            "or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        )
    try:
        answer = dict(response.json())
    except (ValueError, TypeError):
        answer = {}
    if "experiment" in answer:
        deleted = experiment and answer["experiment"].get("lifecycle_stage") == "deleted"
        return _deleted(experiment) if deleted else None
    if answer.get("error_code") == "RESOURCE_DOES_NOT_EXIST":
        return None
    return (
        f"what answers there (HTTP {response.status_code}) is not a working MLflow server. "
        "Check the port, and leave out any page's path."
    )


def _access_from_environment() -> dict[str, Any]:
    setting = os.environ.get
    access: dict[str, Any] = {"cert": setting("MLFLOW_TRACKING_CLIENT_CERT_PATH")}
    if setting("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("true", "1"):
        access["verify"] = False
    elif authority := setting("MLFLOW_TRACKING_SERVER_CERT_PATH"):
        access["verify"] = authority
    if (user := setting("MLFLOW_TRACKING_USERNAME")) and (password := setting("MLFLOW_TRACKING_PASSWORD")):
        access["auth"] = (user.encode(), password.encode())
    elif token := setting("MLFLOW_TRACKING_TOKEN"):
        access["headers"] = {"Authorization": f"Bearer {token}"}
    if workspace := setting("MLFLOW_WORKSPACE"):
        access.setdefault("headers", {})["X-MLFLOW-WORKSPACE"] = workspace
    return access


def _has_other_credentials() -> bool:
    """Whether MLflow's client has a way to sign in that this probe lacks."""
    plugged_in = any(map(os.environ.get, ("MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4")))
    return plugged_in or os.path.exists(os.path.expanduser("~/.mlflow/credentials"))


def _ask_database(uri: str) -> str | None:
    import sqlalchemy

    try:
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    except ImportError as error:
        return f"the database driver {error.name} is missing. Install it, or name another in the scheme."
    engine.connect().close()
    return None


def _deleted(experiment: str | None) -> str:
    return (
        f"tracking.experiment={experiment} was deleted there, and MLflow keeps its name taken. "
        "Choose another name, or bring it back with `mlflow experiments restore`."
    )
