"""Points MLflow at rlops's own store for one thread alone, whether or not MLflow has been imported yet."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_MODULE = "mlflow.environment_variables"
# pyproject.toml registers `tracking.env_store.EnvStore` with MLflow under this scheme.
_ENV_STORE_URI = "rlops-env://"

_thread = threading.local()


@contextmanager
def redirected() -> Iterator[None]:
    """MLflow takes MLFLOW_TRACKING_URI to be the env's store. The variable itself is not changed."""
    _install()
    before, _thread.uri = getattr(_thread, "uri", None), _ENV_STORE_URI
    try:
        yield
    finally:
        _thread.uri = before


@cache
def _install() -> None:
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def _patch(module: Any) -> None:
    read = module.MLFLOW_TRACKING_URI.get
    module.MLFLOW_TRACKING_URI.get = lambda: getattr(_thread, "uri", None) or read()


class _PatchOnImport:
    """An import hook. Importing MLflow for every env would cost each worker seconds."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec
