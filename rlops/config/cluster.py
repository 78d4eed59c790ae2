"""The keys of the `cluster` group. conf/cluster/ holds their defaults and meanings."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlops.config.types import Count, NonNegative, Positive, Whole, section

# The Makefile, docker/ and k8s/ name it too. Its CUDA build adds the suffix.
DEFAULT_IMAGE = "rlops:0.1.0"
CUDA_SUFFIX = "-cuda"


@section
class NodeConfig:
    cpus: Positive
    gpus: Whole = 0
    count: Count = 1


def _no_address(value: Any) -> None:
    if value is not None:
        raise ValueError("it is read only by cluster=ray, so remove it or choose that")


@section
class _Common:
    address: Annotated[str | None, BeforeValidator(_no_address)]
    nodes: list[NodeConfig]
    wait_s: NonNegative
    max_jobs: Count | None = None


@section
class LocalCluster(_Common):
    name: Literal["local"]


@section
class RemoteCluster(_Common):
    job_name: str | None = None
    detach: bool = False
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)
    env_vars: dict[str, str] = field(default_factory=dict)
    tracking_uri: str | None = None


@section
class RayCluster(RemoteCluster):
    name: Literal["ray"]
    address: str | None
    autoscaling: bool | Literal["auto"] = "auto"


@section
class Toleration:
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


@section
class KubeRayCluster(RemoteCluster):
    name: Literal["kuberay"]
    context: str | None = None
    namespace: str = "rlops"
    ray_cluster: str | None = None
    image: str = DEFAULT_IMAGE
    gpu_image: str | None = None
    pull_secrets: list[str] = field(default_factory=list)
    env_from: list[str] = field(default_factory=list)
    service_account: str | None = None
    pod_cpus: Count = 4
    memory_gb_per_cpu: Positive = 2
    node_selector: dict[str, str] = field(default_factory=dict)
    gpu_node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Toleration] = field(default_factory=list)
    queue: str | None = None
    deadline_s: Count | None = None
    retries: Whole = 0
    keep_s: Whole | None = 60


ClusterConfig = Annotated[LocalCluster | RayCluster | KubeRayCluster, Field(discriminator="name")]
