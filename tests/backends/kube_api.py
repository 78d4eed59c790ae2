"""A real kube-apiserver with KubeRay's types, on loopback. Tests play the operator and the kubelet."""

import json
import os
import secrets
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from tests.backends.tools import REPO, Background, require, run, tool, wait_for
from tests.tracking.server import free_port

USERS = {
    "admin": 'admin,1,"system:masters"',
    "launcher": "system:serviceaccount:rlops:rlops-launcher,2",
    "stranger": "stranger,3",
}


class KubeApi:
    """Its kubeconfig has one context for each of USERS. The launcher's is the current one."""

    def __init__(self, folder):
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self.pod_logs = {}

    def kubectl(self, *arguments, feed=None, expect=0):
        options = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache", "--context=admin")
        text = feed if isinstance(feed, str | None) else json.dumps(feed)
        return run(tool("kubectl"), *options, "--namespace=rlops", *arguments, input=text, expect=expect)

    def answers(self, *arguments):
        command = [tool("kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"]
        return not subprocess.run([*command, "--context=admin", *arguments], capture_output=True).returncode

    def get(self, *what):
        text = self.kubectl("get", *what, "--ignore-not-found", "--output=json")
        return json.loads(text) if text else None

    def wait_for_job(self, name):
        """The RayJob and the ConfigMaps of its code, once all are there."""
        job = wait_for(lambda: self.get("rayjob", name))
        parts = next(v for v in job["spec"]["submitterPodTemplate"]["spec"]["volumes"] if "projected" in v)
        names = [source["configMap"]["name"] for source in parts["projected"]["sources"]]
        return job, [wait_for(lambda name=name: self.get("configmap", name)) for name in names]

    def set_status(self, kind, name, **status):
        self.kubectl(
            "patch", kind, name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        )

    def add_pod(self, name, template, log=None, **status):
        """With a `log`, the pod is on the node that serves them."""
        pod = as_pod(name, template)
        if log is not None:
            pod["spec"]["nodeName"], self.pod_logs[name] = "node", log
        self.kubectl("create", "-f-", feed=pod)
        self.set_status("pod", name, **status)

    def check_pods(self, manifests):
        """Pod Security looks only at pods, so each template is tried as one. Returns how many."""
        pods = [as_pod(f"try-{index}", each) for index, each in enumerate(pod_templates(manifests))]
        self.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", feed=yaml.safe_dump_all(pods))
        return len(pods)


def as_pod(name, template):
    about = template.get("metadata", {}) | {"name": name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": dict(template["spec"])}


def pod_templates(data):
    if isinstance(data, dict) and "containers" in data.get("spec", {}):
        yield data
    elif isinstance(data, dict | list):
        for child in data.values() if isinstance(data, dict) else data:
            yield from pod_templates(child)


def overlay(name):
    return list(yaml.safe_load_all(run(tool("kubectl"), "kustomize", REPO / "k8s/overlays" / name)))


@contextmanager
def running_api(folder):
    types = os.environ.get("RLOPS_TEST_CRDS")
    require(types, "RLOPS_TEST_CRDS, a folder with KubeRay's RayJob and RayCluster CRDs")
    api = KubeApi(folder)
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    names = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    run(
        tool("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *names,
        "-keyout",
        key,
        "-out",
        certificate,
    )
    port = free_port()
    tokens = _write_users(api, port, certificate)
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peers}
    server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": tokens,
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "disable-admission-plugins": "ServiceAccount",
    }
    with ExitStack() as stack:
        for name, options in (("etcd", etcd | {"unsafe-no-fsync": "true"}), ("kube-apiserver", server)):
            flags = (f"--{flag}={value}" for flag, value in options.items())
            last = stack.enter_context(Background(folder / f"{name}.log", tool(name), *flags, cwd=folder))
        last.wait_until(lambda: api.answers("get", "--raw=/readyz"))
        api.kubectl("create", "-f", types)
        last.wait_until(lambda: api.answers("get", "rayjobs,rayclusters"))
        stack.enter_context(_log_server(api, key, certificate))
        access = [each for each in overlay("dev") if each["kind"] in ("Namespace", "Role", "RoleBinding")]
        api.kubectl("apply", "-f-", feed=yaml.safe_dump_all(access))
        yield api


def _write_users(api, port, certificate):
    tokens = {user: secrets.token_hex(16) for user in USERS}
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "launcher",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": token}} for user, token in tokens.items()],
        "contexts": [{"name": user, "context": {"cluster": "test", "user": user}} for user in USERS],
    }
    api.kubeconfig.write_text(yaml.safe_dump(config))
    path = api.folder / "tokens.csv"
    path.write_text("".join(f"{token},{USERS[user]}\n" for user, token in tokens.items()))
    return path


@contextmanager
def _log_server(api, key, certificate):
    """The one thing asked of a kubelet: /containerLogs/NAMESPACE/POD/CONTAINER."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = api.pod_logs[self.path.split("/")[3]]().encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        api.kubectl("create", "-f-", feed={"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
        api.set_status(
            "node",
            "node",
            addresses=[{"type": "InternalIP", "address": "127.0.0.1"}],
            daemonEndpoints={"kubeletEndpoint": {"Port": server.server_port}},
        )
        try:
            yield
        finally:
            server.shutdown()
