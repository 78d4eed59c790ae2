"""An MLflow tracking store, as a plug-in, that hands an env's metrics to the job that the env runs in.

The job's own store would not do: its run may not exist yet, a worker may not reach it, and MLflow marks a
process's active run as finished when the process exits.
"""

from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Experiment, LifecycleStage, Run, RunData, RunInfo, RunStatus
from mlflow.store.tracking.abstract_store import AbstractStore

from rlops.envs import messages

_RUN_ID = "0" * 32
_EXPERIMENT_ID = "0"
_ARTIFACTS = "env_artifacts"


class EnvStore(AbstractStore):
    """Every run in it is the job's run. It keeps nothing but the latest value of each metric."""

    def __init__(self, store_uri: str | None = None, artifact_uri: str | None = None) -> None:
        super().__init__()

    def get_run(self, run_id: str) -> Run:
        status, folder = RunStatus.to_string(RunStatus.RUNNING), Path(_ARTIFACTS).absolute().as_uri()
        info = RunInfo(_RUN_ID, _EXPERIMENT_ID, "", status, 0, None, LifecycleStage.ACTIVE, folder, "env")
        return Run(info, RunData())

    def create_run(self, *_: Any, **__: Any) -> Run:
        return self.get_run(_RUN_ID)

    def update_run_info(self, *_: Any, **__: Any) -> RunInfo:
        return self.get_run(_RUN_ID).info

    def get_experiment(self, experiment_id: str) -> Experiment:
        return Experiment(_EXPERIMENT_ID, "env", "", LifecycleStage.ACTIVE)

    def get_experiment_by_name(self, experiment_name: str) -> Experiment:
        return self.get_experiment(_EXPERIMENT_ID)

    def log_batch(self, run_id: str, metrics: Any, params: Any, tags: Any) -> None:
        for metric in metrics:
            messages.log_metric(metric.key, metric.value)
        if params or any(not tag.key.startswith("mlflow.") for tag in tags):
            messages.note(
                "The env logs params or tags with MLflow, and only its metrics reach the run. "
                "Put them in env.kwargs or tracking.tags."
            )


def end_runs() -> None:
    """Otherwise MLflow would try to end them, at exit, in whichever store it then points at."""
    while (run := mlflow.active_run()) and run.info.run_id == _RUN_ID:
        mlflow.end_run()


messages.after_closing.append(end_runs)
