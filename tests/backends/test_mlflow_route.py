import pytest

from rlops.backends.base import remote_backend
from rlops.backends.dev_cluster.state import DevCluster
from rlops.backends.remote import MlflowRoute, find_route
from rlops.config.loading import load_config
from rlops.errors import ConfigError

DEV = DevCluster("compose", "marker", "token", 8265, 5001)
OWN, SHARED = DEV.mlflow, "https://mlflow.example"


def route(settings, dev=None):
    config = load_config(settings.split())
    if config.cluster.name == "kuberay":
        return remote_backend(config).route()
    return find_route(config, config.cluster, dev)


@pytest.mark.parametrize(
    ("settings", "dev", "expected"),
    [
        ("cluster=ray", None, MlflowRoute(None, None)),
        ("cluster=ray", DEV, MlflowRoute(OWN, None)),
        (f"cluster=ray tracking.uri={OWN}/", DEV, MlflowRoute(OWN, None)),
        (f"cluster=ray tracking.uri={SHARED}", DEV, MlflowRoute(SHARED, SHARED)),
        (f"cluster=ray tracking.uri={OWN} cluster.tracking_uri={SHARED}", None, MlflowRoute(OWN, SHARED)),
        (f"cluster=kuberay tracking.uri={OWN}", None, MlflowRoute(OWN, None)),
    ],
)
def test_each_side_gets_an_address_that_it_can_reach(user, settings, dev, expected):
    assert route(settings, dev) == expected


def test_credentials_go_only_to_the_server_that_they_were_set_for(user, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t")
    assert route("cluster=ray").environment(credentials=True) == {}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", SHARED)
    assert route("cluster=ray").environment(True) == {
        "MLFLOW_TRACKING_URI": SHARED,
        "MLFLOW_TRACKING_TOKEN": "t",
    }
    assert route("cluster=kuberay").environment(False) == {"MLFLOW_TRACKING_URI": SHARED}


def test_a_local_store_is_refused(user):
    with pytest.raises(ConfigError, match="a cluster cannot reach"):
        route("cluster=ray tracking.uri=sqlite:///mlflow.db")
