"""How a cluster job and its launcher each reach the MLflow server, which is all that they share."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from rlops.backends.record import Record
from rlops.config.schema import Config, RemoteCluster
from rlops.errors import ConfigError
from rlops.tracking.destination import is_local, is_server, resolve_uri, without_credentials

_CREDENTIALS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")


@dataclass(frozen=True)
class Route:
    launcher: str | None
    """None: this machine knows no address for it."""
    job: str | None
    """None: the MLFLOW_TRACKING_URI that the nodes have."""

    def environment(self, credentials: bool) -> dict[str, str]:
        if not self.job:
            return {}
        given = {name: os.environ[name] for name in _CREDENTIALS if credentials and name in os.environ}
        return {"MLFLOW_TRACKING_URI": self.job, **given}


def find_route(config: Config, cluster: RemoteCluster, record: Record | None) -> Route:
    """`record` is the cluster from `make cluster-up`, if the job goes to that one."""
    given = (config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or "").strip()
    if not given:
        return Route(record.mlflow if record else None, cluster.tracking_uri)
    uri = resolve_uri(given)
    if is_local(uri):
        raise ConfigError(
            f"tracking.uri={without_credentials(uri)} is a local file, which a cluster cannot reach. "
            "Give an MLflow server, or set neither tracking.uri nor MLFLOW_TRACKING_URI to use the cluster's."
        )
    forwarded = record is not None and uri in (record.mlflow, f"http://localhost:{record.mlflow_port}")
    # In a pod, a loopback address can only have been a port-forward to the cluster's own server.
    forwarded |= config.cluster.name == "kuberay" and _is_loopback(uri)
    return Route(uri, cluster.tracking_uri or (None if forwarded else uri))


def _is_loopback(uri: str) -> bool:
    return is_server(uri) and urlsplit(uri).hostname in ("127.0.0.1", "localhost", "::1")
