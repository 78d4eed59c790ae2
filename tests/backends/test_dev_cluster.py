import os
import re
import socket
import threading

import pytest
import yaml

import rlops
from rlops.backends.dev_cluster.host import require_free_ports, reserve_port
from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.dev_cluster.targets import LocalTarget
from rlops.cli.cluster import main
from rlops.config.clusters import DEFAULT_IMAGE
from rlops.errors import ConfigError, Failure
from tests.backends.tools import REPO, make, run
from tests.tracking.server import free_port


def fake_tools(folder, monkeypatch, **scripts):
    """PATH holds only these. Each call is noted in the returned file."""
    folder.mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >>"{folder}/calls"\n{script}\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder / "calls"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target=compose", "needs Docker or Podman"),
        ("--target=kind", "needs kind and docker and helm on PATH"),
        ("--target=kuberay", "needs CONTEXT=NAME"),
        ("--target=kuberay --context=x --overlay=staging", "choose from dev, gpu, kind, production"),
        ("--target=kuberay --context=x", "has no KubeRay. Install it: helm upgrade"),
        ("--target=local --context=x", "CONTEXT=x is only for TARGET=kuberay"),
    ],
)
def test_what_is_missing_is_named(user, tmp_path, monkeypatch, arguments, message):
    fake_tools(tmp_path / "bin", monkeypatch, kubectl="")
    with pytest.raises(ConfigError, match=message):
        main(["up", *arguments.split()])
    assert DevCluster.load() is None


def test_a_taken_port_is_refused_by_make(user):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = run(
            *make("cluster-up", "TARGET=local", f"DASHBOARD_PORT={free_port()}", f"MLFLOW_PORT={port}"),
            expect=2,
        )
    assert f"Port {port} is taken" in output and f"MLFLOW_PORT={port + 1}" in output
    assert DevCluster.load() is None


def test_a_port_that_is_being_released_is_waited_for():
    taken = socket.create_server(("127.0.0.1", 0))
    cluster = DevCluster("kuberay", "marker", "token", taken.getsockname()[1], free_port())
    with pytest.raises(ConfigError, match="is taken"):
        require_free_ports(cluster)
    threading.Timer(0.3, taken.close).start()
    require_free_ports(cluster, wait_s=60)
    assert taken.fileno() == -1


@pytest.mark.parametrize(("existing", "deleted"), [("other", True), ("rlops", False)])
def test_down_deletes_a_kind_cluster_only_if_up_created_it(user, tmp_path, monkeypatch, existing, deleted):
    calls = fake_tools(
        tmp_path / "bin", monkeypatch, kind=f"echo {existing}", docker="", kubectl="", helm="exit 1"
    )
    with pytest.raises(
        Failure, match=r"helm upgrade --install .* --version=1.7.0 .* --kube-context=kind-rlops"
    ):
        main(["up", "--target=kind", f"--dashboard-port={free_port()}", f"--mlflow-port={free_port()}"])
    assert main(["down"]) == 0
    text = calls.read_text()
    assert f"kind load docker-image {DEFAULT_IMAGE} --name=rlops" in text
    assert ("kind create cluster" in text) == ("kind delete cluster" in text) == deleted


def test_a_compose_stack_that_stays_unhealthy_shows_its_log_and_can_be_taken_down(
    user, tmp_path, monkeypatch
):
    calls = fake_tools(
        tmp_path / "bin", monkeypatch, docker='echo "workers: $RLOPS_WORKERS" >>"$0.seen"; echo log'
    )
    ports = (f"--dashboard-port={free_port()}", f"--mlflow-port={free_port()}")
    with pytest.raises(Failure, match=r"not healthy after 1 s.*\nlog\n`make cluster-down`"):
        main(["up", "--workers=3", "--wait-s=1", *ports])
    assert "workers: 3" in (tmp_path / "bin/docker.seen").read_text()
    assert main(["down"]) == 0
    assert calls.read_text().endswith("docker compose --project-name=rlops down\n")
    assert DevCluster.load() is None


def test_a_local_ray_is_set_to_call_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"RAY_ADDRESS": "elsewhere", "RAY_USAGE_STATS_ENABLED": "1"})
    settings = LocalTarget(
        DevCluster("local", "marker", "token", 1, 2, scratch=str(tmp_path))
    ).ray_environment()
    assert settings["RAY_USAGE_STATS_ENABLED"] == settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert "://" not in settings["RAY_USAGE_STATS_REPORT_URL"] and "RAY_ADDRESS" not in settings
    assert settings["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").is_file()


def test_a_reserved_port_is_free_for_a_server_and_for_no_socket_that_takes_any_port():
    address = ("127.0.0.1", reserve_port())
    with socket.socket() as plain, pytest.raises(OSError, match="in use"):
        plain.bind(address)
    socket.create_server(address).close()


def test_every_file_names_this_version_of_the_image_and_of_ray():
    assert f"rlops:{rlops.__version__}" == DEFAULT_IMAGE
    files = [
        REPO / "Makefile",
        *(path for top in ("conf", "docker", "k8s") for path in (REPO / top).rglob("*.yaml")),
    ]
    assert {name for file in files for name in re.findall(r"rlops:\d[\d.]+", file.read_text())} == {
        DEFAULT_IMAGE
    }
    version = yaml.safe_load((REPO / "k8s/base/raycluster.yaml").read_text())["spec"]["rayVersion"]
    assert f"ray=={version}" in (REPO / "constraints.txt").read_text().split()


def test_compose_publishes_on_loopback_only():
    services = yaml.safe_load((REPO / "docker/compose.yaml").read_text())["services"].values()
    assert [port.partition(":")[0] for each in services for port in each.get("ports", [])] == [
        "127.0.0.1"
    ] * 2
