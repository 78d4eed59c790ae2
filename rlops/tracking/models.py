"""MLflow models: an ONNX graph that MLflow can load, serve and register."""

from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.onnx
import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec

from rlops.errors import Failure
from rlops.tracking.fetch import connected


def save_onnx_model(model: Any, path: Path, description: Mapping[str, Any]) -> None:
    """`description` has `inputs` and `outputs`, each with a name, a dtype and a shape without the batch."""
    mlflow.onnx.save_model(
        model,
        str(path),
        signature=ModelSignature(_schema(description["inputs"]), _schema(description["outputs"])),
        # Left to itself, MLflow finds them by loading the model in another process.
        pip_requirements=[f"{name}=={metadata.version(name)}" for name in ("numpy", "onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        metadata={key: description[key] for key in ("format_version", "agents", "tasks")},
        save_as_external_data=False,
    )


def register(uri: str, run_id: str | None, artifact: str, name: str) -> str:
    """Makes a run's artifact the next version of the model `name`, and returns that version."""
    with connected(uri) as store:
        run = store.run(run_id) if run_id else None
        if run is None or not store.artifacts(run).list_artifacts(artifact):
            raise Failure(f"The model has not reached MLflow, so it was not registered as {name}.")
        try:
            store.client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{run.info.artifact_uri}/{artifact}"
        return str(store.client.create_model_version(name, source, run_id).version)


def _schema(ports: Sequence[Mapping[str, Any]]) -> Schema:
    return Schema([TensorSpec(np.dtype(port["dtype"]), (-1, *port["shape"]), port["name"]) for port in ports])
