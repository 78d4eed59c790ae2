"""What the operator or a kubelet would reject only after the API server had accepted the RayJob."""

import re
from dataclasses import asdict

from rlops.backends import bundle
from rlops.backends.request import JobRequest
from rlops.config.schema import KubeRayCluster
from rlops.config.secrets import redact
from rlops.config.tree import Tree, dotted, leaves, setting
from rlops.errors import ConfigError

_LABEL_NAME = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_LONGEST = {"job_name": 47, "ray_cluster": 53}
# An existing RayCluster has its pods already, and the operator neither retries nor suspends a job on one.
_OWN_CLUSTER_ONLY = (
    *("gpu_image", "env_from", "pod_cpus", "memory_gb_per_cpu", "gpu_node_selector"),
    *("queue", "retries", "keep_s"),
)


def check(cluster: KubeRayCluster) -> None:
    _check_names(cluster)
    _check_scheduling(cluster)
    _check_runtime_env(cluster)
    if cluster.ray_cluster:
        default = KubeRayCluster(name="kuberay", address=None, nodes=[], wait_s=0)
        for key in _OWN_CLUSTER_ONLY:
            if getattr(cluster, key) != getattr(default, key):
                raise _invalid(
                    cluster, key, "it cannot apply to an existing cluster. Remove it or cluster.ray_cluster"
                )
    for key in ("retries", "deadline_s", "keep_s"):
        # The API server stores a larger one, which the operator then cannot read.
        if (getattr(cluster, key) or 0) >= 2**31:
            raise _invalid(cluster, key, f"the most that Kubernetes takes is {2**31 - 1}")
    if cluster.queue and cluster.keep_s is None:
        raise _invalid(cluster, "queue", "a queued job must give its cluster back, so set cluster.keep_s")


def check_no_secrets(request: JobRequest) -> None:
    for config in (request.config or {}, *(request.search["jobs"] if request.search else ())):
        _require_no_secret({**config, **request.environment})


def _require_no_secret(data: Tree) -> None:
    masked = dict(leaves(redact(data)))
    if keys := [dotted(path) for path, value in leaves(data) if masked.get(path) != value]:
        raise ConfigError(
            f"{keys[0]} holds a secret, and cluster=kuberay keeps the config in a ConfigMap. Put it in a "
            "Kubernetes Secret, name that in cluster.env_from, and read it from the environment."
        )


def _check_names(cluster: KubeRayCluster) -> None:
    for key, longest in _LONGEST.items():
        name = getattr(cluster, key)
        if name is not None and not (
            len(name) <= longest and re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", name)
        ):
            rule = f"use up to {longest} lowercase letters, digits and inner dashes, starting with a letter"
            raise _invalid(cluster, key, rule)
    for key in ("namespace", "service_account", "queue", "pull_secrets", "env_from"):
        for _, name in leaves(getattr(cluster, key)):
            if name is not None and not re.fullmatch(_OBJECT_NAME, name):
                raise _invalid(
                    cluster, key, "a Kubernetes name has only lowercase letters, digits, dots and dashes"
                )
    for key in ("image", "gpu_image"):
        if (image := getattr(cluster, key)) is not None and not re.fullmatch(r"[\w./:@-]+", image, re.ASCII):
            raise _invalid(cluster, key, "name an image, as in registry.example/rlops:0.1.0")


def _check_scheduling(cluster: KubeRayCluster) -> None:
    for key in ("node_selector", "gpu_node_selector"):
        if not all(_is_label(name, value) for name, value in getattr(cluster, key).items()):
            raise _invalid(cluster, key, "a label has up to 63 letters, digits, dots and dashes on each side")
    for each in cluster.tolerations:
        valid = _is_label(each.key or "any", each.value or "")
        if not valid or (each.value if each.operator == "Exists" else not each.key):
            raise _invalid(
                cluster, "tolerations", "give each a key and a value, or operator: Exists and no value"
            )


def _check_runtime_env(cluster: KubeRayCluster) -> None:
    for path, text in leaves(bundle.runtime_env(cluster)):
        if re.search("[$`]", text + dotted(path)):
            remedy = "the operator passes it through a shell, which would expand $ and `. Put it in the image"
            raise _invalid(
                cluster, path[0], remedy + (" or in cluster.env_from" if path[0] == "env_vars" else "")
            )


def _is_label(name: str, value: str) -> bool:
    return bool(
        re.fullmatch(f"({_OBJECT_NAME}/)?{_LABEL_NAME}", name, re.ASCII)
        and re.fullmatch(f"({_LABEL_NAME})?", value, re.ASCII)
    )


def _invalid(cluster: KubeRayCluster, key: str, problem: str) -> ConfigError:
    return ConfigError(f"{setting(f'cluster.{key}', asdict(cluster)[key])}: {problem}.")
