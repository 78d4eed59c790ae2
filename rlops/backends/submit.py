"""Train on a cluster: submit the job, follow it to its end, and bring its result to this machine."""

import logging
import shlex
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rlops.backends import kuberay, ray_jobs
from rlops.backends.bundle import SearchUpload
from rlops.backends.remote import Interrupted, JobFollower, reattach_commands
from rlops.backends.request import JOB_TAG, JobOutcome
from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure
from rlops.runs.folder import RunFolder, write_json
from rlops.tracking import fetch
from rlops.tracking.destination import resolve_uri, without_credentials

log = logging.getLogger(__name__)

# Each has `start`, `capacity`, `route`, `attach` and `list_jobs`. The key is `cluster.name`.
REMOTE_BACKENDS: dict[str, ModuleType] = {"ray": ray_jobs, "kuberay": kuberay}

Collect = Callable[[int, JobOutcome | None, str, str | None], dict[str, Any] | None]
"""Brings back what a job left. It is given the exit code, the outcome, the request's key and the MLflow."""


def submit(
    config: Config, search: SearchUpload | None = None, collect: Collect | None = None
) -> tuple[int, dict[str, Any] | None]:
    """Run a job with cluster=ray or cluster=kuberay. Returns its exit code and its result.json.

    There is no result after a dry run, for a detached job, or from a job that died without writing one.
    A KeyboardInterrupt stops the job, waits for its checkpoint, and is raised again as `Interrupted`.
    """
    collect = collect or partial(_collect, config)
    require_empty_run_dir(config)
    key = uuid.uuid4().hex
    if not (started := REMOTE_BACKENDS[config.cluster.name].start(config, key, search)):
        return 0, None
    job, mlflow = started
    if getattr(config.cluster, "detach", False):
        log.info(reattach_commands(job))
        return 0, None
    follower = JobFollower(job, config.cluster.wait_s)
    try:
        code = follower.wait_or_stop()
    except Interrupted as stop:
        stop.result = collect(stop.exit_code, follower.outcome, key, mlflow)
        raise
    return code, collect(code, follower.outcome, key, mlflow)


def require_empty_run_dir(config: Config) -> None:
    """Checked before the job is sent, because its files are brought here only after it ends."""
    folder = Path(config.run.dir) if config.run.dir else None
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"run.dir={folder} is not empty. Choose a new folder to bring the job's files to.")


def report_lost_job(run_id: str, mlflow: str) -> None:
    fetch.mark_killed(run_id, mlflow)
    log.warning(f"the job ended without a result. Continue it with resume={run_id}.")


def _collect(
    config: Config, code: int, outcome: JobOutcome | None, key: str, mlflow: str | None
) -> dict[str, Any] | None:
    if code and not outcome and mlflow:
        with suppress(ConfigError, Failure):
            if run_id := fetch.find_run(mlflow, config.tracking.experiment, {JOB_TAG: key}):
                report_lost_job(run_id, mlflow)
    if not (outcome and (result := outcome.result)):
        return None
    if config.run.dir:
        result = _download(result, mlflow, RunFolder(Path(config.run.dir)))
    if result.get("mlflow_run_id") and mlflow and resolve_uri(None) != mlflow:
        setting = shlex.quote(f"tracking.uri={without_credentials(mlflow)}")
        log.info(f"On this machine, add {setting} to those commands.")
    return result


def _download(result: dict[str, Any], mlflow: str | None, folder: RunFolder) -> dict[str, Any]:
    """Copy the run into `folder`. Returns `result` with the checkpoint's path on this machine."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if (run_id := result.get("mlflow_run_id")) and mlflow:
        try:
            fetch.download_run(run_id, mlflow, folder.path)
        except (ConfigError, Failure) as error:
            log.warning(f"only {folder.result.name} is in {folder.path}; the rest stays in MLflow. {error}")
    checkpoint = folder.checkpoints / Path(result.get("checkpoint") or "none").name
    result = result | {"checkpoint": str(checkpoint) if checkpoint.is_dir() else None}
    write_json(folder.result, result)
    log.info(f"  Files:    {folder.path}")
    return result
