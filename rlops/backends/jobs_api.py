"""Ray's Jobs REST API.

Ray's own client has no timeouts, so a dropped connection hangs it, and it fixes its token once per process.
"""

import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from rlops.config.secrets import redact_text
from rlops.errors import ConfigError, Failure

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_CONNECT_S = 5
_ANSWER_S = 30
_UPLOAD_S = 300
_KUBERNETES_TOKEN = "/var/run/secrets/ray.io/serviceaccount/token"


class Unreachable(Failure):
    """A cluster that did not answer, and may do so later."""


class NotFound(Failure):
    """A 404 from Ray or Kubernetes."""


def users_token() -> str | None:
    """From the places where Ray itself looks, with its precedence."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    is_kubernetes = os.environ.get("RAY_ENABLE_K8S_TOKEN_AUTH") == "true"
    usual = _KUBERNETES_TOKEN if is_kubernetes else Path.home() / ".ray/auth_token"
    try:
        return Path(named or usual).read_text().strip()
    except OSError as error:
        if named:
            raise ConfigError(f"RAY_AUTH_TOKEN_PATH={named} cannot be read: {error.strerror}.") from None
        return None


class JobsApi:
    """A client of one Ray dashboard. `shown` is its address without credentials."""

    def __init__(self, address: str, token: str | None) -> None:
        self.address = address
        self.shown = redact_text(address)
        self._token = token

    def versions(self) -> dict[str, str]:
        """`rayVersion` and `pythonVersion` of the head."""
        return self._call("GET", "v0/cluster_metadata").json()["data"]

    def nodes(self, state: str = "ALIVE") -> list[dict[str, Any]]:
        """The head comes first."""
        only = {"filter_keys": "state", "filter_predicates": "=", "filter_values": state}
        answer = self._call("GET", "v0/nodes", params={"limit": 10_000, "detail": 1, **only})
        return sorted(answer.json()["data"]["result"]["result"], key=lambda node: not node["is_head_node"])

    def upload(self, archive: bytes) -> str:
        """Store a zip file on the cluster, and return its URI for a runtime env."""
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
        try:
            self._call("GET", f"packages/gcs/{name}")
        except NotFound:
            self._call("PUT", f"packages/gcs/{name}", data=archive, timeout=_UPLOAD_S)
        return f"gcs://{name}"

    def submit(self, request: dict[str, Any]) -> None:
        self._call("POST", "jobs/", json=request, timeout=(_CONNECT_S, _UPLOAD_S))

    def jobs(self) -> list[dict[str, Any]]:
        return [job for job in self._call("GET", "jobs/").json() if job["submission_id"]]

    def job(self, name: str) -> dict[str, Any]:
        return self._call("GET", f"jobs/{quote(name, safe='')}").json()

    def log(self, name: str) -> str:
        return self._call("GET", f"jobs/{quote(name, safe='')}/logs").json()["logs"]

    def stop(self, name: str) -> None:
        self._call("POST", f"jobs/{quote(name, safe='')}/stop")

    def delete(self, name: str) -> None:
        """Forgets a job that has ended, which frees its name."""
        self._call("DELETE", f"jobs/{quote(name, safe='')}")

    def check_access(self) -> None:
        """Refuse an address that is not a Ray dashboard, or a token that it does not take."""
        try:
            mode = self._call("GET", "authentication_mode", signed=False).json()["authentication_mode"]
            if mode == "disabled":
                # Such a cluster rejects any request that carries a token.
                self._token = None
            self._call("GET", "version")
        except Unreachable as error:
            raise ConfigError(f"{error} Check cluster.address, or run `make cluster-up`.") from None
        except (NotFound, ValueError, KeyError, TypeError):
            raise ConfigError(
                f"cluster.address={self.shown} is not the dashboard of a recent Ray. Its usual port is 8265."
            ) from None

    def _call(self, method: str, path: str, signed: bool = True, **options: Any) -> requests.Response:
        headers = {"Authorization": f"Bearer {self._token}"} if signed and self._token else {}
        options.setdefault("timeout", (_CONNECT_S, _ANSWER_S))
        try:
            answer = requests.request(method, f"{self.address}/api/{path}", headers=headers, **options)
        except requests.RequestException as error:
            raise Unreachable(f"No Ray cluster answers at {self.shown} ({type(error).__name__}).") from None
        if answer.status_code in (401, 403):
            problem = "refused the token" if self._token else "needs a token, and none was found"
            raise ConfigError(
                f"The Ray cluster at {self.shown} {problem}. Set RAY_AUTH_TOKEN to the cluster's."
            )
        if not answer.ok:
            status = answer.status_code
            kind = NotFound if status == 404 else Unreachable if status >= 500 else Failure
            reason = answer.text.strip().rpartition("\n")[2][:300]
            raise kind(f"The Ray cluster at {self.shown} answered {status}: {reason}")
        return answer
