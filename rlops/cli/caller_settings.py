"""The settings that Ray and MLflow need in the caller's process, for as long as a call of the API lasts."""

import gc
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rlops.backends.local import QUIET_RAY
from rlops.tracking.destination import mlflow_environment
from rlops.utils import temporary_environment

# Ray, torch, MLflow and OpenCV, which RLlib imports, set these for themselves on import or as they start.
_SET_BY_LIBRARIES = (
    *("PYTHONBREAKPOINT", "RAY_CLIENT_MODE", "PYGAME_HIDE_SUPPORT_PROMPT", "TF_CPP_MIN_LOG_LEVEL"),
    *("TORCHINDUCTOR_CACHE_DIR", "CUBLAS_WORKSPACE_CONFIG", "KMP_DUPLICATE_LIB_OK"),
    *("LD_LIBRARY_PATH", "QT_QPA_PLATFORM_PLUGIN_PATH", "QT_QPA_FONTDIR"),
)

_lock = threading.Lock()
_undo = ExitStack()
_calls = 0
_TOKEN_WITHOUT_HOME = secrets.token_hex(32)


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Calls may overlap, from callbacks or threads: the first makes the settings, the last undoes them."""
    global _calls
    with _lock:
        if not _calls:
            _apply_settings(_undo)
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _undo.close()


def _apply_settings(undo: ExitStack) -> None:
    undo.callback(setattr, sys, "excepthook", sys.excepthook)
    if not gc.get_freeze_count():
        undo.callback(gc.unfreeze)
    undo.enter_context(temporary_environment(mlflow_environment(), _SET_BY_LIBRARIES))
    # Before QUIET_RAY is set, or the caller's own Ray would later be held to loopback too.
    import ray
    from ray._private import ray_constants

    if not ray.is_initialized():
        undo.enter_context(temporary_environment(QUIET_RAY | _token_settings()))
        # Ray reads this one variable of QUIET_RAY only on import.
        undo.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False


def _token_settings() -> dict[str, str]:
    """A process keeps the first token that it reads, so use the one that the caller's own Ray would."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    file = Path.home() / ".ray" / "auth_token"
    try:
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            file.touch(0o600)
            file.write_text(secrets.token_hex(32))
        return {"RAY_AUTH_TOKEN": file.read_text().strip()}
    except OSError:
        return {"RAY_AUTH_TOKEN": _TOKEN_WITHOUT_HOME}
