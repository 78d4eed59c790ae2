"""TARGET=kind: a Kubernetes cluster in a container, with the operator and the image."""

import json

from rlops.backends.dev_cluster import host, kuberay
from rlops.backends.dev_cluster.options import Options
from rlops.backends.record import Record, remember, state_folder
from rlops.config.schema import DEFAULT_IMAGE
from rlops.errors import ConfigError

_NAME = "rlops"


def start(record: Record, options: Options, again: bool) -> None:
    host.require_tools("kind", "kind", "docker", "kubectl", "helm")
    if not host.succeeds("docker", "info"):
        raise ConfigError("TARGET=kind needs a running Docker. Start it, or use TARGET=local.")
    if not again:
        host.require_free_ports(record)
    image = options.image or DEFAULT_IMAGE
    host.ensure_image("docker", image)
    record.context = f"kind-{_NAME}"
    if _NAME not in host.output("kind", "get", "clusters").split():
        record.owns_kind_cluster = True
        remember(record)
        _create()
    host.run("kind", "load", "docker-image", image, f"--name={_NAME}")
    host.run(*kuberay.INSTALL_OPERATOR, f"--kube-context={record.context}")
    kuberay.deploy(record, kuberay.render("kind", options.image), options.wait_s)


def stop(record: Record) -> str:
    if not record.owns_kind_cluster:
        return kuberay.stop(record)
    host.end_processes(record)
    host.run("kind", "delete", "cluster", f"--name={_NAME}")
    return str(state_folder() / "kind-mlflow")


def _create() -> None:
    runs = state_folder() / "kind-mlflow"
    runs.mkdir(exist_ok=True)
    # The pod writes here as another user. The folder above it keeps everyone else out.
    runs.chmod(0o777)
    mount = {"hostPath": str(runs), "containerPath": "/rlops-mlflow"}
    nodes = [{"role": "control-plane", "extraMounts": [mount]}]
    config = state_folder() / "kind.yaml"
    config.write_text(json.dumps({"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": nodes}))
    host.run("kind", "create", "cluster", f"--name={_NAME}", f"--config={config}", "--wait=5m")
