"""SQLite stores for tests. MLflow's migrations take seconds, so they run once and the file is copied."""

import atexit
import functools
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from rlops.tracking.destination import artifact_root, sqlite_uri


def fresh_store(folder: Path) -> str:
    """The URI of a new, empty, migrated store at `folder`/mlflow.db."""
    path = Path(folder) / "mlflow.db"
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(_template(), path)
    uri = sqlite_uri(path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [artifact_root(uri).as_uri()])
    return uri


def client_for(uri: str):
    """An `MlflowClient`."""
    from rlops.tracking.client import MlflowStore

    return MlflowStore(uri).client


def history(uri: str, run_id: str, key: str) -> list[tuple[int, float]]:
    """Every point of a metric as (step, value), by step."""
    return sorted((each.step, each.value) for each in client_for(uri).get_metric_history(run_id, key))


@functools.cache
def _template() -> Path:
    from rlops.tracking.client import create_if_missing

    path = Path(tempfile.mkdtemp(prefix="rlops-store-")) / "mlflow.db"
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    create_if_missing(sqlite_uri(path))
    return path
