"""What remote backends share: how a job reaches MLflow, and how it is followed."""

import logging
import os
import time
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.jobs_api import Unreachable
from rlops.backends.log_relay import LogRelay
from rlops.backends.request import JobOutcome
from rlops.config.clusters import RemoteCluster
from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure
from rlops.runs.commands import PROGRAM_VARIABLE, program
from rlops.tracking.destination import (
    CREDENTIAL_VARIABLES,
    is_local,
    is_server,
    launchers_variables,
    resolve_uri,
    without_credentials,
)

log = logging.getLogger(__name__)

POLL_S = 1.0
# Each poll fetches the whole log, so a long log is polled less often.
_LOG_CHARACTERS_PER_S = 200_000


@dataclass(frozen=True)
class MlflowRoute:
    """The addresses at which the launcher and the job reach their MLflow server."""

    launcher: str | None
    """None: this machine knows no address for it."""
    job: str | None
    """None: the MLFLOW_TRACKING_URI that the nodes have."""

    def environment(self, credentials: bool) -> dict[str, str]:
        """The variables for the job's driver."""
        if not self.job:
            return {}
        given = {
            name: os.environ[name] for name in CREDENTIAL_VARIABLES if credentials and name in os.environ
        }
        return {"MLFLOW_TRACKING_URI": self.job, **given}

    def shown(self) -> dict[str, str]:
        """The variables with which the job prints links and commands that work on this machine."""
        store = (
            launchers_variables(self.launcher, self.launcher == resolve_uri(None)) if self.launcher else {}
        )
        return store | {PROGRAM_VARIABLE: program()}


def find_route(
    config: Config, cluster: RemoteCluster, dev: DevCluster | None = None, forwards_loopback: bool = False
) -> MlflowRoute:
    """Chooses the job's MLflow server. `dev` is the cluster from `make cluster-up`, if the job goes there.

    With `forwards_loopback`, a loopback address is taken for a port-forward to the cluster's own server.
    """
    given = (config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or "").strip()
    if not given:
        return MlflowRoute(dev.mlflow if dev else None, cluster.tracking_uri)
    uri = resolve_uri(given)
    if is_local(uri):
        raise ConfigError(
            f"tracking.uri={without_credentials(uri)} is a local file, which a cluster cannot reach. "
            "Give an MLflow server, or set neither tracking.uri nor MLFLOW_TRACKING_URI to use the cluster's."
        )
    forwarded = dev is not None and uri in (dev.mlflow, f"http://localhost:{dev.mlflow_port}")
    is_loopback = is_server(uri) and urlsplit(uri).hostname in ("127.0.0.1", "localhost", "::1")
    forwarded |= forwards_loopback and is_loopback
    return MlflowRoute(uri, cluster.tracking_uri or (None if forwarded else uri))


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt that is raised again once the jobs that it stopped have ended."""

    def __init__(self, exit_code: int) -> None:
        super().__init__()
        self.exit_code = exit_code
        """EXIT_STOPPED, unless the work finished or failed before the stop reached it."""
        self.result: dict[str, Any] | None = None
        """A training job's result.json."""


class RejectedJob(ConfigError):
    """A job that can never start, and has been removed."""


class JobHandle(Protocol):
    """A job that was submitted to a cluster."""

    name: str
    arguments: str
    """What `rlops cluster` needs to find this job again."""

    def poll(self, relay: LogRelay) -> int | None:
        """Pass the job's log to `relay`. Returns the exit code once the job has ended."""

    def stop(self) -> None:
        """Ask the job to end."""


def reattach_commands(job: JobHandle) -> str:
    return "\n".join(
        f"{verb.title() + ' it:':<11}{program()} cluster {verb} {job.arguments}"
        for verb in ("follow", "stop")
    )


class JobFollower:
    """A loop that polls a job to its end, and tolerates a lost connection for `reconnect_s`."""

    def __init__(self, job: JobHandle, reconnect_s: float) -> None:
        self._job = job
        self._reconnect_s = reconnect_s
        self._relay = LogRelay()

    @property
    def outcome(self) -> JobOutcome | None:
        return self._relay.outcome

    def wait_or_stop(self) -> int:
        """As `wait`, but a KeyboardInterrupt stops the job. A second one does not wait for its end."""
        try:
            return self.wait()
        except KeyboardInterrupt:
            raise Interrupted(self.wait(stop_first=True)) from None

    def wait(self, stop_first: bool = False) -> int:
        """The job's exit code."""
        lost_at = None
        while True:
            try:
                if stop_first:
                    self._job.stop()
                    stop_first = False
                    log.warning(f"stopping {self._job.name}. Press Ctrl-C again not to wait for it.")
                code = self._job.poll(self._relay)
            except RejectedJob:
                raise
            except ConfigError as error:  # Such as a login that has expired.
                raise self._lost(error) from None
            except Unreachable as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    log.warning(f"{error} Trying again for {self._reconnect_s:g} s (cluster.wait_s).")
                if time.monotonic() - lost_at >= self._reconnect_s:
                    raise self._lost(error) from None
            else:
                if lost_at is not None:
                    log.warning("connected again.")
                lost_at = None
                if code is not None:
                    self._relay.flush()
                    return code
            time.sleep(POLL_S + self._relay.size / _LOG_CHARACTERS_PER_S)

    def _lost(self, error: Exception) -> Failure:
        return Failure(f"{error} The job may still be running.\n{reattach_commands(self._job)}")
