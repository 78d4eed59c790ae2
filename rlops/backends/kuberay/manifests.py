"""A plan and its code as a RayJob and the ConfigMaps that it reads.

Every pod passes Pod Security `restricted`, with a read-only root.
"""

import base64
import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from importlib import metadata
from operator import or_
from typing import Any

import yaml

from rlops.backends import bundle
from rlops.backends.ray_cluster import ON_DEMAND_TRIALS, driver_reservation, trial_reservation
from rlops.backends.request import ENTRYPOINT
from rlops.config.schema import CUDA_SUFFIX, KubeRayCluster
from rlops.plan.model import Bundle, Plan
from rlops.plan.processes import WHOLE, Demand, units

Manifest = dict[str, Any]

JOB_LABEL = "rlops/job"
# The network policies in k8s/base select pods by this label.
COMPONENT_LABEL = "app.kubernetes.io/component"

_CODE_FILE = "code.zip"
_GPU = "nvidia.com/gpu"
# As base64, a part fits in the annotation that `kubectl apply` keeps, which holds 256 KiB.
_PART_BYTES = 180 * 1024
_CLUSTERS_MLFLOW = "http://mlflow:5000"
_FOLDERS = {"tmp": "/tmp", "home": "/home/rlops"}
# What Ray's own processes take on a node, in GiB, and what the head's and CUDA's add.
_RAY_GB, _HEAD_GB, _CUDA_GB = 2, 2, 4
# The operator runs it before `ray start`. With this file, Ray asks no cloud metadata address.
_NO_METADATA_PROBE = "echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml"
_AUTOSCALING = {
    "enableInTreeAutoscaling": True,
    "autoscalerOptions": {
        "version": "v2",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    },
}


def build(
    cluster: KubeRayCluster, name: str, plan: Plan | Sequence[Plan], archive: bytes
) -> tuple[Manifest, list[Manifest]]:
    """`plan` is that of one run, or those of a search's trials."""
    parts = _config_maps(cluster, name, archive)
    driver = driver_reservation(plan) if isinstance(plan, Plan) else Demand(0, 0)
    spec = {
        "entrypoint": ENTRYPOINT,
        "entrypointNumCpus": driver.cpus or None,
        "entrypointNumGpus": driver.gpus or None,
        # As JSON, which is valid YAML and leaves no value's type to the parser's guess.
        "runtimeEnvYAML": json.dumps(bundle.runtime_env(cluster) | {"working_dir": _CODE_FILE}),
        "submissionMode": "K8sJobMode",
        "activeDeadlineSeconds": cluster.deadline_s,
        "submitterPodTemplate": _submitter(cluster, name, [part["metadata"]["name"] for part in parts]),
    }
    if cluster.ray_cluster:
        spec["clusterSelector"] = {"ray.io/cluster": cluster.ray_cluster}
    else:
        spec |= {
            "backoffLimit": cluster.retries,
            "shutdownAfterJobFinishes": cluster.keep_s is not None,
            "ttlSecondsAfterFinished": cluster.keep_s,
            "rayClusterSpec": _own_cluster(cluster, name, plan),
        }
    about = _metadata(cluster, name, name)
    about["labels"] |= _without_empty({"kueue.x-k8s.io/queue-name": cluster.queue})
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": about,
        "spec": _without_empty(spec),
    }, parts


def as_yaml(manifests: list[Manifest]) -> str:
    # Through JSON, so that nothing is written as an alias.
    return yaml.safe_dump_all(json.loads(json.dumps(manifests)), sort_keys=False, explicit_start=True)


def _own_cluster(cluster: KubeRayCluster, name: str, plan: Plan | Sequence[Plan]) -> Manifest:
    if isinstance(plan, Plan):
        head, fewest = size_pods(plan, cluster.pod_cpus)
        most = fewest
    else:
        head, fewest, most = _size_search(cluster, plan)
    groups = [
        {
            "groupName": f"cpu{size.cpus}-gpu{size.gpus}",
            **dict.fromkeys(("replicas", "minReplicas"), fewest[size]),
            "maxReplicas": count,
            **_ray_group(cluster, name, size, head=False),
        }
        for size, count in most.items()
    ]
    head_group = _ray_group(cluster, name, head, head=True)
    if most != fewest:
        # The autoscaler runs in the head's pod, and calls the Kubernetes API.
        head_group["template"]["spec"].pop("automountServiceAccountToken", None)
    return _without_empty(
        {
            # Without the version, the operator gives the pods no token.
            "rayVersion": metadata.version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": {"serviceType": "ClusterIP", **head_group},
            "workerGroupSpecs": groups,
            **(_AUTOSCALING if most != fewest else {}),
        }
    )


def _config_maps(cluster: KubeRayCluster, name: str, archive: bytes) -> list[Manifest]:
    digest = hashlib.sha256(archive).hexdigest()[:8]
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": _metadata(cluster, name, f"{name}-{digest}-{index}"),
            "immutable": True,
            "binaryData": {f"{index:03}": base64.b64encode(archive[start : start + _PART_BYTES]).decode()},
        }
        for index, start in enumerate(range(0, len(archive), _PART_BYTES))
    ]


def _metadata(cluster: KubeRayCluster, job: str, name: str) -> Manifest:
    return {"name": name, "namespace": cluster.namespace, "labels": {JOB_LABEL: job}}


@dataclass(frozen=True)
class PodSize:
    """The CPUs and GPUs that a pod requests."""

    cpus: int
    gpus: int
    ray_cpus: int
    """Those that Ray may hand out. The rest are the driver's."""


@dataclass
class _PodLoad:
    """What has been packed into one pod so far, in Ray's units."""

    cpus: int = 0
    gpus: int = 0

    def fits(self, actor: Bundle, pod_cpus: int) -> bool:
        if actor.gpus:
            # GPUs are what costs, so a GPU pod grows by as many CPUs as the actors on its GPU need.
            return self.gpus > 0 and self.gpus + units(actor.gpus) <= WHOLE
        return not self.gpus and self.cpus + units(actor.cpus) <= pod_cpus * WHOLE


def size_pods(plan: Plan, pod_cpus: int) -> tuple[PodSize, Counter[PodSize]]:
    """The head, and how many workers of each size."""
    driver = driver_reservation(plan)
    head = _PodLoad(units(driver.cpus), units(driver.gpus))
    workers: list[_PodLoad] = []
    for actor in sorted(plan.bundles, key=lambda each: (-each.gpus, -each.cpus)):
        candidates = [head, *workers] if actor.gpus else workers
        if not (load := next((each for each in candidates if each.fits(actor, pod_cpus)), None)):
            workers.append(load := _PodLoad())
        load.cpus += units(actor.cpus)
        load.gpus += units(actor.gpus)
    unreserved = math.ceil(plan.driver_cpus - driver.cpus)
    return _size(head, unreserved), Counter(_size(load, 0) for load in workers)


def _size_search(
    cluster: KubeRayCluster, plans: Sequence[Plan]
) -> tuple[PodSize, Counter[PodSize], Counter[PodSize]]:
    """The head, which runs only the search, and the fewest and the most workers of each size.

    The operator starts a job only when its first pods all run, so those are for one trial alone.
    """
    each: list[Counter[PodSize]] = []
    for plan in plans:
        bundles = tuple(Bundle("worker", 0, need.cpus, need.gpus) for need in trial_reservation(plan))
        each.append(size_pods(replace(plan, bundles=bundles, driver_gpus=0), cluster.pod_cpus)[1])
    # Kueue admits a cluster of one size, for good.
    at_once = cluster.max_jobs or (1 if cluster.queue else ON_DEMAND_TRIALS)
    most = Counter({size: count * at_once for size, count in reduce(or_, each).items()})
    return PodSize(1, 0, 0), most if cluster.queue else each[0], most


def _size(load: _PodLoad, unreserved_cpus: int) -> PodSize:
    ray_cpus = math.ceil(load.cpus / WHOLE)
    return PodSize(ray_cpus + unreserved_cpus, math.ceil(load.gpus / WHOLE), ray_cpus)


def _ray_group(cluster: KubeRayCluster, name: str, size: PodSize, head: bool) -> Manifest:
    gigabytes = size.cpus * cluster.memory_gb_per_cpu + _RAY_GB + _HEAD_GB * head + _CUDA_GB * size.gpus
    memory_mib = math.ceil(gigabytes * 1024)
    shm_mib = memory_mib // 4
    resources = {"cpu": str(size.cpus), "memory": f"{memory_mib}Mi"} | (
        {_GPU: str(size.gpus)} if size.gpus else {}
    )
    image = (cluster.gpu_image or cluster.image + CUDA_SUFFIX) if size.gpus else cluster.image
    container = _container("ray", image, resources, _FOLDERS | {"shm": "/dev/shm"}) | {
        "command": [_NO_METADATA_PROBE] if head else None,
        "env": [{"name": "MLFLOW_TRACKING_URI", "value": _CLUSTERS_MLFLOW}],
        "envFrom": [{"secretRef": {"name": secret}} for secret in cluster.env_from],
    }
    shm = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{shm_mib}Mi"}}
    return {
        "rayStartParams": {
            "num-cpus": str(size.ray_cpus),
            "object-store-memory": str(shm_mib * 2**20 * 4 // 5),
        },
        "template": _template(cluster, name, "ray", container, [shm], gpu=bool(size.gpus)),
    }


def _submitter(cluster: KubeRayCluster, name: str, config_maps: list[str]) -> Manifest:
    """The pod that joins the zip's parts. The operator's `ray job submit` then uploads that to every node."""
    resources = {"cpu": "500m", "memory": "1Gi"}
    folders = _FOLDERS | {"job": "/job"}
    container = _container("submitter", cluster.image, resources, folders) | {"workingDir": "/job"}
    join = _container("code", cluster.image, resources, folders | {"parts": "/job/parts"}) | {
        "workingDir": "/job",
        "command": ["bash", "-c", f"cat parts/* >{_CODE_FILE}"],
    }
    parts = {
        "name": "parts",
        "projected": {"sources": [{"configMap": {"name": each}} for each in config_maps]},
    }
    template = _template(cluster, name, "submitter", container, [{"name": "job", "emptyDir": {}}, parts])
    template["spec"] |= {"initContainers": [join], "restartPolicy": "Never"}
    return template


def _without_empty(fields: Manifest) -> Manifest:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _container(name: str, image: str, resources: Manifest, folders: dict[str, str]) -> Manifest:
    return {
        "name": name,
        "image": image,
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": volume, "mountPath": path} for volume, path in folders.items()],
    }


def _template(
    cluster: KubeRayCluster,
    name: str,
    component: str,
    container: Manifest,
    volumes: list[Manifest],
    gpu: bool = False,
) -> Manifest:
    tolerations = [_without_empty(asdict(each)) for each in cluster.tolerations]
    if gpu:
        tolerations.append({"key": _GPU, "operator": "Exists", "effect": "NoSchedule"})
    spec = {
        "serviceAccountName": cluster.service_account,
        "automountServiceAccountToken": None if cluster.service_account else False,
        # Service links would set MLFLOW_PORT and the like, which MLflow reads as its own options.
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": secret} for secret in cluster.pull_secrets],
        "nodeSelector": cluster.node_selector | (cluster.gpu_node_selector if gpu else {}),
        "tolerations": tolerations,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "fsGroup": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_without_empty(container)],
        "volumes": [*({"name": folder, "emptyDir": {}} for folder in _FOLDERS), *volumes],
    }
    return {
        "metadata": {"labels": {JOB_LABEL: name, COMPONENT_LABEL: component}},
        "spec": _without_empty(spec),
    }
