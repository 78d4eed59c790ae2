"""Sends an env's own calls of `mlflow.log_metric` to its run. This half does not import MLflow."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SCHEME = "rlops-env"
"""pyproject.toml registers `env_store.EnvStore` with MLflow under it."""
_VARIABLE = "MLFLOW_TRACKING_URI"


@contextmanager
def capture_env_metrics(closing: bool = False) -> Iterator[None]:
    """Around calls of the env. `closing`: they are the last, so a run that the env began must end too."""
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = f"{SCHEME}://"
    try:
        yield
    finally:
        if closing and (store := sys.modules.get("rlops.tracking.env_store")):
            store.end_runs()
        if before is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = before
