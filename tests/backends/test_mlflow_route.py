import pytest

from rlops.backends.mlflow_route import Route, find_route
from rlops.backends.record import Record
from rlops.config.loading import load_config
from rlops.errors import ConfigError

RECORD = Record("compose", "marker", "token", 8265, 5001)
OWN, TEAM = RECORD.mlflow, "https://mlflow.example"


def route(settings, record=None):
    config = load_config(settings.split())
    return find_route(config, config.cluster, record)


@pytest.mark.parametrize(
    ("settings", "record", "expected"),
    [
        ("cluster=ray", None, Route(None, None)),
        ("cluster=ray", RECORD, Route(OWN, None)),
        (f"cluster=ray tracking.uri={OWN}/", RECORD, Route(OWN, None)),
        (f"cluster=ray tracking.uri={TEAM}", RECORD, Route(TEAM, TEAM)),
        (f"cluster=ray tracking.uri={OWN} cluster.tracking_uri={TEAM}", None, Route(OWN, TEAM)),
        (f"cluster=kuberay tracking.uri={OWN}", None, Route(OWN, None)),
    ],
)
def test_each_side_gets_an_address_that_it_can_reach(user, settings, record, expected):
    assert route(settings, record) == expected


def test_credentials_go_only_to_the_server_that_they_were_set_for(user, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t")
    assert route("cluster=ray").environment(credentials=True) == {}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", TEAM)
    assert route("cluster=ray").environment(True) == {
        "MLFLOW_TRACKING_URI": TEAM,
        "MLFLOW_TRACKING_TOKEN": "t",
    }
    assert route("cluster=kuberay").environment(False) == {"MLFLOW_TRACKING_URI": TEAM}


def test_a_local_store_is_refused(user):
    with pytest.raises(ConfigError, match="a cluster cannot reach"):
        route("cluster=ray tracking.uri=sqlite:///mlflow.db")
