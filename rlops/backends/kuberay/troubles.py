"""Why a RayJob is stuck or died, from what Kubernetes says about its pods."""

from collections.abc import Collection, Iterator

from rlops.backends.kuberay.pods import Manifest

_PULL = (
    "cannot pull its image. Push it where the cluster can reach it, and check cluster.image, "
    "cluster.gpu_image and cluster.pull_secrets"
)
_CONTAINER = {
    "ErrImagePull": _PULL,
    "ImagePullBackOff": _PULL,
    "InvalidImageName": _PULL,
    "ErrImageNeverPull": _PULL,
    "CreateContainerConfigError": "cannot be set up. Check that the Secrets in cluster.env_from exist",
    "CrashLoopBackOff": "keeps crashing. See `kubectl logs`",
    "OOMKilled": "ran out of memory. Raise cluster.memory_gb_per_cpu, or use fewer slots",
}


def pod_troubles(pod: Manifest) -> Iterator[str]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if status.get("reason") == "Evicted":
        yield f"the pod {name} was evicted: {status.get('message', '')}"
    for condition in status.get("conditions", []):
        if condition.get("reason") == "Unschedulable":
            yield (
                f"the pod {name} is unschedulable: {condition.get('message', '')} Unless nodes are coming, "
                "lower cluster.pod_cpus, or check cluster.node_selector and cluster.tolerations."
            )
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        for state in (*container.get("state", {}).values(), *container.get("lastState", {}).values()):
            if explanation := _CONTAINER.get(state.get("reason")):
                yield f"the pod {name} ({container['image']}) {explanation}."


def event_troubles(warnings: list[Manifest], names: Collection[str]) -> Iterator[str]:
    """A pod that was never created, or an invalid RayCluster, shows only as an event."""
    for event in warnings:
        about = event["involvedObject"]
        if about.get("name") in names and about.get("kind") != "Pod":
            yield f"{about.get('kind')} {about['name']}: {event.get('reason')}: {event.get('message')}"
