"""`make test-kind`: the real operator and a real kubelet. It needs Docker, kind, kubectl and Helm."""

import os
import shutil

import pytest

from tests.backends.project import TINY, Mlflow, read_result, write_project
from tests.backends.tools import LAUNCH, make, run
from tests.tracking.server import free_port

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def kind(tmp_path_factory):
    assert shutil.which("kind"), "install kind first"
    folder, port = tmp_path_factory.mktemp("kind"), free_port()
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MLFLOW_"))
    }
    environment |= {"XDG_STATE_HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    assert "rlops" not in run("kind", "get", "clusters").split(), "run `make cluster-down` first"
    try:
        run(
            *make("cluster-up", "TARGET=kind", f"DASHBOARD_PORT={free_port()}", f"MLFLOW_PORT={port}"),
            env=environment,
        )
        yield environment, Mlflow(f"http://127.0.0.1:{port}")
    finally:
        run(*make("cluster-down"), env=environment)


@pytest.mark.parametrize(
    "target",
    [
        "cluster=kuberay parallel=workers parallel.workers=1 cluster.keep_s=0",
        "cluster=kuberay cluster.ray_cluster=rlops",
        "cluster=ray parallel=workers parallel.workers=4",
    ],
    ids=["its own cluster", "an existing cluster", "the Jobs API and the autoscaler"],
)
def test_a_job_trains_on(kind, target, tmp_path):
    environment, mlflow = kind
    project = write_project(tmp_path / "project")
    run(*LAUNCH, *TINY, *target.split(), f"run.dir={tmp_path}/run", cwd=project, env=environment)
    result = read_result(tmp_path / "run")
    assert result["return_mean"] == 10
    mlflow.check_finished(result["mlflow_run_id"])
