import os
import signal
from unittest import mock

import pytest

from rlops.backends.local import QUIET_RAY

os.environ.update(QUIET_RAY)


@pytest.fixture(scope="module")
def own_environment():
    """Starting Ray sets variables, a token and a signal handler, which later tests must not inherit."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()
    handler = signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ):
        yield
    signal.signal(signal.SIGTERM, handler)
