import json
import signal

import psutil
import pytest
import yaml

from rlops.cli.launch import main
from rlops.config.loading import load_config
from rlops.errors import ConfigError
from rlops.plan.model import Capacity, Node
from rlops.plan.planner import make_plan
from rlops.search.trials import ResourcePool
from rlops.tracking.destination import sqlite_uri
from rlops.tracking.fetch import connected
from tests.backends.project import ODD_TEXT, TINY, until_opened
from tests.backends.tools import LAUNCH, Background


def admitted(settings, capacity, max_jobs=None):
    config = load_config(settings.split())
    plan, pool = make_plan(config, capacity), ResourcePool(capacity, max_jobs, config.cluster.name == "local")
    return pool, plan, list(iter(lambda: pool.reserve(plan), None))


@pytest.mark.parametrize(
    ("settings", "capacity", "max_jobs", "expected"),
    [
        ("parallel=vector", Capacity((Node(4),)), None, 4),
        ("parallel=vector", Capacity((Node(4),)), 3, 3),
        ("parallel=workers parallel.workers=8", Capacity((Node(2),)), None, 1),
        ("cluster=ray parallel=workers parallel.workers=3", Capacity((Node(4), Node(4))), None, 2),
        ("cluster=ray gpu=learner gpu.learner=0.5", Capacity((Node(16, 2),)), None, 4),
        ("cluster=kuberay", Capacity((), elastic=True), None, 8),
    ],
)
def test_as_many_jobs_run_as_fit(user, settings, capacity, max_jobs, expected):
    assert len(admitted(settings, capacity, max_jobs)[2]) == expected


def test_local_jobs_get_a_gpu_each(user, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    pool, plan, held = admitted("gpu=learner", Capacity((Node(16, 2),)))
    assert [each.devices for each in held] == [("5",), ("7",)]
    pool.release(held[0])
    assert pool.reserve(plan).devices == ("5",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cluster=local,ray", "cluster cannot be swept"),
        ("score.mode=min,max", "score.mode cannot be swept"),
        ("seed=0,1 cluster=ray cluster.detach=true", "cluster.detach=true cannot"),
        ("seed=0,1 cluster=ray cluster.job_name=one", "would name several jobs"),
        ("seed=0,1 cluster=kuberay", "Set tracking.uri"),
        ("seed=0,1 run.dir=envs", "is not empty"),
        ("seed=0,1 cluster.nodes=[{cpus:4}]", "cluster.nodes"),
        ("algo.minibatch_size=64,1e6", "With algo.minibatch_size=1e6: "),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_whole(user, settings, message):
    with pytest.raises(ConfigError, match=message):
        main(["-m", *settings.split()])
    assert not (user / "runs").exists()


def test_a_dry_run_on_kuberay_is_one_stream_of_manifests(user, capsys):
    assert main(["-m", "seed=0,1,2", "cluster=kuberay", "dry_run=true"]) == 0
    manifests = list(yaml.safe_load_all(capsys.readouterr().out))
    assert len({each["metadata"]["name"] for each in manifests if each["kind"] == "RayJob"}) == 3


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
