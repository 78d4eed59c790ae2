"""The pod templates of a RayJob. Each passes Pod Security `restricted`, with a read-only root."""

import math
from dataclasses import asdict
from typing import Any

from rlops.backends.kuberay.sizing import PodSize
from rlops.config.schema import CUDA_SUFFIX, KubeRayCluster

Manifest = dict[str, Any]

JOB_LABEL = "rlops/job"
# The network policies in k8s/base select by it.
COMPONENT_LABEL = "app.kubernetes.io/component"
CODE_FILE = "code.zip"
GPU = "nvidia.com/gpu"

_CLUSTERS_MLFLOW = "http://mlflow:5000"
_FOLDERS = {"tmp": "/tmp", "home": "/home/rlops"}
# What Ray's own processes take on a node, in GiB, and what the head's and CUDA's add.
_RAY_GB, _HEAD_GB, _CUDA_GB = 2, 2, 4
# The operator runs it before `ray start`. With this file, Ray asks no cloud metadata address.
_NO_METADATA_PROBE = "echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml"


def ray_group(cluster: KubeRayCluster, name: str, size: PodSize, head: bool) -> Manifest:
    gigabytes = size.cpus * cluster.memory_gb_per_cpu + _RAY_GB + _HEAD_GB * head + _CUDA_GB * size.gpus
    memory_mib = math.ceil(gigabytes * 1024)
    shm_mib = memory_mib // 4
    resources = {"cpu": str(size.cpus), "memory": f"{memory_mib}Mi"} | (
        {GPU: str(size.gpus)} if size.gpus else {}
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


def submitter(cluster: KubeRayCluster, name: str, config_maps: list[str]) -> Manifest:
    """It joins the parts of the code; the operator's `ray job submit` then uploads that to every node."""
    resources = {"cpu": "500m", "memory": "1Gi"}
    folders = _FOLDERS | {"job": "/job"}
    container = _container("submitter", cluster.image, resources, folders) | {"workingDir": "/job"}
    join = _container("code", cluster.image, resources, folders | {"parts": "/job/parts"}) | {
        "workingDir": "/job",
        "command": ["bash", "-c", f"cat parts/* >{CODE_FILE}"],
    }
    parts = {
        "name": "parts",
        "projected": {"sources": [{"configMap": {"name": each}} for each in config_maps]},
    }
    template = _template(cluster, name, "submitter", container, [{"name": "job", "emptyDir": {}}, parts])
    template["spec"] |= {"initContainers": [join], "restartPolicy": "Never"}
    return template


def present(fields: Manifest) -> Manifest:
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
    tolerations = [present(asdict(each)) for each in cluster.tolerations]
    if gpu:
        tolerations.append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})
    spec = {
        "serviceAccountName": cluster.service_account,
        "automountServiceAccountToken": None if cluster.service_account else False,
        # They would set MLFLOW_PORT and the like, which MLflow reads as its own options.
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
        "containers": [present(container)],
        "volumes": [*({"name": folder, "emptyDir": {}} for folder in _FOLDERS), *volumes],
    }
    return {"metadata": {"labels": {JOB_LABEL: name, COMPONENT_LABEL: component}}, "spec": present(spec)}
