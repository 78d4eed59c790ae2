import json
import signal

import psutil
import pytest
import yaml

from rlops.cli.launch import main
from rlops.errors import ConfigError
from rlops.tracking.destination import sqlite_uri
from rlops.tracking.fetch import connected
from tests.backends.project import ODD_TEXT, TINY, until_opened
from tests.backends.tools import LAUNCH, Background


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cluster=local,ray", "cluster cannot be swept"),
        ("score.mode=min,max", "score.mode cannot be swept"),
        ("cluster.pip=[a],[b] cluster=ray cluster.detach=true", "cannot be one job"),
        ("cluster.pip=[a],[b] cluster=ray cluster.job_name=one", "would name several jobs"),
        ("cluster.image=a,b cluster=kuberay", "Set tracking.uri"),
        ("+env.kwargs.api_key=null,hunter2222 cluster=kuberay dry_run=true", "holds a secret"),
        ("seed=0,1 run.dir=envs", "is not empty"),
        ("seed=0,1 cluster.nodes=[{cpus:4}]", "cluster.nodes"),
        ("algo.minibatch_size=64,1e6", "With algo.minibatch_size=1e6: "),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_whole(user, settings, message):
    with pytest.raises(ConfigError, match=message):
        main(["-m", *settings.split()])
    assert not (user / "runs").exists()


def ray_jobs(capsys, *settings):
    assert main(["-m", *settings, "cluster=kuberay", "dry_run=true"]) == 0
    return [each for each in yaml.safe_load_all(capsys.readouterr().out) if each["kind"] == "RayJob"]


def test_a_sweep_of_cluster_settings_has_a_ray_job_for_each(user, capsys):
    assert len({each["metadata"]["name"] for each in ray_jobs(capsys, "cluster.image=a,b,c")}) == 3


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        ("seed=0,1,2", {"cpu1-gpu0": (1, 8)}),
        (
            "search=tpe parallel=workers parallel.workers=6 cluster.max_jobs=2",
            {"cpu4-gpu0": (1, 2), "cpu2-gpu0": (1, 2)},
        ),
        ("gpu=none,learner", {"cpu1-gpu0": (1, 8), "cpu1-gpu1": (0, 8)}),
        ("search=pbt cluster.queue=lab cluster.max_jobs=3", {"cpu1-gpu0": (3, 3)}),
    ],
)
def test_on_kuberay_it_is_one_job_that_starts_with_room_for_one_trial(user, capsys, settings, groups):
    (job,) = ray_jobs(capsys, *settings.split())
    spec = job["spec"]["rayClusterSpec"]
    assert {
        each["groupName"]: (each["replicas"], each["maxReplicas"]) for each in spec["workerGroupSpecs"]
    } == groups
    assert spec.get("enableInTreeAutoscaling", False) == ("queue" not in settings)
    assert (
        spec["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0" and "entrypointNumCpus" not in job["spec"]
    )


@pytest.mark.cluster
def test_a_local_sweep_ranks_what_finished_and_stops_the_rest_on_sigterm(user, tmp_path):
    gates = f"+env.kwargs.gate=/,{tmp_path}/never"
    command = (*LAUNCH, "-m", *TINY, *until_opened("/")[1:], gates, "run.dir=sweep")
    with Background(tmp_path / "log", *command) as sweep:
        sweep.wait_for_text("finished  env.kwargs.gate=/\n")
        sweep.wait_until(lambda: (user / "sweep/1/metrics.jsonl").exists())
        processes = psutil.Process(sweep.process.pid).children(recursive=True)
        sweep.process.send_signal(signal.SIGTERM)
        output = sweep.finish(expect=143)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in processes if each.is_running())
    summary = json.loads((user / "sweep/sweep.json").read_text())
    assert [(job["rank"], job["status"]) for job in summary["jobs"]] == [(1, "finished"), (None, "stopped")]
    assert f"finished  {summary['jobs'][0]['mlflow_run_id']}  env.kwargs.gate=/\n" in output
    with connected(sqlite_uri(user / "runs/mlflow.db")) as store:
        parent = store.run(summary["mlflow_run_id"])
        children = [store.run(job["mlflow_run_id"]) for job in summary["jobs"]]
    assert (parent.info.run_name, parent.info.status) == (ODD_TEXT, "KILLED")
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
