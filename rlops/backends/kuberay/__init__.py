"""cluster=kuberay: a job as a RayJob on Kubernetes."""

import shlex
import sys
import uuid
from datetime import datetime

from rlops.backends import bundle, following
from rlops.backends.jobs_api import NotFound, Unreachable
from rlops.backends.kuberay import manifests, rules
from rlops.backends.kuberay.api import Kubernetes
from rlops.backends.kuberay.watched import WatchedJob
from rlops.backends.mlflow_route import Route, find_route
from rlops.backends.ray_jobs import require_same_ray
from rlops.backends.record import Record, remembered
from rlops.backends.request import Request
from rlops.backends.site import MADE_TO_FIT
from rlops.backends.user_code import Code
from rlops.config.schema import Config, KubeRayCluster
from rlops.errors import ConfigError
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, described_capacity
from rlops.plan.planner import make_plan

# It is kept in etcd.
_LIMIT = bundle.Limit(8 * bundle.MIB, "put it in the image, or use cluster=ray, which takes 100 MiB")


def launch(config: Config) -> int:
    cluster = _section(config)
    rules.check(cluster)
    following.require_fresh_folder(config)
    plan = make_plan(config, capacity(config))
    code, mlflow = Code(cluster.include, cluster.exclude), route(config)
    request = Request(
        uuid.uuid4().hex,
        config=bundle.portable_config(config, code, mlflow.launcher),
        environment=mlflow.environment(credentials=False),
        elastic=True,
        made_to_fit=not cluster.ray_cluster,
    )
    rules.check_no_secrets(request)
    archive = bundle.pack(code, request, _LIMIT)
    name = bundle.job_name(config, cluster)
    job, parts = manifests.build(cluster, name, plan, archive)
    if config.dry_run:
        print(describe_plan(config, plan), bundle.describe_upload(code, archive), sep="\n", file=sys.stderr)
        print(manifests.as_yaml([job, *parts]), end="")
        return 0
    api = _connect(cluster)
    try:
        _check_standing_cluster(api, cluster)
        print(bundle.describe_upload(code, archive), flush=True)
        api.create(job, parts)
    except Unreachable as error:
        raise ConfigError(f"{error} Check cluster.context.") from None
    print(f"Created the RayJob {name} in the namespace {cluster.namespace}", flush=True)
    watched = WatchedJob(api, name, _arguments(cluster, name), cluster.wait_s)
    return following.see_through(watched, config, request.key, mlflow.launcher)


def capacity(config: Config) -> Capacity:
    return described_capacity(config) or MADE_TO_FIT


def route(config: Config) -> Route:
    cluster = _section(config)
    return find_route(config, cluster, _record_of(cluster))


def attach(config: Config, name: str) -> WatchedJob:
    cluster = _section(config)
    api = _connect(cluster)
    try:
        api.job(name)
    except NotFound:
        raise ConfigError(f"The namespace {cluster.namespace} has no RayJob {name}.") from None
    return WatchedJob(api, name, _arguments(cluster, name))


def list_jobs(config: Config) -> list[tuple[str, str, datetime]]:
    return [
        (
            job["metadata"]["name"],
            " ".join(filter(None, map(job.get("status", {}).get, ("jobDeploymentStatus", "jobStatus"))))
            or "New",
            datetime.fromisoformat(job["metadata"]["creationTimestamp"]).astimezone(),
        )
        for job in _connect(_section(config)).jobs()
    ]


def _section(config: Config) -> KubeRayCluster:
    assert isinstance(config.cluster, KubeRayCluster)
    return config.cluster


def _record_of(cluster: KubeRayCluster) -> Record | None:
    record = remembered()
    return record if record and record.context and cluster.context in (None, record.context) else None


def _connect(cluster: KubeRayCluster) -> Kubernetes:
    record = _record_of(cluster)
    return Kubernetes(record.context if record else cluster.context, cluster.namespace)


def _arguments(cluster: KubeRayCluster, name: str) -> str:
    context = [f"cluster.context={cluster.context}"] if cluster.context else []
    return shlex.join([name, "cluster=kuberay", f"cluster.namespace={cluster.namespace}", *context])


def _check_standing_cluster(api: Kubernetes, cluster: KubeRayCluster) -> None:
    if not cluster.ray_cluster:
        return
    key = f"cluster.ray_cluster={cluster.ray_cluster}"
    try:
        spec = api.ray_cluster(cluster.ray_cluster)["spec"]
    except NotFound:
        raise ConfigError(f"{key}: the namespace {cluster.namespace} has no such RayCluster.") from None
    if spec.get("rayVersion"):
        require_same_ray(spec["rayVersion"], key)
