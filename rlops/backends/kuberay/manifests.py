"""A plan and its code as a RayJob and the ConfigMaps that it reads."""

import base64
import hashlib
import json
from importlib import metadata

import yaml

from rlops.backends import bundle
from rlops.backends.kuberay import pods
from rlops.backends.kuberay.pods import Manifest, present
from rlops.backends.kuberay.sizing import size_pods
from rlops.backends.request import ENTRYPOINT
from rlops.backends.site import driver_reservation
from rlops.config.schema import KubeRayCluster
from rlops.plan.model import Plan

# As base64, a part fits in the annotation that `kubectl apply` keeps, which holds 256 KiB.
_PART_BYTES = 180 * 1024


def build(cluster: KubeRayCluster, name: str, plan: Plan, archive: bytes) -> tuple[Manifest, list[Manifest]]:
    parts = _config_maps(cluster, name, archive)
    driver = driver_reservation(plan)
    spec = {
        "entrypoint": ENTRYPOINT,
        "entrypointNumCpus": driver.cpus or None,
        "entrypointNumGpus": driver.gpus or None,
        # JSON is YAML that no reader takes for anything but what was written.
        "runtimeEnvYAML": json.dumps(bundle.runtime_env(cluster) | {"working_dir": pods.CODE_FILE}),
        "submissionMode": "K8sJobMode",
        "activeDeadlineSeconds": cluster.deadline_s,
        "submitterPodTemplate": pods.submitter(cluster, name, [part["metadata"]["name"] for part in parts]),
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
    about["labels"] |= present({"kueue.x-k8s.io/queue-name": cluster.queue})
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": about, "spec": present(spec)}, parts


def as_yaml(manifests: list[Manifest]) -> str:
    # Through JSON, so that nothing is written as an alias.
    return yaml.safe_dump_all(json.loads(json.dumps(manifests)), sort_keys=False, explicit_start=True)


def _own_cluster(cluster: KubeRayCluster, name: str, plan: Plan) -> Manifest:
    head, workers = size_pods(plan, cluster.pod_cpus)
    groups = [
        {
            "groupName": f"cpu{size.cpus}-gpu{size.gpus}",
            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), count),
            **pods.ray_group(cluster, name, size, head=False),
        }
        for size, count in workers.items()
    ]
    return present(
        {
            # Without the version, the operator gives the pods no token.
            "rayVersion": metadata.version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": {"serviceType": "ClusterIP", **pods.ray_group(cluster, name, head, head=True)},
            "workerGroupSpecs": groups,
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
    return {"name": name, "namespace": cluster.namespace, "labels": {pods.JOB_LABEL: job}}
