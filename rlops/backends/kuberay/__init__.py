"""cluster=kuberay: a job as a RayJob on Kubernetes."""

import logging
import shlex
from dataclasses import asdict, replace
from datetime import datetime

from rlops.backends import bundle
from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.jobs_api import NotFound, Unreachable
from rlops.backends.kuberay import manifests, validation
from rlops.backends.kuberay.api import KubernetesApi
from rlops.backends.kuberay.pods import Manifest
from rlops.backends.kuberay.problems import gave_up
from rlops.backends.kuberay.sizing import Workload
from rlops.backends.kuberay.status import KubeRayJobHandle
from rlops.backends.ray_cluster import ON_DEMAND, driver_reservation, require_same_ray
from rlops.backends.rayjob_names import COMPONENT_LABEL, JOB_LABEL
from rlops.backends.remote import MlflowRoute, find_route
from rlops.backends.request import JobRequest, Submission
from rlops.config.schema import Config, KubeRayCluster
from rlops.errors import ConfigError
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, described_capacity
from rlops.plan.planner import make_plan
from rlops.plan.processes import Demand

log = logging.getLogger(__name__)

# The code travels in ConfigMaps, which etcd has to hold.
_LIMIT = bundle.UploadLimit(8 * bundle.MIB, "put it in the image, or use cluster=ray, which takes 100 MiB")
_FORWARDED = "http://127.0.0.1:5000"


def start(
    config: Config, key: str, search: bundle.SearchUpload | None = None
) -> tuple[KubeRayJobHandle, str | None] | None:
    """Create a RayJob. Returns it and this machine's address for its MLflow; None for a dry run."""
    cluster = _section(config)
    validation.check(cluster)
    plan = make_plan(config, capacity(config))
    code, mlflow = bundle.CodeUpload(cluster.include, cluster.exclude), route(config)
    request = replace(
        _request(config, key, mlflow, Demand(0, 0) if search else driver_reservation(plan)),
        config=bundle.portable_config(config, code, mlflow.launcher),
        elastic=True,
        sized_for_plan=not cluster.ray_cluster,
        search=search.portable(code, mlflow.launcher) if search else None,
    )
    job, parts, upload = _build(config, request, code, search.plans if search else plan)
    if config.dry_run:
        # As a warning it goes to standard error, which leaves standard output for `kubectl apply`.
        log.warning(f"a dry run.\n{describe_plan(config, plan)}\n{upload}")
        log.info(manifests.as_yaml([job, *parts]).removesuffix("\n"))
        return None
    return _create(config, mlflow, job, parts, upload), mlflow.launcher


def start_command(
    config: Config, key: str, command: list[str], code: bundle.CodeUpload, demand: Demand
) -> KubeRayJobHandle:
    """Create a RayJob that runs a module's `main` on one node."""
    validation.check(_section(config))
    mlflow = route(config)
    request = replace(_request(config, key, mlflow, demand), command=command)
    return _create(config, mlflow, *_build(config, request, code, demand))


def capacity(config: Config) -> Capacity:
    return described_capacity(config) or ON_DEMAND


def route(config: Config) -> MlflowRoute:
    cluster = _section(config)
    return find_route(config, cluster, _dev_cluster_of(cluster))


def attach(config: Config, name: str) -> KubeRayJobHandle:
    cluster = _section(config)
    api = _connect(cluster)
    try:
        api.job(name)
    except NotFound:
        raise ConfigError(f"The namespace {cluster.namespace} has no RayJob {name}.") from None
    return KubeRayJobHandle(api, name, _arguments(cluster, name))


def list_jobs(config: Config) -> list[tuple[str, str, datetime]]:
    """The name, status and start of each RayJob."""
    api, jobs = _connect(_section(config)), []
    failed = {
        pod["metadata"]["labels"].get(JOB_LABEL)
        for pod in api.pods(COMPONENT_LABEL, "submitter")
        if gave_up(pod)
    }
    for job in api.jobs():
        status = job.get("status", {}) | (
            {"jobStatus": "FAILED"} if job["metadata"]["name"] in failed else {}
        )
        states = filter(None, map(status.get, ("jobDeploymentStatus", "jobStatus")))
        created = datetime.fromisoformat(job["metadata"]["creationTimestamp"]).astimezone()
        jobs.append((job["metadata"]["name"], " ".join(states) or "New", created))
    return jobs


def _request(config: Config, key: str, mlflow: MlflowRoute, driver: Demand) -> JobRequest:
    cluster = _section(config)
    submission = Submission(
        bundle.runtime_env(cluster), driver.cpus, driver.gpus, cluster.retries, not cluster.ray_cluster
    )
    shown = replace(mlflow, launcher=mlflow.launcher or mlflow.job or _FORWARDED).shown()
    return JobRequest(
        key,
        environment=mlflow.environment(credentials=False) | shown,
        submission=asdict(submission),
        deadline_s=cluster.deadline_s,
        wait_s=cluster.wait_s,
    )


def _build(
    config: Config, request: JobRequest, code: bundle.CodeUpload, workload: Workload
) -> tuple[Manifest, list[Manifest], str]:
    """The RayJob, its ConfigMaps, and a line about them."""
    cluster = _section(config)
    validation.check_no_secrets(request)
    # A command's request has no config, and its variables come with the submission.
    if keys := [key for key in config.secrets.references if key.startswith("cluster.")]:
        raise validation.secret_in(keys[0])
    archive = bundle.pack(code, request, _LIMIT)
    has_other_mlflow = "MLFLOW_TRACKING_URI" in request.environment
    job, parts = manifests.build(
        cluster, bundle.job_name(config, cluster), workload, archive, has_other_mlflow
    )
    values = (
        f", with the values of {', '.join(cluster.env_vars)} in its ConfigMap" if cluster.env_vars else ""
    )
    return job, parts, bundle.describe_upload(code, archive) + values


def _create(
    config: Config, mlflow: MlflowRoute, job: Manifest, parts: list[Manifest], upload: str
) -> KubeRayJobHandle:
    cluster, name = _section(config), job["metadata"]["name"]
    api = _connect(cluster)
    try:
        _check_existing_cluster(api, cluster)
        log.info(upload)
        api.create(job, parts)
    except Unreachable as error:
        raise ConfigError(f"{error} Check cluster.context.") from None
    log.info(f"Created the RayJob {name} in the namespace {cluster.namespace}")
    if mlflow == MlflowRoute(None, None):
        where = [
            f"--namespace={cluster.namespace}",
            *([f"--context={cluster.context}"] if cluster.context else []),
        ]
        forward = shlex.join(["kubectl", *where, "port-forward", "service/mlflow", "5000"])
        log.info(f"The job's link and commands need MLflow on this machine: {forward}")
    return KubeRayJobHandle(api, name, _arguments(cluster, name), cluster.wait_s)


def _section(config: Config) -> KubeRayCluster:
    assert isinstance(config.cluster, KubeRayCluster)
    return config.cluster


def _dev_cluster_of(cluster: KubeRayCluster) -> DevCluster | None:
    dev = DevCluster.load()
    return dev if dev and dev.context and cluster.context in (None, dev.context) else None


def _connect(cluster: KubeRayCluster) -> KubernetesApi:
    dev = _dev_cluster_of(cluster)
    return KubernetesApi(dev.context if dev else cluster.context, cluster.namespace)


def _arguments(cluster: KubeRayCluster, name: str) -> str:
    context = [f"cluster.context={cluster.context}"] if cluster.context else []
    return shlex.join([name, "cluster=kuberay", f"cluster.namespace={cluster.namespace}", *context])


def _check_existing_cluster(api: KubernetesApi, cluster: KubeRayCluster) -> None:
    if not cluster.ray_cluster:
        return
    key = f"cluster.ray_cluster={cluster.ray_cluster}"
    try:
        spec = api.ray_cluster(cluster.ray_cluster)["spec"]
    except NotFound:
        raise ConfigError(f"{key}: the namespace {cluster.namespace} has no such RayCluster.") from None
    if spec.get("rayVersion"):
        require_same_ray(spec["rayVersion"], key)
