"""cluster=kuberay: a job as a RayJob on Kubernetes."""

import logging
import shlex
from datetime import datetime

from rlops.backends import bundle
from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.jobs_api import NotFound, Unreachable
from rlops.backends.kuberay import manifests, validation
from rlops.backends.kuberay.api import KubernetesApi
from rlops.backends.kuberay.status import KubeRayJobHandle
from rlops.backends.ray_cluster import ON_DEMAND, require_same_ray
from rlops.backends.remote import MlflowRoute, find_route
from rlops.backends.request import JobRequest
from rlops.config.schema import Config, KubeRayCluster
from rlops.errors import ConfigError
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, described_capacity
from rlops.plan.planner import make_plan

log = logging.getLogger(__name__)

# The code travels in ConfigMaps, which etcd has to hold.
_LIMIT = bundle.UploadLimit(8 * bundle.MIB, "put it in the image, or use cluster=ray, which takes 100 MiB")


def start(
    config: Config, key: str, search: bundle.SearchUpload | None = None
) -> tuple[KubeRayJobHandle, str | None] | None:
    """Create a RayJob. Returns it and this machine's address for its MLflow; None for a dry run."""
    cluster = _section(config)
    validation.check(cluster)
    plan = make_plan(config, capacity(config))
    code, mlflow = bundle.CodeUpload(cluster.include, cluster.exclude), route(config)
    request = JobRequest(
        key,
        config=bundle.portable_config(config, code, mlflow.launcher),
        environment=mlflow.environment(credentials=False),
        elastic=True,
        sized_for_plan=not cluster.ray_cluster,
        search=search.portable(code, mlflow.launcher) if search else None,
    )
    validation.check_no_secrets(request)
    archive = bundle.pack(code, request, _LIMIT)
    name = bundle.job_name(config, cluster)
    job, parts = manifests.build(cluster, name, search.plans if search else plan, archive)
    if config.dry_run:
        # As a warning it goes to standard error, which leaves standard output for `kubectl apply`.
        log.warning(f"a dry run.\n{describe_plan(config, plan)}\n{bundle.describe_upload(code, archive)}")
        log.info(manifests.as_yaml([job, *parts]).removesuffix("\n"))
        return None
    api = _connect(cluster)
    try:
        _check_existing_cluster(api, cluster)
        log.info(bundle.describe_upload(code, archive))
        api.create(job, parts)
    except Unreachable as error:
        raise ConfigError(f"{error} Check cluster.context.") from None
    log.info(f"Created the RayJob {name} in the namespace {cluster.namespace}")
    return KubeRayJobHandle(api, name, _arguments(cluster, name), cluster.wait_s), mlflow.launcher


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
    jobs = []
    for job in _connect(_section(config)).jobs():
        states = filter(None, map(job.get("status", {}).get, ("jobDeploymentStatus", "jobStatus")))
        created = datetime.fromisoformat(job["metadata"]["creationTimestamp"]).astimezone()
        jobs.append((job["metadata"]["name"], " ".join(states) or "New", created))
    return jobs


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
