import pytest

from tests.tracking.jobs import run_folder
from tests.tracking.stores import fresh_store


@pytest.fixture(autouse=True)
def own_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def uri(tmp_path):
    return fresh_store(tmp_path / "store")


@pytest.fixture
def folder(tmp_path):
    return run_folder(tmp_path / "my rün")


@pytest.fixture
def no_sender(monkeypatch):
    """Trackers only spool, which leaves the test to deliver, at moments that it chooses."""
    from rlops.tracking.tracker import SenderProcess

    monkeypatch.setattr(SenderProcess, "_start_unless_running", lambda self, *flags: None)
