"""Submits jobs to a running Ray cluster, through its Jobs API."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

from rlops.backends import bundle
from rlops.backends.base import ListedJob, NewJob, RemoteBackend
from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.jobs_api import JobsApi, NotFound, users_token
from rlops.backends.ray_cluster import ON_DEMAND, node_of, require_same_ray
from rlops.backends.ray_jobs.config import RayCluster
from rlops.backends.ray_jobs.status import RayJobHandle
from rlops.backends.remote import MlflowRoute, find_route
from rlops.backends.request import ENTRYPOINT
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.errors import ConfigError, Failure
from rlops.plan.model import Capacity, described_capacity
from rlops.plan.processes import Demand

log = logging.getLogger(__name__)

# Ray's own cap on a request.
_LIMIT = bundle.UploadLimit(100 * bundle.MIB, "put data where the nodes can fetch it")
_OLDEST_PYTHON = (3, 11)


class RayJobsBackend(RemoteBackend[RayCluster]):
    """The backend of `cluster=ray`. It connects on first use."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        name = self.cluster.job_name
        if name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise ConfigError(f"cluster.job_name={name}: use up to 100 letters, digits, dots and dashes.")

    def capacity(self) -> Capacity:
        return described_capacity(self.config) or self._live_capacity

    def route(self) -> MlflowRoute:
        return find_route(self.config, self.cluster, DevCluster.at(self._api.address))

    def dry_run(self, job: NewJob, plan: str) -> None:
        self._pack(job)
        log.info(plan)

    def submit(self, job: NewJob) -> RayJobHandle:
        api, cluster = self._api, self.cluster
        if isinstance(job.workload, Demand):
            self._require_room(job.workload)
        archive = self._pack(job)
        name, runtime_env = bundle.job_name(self.config, cluster), bundle.runtime_env(cluster)
        if cluster.job_name and any(each["submission_id"] == name for each in api.jobs()):
            raise ConfigError(
                f"cluster.job_name={name}: the cluster already has such a job. Choose another name."
            )
        if (dev := DevCluster.at(api.address)) and dev.target == "local":
            # That Ray has a home folder of its own, and a user's env may look for things in the real one.
            runtime_env["env_vars"].setdefault("HOME", str(Path.home()))
        submission = {
            "submission_id": name,
            "entrypoint": ENTRYPOINT,
            "entrypoint_num_cpus": job.driver.cpus,
            "entrypoint_num_gpus": job.driver.gpus,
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

    def attach(self, name: str) -> RayJobHandle:
        try:
            self._api.job(name)
        except NotFound:
            raise ConfigError(
                f"{self._api.shown} has no job {name}. List them with `rlops cluster jobs`."
            ) from None
        return RayJobHandle(self._api, name)

    def list_jobs(self) -> list[ListedJob]:
        return [
            ListedJob(datetime.fromtimestamp(job["start_time"] / 1000), job["status"], job["submission_id"])
            for job in self._api.jobs()
        ]

    @cached_property
    def _api(self) -> JobsApi:
        address = _find_address(self.cluster.address)
        # The dev cluster's token goes to no other cluster.
        dev = DevCluster.at(address)
        api = JobsApi(address, dev.token if dev else users_token())
        api.check_access()
        return api

    @cached_property
    def _live_capacity(self) -> Capacity:
        """The cluster's nodes, if it can run rlops. The largest comes first, as the driver can have it."""
        _require_versions(self._api)
        found, setting = self._api.nodes(), self.cluster.autoscaling
        nodes = sorted((node_of(node["resources_total"]) for node in found), key=lambda n: (-n.gpus, -n.cpus))
        managed = any("ray.io/node-group" in (node["labels"] or {}) for node in found)
        live = Capacity(tuple(nodes), managed if setting == "auto" else setting)
        # A driver that asks for a GPU makes the autoscaler bring a node for it.
        awaits_gpu = live.elastic and not live.gpus and self.config.gpu.name not in ("none", "auto")
        return ON_DEMAND if awaits_gpu else live

    def _require_room(self, demand: Demand) -> None:
        live, where = self._live_capacity, self._api.shown
        if not live.elastic and demand.gpus > live.gpus:
            raise ConfigError(f"device=cuda: the cluster at {where} has no GPU. Use device=cpu.")
        if not live.elastic and demand.cpus > (largest := max((node.cpus for node in live.nodes), default=0)):
            raise ConfigError(
                f"workers x threads comes to {demand.cpus} cores on one node, and the largest at {where} has "
                f"{largest:g}. Lower workers or threads."
            )

    def _pack(self, job: NewJob) -> bytes:
        environment = job.mlflow.environment(credentials=True) | job.mlflow.shown()
        request = replace(job.request, environment=environment, elastic=self._live_capacity.elastic)
        archive = bundle.pack(job.code, request, _LIMIT)
        log.info(bundle.describe_upload(job.code, archive))
        return archive


def _find_address(address: str | None) -> str:
    """Returns `cluster.address`, else an http RAY_ADDRESS, else the dev cluster's."""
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


def _require_versions(api: JobsApi) -> None:
    versions = api.versions()
    require_same_ray(versions["rayVersion"], f"The cluster at {api.shown}")
    if tuple(map(int, versions["pythonVersion"].split(".")[:2])) < _OLDEST_PYTHON:
        raise ConfigError(
            f"The cluster at {api.shown} runs Python {versions['pythonVersion']}, and rlops needs 3.11+."
        )
