"""Kubernetes objects as plain data, through the kubeconfig in KUBECONFIG."""

import json
import secrets
from contextlib import suppress
from functools import cache

from kubernetes import config, dynamic
from kubernetes.dynamic.exceptions import ConflictError, NotFoundError

_VERSIONS = {
    "Job": "batch/v1",
    **dict.fromkeys(("RayJob", "RayCluster"), "ray.io/v1"),
    **dict.fromkeys(("Role", "RoleBinding"), "rbac.authorization.k8s.io/v1"),
}


@cache
def _client():
    return dynamic.DynamicClient(config.new_client_from_config())


@cache
def _resource(kind):
    return _client().resources.get(api_version=_VERSIONS.get(kind, "v1"), kind=kind)


def _call(method, kind, namespace, name=None, part="", **options):
    """None if the object is absent, or is there already."""
    with suppress(NotFoundError, ConflictError):
        path = _resource(kind).path(name=name, namespace=namespace) + part
        return json.loads(_client().request(method, path, serialize=False, **options).data)


def find(kind, namespace=None, selector=None):
    return [each | {"kind": kind} for each in _call("get", kind, namespace, label_selector=selector)["items"]]


def get(kind, namespace, name):
    return _call("get", kind, namespace, name)


def create(owner, kind, name, metadata=None, **fields):
    about = owner["metadata"]
    reference = {key: about[key] for key in ("name", "uid")} | {"kind": owner["kind"], "controller": True}
    owned = {"name": name, "ownerReferences": [reference | {"apiVersion": "ray.io/v1"}]}
    body = {"apiVersion": _VERSIONS.get(kind, "v1"), "kind": kind, "metadata": (metadata or {}) | owned}
    _call("post", kind, about["namespace"], body=body | fields)


def delete(kind, namespace, name):
    """True if it was there."""
    return bool(_call("delete", kind, namespace, name, body={"propagationPolicy": "Background"}))


def patch(target, **fields):
    about, part = target["metadata"], "/status" * ("status" in fields)
    merge = {"body": fields, "content_type": "application/merge-patch+json"}
    _call("patch", target["kind"], about["namespace"], about["name"], part, **merge)


def new_name(prefix):
    return f"{prefix}-{secrets.token_hex(3)[:5]}"
