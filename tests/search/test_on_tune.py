"""Whole searches, on real Ray Tune and MLflow."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

import rlops
from rlops.runs.points import read_points
from tests.commands import TINY, Command
from tests.search.envs import Lottery
from tests.tracking.stores import client_for
from tests.training.drills import wait_until_gone

LOTTERY = (f"env.target={Path(__file__).with_name('envs.py')}:Lottery", *TINY, "stop.env_steps=2560")


def children(uri, parent):
    client = client_for(uri)
    experiment = client.get_run(parent).info.experiment_id
    return client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent}'")


def test_a_search_of_noise_is_killed_and_resumed_and_finds_nothing(tmp_path):
    search = ("search=tpe", "search.trials=5", "search.finalists=1", "search.fresh_seeds=3", "run.dir=search")
    noise = ("+env.kwargs.luck=1", "+env.kwargs.ticket=interval(0,1)", "+env.kwargs.api_key=hunter2222")
    first, folder = Command("launch", tmp_path, "-m", *search, *LOTTERY, *noise), tmp_path / "search"
    first.until(lambda: (folder / "3/config.yaml").exists())
    os.kill(first.pid, signal.SIGKILL)
    first.wait(-signal.SIGKILL)
    before = json.loads((folder / "search.json").read_text())["trials"]
    ended = [each["index"] for each in before if each["status"] in ("finished", "pruned")]
    assert ended and any(each["status"] == "running" for each in before)

    resume = (f"resume={folder}", "env.kwargs.api_key=hunter2222")
    assert "could not be compared" in Command("launch", tmp_path, *resume, "algo.lr=0.1").wait(2).stderr
    output = Command("launch", tmp_path, *resume).wait().stdout
    assert "Nothing is better than the start" in output and "╭" not in output
    assert not any(f"started   {index}:" in output for index in ended)
    summary = json.loads((folder / "summary.json").read_text())
    trials = summary["trials"]
    assert len(trials) == 5 + 2 * 3 and {each["status"] for each in trials} == {"finished", "pruned"}
    assert sorted(int(path.parent.name) for path in folder.glob("*/result.json")) == list(range(11))
    runs = children(first.uri, summary["mlflow_run_id"])
    assert sorted(run.info.run_id for run in runs) == sorted(each["mlflow_run_id"] for each in trials)
    assert {run.info.status for run in runs} == {"FINISHED"}
    stored = {each.path for each in client_for(first.uri).list_artifacts(summary["mlflow_run_id"])}
    assert {"best.yaml", "settings.png", "summary.json", "search.json"} <= stored
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2222" in path.read_bytes()]
    # Ray's agents take about a minute to notice that their driver was killed.
    wait_until_gone(first.descendants())


def test_pbt_from_python_goes_on_from_the_better_members_weights(project):
    class Local(Lottery):
        pass

    settings = ("search=pbt", "search.trials=2", "search.generations=2", "search.fresh_seeds=0", *TINY)
    search = rlops.tune(*settings, "+env.kwargs.prize=interval(1,9)", {"stop.env_steps": 1024}, env=Local)
    *members, copy = search.summary["trials"]
    loser, source = sorted(members, key=lambda each: each["score"])
    assert [(each["status"], each["env_steps"]) for each in (loser, source, copy)] == [
        ("pruned", 512),
        ("finished", 1024),
        ("finished", 1024),
    ]
    start, original = (
        Path(each["run_dir"], "checkpoints/step-000000000512/policies.pt") for each in (copy, source)
    )
    torch.testing.assert_close(torch.load(start), torch.load(original))
    assert read_points(Path(copy["run_dir"], "metrics.jsonl"))[512]["return_mean"] == pytest.approx(
        source["score"]
    )
    assert len(children(os.environ["MLFLOW_TRACKING_URI"], search.summary["mlflow_run_id"])) == 3
    best = max(each["score"] for each in (source, copy))
    assert search.best.evaluate(episodes=2)["return_mean"] == pytest.approx(best)
    assert rlops.train(search.overrides, env=Local).result["score"] == pytest.approx(best)
    with pytest.raises(rlops.ConfigError, match=r"rlops\.tune"):
        rlops.train("search=tpe")
