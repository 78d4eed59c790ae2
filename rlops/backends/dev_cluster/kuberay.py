"""TARGET=kuberay: an overlay from k8s/ on a cluster that has the operator, reached by port-forwarding."""

import base64
import json
from pathlib import Path

import yaml

from rlops.backends.dev_cluster import host
from rlops.backends.dev_cluster.health import healthy
from rlops.backends.dev_cluster.options import Options
from rlops.backends.record import Record, remember
from rlops.config.schema import CUDA_SUFFIX, DEFAULT_IMAGE
from rlops.errors import ConfigError, Failure

NAMESPACE = "rlops"
INSTALL_OPERATOR = (
    *("helm", "upgrade", "--install", "kuberay-operator", "kuberay-operator", "--version=1.7.0"),
    *("--repo=https://ray-project.github.io/kuberay-helm", "--namespace=kuberay-system"),
    *("--create-namespace", "--wait"),
)
# They hold the runs.
_KEPT = ("Namespace", "PersistentVolume", "PersistentVolumeClaim")


def start(record: Record, options: Options, again: bool) -> None:
    host.require_tools("kuberay", "kubectl")
    if not options.context:
        raise ConfigError("TARGET=kuberay needs CONTEXT=NAME, one of `kubectl config get-contexts`.")
    record.context = options.context
    manifests = render(options.overlay or "dev", options.image)
    try:
        kinds = _kubectl(record, "api-resources", "--api-group=ray.io", "--output=name")
    except Failure as error:
        raise ConfigError(f"CONTEXT={record.context} does not answer. {error}") from None
    if "rayclusters.ray.io" not in kinds:
        raise ConfigError(
            f"CONTEXT={record.context} has no KubeRay. Install it: {' '.join(INSTALL_OPERATOR)}"
        )
    deploy(record, manifests, options.wait_s)


def stop(record: Record) -> str:
    host.end_processes(record)
    if record.created:
        _kubectl(record, "delete", "--ignore-not-found", *record.created)
    return f"MLflow's storage in the namespace {NAMESPACE}"


def render(overlay: str, image: str | None) -> str:
    """The manifests of one of k8s/overlays, or of the user's own overlay folder."""
    overlays = host.checkout() / "k8s/overlays"
    folder = overlays / overlay if (overlays / overlay).is_dir() else Path(overlay).expanduser()
    if not folder.is_dir():
        known = ", ".join(sorted(each.name for each in overlays.iterdir()))
        raise ConfigError(f"OVERLAY={overlay}: choose from {known}, or name a Kustomize folder.")
    objects = list(yaml.safe_load_all(host.output("kubectl", "kustomize", str(folder))))
    text = "\n".join(map(json.dumps, objects))
    if image:
        for suffix in ("", CUDA_SUFFIX):
            text = text.replace(json.dumps(DEFAULT_IMAGE + suffix), json.dumps(image + suffix))
    return text


def deploy(record: Record, manifests: str, wait_s: float) -> None:
    host.end_processes(record)
    host.require_free_ports(record)
    present = _names(_kubectl(record, "get", "-f-", "--ignore-not-found", "-ojson", feed=manifests))
    wanted = {_name(json.loads(line)) for line in manifests.splitlines()}
    new = {name for name in wanted - present if name.partition("/")[0] not in _KEPT}
    record.created = sorted(new.union(record.created))
    remember(record)
    print(_kubectl(record, "apply", "--validate=strict", "-f-", feed=manifests), end="", flush=True)
    try:
        for wait in (
            ("wait", "raycluster/rlops", "--for=condition=HeadPodReady"),
            ("rollout", "status", "deployment/mlflow"),
        ):
            _kubectl(record, *wait, f"--timeout={wait_s:g}s")
    except Failure as error:
        look = f"kubectl --context {record.context} --namespace {NAMESPACE} get pods,events"
        raise Failure(f"The cluster is not ready. See why with `{look}`.\n{error}") from None
    token = _kubectl(record, "get", "secret/rlops", "--output=jsonpath={.data.auth_token}")
    record.token = base64.b64decode(token).decode()
    remember(record)
    forwards = {"rlops-head-svc": f"{record.dashboard_port}:8265", "mlflow": f"{record.mlflow_port}:5000"}
    processes = {
        service: host.spawn(record, service, _command(record, "port-forward", f"service/{service}", ports))
        for service, ports in forwards.items()
    }
    host.wait_until(lambda: healthy(record), "The forwarded ports do not answer", wait_s, processes)


def _name(manifest: dict) -> str:
    return f"{manifest['kind']}/{manifest['metadata']['name']}"


def _names(listing: str) -> set[str]:
    found = json.loads(listing) if listing.strip() else {"items": []}
    return set(map(_name, found.get("items", [found])))


def _command(record: Record, *arguments: str) -> tuple[str, ...]:
    return ("kubectl", f"--context={record.context}", f"--namespace={NAMESPACE}", *arguments)


def _kubectl(record: Record, *arguments: str, feed: str | None = None) -> str:
    return host.output(*_command(record, *arguments), feed=feed)
