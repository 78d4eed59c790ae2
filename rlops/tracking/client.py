"""MLflow's client, set up for rlops. Importing this module imports MLflow, which takes seconds."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from rlops.tracking.destination import (
    QUIET_ENVIRONMENT,
    artifact_root,
    is_missing,
    is_server,
    sqlite_path,
    sqlite_uri,
)

# MLflow reads some of these as it is imported. Its own retries would block for minutes.
os.environ.update(QUIET_ENVIRONMENT)
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

Point = tuple[str, float, int, int]
"""Key, value, time in milliseconds, step."""

_PLAIN = re.compile(r"[\w.\-/: ]+", re.ASCII)


def create_if_missing(uri: str) -> None:
    """Build a fresh SQLite store aside and rename it, so that nobody ever opens half of one."""
    if not is_missing(uri):
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path = sqlite_path(uri)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if is_missing(uri):
            partial = path.with_name(f".{path.name}.partial")
            for leftover in (partial, Path(f"{partial}-journal")):
                leftover.unlink(missing_ok=True)
            SqlAlchemyStore(sqlite_uri(partial), artifact_root(uri).as_uri()).engine.dispose()
            partial.replace(path)


def run_cli(arguments: list[str]) -> None:
    from mlflow.cli import cli

    cli(arguments, prog_name="mlflow")


class Store:
    def __init__(self, uri: str) -> None:
        create_if_missing(uri)
        self.uri = uri
        self.client = MlflowClient(uri, registry_uri=uri)

    def run(self, run_id: str) -> Run | None:
        """None if the store never had it, or it was deleted."""
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            # A proxy's bare 404 gets another code, so an outage never passes for a missing run.
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def experiment_id(self, name: str) -> str | None:
        experiment = self.client.get_experiment_by_name(name)
        return experiment and experiment.experiment_id

    def experiment_ids(self) -> list[str]:
        return [each.experiment_id for each in self.client.search_experiments()]

    def ensure_experiment(self, name: str) -> str:
        if found := self.experiment_id(name):
            return found
        chooses_itself = is_server(self.uri) or self.uri.startswith("databricks")
        try:
            location = None if chooses_itself else artifact_root(self.uri).as_uri()
            return self.client.create_experiment(name, location)
        except MlflowException:
            if found := self.experiment_id(name):  # Another launch was faster.
                return found
            raise

    def search(self, experiment_ids: list[str], tags: Mapping[str, str], status: str = "") -> Iterator[Run]:
        """The runs that have all of `tags`, newest first."""
        # MLflow's filters cannot escape a quote, so all but plain text is compared here instead.
        terms = [f"tags.`{key}` = '{value}'" for key, value in tags.items() if _is_plain(key, value)]
        if status:
            terms.append(f"attributes.status = '{status}'")
        token = None
        while True:
            page = self.client.search_runs(experiment_ids, " AND ".join(terms), page_token=token)
            yield from (run for run in page if tags.items() <= run.data.tags.items())
            if not (token := page.token):
                return

    def log_points(self, run_id: str, points: list[Point]) -> None:
        """Safe to repeat: MLflow keeps one of two points that agree in all four fields."""
        if points:
            self.client.log_batch(run_id, metrics=[Metric(*point) for point in points], synchronous=True)

    def log_params(self, run_id: str, params: Mapping[str, str]) -> None:
        if params:
            self.client.log_batch(run_id, params=[Param(*each) for each in params.items()], synchronous=True)

    def set_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        if tags:
            self.client.log_batch(run_id, tags=[RunTag(*each) for each in tags.items()], synchronous=True)

    def artifacts(self, run: Run) -> ArtifactRepository:
        return get_artifact_repository(run.info.artifact_uri, tracking_uri=self.uri)


def _is_plain(*texts: str) -> bool:
    return all(_PLAIN.fullmatch(text) for text in texts)
