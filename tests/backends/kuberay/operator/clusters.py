"""A RayCluster's pods, Service and token. All of it is from raycluster_controller.go and common/pod.go."""

import copy
import math

from kubernetes.utils import parse_quantity

from tests.backends.kuberay.operator import objects

_HEAD_GROUP = "headgroup"
_PORTS = {"gcs-server": 6379, "dashboard": 8265}


def head_address(cluster, port):
    about = cluster["metadata"]
    return f"{about['name']}-head-svc.{about['namespace']}.svc.cluster.local:{_PORTS[port]}"


def shell(script, flags="-c"):
    return {"command": ["/bin/bash", flags, "--"], "args": [script]}


def variables(cluster, **values):
    """With the token, if the cluster has one."""
    found = [{"name": name, "value": value} for name, value in values.items()]
    if cluster["spec"].get("authOptions"):
        token = {"secretKeyRef": {"name": cluster["metadata"]["name"], "key": "auth_token"}}
        found += [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]
    return found


def reconcile(cluster):
    about, spec = cluster["metadata"], cluster["spec"]
    if "status" not in cluster:
        _create_companions(cluster)
    pods = objects.find("Pod", about["namespace"], f"ray.io/cluster={about['name']}")
    head = spec["headGroupSpec"] | {"groupName": _HEAD_GROUP, "replicas": 1}
    ready = {}
    for group in (head, *spec.get("workerGroupSpecs", [])):
        # One that is being deleted counts until it has gone.
        members = [pod for pod in pods if pod["metadata"]["labels"]["ray.io/group"] == group["groupName"]]
        unwanted = group.get("scaleStrategy", {}).get("workersToDelete", [])
        for pod in members:
            if _has_ended(pod) or pod["metadata"]["name"] in unwanted:
                objects.delete("Pod", about["namespace"], pod["metadata"]["name"])
        for _ in range(len(members), group["replicas"]):
            _create_pod(cluster, group)
        ready[group["groupName"]] = sum(map(_is_ready, members)) >= group["replicas"]
    condition = {"type": "HeadPodReady", "status": str(ready[_HEAD_GROUP]), "reason": "Seen", "message": ""}
    status = {"conditions": [condition | {"lastTransitionTime": about["creationTimestamp"]}]}
    status |= {"state": "ready"} if all(ready.values()) else {}
    if not status.items() <= cluster.get("status", {}).items():
        objects.patch(cluster, status=status)


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True"


def _has_ended(pod):
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", [])}
    ray_has_ended = "terminated" in states.get(pod["spec"]["containers"][0]["name"], {})
    is_final = pod["spec"]["restartPolicy"] == "Never"
    return pod["status"]["phase"] in ("Succeeded", "Failed") or (ray_has_ended and is_final)


def _create_companions(cluster):
    name = cluster["metadata"]["name"]
    objects.create(cluster, "Secret", name, stringData={"auth_token": objects.new_name("token")})
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"ray.io/cluster": name, "ray.io/node-type": "head"},
        "ports": [{"name": each, "port": port} for each, port in _PORTS.items()],
    }
    objects.create(cluster, "Service", f"{name}-head-svc", spec=service)
    if cluster["spec"].get("enableInTreeAutoscaling"):
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
            {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
        ]
        account = [{"kind": "ServiceAccount", "name": name}]
        objects.create(cluster, "ServiceAccount", name)
        objects.create(cluster, "Role", name, rules=rules)
        objects.create(cluster, "RoleBinding", name, roleRef={"kind": "Role", "name": name}, subjects=account)


def _create_pod(cluster, group):
    about, is_head = cluster["metadata"], group["groupName"] == _HEAD_GROUP
    role = "head" if is_head else "worker"
    name = objects.new_name(f"{about['name']}-{'' if is_head else group['groupName'] + '-'}{role}")
    template = copy.deepcopy(group["template"])
    spec, ray = template["spec"], template["spec"]["containers"][0]
    gcs = "127.0.0.1:6379" if is_head else head_address(cluster, "gcs-server")
    identity = {"RAY_CLUSTER_NAME": about["name"], "RAY_CLUSTER_NAMESPACE": about["namespace"]}
    own = {"RAY_ADDRESS": gcs, "RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": group["groupName"]}
    ray["env"] = [*ray.get("env", []), *variables(cluster, **identity, **own)]
    ray |= shell(_start_command(cluster, group, ray, gcs))
    health = {"httpGet": {"path": "/api/healthz", "port": 52365}, "periodSeconds": 5, "timeoutSeconds": 5}
    ray.setdefault("readinessProbe", health | {"initialDelaySeconds": 10, "failureThreshold": 10})
    ray.setdefault("livenessProbe", health | {"initialDelaySeconds": 30, "failureThreshold": 120})
    if not is_head:
        waiter = {key: ray.get(key) for key in ("image", "env", "volumeMounts", "securityContext")}
        waiter |= shell(f"until ray health-check --address {gcs} &>/dev/null; do sleep 5; done")
        spec.setdefault("initContainers", []).append(waiter | {"name": "wait-gcs-ready"})
    if cluster["spec"].get("enableInTreeAutoscaling"):
        spec["restartPolicy"] = "Never"
        if is_head:
            _add_autoscaler(cluster, spec, variables(cluster, **identity, RAY_HEAD_POD_NAME=name))
    labels = {"cluster": about["name"], "node-type": role, "group": group["groupName"], "is-ray-node": "yes"}
    metadata = template.get("metadata", {})
    metadata.setdefault("labels", {}).update({f"ray.io/{key}": value for key, value in labels.items()})
    objects.create(cluster, "Pod", name, metadata, spec=spec)


def _start_command(cluster, group, ray, gcs):
    limits = {name: math.ceil(parse_quantity(text)) for name, text in ray["resources"]["limits"].items()}
    options = {"num-cpus": limits["cpu"], "memory": limits["memory"], "dashboard-agent-listen-port": 52365}
    words = [f"--address={gcs}"]
    if group["groupName"] == _HEAD_GROUP:
        is_scaled = bool(cluster["spec"].get("enableInTreeAutoscaling"))
        words = ["--head", "--dashboard-host=0.0.0.0", *["--no-monitor"] * is_scaled]
    words += [f"--{key}={value}" for key, value in (options | group.get("rayStartParams", {})).items()]
    first = " ".join(ray.get("command", [])) or "true"
    return f"{first} && ulimit -n 65536; ray start --block {' '.join(words)}"


def _add_autoscaler(cluster, spec, environment):
    ray, about = spec["containers"][0], cluster["metadata"]
    logs = {"name": "ray-logs", "mountPath": "/tmp/ray"}
    spec["volumes"].append({"name": "ray-logs", "emptyDir": {}})
    spec["serviceAccountName"] = about["name"]
    ray["volumeMounts"].append(logs)
    ray["env"].append({"name": "RAY_enable_autoscaler_v2", "value": "true"})
    whose = f"--cluster-name {about['name']} --cluster-namespace {about['namespace']}"
    spec["containers"].append(
        {
            "name": "autoscaler",
            "image": ray["image"],
            "env": [*environment, {"name": "KUBERAY_CRD_VER", "value": "v1"}],
            "volumeMounts": [logs],
            "securityContext": cluster["spec"].get("autoscalerOptions", {}).get("securityContext"),
            **shell(f"ray kuberay-autoscaler {whose}"),
        }
    )
