import os
import secrets
import signal
from pathlib import Path
from unittest import mock

import pytest

from rlops.backends.local import QUIET_RAY
from rlops.cli.process import log_to_terminal
from rlops.tracking.destination import mlflow_environment

# Before any test imports Ray or MLflow.
os.environ.update(QUIET_RAY | mlflow_environment())
# Tests that call a command's `main` read what it prints.
log_to_terminal()
# Test workers share the cores, where torch's threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
# nohup and a shell's background jobs ignore these, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# These deliver to MLflow without the sender's process. All others have it.
_NOT_ABOUT_THE_SENDER = (
    *(
        "algorithms/",
        "envs/",
        "evaluation/",
        "games/",
        "gpu/",
        "workers/",
        "autotune/",
        "test_manual",
        "test_release_1",
    ),
    *(
        f"training/test_{name}"
        for name in ("callbacks", "diagnosis", "learning", "pairwise", "resume", "score")
    ),
)


@pytest.fixture(scope="module")
def own_environment():
    """For a Ray in this process. Its variables, token and signal handler must not reach other tests."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()
    handler = signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)):
        yield
    AuthenticationTokenLoader.instance().reset_cache()
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder with an MLflow store, for tests of the Python API."""
    from tests.tracking.stores import fresh_store

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", fresh_store(tmp_path / "mlflow"))
    return tmp_path


@pytest.fixture(scope="module", autouse=True)
def delivery(request):
    if not request.path.relative_to(Path(__file__).parent).as_posix().startswith(_NOT_ABOUT_THE_SENDER):
        yield
        return
    from tests.tracking.inline import INLINE, inline_delivery

    os.environ[INLINE] = "1"
    with inline_delivery():
        yield
    del os.environ[INLINE]
