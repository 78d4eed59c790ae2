"""cluster=ray: jobs on a running Ray cluster, through its Jobs API."""

import logging
import os
import re
import shlex
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rlops.backends import bundle
from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.jobs_api import ENDED, JobsApi, NotFound, Unreachable, users_token
from rlops.backends.log_relay import LogRelay
from rlops.backends.ray_cluster import ON_DEMAND, driver_reservation, node_of, require_same_ray
from rlops.backends.remote import (
    MlflowRoute,
    find_route,
)
from rlops.backends.request import ENTRYPOINT, EXIT_STOPPED, JobRequest
from rlops.config.schema import Config, RayCluster
from rlops.config.secrets import redact_text
from rlops.errors import EXIT_FAILED, ConfigError, Failure
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, described_capacity
from rlops.plan.planner import make_plan
from rlops.plan.processes import Demand

log = logging.getLogger(__name__)

# Ray's own cap on a request.
_LIMIT = bundle.UploadLimit(100 * bundle.MIB, "put data where the nodes can fetch it")
_USUAL_START_S = 20
_OLDEST_PYTHON = (3, 11)


class RayJobHandle:
    """A job that was submitted to the Jobs API."""

    def __init__(self, api: JobsApi, name: str) -> None:
        self.name = name
        self._is_on_dev_cluster = bool(_dev_cluster_at(api.address))
        address = [] if self._is_on_dev_cluster else [f"cluster.address={api.shown}"]
        self.arguments = shlex.join([name, *address])
        self._api = api
        self._pending_message, self._since = "", time.monotonic()

    def poll(self, relay: LogRelay) -> int | None:
        try:
            info = self._api.job(self.name)
        except NotFound:
            raise Failure(f"The Ray cluster at {self._api.shown} has no job {self.name}.") from None
        except Unreachable:
            if relay.outcome:
                return relay.outcome.exit_code
            if self._is_on_dev_cluster and not _dev_cluster_at(self._api.address):
                log.warning(f"the cluster was taken down, and {self.name} with it.")
                return EXIT_STOPPED
            raise
        status, message = info["status"], info.get("message") or ""
        ended = status in ENDED
        if status == "PENDING":
            if message != self._pending_message and time.monotonic() - self._since > _USUAL_START_S:
                log.warning(message)
                self._pending_message = message
            return None
        try:
            relay.update(self._api.log(self.name), final=ended)
        except Failure:
            # The log lives on the driver's node, whose loss may be what ended the job.
            if not ended:
                raise
        return self._exit_code(info, relay) if ended else None

    def stop(self) -> None:
        self._api.stop(self.name)

    def _exit_code(self, info: dict[str, Any], relay: LogRelay) -> int:
        if info["status"] != "FAILED":
            return 0 if info["status"] == "SUCCEEDED" else EXIT_STOPPED
        if relay.outcome and relay.outcome.exit_code:
            return relay.outcome.exit_code
        # The rest of Ray's message repeats the log.
        reason = info["message"].partition(", last available logs")[0].rstrip(".")
        killed = info.get("driver_exit_code") in (-9, 137)
        hint = " A killed driver has most often run out of memory." if killed else ""
        log.warning(f"the job {self.name} failed: {reason}.{hint}")
        return EXIT_FAILED


def start(
    config: Config, key: str, search: bundle.SearchUpload | None = None
) -> tuple[RayJobHandle, str | None] | None:
    """Submit a training job. Returns it and this machine's address for its MLflow; None for a dry run."""
    cluster = _section(config)
    described = described_capacity(config)
    if config.dry_run and described:
        log.info(describe_plan(config, make_plan(config, described)))
        return None
    api = _connect_and_check_versions(cluster)
    live = _live_capacity(api, config)
    plan = make_plan(config, described or live)
    code, mlflow = bundle.CodeUpload(cluster.include, cluster.exclude), _route(api, config)
    request = JobRequest(
        key,
        config=bundle.portable_config(config, code, mlflow.launcher),
        environment=mlflow.environment(credentials=True) | mlflow.shown(),
        elastic=live.elastic,
        search=search.portable(code, mlflow.launcher) if search else None,
    )
    archive = bundle.pack(code, request, _LIMIT)
    log.info(bundle.describe_upload(code, archive))
    if config.dry_run:
        log.info(describe_plan(config, plan))
        return None
    return _submit(
        api, config, archive, Demand(0, 0) if search else driver_reservation(plan)
    ), mlflow.launcher


def start_command(
    config: Config, key: str, command: list[str], code: bundle.CodeUpload, demand: Demand
) -> RayJobHandle:
    """Submit a module's `main` to one node."""
    cluster = _section(config)
    api = _connect_and_check_versions(cluster)
    live = _live_capacity(api, config)
    if not live.elastic and demand.gpus > live.gpus:
        raise ConfigError(f"device=cuda: the cluster at {api.shown} has no GPU. Use device=cpu.")
    if not live.elastic and demand.cpus > (largest := max((node.cpus for node in live.nodes), default=0)):
        raise ConfigError(
            f"workers x threads comes to {demand.cpus} cores on one node, and the largest at {api.shown} has "
            f"{largest:g}. Lower workers or threads."
        )
    mlflow = _route(api, config)
    request = JobRequest(
        key, command=command, environment=mlflow.environment(credentials=True) | mlflow.shown()
    )
    archive = bundle.pack(code, request, _LIMIT)
    log.info(bundle.describe_upload(code, archive))
    return _submit(api, config, archive, demand)


def capacity(config: Config) -> Capacity:
    return described_capacity(config) or _live_capacity(_connect_and_check_versions(_section(config)), config)


def route(config: Config) -> MlflowRoute:
    return _route(_connect(_section(config)), config)


def attach(config: Config, name: str) -> RayJobHandle:
    api = _connect(_section(config))
    try:
        api.job(name)
    except NotFound:
        raise ConfigError(f"{api.shown} has no job {name}. List them with `rlops cluster jobs`.") from None
    return RayJobHandle(api, name)


def list_jobs(config: Config) -> list[tuple[str, str, datetime]]:
    """The name, status and start of each job."""
    return [
        (job["submission_id"], job["status"], datetime.fromtimestamp(job["start_time"] / 1000))
        for job in _connect(_section(config)).jobs()
    ]


def _section(config: Config) -> RayCluster:
    assert isinstance(config.cluster, RayCluster)
    name = config.cluster.job_name
    if name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ConfigError(f"cluster.job_name={name}: use up to 100 letters, digits, dots and dashes.")
    return config.cluster


def _dev_cluster_at(address: str) -> DevCluster | None:
    dev = DevCluster.load()
    return dev if dev and dev.address == address else None


def _connect(cluster: RayCluster) -> JobsApi:
    address = _find_address(cluster.address)
    # The dev cluster's token goes to no other cluster.
    dev = _dev_cluster_at(address)
    api = JobsApi(address, dev.token if dev else users_token())
    api.check_access()
    return api


def _find_address(address: str | None) -> str:
    """`cluster.address`, else an http RAY_ADDRESS, else the dev cluster's."""
    inherited, dev = os.environ.get("RAY_ADDRESS", ""), DevCluster.load()
    if not address:
        address = inherited if inherited.startswith("http") else dev.address if dev else None
    if not address:
        raise ConfigError("cluster=ray needs a cluster: run `make cluster-up`, or set cluster.address.")
    address = (address if "://" in address else f"http://{address}").rstrip("/")
    if not address.startswith(("http://", "https://")):
        raise ConfigError(
            f"cluster.address={redact_text(address)}: give the dashboard, as in http://HOST:8265."
        )
    return dev.address if dev and address == f"http://localhost:{dev.dashboard_port}" else address


def _connect_and_check_versions(cluster: RayCluster) -> JobsApi:
    api = _connect(cluster)
    versions = api.versions()
    require_same_ray(versions["rayVersion"], f"The cluster at {api.shown}")
    if tuple(map(int, versions["pythonVersion"].split(".")[:2])) < _OLDEST_PYTHON:
        raise ConfigError(
            f"The cluster at {api.shown} runs Python {versions['pythonVersion']}, and rlops needs 3.11+."
        )
    return api


def _live_capacity(api: JobsApi, config: Config) -> Capacity:
    """The largest node comes first, as the one that the driver can be given."""
    found, setting = api.nodes(), _section(config).autoscaling
    nodes = sorted((node_of(node["resources_total"]) for node in found), key=lambda n: (-n.gpus, -n.cpus))
    managed = any("ray.io/node-group" in (node["labels"] or {}) for node in found)
    live = Capacity(tuple(nodes), managed if setting == "auto" else setting)
    # A driver that asks for a GPU makes the autoscaler bring a node for it.
    awaits_gpu = live.elastic and not live.gpus and config.gpu.name not in ("none", "auto")
    return ON_DEMAND if awaits_gpu else live


def _route(api: JobsApi, config: Config) -> MlflowRoute:
    return find_route(config, _section(config), _dev_cluster_at(api.address))


def _submit(api: JobsApi, config: Config, archive: bytes, driver: Demand) -> RayJobHandle:
    cluster = _section(config)
    name, runtime_env = bundle.job_name(config, cluster), bundle.runtime_env(cluster)
    if cluster.job_name and any(job["submission_id"] == name for job in api.jobs()):
        raise ConfigError(
            f"cluster.job_name={name}: the cluster already has such a job. Choose another name."
        )
    if (dev := _dev_cluster_at(api.address)) and dev.target == "local":
        # That Ray has a home folder of its own, and a user's env may look for things in the real one.
        runtime_env["env_vars"].setdefault("HOME", str(Path.home()))
    submission = {
        "submission_id": name,
        "entrypoint": ENTRYPOINT,
        "entrypoint_num_cpus": driver.cpus,
        "entrypoint_num_gpus": driver.gpus,
        "runtime_env": runtime_env | {"working_dir": api.upload(archive)},
    }
    try:
        api.submit(submission)
        log.info(f"Submitted {name} to {api.shown}")
        return RayJobHandle(api, name)
    except KeyboardInterrupt:
        with suppress(Failure, ConfigError):  # The submission may not have arrived.
            api.stop(name)
        raise
