import os

import pytest

from tests.backends.kube_api import running_api
from tests.backends.project import write_project
from tests.backends.tools import user_environment


@pytest.fixture
def user(tmp_path, monkeypatch):
    """Be a user with no cluster, in their project's folder, which is returned."""
    environment = user_environment(tmp_path)
    for name in set(os.environ) - set(environment):
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(write_project(tmp_path / "project"))
    return tmp_path / "project"


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    with running_api(tmp_path_factory.mktemp("kube")) as api:
        yield api
